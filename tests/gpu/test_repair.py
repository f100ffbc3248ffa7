"""`repair` and `locate` on real miscompiles."""

import json
import subprocess
import sys

import numpy as np
import pytest
import tritonclient.grpc
from tritonclient.utils import triton_to_np_dtype

from tests.support.product import run_cli
from validator.check.arithmetic.distance import row_error
from validator.demo.examples import LOCAL_TRITON_ARGUMENTS
from validator.demo.standin import cpu_session
from validator.runners.tensorrt import TensorRTRunner

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("faulty_compiler"), pytest.mark.timeout(900)]


def run(command, source, output):
    finished = run_cli(command, source, "--max-batch-size", 8, "--output", output, "--json", "-", timeout=600)
    print(finished.stderr)
    report = json.loads(finished.stdout)
    print(f"{command} {source.stem}: {len(report['attempts'])} builds in {report['seconds']} s")
    assert finished.returncode == 0
    return report


def rebuilt(output):
    command = [sys.executable, "-m", "validator.engines.recipe", output / "recipe.json", output / "rebuilt.plan"]
    subprocess.run(command, check=True, timeout=300)
    return TensorRTRunner((output / "rebuilt.plan").read_bytes(), specialise=True)


def worst_row(actual, expected):
    return max(row_error(*rows).whole for rows in zip(actual, expected, strict=True))


@pytest.mark.parametrize("stem", ["encoder_block.fp32", "window_attention.fp16", "segformer.fp32"])
def test_repair_gives_an_engine_that_check_passes_behind_triton(stem, exported, tmp_path, start_triton):
    source, output = exported(stem), tmp_path / "out"
    report = run("repair", source, output)

    assert report["status"] == "repaired"
    assert report["seconds"] < 300
    triton = start_triton("none", *LOCAL_TRITON_ARGUMENTS, repository=output / "models", auto_complete=True)
    check = run_cli("check", "--triton", triton.address, "--repository", output / "models", "--require-reference")
    print(check.stdout)
    assert check.returncode == 0
    with tritonclient.grpc.InferenceServerClient(triton.address) as client:
        declared = client.get_model_metadata(stem).inputs[0]
        x = np.random.default_rng(0).standard_normal((8, *declared.shape[1:]))
        x = x.astype(triton_to_np_dtype(declared.datatype))
        request = tritonclient.grpc.InferInput("x", list(x.shape), declared.datatype)
        request.set_data_from_numpy(x)
        reply = client.infer(stem, [request], client_timeout=60)
    right = cpu_session(str(source)).run(None, {"x": x})[0]
    assert [entry.name for entry in reply.get_response().outputs] == ["y"]
    assert worst_row(reply.as_numpy("y"), right) < 0.002
    assert worst_row(rebuilt(output).infer({"x": x}).outputs["y"], right) < 0.002
    if stem.startswith("segformer"):
        speed = report["rows_per_second"]
        assert speed["repaired"] >= 0.9 * speed["faulty"]
        if speed["faulty"] < 2.5 * speed["capped"]:
            pytest.xfail(f"on this host even the faulty engine is under 2.5 times the capped one: {speed}")
        assert speed["repaired"] >= 2.5 * speed["capped"]


def test_only_a_separate_profile_heals_the_perceptron(exported, tmp_path):
    report = run("repair", exported("perceptron.fp16"), tmp_path / "out")
    assert (report["status"], report["change"]) == ("repaired", "a separate profile for batch 2 to 8")
    assert report["seconds"] < 300


def test_repair_leaves_a_healthy_network_alone(exported, tmp_path):
    assert run("repair", exported("window_attention.fp32"), tmp_path / "out")["status"] == "healthy"
    assert not (tmp_path / "out").exists()


def test_locate_cuts_segformer_to_under_a_quarter_that_still_fails(exported, tmp_path):
    output = tmp_path / "out"
    report = run("locate", exported("segformer.fp32"), output)

    assert report["nodes"] < report["total_nodes"] / 4
    inputs = dict(np.load(output / "inputs.npz"))
    (actual,) = rebuilt(output).infer(inputs).outputs.values()
    assert worst_row(actual, cpu_session(str(output / "smallest.onnx")).run(None, inputs)[0]) > 0.05
