"""The builder and runner on the installed TensorRT, and `lint` and `canary` on its plans."""

import json
import shlex

import numpy as np
import onnx
import pytest

from tests.support.product import run_cli
from validator.check.arithmetic.distance import row_error
from validator.core.errors import InferenceError
from validator.demo.examples import LOCAL_TRITON_ARGUMENTS, build_examples, example_configs, example_options, main
from validator.demo.local_triton import triton_environment, triton_home, write_backends
from validator.demo.networks import NETWORKS
from validator.demo.standin import cpu_session
from validator.demo.toy_model import compile_graph
from validator.engines.facts import BuildFailed, BuildOptions, PlanUnreadable, ShapeRange
from validator.engines.inspection import describe_plan
from validator.engines.library import build_plan
from validator.runners.tensorrt import TensorRTRunner

pytestmark = pytest.mark.gpu


def runner_for(folder, text, **profile):
    (folder / "model.onnx").write_bytes(compile_graph(text))
    build_plan(folder / "model.onnx", BuildOptions(profile), folder / "model.plan", folder / "timing.cache")
    return TensorRTRunner((folder / "model.plan").read_bytes())


def test_an_engine_takes_every_shape_of_its_profile_and_refuses_others(tmp_path):
    shapes = ShapeRange((1, 2), (2, 5), (4, 9))
    text = """g (float16[b, n] x, int64[b, n] k) => (float16[b, n] y, int64[b, n] twice) {
        y = Neg(x)
        twice = Add(k, k) }"""
    runner = runner_for(tmp_path, text, x=shapes, k=shapes)
    for shape in ((2, 5), (4, 9), (1, 2)):
        k = np.arange(np.prod(shape)).reshape(shape)
        outputs = runner.infer({"x": np.asfortranarray(k, np.float16), "k": k}).outputs
        np.testing.assert_array_equal(outputs["y"], -k)
        np.testing.assert_array_equal(outputs["twice"], 2 * k)
    with pytest.raises(InferenceError, match="dimension 0 to be between 1 and 4 but received 5"):
        runner.infer({"x": np.zeros((5, 2), np.float16), "k": np.zeros((5, 2), np.int64)})
    assert describe_plan(tmp_path / "model.plan").profiles == ({"x": shapes, "k": shapes},)


def test_each_batch_runs_in_the_profile_that_takes_it(tmp_path):
    (tmp_path / "model.onnx").write_bytes(compile_graph("g (float[b, 3] x) => (float[b, 3] y) { y = Neg(x) }"))
    options = BuildOptions({"x": ShapeRange((1, 3), (4, 3), (8, 3))}, batch_ranges=((1, 5), (6, 6), (7, 8)))
    build_plan(tmp_path / "model.onnx", options, tmp_path / "model.plan")
    plan, x = (tmp_path / "model.plan").read_bytes(), np.arange(24, dtype=np.float32).reshape(8, 3)
    runner = TensorRTRunner(plan, profiles=None)
    for size in (8, 1, 6, 5, 7):
        np.testing.assert_array_equal(runner.infer({"x": x[:size]}).outputs["y"], -x[:size])
    with pytest.raises(InferenceError, match="between 1 and 5 but received 6"):
        TensorRTRunner(plan).infer({"x": x[:6]})


def test_an_engine_of_fixed_shape_needs_no_profile(tmp_path):
    runner = runner_for(tmp_path, "g (float[2, 3] x) => (float[2, 3] y) { y = Neg(x) }")
    np.testing.assert_array_equal(runner.infer({"x": np.ones((2, 3), np.float32)}).outputs["y"], -np.ones((2, 3)))


def test_an_output_whose_size_depends_on_the_data(tmp_path, tensorrt):
    if tensorrt.is_rtx:
        pytest.skip("TensorRT-RTX has no NonZero")
    runner = runner_for(tmp_path, "g (float[2, 3] x) => (int64[2, n] y) { y = NonZero(x) }")
    for x in (np.eye(2, 3, dtype=np.float32), np.ones((2, 3), np.float32)):
        np.testing.assert_array_equal(runner.infer({"x": x}).outputs["y"], np.nonzero(x))


def test_a_bad_graph_and_a_bad_plan_give_tensorrts_reasons(tmp_path):
    with pytest.raises(BuildFailed, match="Mystery"):
        runner_for(tmp_path, "g (float[2] x) => (float[2] y) { y = Mystery(x) }")
    (tmp_path / "model.plan").write_bytes(b"not a plan" * 100)
    with pytest.raises(PlanUnreadable):
        describe_plan(tmp_path / "model.plan")


def test_lint_reads_the_example_plans_against_their_configs(repository):
    def codes():
        return [found["code"] for found in json.loads(run_cli("lint", repository, "--json", "-").stdout)["findings"]]

    assert main([str(repository)]) == 0
    assert not [code for code in codes() if "plan" in code]
    assert onnx.load(repository / "drill_shadow/1/model.onnx").graph.name == "drill"
    (repository / "drill/config.pbtxt").write_text(example_configs("drill")["drill"].replace(": 8", ": 16"))
    lint = run_cli("lint", repository)
    assert lint.returncode == 1
    assert "the largest batch is 8" in " ".join(lint.stdout.split())


@pytest.mark.usefixtures("faulty_compiler")
@pytest.mark.parametrize(("network", "right_when_specialised"), [("window_attention", True), ("perceptron", False)])
def test_in_fp32_only_window_attention_is_right_with_both_sets_of_kernels(network, right_when_specialised, tmp_path):
    model = NETWORKS[network]("fp32")
    onnx.save(model, tmp_path / "model.onnx")
    options = example_options(model)
    build_plan(tmp_path / "model.onnx", options, tmp_path / "model.plan")
    x = np.random.default_rng(0).standard_normal(options.profile["x"].max, np.float32)
    right = cpu_session(model.SerializeToString()).run(None, {"x": x})[0]
    for specialise in (False, True):
        runner = TensorRTRunner((tmp_path / "model.plan").read_bytes(), specialise)
        worst = max(row_error(runner.infer({"x": x[:size]}).outputs["y"], right[:size]).whole for size in range(1, 9))
        print(f"{network} fp32, specialise={specialise}: off by {worst:.2g}")
        assert (worst < 0.01) == (right_when_specialised or not specialise)


@pytest.mark.usefixtures("faulty_compiler")
def test_canary_with_a_server_command_fails_the_miscompiled_examples_and_passes_the_other(repository, tmp_path):
    build_examples(repository, local=True)
    home = triton_home()
    server = [str(home / "bin/tritonserver"), f"--backend-directory={write_backends(tmp_path / 'backends')}"]
    flags = ["--server-command", shlex.join([*server, *LOCAL_TRITON_ARGUMENTS]), "--json", "-"]
    flags += [f"--env={name}={triton_environment(home)[name]}" for name in ("LD_LIBRARY_PATH", "PATH")]

    canary = run_cli("canary", repository, *flags)

    assert canary.returncode == 1, canary.stderr
    results = json.loads(canary.stdout)["models"]
    print(*(f"canary {result['name']}: {result['verdict']}: {result['reason']}" for result in results), sep="\n")
    assert {result["name"]: result["verdict"] for result in results} == {
        "encoder_block": "batch_divergent",
        "window_attention_fp32": "healthy",
        "window_attention": "wrong",
    }
    assert run_cli("canary", repository, *flags, "--model", "window_attention_fp32").returncode == 0
