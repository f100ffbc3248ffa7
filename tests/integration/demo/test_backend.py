"""The stand-in backends fill in and refuse what NVIDIA's C++ ones do. Real Triton, all cases in one start."""

import numpy as np
import onnx.parser
import pytest
import tritonclient.grpc

from tests.support.in_process import TOY
from tests.support.product import client_infer, connect
from validator.core.tensors import TensorSpec
from validator.demo.load_rules import tensorrt
from validator.demo.local_triton import LocalTriton
from validator.demo.standin import StandIn
from validator.engines.facts import PlanFacts, ShapeRange


def graph(text, ir=10, opset=21):
    return onnx.parser.parse_model(f'<ir_version: {ir}, opset_import: ["": {opset}]> g {text}').SerializeToString()


def tensors(x="dims: 64", y="dims: 64", kind="FP32"):
    return f'input {{ name: "x" data_type: TYPE_{kind} {x} }} output {{ name: "y" data_type: TYPE_{kind} {y} }}'


def engine(config="", onnx=TOY, profiles=((1, 16), (1, 32)), group=""):
    return (
        "tensorrt",
        f"{config} instance_group {{ kind: KIND_CPU count: 1 {group} }}",
        StandIn(onnx, profiles=profiles).to_plan(),
    )


def source(config="", onnx=TOY):
    return "onnxruntime", f"{config} instance_group {{ kind: KIND_CPU count: 1 }}", onnx


SAME = "(float[n, 64] x) => (float[n, 64] y) { y = Identity(x) }"
OPEN = graph(SAME.replace("64", "w"))
TWO = graph("(float[n, 64] x) => (float[n, 64] y, float[n, 64] z) { y = Neg(x) z = Abs(x) }")
ONE_A_ROW = graph("(float[n, 64] x) => (int64[n] y) { y = ArgMax<axis=1, keepdims=0>(x) }")
FIXED_OUTPUT = graph("(float[n, 64] x) => (float[1, 1] y) { y = ReduceSum(x) }")
EIGHT, ROW = "max_batch_size: 8 ", ("FP32", [64])

SERVED = {
    # The limit, whether it has a batcher, and the type and dims of x and of y.
    "engine_bare": (engine(onnx=ONE_A_ROW), (16, True, ROW, ("INT64", [1]))),
    "engine_at_zero": (engine(f"max_batch_size: 0 {tensors()}", group='profile: "1"'), (32, True, ROW, ROW)),
    "engine_full_rank": (engine(tensors("dims: [-1, 64]", "dims: [-1, 64]")), (0, False, *[("FP32", [-1, 64])] * 2)),
    "engine_capped": (engine(f"max_batch_size: 1 {tensors()}"), (1, True, ROW, ROW)),
    "engine_of_one_untyped": (engine('input { name: "x" }', profiles=((1, 1),)), (1, False, ROW, ROW)),
    "source_bare": (source(), (4, True, ROW, ROW)),
    "source_capped": (source("max_batch_size: 1"), (1, False, ROW, ROW)),
    "source_listed": (source(EIGHT + tensors(y="dims: -1"), OPEN), (8, False, ROW, ("FP32", [-1]))),
    "source_fixed_output": (source(onnx=FIXED_OUTPUT), (0, False, ("FP32", [-1, 64]), ("FP32", [1, 1]))),
}
REFUSED = {
    "engine_over": (engine(f"max_batch_size: 17 {tensors()}"), "only supports max-batch 16"),
    "engine_optional": (engine(EIGHT + tensors("dims: 64 optional: true")), "doesn't support optional input"),
    "engine_type": (engine(EIGHT + tensors(kind="FP16")), "unexpected datatype TYPE_FP32 for inference input 'x'"),
    "engine_unlisted": (engine(EIGHT + tensors(), TWO), "expected configuration for output 'z'"),
    "source_ir": (source(onnx=graph(SAME, ir=11)), "IR version: 11"),
    "source_opset": (source(onnx=graph(SAME, opset=22)), "Opset 22"),
    "source_bf16": (source(onnx=graph(SAME.replace("float", "bfloat16"))), "unsupported datatype TYPE_BF16"),
    "source_open_input": (source(EIGHT + tensors("dims: -1")), "tensor 'x': the model expects"),
    "source_open_output": (source(EIGHT + tensors(), OPEN), "tensor 'y': the model expects"),
    "source_type": (source(EIGHT + tensors(kind="FP16")), "expects datatype TYPE_FP16 for input 'x'"),
    "source_listed_at_zero": (source(tensors()), "the model expects 2 dimensions"),
    "source_cannot_batch": (source(EIGHT, FIXED_OUTPUT), "does not support batching"),
}
BY_GPU = engine('cc_model_filenames [{ key: "8.6" value: "absent" }, { key: "9.0" value: "negate.plan" }]')


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    folder = tmp_path_factory.mktemp("backend")
    models = {name: model for name, (model, _) in (SERVED | REFUSED).items()} | {"by_gpu": BY_GPU}
    for name, (backend, config, content) in models.items():
        version = folder / "models" / name / "1"
        version.mkdir(parents=True)
        (version / ("model.plan" if backend == "tensorrt" else "model.onnx")).write_bytes(content)
        (version.parent / "config.pbtxt").write_text(f'backend: "{backend}" {config}')
    (folder / "models/by_gpu/1/negate.plan").write_bytes(StandIn(TWO).to_plan())
    with LocalTriton(folder / "models", folder, "none", ["--exit-on-error=false"]) as started:
        yield started


@pytest.fixture
def client(triton):
    with tritonclient.grpc.InferenceServerClient(triton.address) as connection:
        yield connection


@pytest.mark.parametrize("name", SERVED)
def test_what_is_filled_in(triton, name):
    with connect(triton) as server:
        config = server.config(name)
    types = config.input[0].DESCRIPTOR.fields_by_name["data_type"].enum_type.values_by_number
    found = [(types[t.data_type].name.removeprefix("TYPE_"), list(t.dims)) for t in (*config.input, *config.output)]
    assert (config.max_batch_size, config.HasField("dynamic_batching"), *found) == SERVED[name][1]


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_refused(client, name):
    (entry,) = (entry for entry in client.get_model_repository_index().models if entry.name == name)
    assert entry.state == "UNAVAILABLE"
    assert REFUSED[name][1] in entry.reason


def test_a_row_of_one_number_is_reshaped(client):
    assert client_infer(client, "engine_bare", np.eye(64)[:3]).tolist() == [[0], [1], [2]]


def test_the_file_for_the_gpu_beats_the_default(client):
    assert (client_infer(client, "by_gpu", np.ones((1, 64))) == -1).all()


def test_a_real_plans_limit_is_that_of_its_tightest_input():
    x, mask = (TensorSpec(name, np.dtype(np.float16), (-1, 4)) for name in ("x", "mask"))
    profile = {"x": ShapeRange((2, 4), (4, 4), (16, 4)), "mask": ShapeRange((2, 4), (4, 4), (8, 4))}
    found = tensorrt.real_engine(PlanFacts("10.5", (x, mask), (x,), (profile,)))
    assert (found.profiles, found.tensors["output"]) == ([(2, 8)], {"x": ("TYPE_FP16", [-1, 4])})
