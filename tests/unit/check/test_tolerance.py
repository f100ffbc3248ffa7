"""Limits from simulated rounding, with the real ONNX Runtime child as the reference. The engines are simulated."""

from contextlib import closing

import numpy as np
import onnx
import pytest

from tests.support import graphs
from tests.support.in_process import TOY, served_signature
from validator.check.engine import check_engine
from validator.core.settings import Settings
from validator.core.tensors import BFLOAT16
from validator.demo.standin import Fault, StandIn, StandInRunner, cpu_session
from validator.demo.toy_model import compile_graph
from validator.runners.base import Reply
from validator.runners.cached import AnswerCache, CachedReference
from validator.runners.onnx_worker import rounding_to_bf16

SENSITIVE = compile_graph(
    """g (float[n, 64] x) => (float[n, 256] y) { h = MatMul(x, w)
    lifted = Add(h, offset)
    y = Sub(lifted, offset) }""",
    w=graphs.weights(64, 256),
    offset=graphs.scalar(48),
)
"""In bf16 it is off by 7%, which the fixed limits for any narrower type would question."""


def judge(tmp_path, graph, runner, **model):
    (tmp_path / "model.onnx").write_bytes(graph)
    settings = Settings.model_validate({"seed": 1, "reference_provider": "cpu", "defaults": model})
    with closing(CachedReference(tmp_path / "model.onnx", settings, AnswerCache())) as reference:
        return check_engine("m", "1", served_signature(graph, 4), runner, reference, settings), set(reference._children)


def off_at_every_size(graph, amount):
    return StandInRunner(StandIn(graph, (Fault(amount=amount, from_size=1),)))


@pytest.mark.parametrize(
    ("graph", "amount", "precision", "verdict"),
    [
        (TOY, 0.03, "fp16", "wrong"),
        (TOY, 0.25, None, "wrong"),
        (SENSITIVE, 0.03, "fp32", "healthy"),
        (SENSITIVE, 0.07, None, "healthy"),
        (SENSITIVE, 0.25, None, "suspect"),
        (SENSITIVE, 0.7, None, "wrong"),
    ],
    ids=lambda value: {TOY: "steady", SENSITIVE: "sensitive"}.get(value),
)
def test_the_limit_follows_the_network(tmp_path, graph, amount, precision, verdict):
    result, _ = judge(tmp_path, graph, off_at_every_size(graph, amount), precision=precision)
    assert result.verdict == verdict, result.reason


@pytest.mark.parametrize(("answers_in", "verdict"), [(BFLOAT16, "healthy"), (np.float16, "suspect")])
def test_an_undeclared_precision_is_read_from_the_answers(tmp_path, answers_in, verdict):
    class Engine:
        def infer(self, inputs):
            return Reply({"y": engine.infer(inputs).outputs["y"].astype(answers_in).astype(np.float32)})

    engine = off_at_every_size(SENSITIVE, 0.13)
    result, _ = judge(tmp_path, SENSITIVE, Engine())
    assert result.verdict == verdict, result.reason


def test_an_undeclared_precision_is_told_of_int8(tmp_path):
    result, _ = judge(tmp_path, TOY, off_at_every_size(TOY, 0.3))
    assert "`precision: int8`" in result.reason


def test_a_small_error_starts_no_simulation(tmp_path):
    result, children = judge(tmp_path, TOY, off_at_every_size(TOY, 0.002))
    assert (result.verdict, children) == ("healthy", {False})


def test_bf16_inputs_get_a_local_reference(tmp_path):
    weights = graphs.weights(64, 64).astype(BFLOAT16)
    graph = compile_graph("g (bfloat16[n, 64] x) => (bfloat16[n, 64] y) { y = MatMul(x, w) }", w=weights)

    class Engine:
        def infer(self, inputs):
            assert inputs["x"].dtype == BFLOAT16
            return Reply({"y": (inputs["x"].astype(np.float32) @ weights.astype(np.float32)).astype(BFLOAT16)})

    result, _ = judge(tmp_path, graph, Engine())
    assert (result.verdict, result.reference.provider) == ("healthy", "CPUExecutionProvider"), result.reason
    assert 0 < result.reference_divergence < 2**-8


def test_the_simulation_rounds_weights_inputs_and_each_result():
    def rounded(values):
        return values.astype(BFLOAT16).astype(np.float32)

    w, x = graphs.weights(64, 64), graphs.weights(4, 64, seed=1)
    graph = compile_graph("g (float[n, 64] x) => (float[n, 64] y) { h = MatMul(x, w)\n y = Mul(h, x) }", w=w)
    (y,) = cpu_session(rounding_to_bf16(onnx.load_from_string(graph)).SerializeToString()).run(None, {"x": x})
    assert np.array_equal(y, rounded(rounded(rounded(x) @ rounded(w)) * rounded(x)))


def test_the_simulation_leaves_arithmetic_on_shapes_exact():
    graph = compile_graph(
        """g (float[n, 257] x) => (float[n, 257] y) { shape = Shape(x)
        sizes = Cast<to=1>(shape)
        same = Mul(sizes, one)
        again = Cast<to=7>(same)
        y = Reshape(x, again) }""",
        one=graphs.scalar(1),
    )
    session = cpu_session(rounding_to_bf16(onnx.load_from_string(graph)).SerializeToString())
    assert session.run(None, {"x": np.ones((1, 257), np.float32)})[0].shape == (1, 257)


@pytest.mark.parametrize("opset", [11, 19])
def test_an_old_opset_and_external_weights_can_be_simulated(tmp_path, opset):
    model, x = onnx.load_from_string(SENSITIVE), {"x": graphs.weights(1, 64)}
    model.opset_import[0].version = opset
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="weights")
    with closing(CachedReference(tmp_path / "m.onnx", Settings(reference_provider="cpu"), AnswerCache())) as reference:
        (exact,), (rounded,) = (ask(x).outputs.values() for ask in (reference.infer, reference.infer_rounded))
    assert 0.05 < np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < 0.1
