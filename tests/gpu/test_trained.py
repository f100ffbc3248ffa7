"""Trained networks, built by TensorRT and served by the real Triton. `-s` shows every verdict."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple
from unittest.mock import ANY

import pytest

from tests.support.product import NO_AUTO_COMPLETE, run_cli
from tests.support.trained_engines import LIMIT, PRECISIONS, TOKENS, deploy, plan_of, source_of
from validator.demo.examples import LOCAL_TRITON_ARGUMENTS
from validator.demo.local_triton import LocalTriton

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1800)]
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
