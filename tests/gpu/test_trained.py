"""Trained networks, built by TensorRT and served by the real Triton. `-s` shows every verdict.

The exports and the plans are kept in the cache folder.
"""

import fcntl
import importlib.util
import json
import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple
from unittest.mock import ANY

import pytest

from tests.support.paths import PROJECT
from tests.support.product import NO_AUTO_COMPLETE, run_cli
from tests.support.tools import debian_package, output_of
from validator.demo.examples import LOCAL_TRITON_ARGUMENTS
from validator.demo.local_triton import LocalTriton, cache_folder
from validator.engines.facts import BuildOptions, ShapeRange
from validator.engines.isolation import call_isolated
from validator.engines.library import build_plan

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1800)]
LIMIT = 8
LENGTHS = (8, 128, 512)
TOKENS = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), (-1,))
CLASSIFIER = ({"pixel_values": (3, 224, 224)}, {"logits": (1000,)})
TENSORS = {
    "detr": ({"pixel_values": (3, 512, 512)}, {"logits": (100, 92), "pred_boxes": (100, 4)}),
    "reranker": (TOKENS, {"logits": (1,)}),
    "whisper": ({"input_features": (80, 3000)}, {"last_hidden_state": (1500, 384)}),
    "t5": ({"input_ids": (-1,), "attention_mask": (-1,)}, {"last_hidden_state": (-1, 512)}),
    "minilm": (TOKENS, {"embedding": (384,)}),
    **dict.fromkeys(("resnet18", "resnet50", "pvt_v2_b0"), CLASSIFIER),
}
PRECISIONS = ("fp32", "fp16", "bf16")
SPECIALISED = [f"reranker.{precision}" for precision in PRECISIONS]
"""Wrong only on the kernels that TensorRT-RTX compiles for each shape, which a server ends up with."""
FAULTY = {
    "detr.fp32": ("batch_divergent", 5),
    "t5.fp32": ("batch_divergent", 6),  # Only at length 512, which no real sample has.
    "resnet50.fp32": ("wrong", ANY),  # Its answers vary from call to call.
    "pvt_v2_b0.fp32": ("batch_divergent", 1),
    **dict.fromkeys(SPECIALISED, ("batch_divergent", 1)),
}
"""With the verdict, and the largest batch that is safe."""
SOUND = ["resnet50.bf16", *(f"{name}.{each}" for name in ("whisper", "minilm", "resnet18") for each in PRECISIONS)]

SLIPPING = "resnet50.bf16"
"""On a shared GPU, about one of its executions in 4,000 has a row of NaN. A check that meets it is right to doubt."""


class Case(NamedTuple):
    """What `check` is given besides the address."""

    reference: str | None = None
    """The precision of the `model.onnx` beside the plan."""
    settings: tuple[str, ...] = ()

    def __str__(self):
        return "+".join([f"{self.reference}_onnx", *self.settings]) if self.reference else "address"


def cases_of(stem):
    cases = [Case(), Case("fp32"), Case("fp32", ("samples",)), Case(stem.split(".")[1])]
    if stem in SOUND:
        cases += [Case("fp32", ("precision",)), Case("fp32", ("samples", "precision"))]
    return list(dict.fromkeys(cases))


def in_every_case(stems):
    return pytest.mark.parametrize(
        ("stem", "case"), [(stem, case) for stem in stems for case in cases_of(stem)], ids=str
    )


def made_once(name, make):
    """A folder of the cache, which `make` fills unless it has done so before."""
    (folder := cache_folder() / "trained-networks" / name).mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "done").exists():
            make(folder)
            (folder / "done").touch()
    return folder


def source_of(stem):
    def export(folder):
        if not all(map(importlib.util.find_spec, ("torch", "transformers", "timm", "skimage"))):
            pytest.skip("exporting needs the `gpu-tests` extra")
        # People reading a novel and naming playing cards.
        speech = sorted(debian_package("pocketsphinx-testdata").rglob("data/*/*.wav")) if "whisper" in stem else []
        environment = {**os.environ, "OMP_NUM_THREADS": "2", "CUDA_VISIBLE_DEVICES": ""}
        command = [sys.executable, "-m", "tests.support.trained_networks", folder, stem, *speech]
        output_of(*command, cwd=PROJECT, env=environment)

    return made_once(stem, export) / "model.onnx"


def plan_of(stem, tensorrt):
    def shapes(row):
        rows = [(length,) for length in LENGTHS] if row == (-1,) else [row] * 3
        return ShapeRange(*((size, *row) for size, row in zip((1, LIMIT // 2, LIMIT), rows, strict=True)))

    def build(folder):
        profile = {name: shapes(row) for name, row in TENSORS[stem.split(".")[0]][0].items()}
        options = BuildOptions(profile, strongly_typed=True)
        call_isolated(build_plan, source_of(stem), options, folder / "model.plan", seconds=900)

    return made_once(f"{stem}, {tensorrt.version}, {tensorrt.gpu}", build) / "model.plan"


def deploy(repository, stem, plan, reference):
    name = stem.split(".")[0]
    (version := repository / stem / "1").mkdir(parents=True)
    lines = [f'platform: "tensorrt_plan" max_batch_size: {LIMIT} dynamic_batching {{}}']
    lines.append("instance_group [{ kind: KIND_CPU count: 1 }]")
    for side, tensors in zip(("input", "output"), TENSORS[name], strict=True):
        kind = "INT64" if "input_ids" in tensors else "FP32"
        lines += [f'{side} [{{ name: "{key}" data_type: TYPE_{kind} dims: {[*row]} }}]' for key, row in tensors.items()]
    (version.parent / "config.pbtxt").write_text("\n".join(lines))
    shutil.copy2(plan, version / "model.plan")
    if reference:
        shutil.copy2(source_of(f"{name}.{reference}"), version / "model.onnx")


class SpecialisingTriton(LocalTriton):
    """Its backend compiles the kernels for a shape at the first request, where it would do so in the background."""

    def command(self):
        command = super().command()
        with (self.scratch / "backends/tensorrt/model.py").open("a") as backend:
            backend.write(
                "import functools\nfrom validator.runners.tensorrt import TensorRTRunner as Runner\n"
                "Runner.__init__ = functools.partialmethod(Runner.__init__, specialise=True)\n"
            )
        return command


def serving(stem, repository, scratch):
    kind = SpecialisingTriton if stem in SPECIALISED else LocalTriton
    return kind(repository, scratch, "none", [NO_AUTO_COMPLETE, *LOCAL_TRITON_ARGUMENTS])


def check(triton, stem, folder, case, is_first=True):
    """The verdict, the safe batch size, and whether a reference ran."""
    known = {"samples": str(source_of(stem).with_name("samples.npz")), "precision": stem.split(".")[1]}
    config, report = folder / f"{case}.yaml", folder / f"{case}.json"
    config.write_text(json.dumps({"models": {stem: {key: known[key] for key in case.settings}}}))
    flags = ["--repository", folder / case.reference] if case.reference else []
    flags += ["--config", config] if case.settings else []
    start = time.monotonic()
    run = run_cli("check", "--triton", triton.address, *flags, "--json", report, timeout=900)
    seconds = time.monotonic() - start
    assert report.exists(), run.stderr + triton.log()[-3000:]
    (result,) = json.loads(report.read_text())["models"]
    verdict, safe = result["verdict"], result["safe_batch_size"]
    print(f"{stem}, {case}, {seconds:.1f} s: {verdict}, safe {safe}: {result['reason']}\n", end="", flush=True)
    if is_first and (stem, verdict) == (SLIPPING, "suspect") and "NaN" in result["summary"]:
        return check(triton, stem, folder, case, is_first=False)
    return verdict, safe, bool(result["reference"])


def judge(stem, cases, folder, tensorrt):
    plan = plan_of(stem, tensorrt)
    for reference in {None, *(case.reference for case in cases)}:
        deploy(folder / (reference or "served"), stem, plan, reference)
    with serving(stem, folder / "served", folder / "triton") as triton:
        return {case: check(triton, stem, folder, case) for case in cases}


@pytest.fixture(scope="module")
def verdicts(request, tmp_path_factory, tensorrt):
    """A future for each selected engine. They are judged side by side, each behind a Triton of its own."""
    selected = {}
    for item in request.session.items:
        if item.module is request.module and "verdicts" in item.fixturenames:
            selected.setdefault(item.callspec.params["stem"], []).append(item.callspec.params["case"])
    threads = ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) * 3 // 4))
    yield {
        stem: threads.submit(judge, stem, cases, tmp_path_factory.mktemp(stem), tensorrt)
        for stem, cases in selected.items()
    }
    threads.shutdown(cancel_futures=True)


@in_every_case(FAULTY)
def test_a_miscompile_is_found_whatever_check_is_told(stem, case, faulty_compiler, verdicts):
    assert verdicts[stem].result()[case] == (*FAULTY[stem], bool(case.reference))


@in_every_case(SOUND)
def test_a_sound_engine_is_healthy_whatever_check_is_told(stem, case, verdicts):
    assert verdicts[stem].result()[case] == ("healthy", LIMIT, bool(case.reference))


@pytest.mark.parametrize("stem", ["detr.fp32", "reranker.fp32"])
def test_repair_gives_an_engine_that_check_passes_behind_triton(stem, faulty_compiler, tmp_path):
    shapes = [f"--shape={name}:{length}" for name in TOKENS for length in (128, 8, 512)] * ("reranker" in stem)
    flags = ["--name", stem, "--max-batch-size", LIMIT, *shapes, "--output", tmp_path / "out", "--time-limit", 330]
    repair = run_cli("repair", source_of(stem), *flags, timeout=400)
    print(repair.stderr, repair.stdout)
    assert repair.returncode == 0
    assert json.loads((tmp_path / "out/result.json").read_text())["status"] == "repaired"
    with serving(stem, models := tmp_path / "out/models", tmp_path / "triton") as triton:
        served = run_cli("check", "--triton", triton.address, "--repository", models, "--require-reference")
    print(served.stdout)
    assert served.returncode == 0
