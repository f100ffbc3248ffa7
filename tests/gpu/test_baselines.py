"""Baselines from real fp32 engines, against their rebuilds. No ONNX file is in sight. `-s` shows every figure."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.support import real_engines
from tests.support.product import NO_AUTO_COMPLETE, run_cli, wait_until
from tests.support.sidecar import EAGER
from tests.support.trained_engines import LIMIT, PRECISIONS, deploy, plan_of
from validator.check.options import CheckOptions
from validator.check.server import check_model
from validator.core.npz import to_npz
from validator.core.settings import Settings
from validator.demo.examples import LOCAL_TRITON_ARGUMENTS
from validator.demo.local_triton import LocalTriton
from validator.inputs.baseline import FORMAT, read_baseline
from validator.inputs.remembered import Recall
from validator.triton.served import discover
from validator.triton.server import TritonServer

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1800)]
LIMITS = {"resnet18": LIMIT, "minilm": LIMIT, "whisper": LIMIT, "detr": 4, "t5": 4, "reranker": 1}
"""The last three are miscompiled in larger batches, in every precision."""


def serving(repository):
    scratch = repository.with_name(f"{repository.name}-triton")
    return LocalTriton(repository, scratch, "none", [NO_AUTO_COMPLETE, *LOCAL_TRITON_ARGUMENTS])


def built(folder, name, precision, tensorrt):
    deploy(folder / precision, name, plan_of(f"{name}.{precision}", tensorrt), limit=LIMITS.get(name, LIMIT))
    return folder / precision


def checked(triton, baseline):
    run = run_cli("check", "--triton", triton.address, "--baseline", baseline, "--json", "-", timeout=900)
    print(run.stderr, flush=True)
    (result,) = json.loads(run.stdout)["models"]
    return result


def recorded(triton, baseline):
    run = run_cli("record", "--triton", triton.address, "--output", baseline, timeout=900)
    print(run.stdout, run.stderr, flush=True)
    return run.returncode


def recalled(triton, recall):
    """As `serve` checks an engine, given what it remembers."""
    with TritonServer(settings := Settings(triton=triton.address)) as server:
        (model,) = discover(server, settings).targets
        result = check_model(server, settings, model, CheckOptions(recall=recall, seconds=0))
    print(
        f"{triton.repository}: {result.previous!r} {result.checks[-1]}\n{result.verdict}: {result.reason}", flush=True
    )
    return result


def rebuild(folder, name, tensorrt):
    """For each precision, the results against the fp32 engine's baseline, and against its remembered answers."""
    with ThreadPoolExecutor() as threads:
        repositories = list(threads.map(lambda precision: built(folder, name, precision, tensorrt), PRECISIONS))
    seen, kept = {}, []
    for repository in repositories:
        with serving(repository) as triton:
            if is_first := not seen:
                assert recorded(triton, folder / "baseline") == 0
                recalled(triton, Recall(None, False, keep=kept.append))
            seen[repository.name] = checked(triton, folder / "baseline"), recalled(triton, Recall(kept[0], is_first))
    return seen


@pytest.fixture(scope="module")
def rebuilds(request, tmp_path_factory, tensorrt):
    names = {each.callspec.params["name"] for each in request.session.items if "rebuilds" in each.fixturenames}
    with ThreadPoolExecutor(len(names)) as threads:
        yield {name: threads.submit(rebuild, tmp_path_factory.mktemp(name), name, tensorrt) for name in names}


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", LIMITS)
def test_a_sound_rebuild_passes_with_no_settings(name, precision, rebuilds):
    result, _ = rebuilds[name].result()[precision]
    assert (result["verdict"], result["against_baseline"]) == ("healthy", "same"), result["reason"]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", LIMITS)
def test_a_sound_rebuild_gives_the_remembered_answers(name, precision, rebuilds):
    _, result = rebuilds[name].result()[precision]
    assert (result.previous.answers if result.previous else result.checks[-1].result) == (
        "passed" if precision == "fp32" else "same"
    )


def test_an_unstable_engine_is_refused(faulty_compiler, tensorrt, tmp_path):
    with serving(built(tmp_path, "resnet50", "fp32", tensorrt)) as triton:
        wait_until(lambda: run_cli("check", "--triton", triton.address).returncode == 1)  # Cold, it may be steady.
        assert recorded(triton, tmp_path / "baseline") == 1
    assert not list(tmp_path.glob("baseline/**/*.npz"))


def test_the_miscompiled_fp16_attention_fails_against_its_fp32_baseline(faulty_compiler, exported, tmp_path):
    for precision in ("fp32", "fp16"):
        real_engines.deploy(tmp_path / precision, exported(f"window_attention.{precision}"))
        folder = (tmp_path / precision / f"window_attention.{precision}").rename(tmp_path / precision / "m")
        (folder / "1/model.onnx").unlink()
    with serving(tmp_path / "fp32") as triton:
        assert recorded(triton, tmp_path / "baseline") == 0
    with serving(tmp_path / "fp16") as triton:
        result = checked(triton, tmp_path / "baseline")
    assert (result["verdict"], result["against_baseline"]) == ("wrong", "changed")
    assert 0.2 < result["baseline_divergence"] < 0.3


def test_an_error_of_five_percent_in_an_fp16_resnet_is_caught(tensorrt, tmp_path):
    """The error is simulated, by scaling the recorded answers."""
    with serving(built(tmp_path, "resnet18", "fp32", tensorrt)) as triton:
        assert recorded(triton, tmp_path / "baseline") == 0
    true, verdicts = read_baseline(path := tmp_path / "baseline/resnet18/1/baseline.npz"), {}
    with serving(built(tmp_path, "resnet18", "fp16", tensorrt)) as triton:
        for percent in range(1, 7):
            (case,) = true.cases
            rows = (replace(row, outputs={"logits": row.outputs["logits"] / (1 + percent / 100)}) for row in case.rows)
            path.write_bytes(to_npz(replace(true, cases=(replace(case, rows=tuple(rows)),)), FORMAT))
            verdicts[percent] = checked(triton, tmp_path / "baseline")["verdict"]
    print(verdicts)
    assert (verdicts[1], verdicts[5]) == ("healthy", "wrong")


def test_a_miscompiled_successor_is_rolled_back(faulty_compiler, tensorrt, tmp_path, start_triton, start_serve):
    """The two networks have the same tensors."""
    staged = built(tmp_path / "staged", "resnet50", "fp32", tensorrt) / "resnet50/1"
    folder = built(tmp_path, "resnet18", "fp32", tensorrt) / "resnet18"
    triton = start_triton("poll", *LOCAL_TRITON_ARGUMENTS, repository=folder.parent)
    actions = {"on_wrong": "rollback", "on_batch_divergent": "rollback"}
    serve = start_serve(triton.address, "--repository", folder.parent, **EAGER, defaults=actions)
    serve.wait_for_verdict("resnet18", "healthy")
    staged.rename(folder / "2")
    wait_until(lambda: serve.metric("contained", model="resnet18", version="2"), 240)
    assert serve.wait_for_verdict("resnet18", "healthy")["checks"][-1]["result"] == "passed"
    assert (folder / "1/triton-validator-rolled-back-2").is_dir()
    print(serve.log())
