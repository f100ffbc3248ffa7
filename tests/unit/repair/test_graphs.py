"""Reading the flags against a graph, and editing that graph."""

import numpy as np
import onnx
import pytest

from validator.core.errors import UsageError
from validator.core.settings import Settings
from validator.demo.networks import NETWORKS
from validator.demo.standin import StandIn, cpu_session
from validator.demo.toy_model import compile_graph, toy_config, toy_onnx, write_model
from validator.repair.files import read_graph, read_whole
from validator.repair.inner_tensors import find_inner_tensors
from validator.repair.patch import Change, patch
from validator.repair.problem import Request, pose

SEQUENCES = """g (float[batch, length, 8] x) => (float[batch, length, 8] y) {
    first = Transpose<perm = [1, 0, 2]>(x)
    flat = Reshape(x, rows)
    scaled = Mul(w, w)
    total = ReduceSum<keepdims = 0>(flat)
    gated = If(yes) <then_branch = t () => (float[] kept) { kept = Tanh(first) },
                     else_branch = e () => (float[] same) { same = Identity(first) }>
    back = Transpose<perm = [1, 0, 2]>(gated)
    y = Mul(back, scaled)
}"""


@pytest.fixture
def source(tmp_path):
    graph = compile_graph(SEQUENCES, rows=np.array([-1, 4]), w=np.ones(8, np.float32), yes=np.array(True))
    (tmp_path / "net.onnx").write_bytes(graph)
    return tmp_path / "net.onnx"


def problem_for(path, *shapes, max_batch_size=8, **flags):
    return pose(Request(path, max_batch_size, shapes, **flags), Settings())


def outputs(path, change, x):
    model = read_whole(path)
    patch(model, change)
    onnx.checker.check_model(model)
    return cpu_session(model.SerializeToString()).run(None, {"x": x})


def test_repeated_shapes_span_the_profile_and_are_all_probed(source):
    problem = problem_for(source, "x:100x8", "x:16x8", "x:300x8", precision="fp16")
    assert problem.options.profile == {"x": ((1, 16, 8), (4, 100, 8), (8, 300, 8))}
    assert problem.options.precision_flags == ("fp16",)
    assert problem.settings.for_model("net").shapes == {"x": ((100, 8), (16, 8), (300, 8))}
    assert problem_for(source, "x:2x5x8", max_batch_size=0).options.profile == {"x": ((2, 5, 8),) * 3}


@pytest.mark.parametrize(
    ("shapes", "flags", "message"),
    [
        ((), {}, "give --shape x:Nx8"),
        (("x:8x5x8",), {}, "without the batch axis"),
        (("x=5,8",), {}, "write NAME:DIMS"),
        (("x:0x8",), {}, "write NAME:DIMS"),
        (("input:0:5x8",), {}, "its inputs are x"),
        (("x:5x8",), {"opt_batch_size": 9}, "above --max-batch-size"),
        (("x:5x8",), {"name": "../up"}, "--name"),
    ],
)
def test_bad_flags_name_the_fix(source, shapes, flags, message):
    with pytest.raises(UsageError, match=message):
        problem_for(source, *shapes, **flags)


def test_unusable_files_name_the_cause(tmp_path):
    (tmp_path / "plan.onnx").write_bytes(b"ftrt\xff\xff\xff")
    (tmp_path / "fixed.onnx").write_bytes(compile_graph("g (float[1, 4] x) => (float[1, 4] y) { y = Tanh(x) }"))
    onnx.save(onnx.load_from_string(toy_onnx()), tmp_path / "apart.onnx", save_as_external_data=True, location="w")
    (tmp_path / "w").write_bytes(b"short")
    with pytest.raises(UsageError, match="cut short"):
        read_whole(tmp_path / "apart.onnx")
    (tmp_path / "w").unlink()
    causes = {"absent": "cannot read", "plan": "not an ONNX model", "fixed": "dynamic first", "apart": "weights in w"}
    for name, cause in causes.items():
        with pytest.raises(UsageError, match=cause):
            problem_for(tmp_path / f"{name}.onnx")


def test_a_shadow_leads_to_its_engines_name_and_config(repository):
    write_model(repository, "scorer_trt", StandIn(), version=4)
    shadow = write_model(repository, "scorer_onnx", StandIn(toy_onnx()), toy_config(platform="onnxruntime_onnx"))
    (shadow / "1/model.plan").unlink()
    served = problem_for(shadow / "1/model.onnx").served
    assert (served.name, served.version) == ("scorer_trt", "4")
    assert b"tensorrt_plan" in served.config


def test_every_extra_output_has_the_batch_in_front_whatever_its_layout(source):
    tensors = find_inner_tensors(source, problem_for(source, "x:100x8"))
    assert {inner.name: (inner.batch_axis, inner.folded) for inner in tensors} == {
        "first": (1, False),
        "flat": (0, True),
        "gated": (1, False),
        "back": (0, False),
    }
    x = np.random.default_rng(0).standard_normal((5, 100, 8), np.float32)
    _, first, flat, *_ = outputs(source, Change(tuple(tensors)), x)
    np.testing.assert_array_equal(first, x)
    np.testing.assert_array_equal(flat, x.reshape(5, -1))
    _, *corners = outputs(source, Change(tuple(tensors), slim=True), x)
    assert [corner.shape for corner in corners] == [(5, 32, 8), (5, 256), (5, 32, 8), (5, 32, 8)]


def test_a_cut_keeps_what_a_branch_reads_and_nothing_else(source):
    gated = next(inner for inner in find_inner_tensors(source, problem_for(source, "x:3x8")) if inner.name == "gated")
    model, x = read_graph(source), np.ones((2, 3, 8), np.float32)
    patch(model, Change(cut=gated))
    assert [node.op_type for node in model.graph.node] == ["Transpose", "If", "Transpose"]
    assert [tensor.name for tensor in model.graph.initializer] == ["yes"]
    np.testing.assert_allclose(outputs(source, Change(cut=gated), x)[0], np.tanh(x), rtol=1e-6)


def test_a_graph_with_a_plugin_still_offers_the_tensors_before_it(tmp_path):
    text = "g (float[batch, 4] x) => (float[batch, 4] y) { a = Tanh(x)\n y = plugins.Mystery(a) }"
    model = onnx.load_from_string(compile_graph(text))
    model.opset_import.add(domain="plugins", version=1)
    onnx.save(model, tmp_path / "net.onnx")
    assert [inner.name for inner in find_inner_tensors(tmp_path / "net.onnx", problem_for(tmp_path / "net.onnx"))] == [
        "a"
    ]


def test_widening_changes_the_inside_only(tmp_path):
    onnx.save(NETWORKS["perceptron"]("fp16"), tmp_path / "net.onnx")
    x = np.random.default_rng(0).standard_normal((2, 512)).astype(np.float16)
    model = read_whole(tmp_path / "net.onnx")
    patch(model, Change(widened=True))
    inner = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph.value_info
    assert {value.type.tensor_type.elem_type for value in inner} == {onnx.TensorProto.FLOAT}
    wide, half = (outputs(tmp_path / "net.onnx", Change(widened=widened), x)[0] for widened in (True, False))
    assert wide.dtype == np.float16
    np.testing.assert_allclose(wide, half, atol=1e-3)
