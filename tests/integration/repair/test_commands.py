"""`repair` and `locate` from the command line, with a simulated compiler and the real Triton."""

import json
import os
import signal

import numpy as np
import onnx
import pytest
import tritonclient.grpc

from tests.support.product import client_infer, run_cli, wait_until
from tests.support.repair_commands import finish, network, run, start
from tests.support.simulated_compiler import Bug, Engine, build
from validator.demo.standin import StandIn, cpu_session
from validator.demo.toy_model import toy_config, write_model
from validator.engines.inspection import why_no_tensorrt
from validator.engines.recipe import read_recipe
from validator.repository.config import read_config

SMALL_FAULTS = {
    "scores near -8 that move by 0.05, as a reranker's": (
        "k = Constant<value_float = 0.4>()\n o = Constant<value_float = -8.0>()\n"
        "a = Tanh(x)\n b = Mul(a, k)\n c = Add(b, o)\n y = Neg(c)",
        Bug(pair=("Mul", "Add"), factor=0.994),
        "batch_divergent",
    ),
    "4% at every size, which only simulated rounding shows": (
        "b = Tanh(x)\n c = MatMul(b, w)\n y = Neg(c)",
        Bug(from_size=1, factor=1.04),
        "wrong",
    ),
}


@pytest.fixture
def source(tmp_path):
    (tmp_path / "net.onnx").write_bytes(network())
    return tmp_path / "net.onnx"


@pytest.mark.slow
def test_a_repaired_model_looks_unchanged_to_clients_and_passes_check(repository, tmp_path, start_triton):
    config = toy_config(max_batch_size=1, extra="dynamic_batching { max_queue_delay_microseconds: 70 }")
    folder = write_model(repository, "scorer", StandIn(), config.replace('"y"', '"y" label_filename: "l.txt"'), 3)
    (folder / "l.txt").write_text("cat\n")
    onnx.save(onnx.load_from_string(network()), folder / "3/model.onnx", save_as_external_data=True, location="w.bin")
    before = {path: path.read_bytes() for path in repository.rglob("*") if path.is_file()}
    output = tmp_path / "out"

    code, report, stderr = run(
        Bug(crash_on="MatMul"), "repair", folder / "3/model.onnx", output, "--shape=x:64", "--jobs=2"
    )

    assert (code, report["status"], report["as_built"]["verdict"]) == (0, "repaired", "batch_divergent")
    assert (report["marked_tensors"], report["models"]) == (["b"], ["scorer", "scorer_plan"])
    assert report["verification"]["sizes_confirmed"] == list(range(1, 9))
    assert report["verification"]["seed"] != report["as_built"]["seed"]
    assert report["rows_per_second"] == pytest.approx({"faulty": 7921, "capped": 990, "repaired": 7843}, abs=1)
    assert "Simulated compiler 1 on the CPU" in stderr
    assert "crashed (Segmentation fault" in stderr
    assert before == {path: path.read_bytes() for path in repository.rglob("*") if path.is_file()}
    assert read_config(output / "models/scorer_plan/config.pbtxt").dynamic_batching.max_queue_delay_microseconds == 70

    triton = start_triton(repository=output / "models")
    x = np.random.default_rng(1).standard_normal((8, 64), np.float32)
    right = cpu_session(network()).run(None, {"x": x})[0]
    with tritonclient.grpc.InferenceServerClient(triton.address) as client:
        assert [entry.name for entry in client.get_model_metadata("scorer", "3").outputs] == ["y"]
        np.testing.assert_allclose(client_infer(client, "scorer", x), right, atol=1e-5)
    check = run_cli("check", "--triton", triton.address, "--repository", output / "models", "--require-reference")
    assert check.returncode == 0, check.stdout
    assert run_cli("lint", output / "models").returncode == 0

    build(Bug(), *read_recipe(output / "recipe.json"), tmp_path / "rebuilt.plan", None)
    rebuilt = Engine((tmp_path / "rebuilt.plan").read_bytes())
    np.testing.assert_allclose(rebuilt.infer({"x": x}).outputs["y"], right, atol=1e-5)


@pytest.mark.slow
def test_a_fault_at_one_size_is_looked_for_there_first_and_gets_a_profile_of_its_own(source, tmp_path, start_triton):
    log, output = tmp_path / "sizes", tmp_path / "out"
    bug = Bug(from_size=6, up_to_size=6, profile_helps=True, sizes_file=str(log))

    code, report, stderr = run(bug, "repair", source, output)

    assert (code, report["as_built"]["safe_batch_size"]) == (0, 5)
    assert [(attempt["change"], attempt["outcome"]) for attempt in report["attempts"][1:]] == [
        ("optimise for batch 6", "batch_divergent"),
        ("a separate profile for batch 6", "healthy"),
    ]
    assert "optimise for batch 6: batch_divergent, off by 200%" in stderr
    as_built, faulty, right, *_ = (set(map(int, line.split())) for line in log.read_text().splitlines()[1:])
    assert (faulty, as_built, right) == ({1, 6}, set(range(1, 9)), set(range(1, 9)))
    assert read_recipe(output / "recipe.json")[1].batch_ranges == ((1, 5), (6, 6), (7, 8))
    assert read_config(output / "models/net/config.pbtxt").instance_group[0].profile == ["0", "1", "2"]
    triton = start_triton(repository=output / "models")
    check = run_cli("check", "--triton", triton.address, "--repository", output / "models", "--json", "-")
    (served,) = json.loads(check.stdout)["models"]
    assert (served["verdict"], served["sizes_confirmed"], served["unchecked"]) == ("healthy", list(range(1, 9)), [])


@pytest.mark.slow
@pytest.mark.parametrize(("command", "key", "found"), [("repair", "marked_tensors", ["b"]), ("locate", "tensor", "c")])
@pytest.mark.parametrize(("body", "bug", "verdict"), SMALL_FAULTS.values(), ids=SMALL_FAULTS)
def test_a_fault_far_below_the_fixed_limits_is_worked_on(command, key, found, body, bug, verdict, tmp_path):
    (tmp_path / "net.onnx").write_bytes(network(body))
    code, report, _ = run(bug, command, tmp_path / "net.onnx", tmp_path / "out", "--precision=fp16", "--jobs=2")
    assert (code, report["as_built"]["verdict"], report[key]) == (0, verdict, found)


@pytest.mark.slow
def test_predictions_are_counted_on_the_models_outputs_and_never_on_inner_tensors(source, tmp_path):
    np.savez(tmp_path / "x.npz", x=np.random.default_rng(0).standard_normal((12, 64), np.float32))
    (config := tmp_path / "settings.yaml").write_text(f"defaults: {{samples: {tmp_path / 'x.npz'}, min_agreement: 1}}")

    _, repaired, _ = run(Bug(), "repair", source, tmp_path / "repaired", "--config", config, "--jobs=2")
    _, located, _ = run(Bug(), "locate", source, tmp_path / "located", "--config", config, "--jobs=2")

    assert (repaired["status"], located["tensor"]) == ("repaired", "c")
    assert (repaired["as_built"]["agreement"]["of"], repaired["verification"]["agreement"]) == (12, None)
    assert " of 12 " in repaired["as_built"]["reason"]
    assert " of 12 " not in (tmp_path / "located/bug-report.md").read_text()


@pytest.mark.slow
def test_narrowing_does_not_let_a_faint_fault_back_in(tmp_path):
    (tmp_path / "net.onnx").write_bytes(network("a = Tanh(x)\n b = MatMul(a, w)\n c = Tanh(b)\n y = MatMul(c, w)"))
    code, report, _ = run(Bug(faint_at="c"), "repair", tmp_path / "net.onnx", tmp_path / "out")
    assert {attempt["change"]: attempt["outcome"] for attempt in report["attempts"]}["output a"] == "healthy"
    assert (code, report["marked_tensors"]) == (0, ["a", "c"])


@pytest.mark.slow
def test_a_crash_costs_one_attempt_and_fp32_is_the_last_resort(tmp_path):
    (tmp_path / "half.onnx").write_bytes(network("b = Tanh(x)\n y = MatMul(b, w)", "float16"))
    bug = Bug(from_size=1, only_fp16=True, crash_on="Tanh")

    code, report, _ = run(bug, "repair", tmp_path / "half.onnx", tmp_path / "out", "--jobs", 2)

    assert (code, report["as_built"]["verdict"], report["change"]) == (0, "wrong", "compute in fp32")
    assert "crashed (Segmentation fault" in report["attempts"][1]["outcome"]
    assert (report["models"], report["extra_outputs"], report["rows_per_second"]["capped"]) == (["half"], [], None)
    assert "TYPE_FP32" not in (tmp_path / "out/models/half/config.pbtxt").read_text()


@pytest.mark.slow
def test_when_nothing_heals_it_says_so_and_exits_1(tmp_path):
    (tmp_path / "net.onnx").write_bytes(network("b = Tanh(x)\n y = MatMul(b, w)"))
    bug = Bug(from_size=1, outputs_help=False)
    code, report, stderr = run(bug, "repair", tmp_path / "net.onnx", tmp_path / "out", "--jobs", 2)
    assert (code, report["status"]) == (1, "unrepaired")
    assert "The fault stands" in stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("command", ["repair", pytest.param("locate", marks=pytest.mark.slow)])
def test_a_healthy_model_is_left_alone(command, source, tmp_path):
    code, report, stderr = run(Bug(pair=("Conv", "Relu")), command, source, tmp_path / "out", "--precision", "fp16")
    assert (code, report["status"], len(report["attempts"])) == (0, "healthy", 1)
    assert "This engine is not fp16" in stderr
    assert not (tmp_path / "out").exists()


def test_a_graph_that_mixes_its_rows_is_not_blamed_on_the_compiler(tmp_path):
    (tmp_path / "net.onnx").write_bytes(network("a = Softmax<axis = 0>(x)\n y = Mul(a, x)"))
    code, report, _ = run(Bug(), "locate", tmp_path / "net.onnx", tmp_path / "out")
    assert (code, report["status"]) == (1, "graph_at_fault")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_locate_writes_a_graph_that_still_fails_on_its_inputs(source, tmp_path):
    output = tmp_path / "out"
    code, report, _ = run(Bug(only_specialised=True), "locate", source, output)

    assert (code, report["tensor"], report["prefix_nodes"], report["total_nodes"]) == (0, "c", 3, 4)
    assert (report["start"], report["nodes"]) == ("a", 2)
    inputs = dict(np.load(output / "inputs.npz"))
    build(Bug(), *read_recipe(output / "recipe.json"), tmp_path / "cut.plan", None)
    wrong = Engine((tmp_path / "cut.plan").read_bytes()).infer(inputs).outputs["c"]
    np.testing.assert_allclose(wrong, -cpu_session(str(output / "smallest.onnx")).run(None, inputs)[0], atol=1e-5)
    text = (output / "bug-report.md").read_text()
    assert "c = MatMul(b, w)" in text
    assert "--maxShapes=a:8x64" in text
    assert "specialised kernels" in text
    assert "polygraphy run" not in text  # Its one request would get the kernels that are right.
    assert str(tmp_path) not in text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("signals", "expected"),
    [
        ([signal.SIGINT], (0, "repaired")),
        ([signal.SIGINT, signal.SIGTERM], (3, "unverified")),
    ],
)
def test_ctrl_c_ends_a_hung_build_and_keeps_the_best_engine_so_far(signals, expected, source, tmp_path):
    hung = tmp_path / "hung"
    process = start(Bug(hang_on="MatMul", hang_file=str(hung)), "repair", source, tmp_path / "out", "--jobs", 2)
    next(line for line in process.stderr if "output b: healthy" in line)
    compiler = int(wait_until(lambda: hung.exists() and hung.read_text()))
    for number in signals:
        process.send_signal(number)

    code, report, _ = finish(process)

    assert (code, report["status"], report["stopped"]) == (*expected, "interrupted")
    assert (tmp_path / "out/models/net_plan/1/model.plan").exists()
    with pytest.raises(ProcessLookupError):
        os.kill(compiler, 0)


@pytest.mark.slow
def test_an_interrupted_locate_still_writes_the_whole_graph(source, tmp_path):
    hung = tmp_path / "hung"
    process = start(Bug(hang_on="Tanh", hang_file=str(hung)), "locate", source, tmp_path / "out")
    wait_until(hung.exists)
    process.terminate()
    code, report, _ = finish(process)
    assert (code, report["status"], report["nodes"]) == (1, "unlocated", 4)
    assert len(onnx.load(tmp_path / "out/smallest.onnx").graph.node) == 4


def test_a_time_limit_that_allows_no_build_decides_nothing(source, tmp_path):
    code, report, _ = run(Bug(), "repair", source, tmp_path / "out", "--time-limit", 0.001)
    assert (code, report["status"], report["stopped"]) == (3, "undecided", "time limit")


@pytest.mark.parametrize("command", ["repair", "locate"])
def test_without_tensorrt_it_says_what_to_install(command, source, tmp_path):
    if why_no_tensorrt() is None:
        pytest.skip("this machine has a GPU and TensorRT")
    result = run_cli(command, source, "--max-batch-size", 8, "--output", tmp_path / "out")
    assert result.returncode == 3
    assert "install" in result.stderr
    assert "Traceback" not in result.stderr


def test_the_output_folder_may_neither_hold_files_nor_lie_in_the_repository(repository, tmp_path):
    source = write_model(repository, "scorer", StandIn(network())) / "1/model.onnx"
    for output, reason in ((tmp_path, "is not empty"), (repository / "fixed", "Triton would take")):
        result = run_cli("repair", source, "--max-batch-size", 8, "--output", output)
        assert result.returncode == 2
        assert reason in result.stderr
