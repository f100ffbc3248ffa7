"""Ragged batching on a real Triton. The backend that joins the requests is a stand-in."""

import numpy as np
import pytest

from tests.support.busy import runner_for
from tests.support.product import NO_AUTO_COMPLETE, connect
from tests.support.ragged import RAGGED, ragged_config, write_ragged
from validator import check_triton
from validator.core.errors import InferenceError
from validator.core.settings import Settings
from validator.demo.local_triton import LocalTriton
from validator.demo.standin import Fault, StandIn
from validator.demo.toy_model import compile_graph, write_model
from validator.repository.config.traits import signature_of
from validator.runners.base import AsSent
from validator.runners.ragged import Joining
from validator.runners.references import open_reference

PADDED = compile_graph("g (float[n, length] x) => (float[n, length] tokens) { tokens = Tanh(x) }")

RUNNING_SUMS = compile_graph("""
g (float[total] x, int32[requests] counts) => (float[total] tokens)
<int64 zero = {0}, int64 one = {1}, int64[1] first = {0}, int64[1] second = {1}>
{
    lengths = Cast<to=7>(counts)
    ends = CumSum(lengths, zero)
    starts = Sub(ends, lengths)
    total = Size(x)
    places = Range(zero, total, one)
    column = Unsqueeze(starts, second)
    has_begun = GreaterOrEqual(places, column)
    begun = Cast<to=7>(has_begun)
    offsets = Mul(begun, column)
    own_start = ReduceMax<keepdims=0>(offsets, first)
    before = CumSum<exclusive=1>(x, zero)
    earlier = Gather(before, own_start)
    sums = Sub(before, earlier)
    tokens = Add(sums, x)
}""")
"""It is told how many elements each request has, so it takes the rows of one request for one sequence."""
PER_REQUEST = """
platform: "tensorrt_plan" max_batch_size: 8 dynamic_batching { max_queue_delay_microseconds: 2000 }
input { name: "x" data_type: TYPE_FP32 dims: [-1] allow_ragged_batch: true }
output { name: "tokens" data_type: TYPE_FP32 dims: [-1] }
batch_input { kind: BATCH_ELEMENT_COUNT target_name: "counts" data_type: TYPE_INT32 source_input: "x" }
batch_output { kind: BATCH_SCATTER_WITH_INPUT_SHAPE target_name: "tokens" source_input: "x" }
instance_group { kind: KIND_CPU count: 1 }
"""


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    models = tmp_path_factory.mktemp("ragged") / "models"
    write_ragged(models, "sound")
    write_ragged(models, "faulty", Fault(only_unequal=True))
    for name, faults in (("counted", ()), ("counted_faulty", (Fault(only_unequal=True, effect="zeros"),))):
        write_model(models, name, StandIn(RUNNING_SUMS, faults, length_range=(1, 512)), PER_REQUEST)
    write_ragged(models, "shadowed", reference=False)
    (models / "shadowed_onnx/1").mkdir(parents=True)
    (models / "shadowed_onnx/1/model.onnx").write_bytes(RAGGED)
    (models / "shadowed_onnx/config.pbtxt").write_text(ragged_config(platform="onnxruntime_onnx"))
    with LocalTriton(models, models.parent, "none", [NO_AUTO_COMPLETE]) as started:
        yield started


@pytest.fixture
def server(triton):
    with connect(triton) as connected:
        yield connected


def request(rows, length):
    return {"x": np.random.default_rng([rows, length]).standard_normal((rows, length), np.float32)}


def is_right(outputs, inputs):
    x = inputs["x"]
    y = np.sin(x[..., None] * [0.5, -1, 1.5, 2] + [0.1, 0.7, 1.3, 2.9]).mean(axis=1)
    return all(
        outputs[name].shape == right.shape and np.allclose(outputs[name], right, atol=0.03)
        for name, right in (("y", y), ("tokens", np.tanh(x)))
    )


@pytest.mark.parametrize(
    ("model", "lengths", "right"),
    [("sound", (5, 9, 2), True), ("faulty", (5, 5, 5), True), ("faulty", (5, 9, 2), False)],
)
def test_requests_of_any_lengths_merge(server, model, lengths, right):
    runner, requests = runner_for(server, model), list(map(request, (1, 2, 3), lengths))
    assert all(is_right(runner.infer(each).outputs, each) for each in requests)
    replies = (runner.infer_together(requests, least_ahead=4) for _ in range(20))
    merged = next(reply for reply in replies if reply.as_sent is AsSent.MERGED)
    assert (all(map(is_right, merged.parts, requests)), merged.clients) == (right, 0)


@pytest.mark.parametrize(("model", "provider"), [("sound", "CPUExecutionProvider"), ("shadowed", "triton")])
def test_the_onnx_source_takes_what_clients_send(triton, server, model, provider):
    settings, inputs = Settings(repository=[triton.repository], reference_provider="cpu"), request(3, 7)
    assert [spec.is_ragged for spec in signature_of(server.config(model)).inputs] == [True]
    with open_reference(server, settings, model, "1") as reference:
        assert [(spec.name, spec.shape) for spec in reference.signature.inputs] == [("x", (-1, -1))]
        assert is_right(reference.infer(inputs).outputs, inputs)
        assert is_right(reference.infer_rounded(inputs).outputs, inputs)
        assert reference.info.provider == provider


def test_a_source_that_takes_rows_is_given_rows(server, tmp_path):
    (tmp_path / "padded.onnx").write_bytes(PADDED)
    settings = Settings.model_validate({"models": {"sound": {"reference": {"path": tmp_path / "padded.onnx"}}}})
    with open_reference(server, settings, "sound", "1") as reference:
        assert reference.infer(request(3, 7)).outputs["tokens"] == pytest.approx(np.tanh(request(3, 7)["x"]), abs=1e-5)


@pytest.mark.parametrize("reference", [True, False])
@pytest.mark.parametrize("model", ["sound", "faulty", "counted", "counted_faulty"])
def test_a_fault_in_merges_of_unequal_lengths_is_found_and_a_sound_model_passes(triton, model, reference):
    result = check_triton(triton.address, model=model, repository=[triton.repository] * reference)[model]
    expected = ("batch_divergent", 1) if "faulty" in model else ("healthy", 8)
    assert (result.verdict, result.safe_batch_size, bool(result.reference)) == (*expected, reference), result.reason


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        ({}, [6, 8]),
        ({"kind": "BATCH_ACCUMULATED_ELEMENT_COUNT"}, [6, 14]),
        ({"kind": "BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO"}, [0, 6, 14]),
        ({"kind": "BATCH_MAX_ELEMENT_COUNT_AS_SHAPE"}, [0] * 8),
        ({"kind": "BATCH_ITEM_SHAPE"}, [[3, 2], [2, 2], [2, 2]]),
        ({"kind": "BATCH_ITEM_SHAPE_FLATTEN"}, [3, 2, 2, 2, 2, 2]),
    ],
)
def test_each_kind_of_batch_input(kind, values):
    entry = {"target_name": ["index"], "source_input": ["x"], "data_type": "TYPE_FP32", **kind}
    joining = Joining({"input": [{"name": "x", "allow_ragged_batch": True}], "batch_input": [entry]})
    joined = joining.join([{"x": np.ones((1, 3, 2))}, {"x": np.zeros((2, 2, 2))}])
    assert (joined["x"].tolist(), joined["index"].tolist()) == ([1] * 6 + [0] * 8, values)
    assert joined["index"].dtype == np.float32


def test_a_batch_output_that_is_too_short_is_an_error():
    scattered = {"target_name": ["y"], "source_input": ["x"]}
    joining = Joining({"max_batch_size": 4, "output": [{"name": "y", "dims": ["-1"]}], "batch_output": [scattered]})
    with pytest.raises(InferenceError, match="5 values of y do not fill the shape of x"):
        joining.split({"y": np.zeros(5)}, [request(2, 3)])
