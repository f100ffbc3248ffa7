import onnx
import pytest

from validator.repository.config import parse_config
from validator.repository.onnx_limits import why_runtime_refuses

OLD, NEW = "2.51.0", "2.71.0"
SAME = "(float[b, 3] x) => (float[b, 3] y) { y = Identity(x) }"
OPEN = "(float[b, w] x) => (float[b, w] y) { y = Identity(x) }"
INFERRED = "(float[b, 3] x) => (float[b, w] y) { y = Identity(x) }"
SUMMED = "(float[b, w] x) => (float[b, 1] y) <int64[1] axes = {1}> { y = ReduceSum(x, axes) }"
RAGGED = "(float[n] x) => (float[b, 3] y) <int64[2] shape = {-1, 3}> { y = Reshape(x, shape) }"
SCALAR = "(float x) => (float y) { y = Identity(x) }"


@pytest.fixture
def refusal(tmp_path):
    def ask(graph=SAME, x="dims: 3", y="dims: 3", server=OLD, ir=10, opsets='"": 21', limit=8, kind="FP32"):
        model = onnx.parser.parse_model(f"<ir_version: {ir}, opset_import: [{opsets}]> g {graph}")
        onnx.save(model, tmp_path / "model.onnx")
        config = f"""max_batch_size: {limit}
            input {{ name: "x" data_type: TYPE_{kind} {x} }} output {{ name: "y" data_type: TYPE_{kind} {y} }}"""
        return why_runtime_refuses(tmp_path / "model.onnx", parse_config(config.encode()), server)

    return ask


@pytest.mark.parametrize(
    ("server", "ir", "opset"),
    [
        *((server, 10, 21) for server in (OLD, "2.70.0", "2.9.0", "nightly", None)),
        *((server, 13, 26) for server in (NEW, "2.100.0dev", "3.0.0")),
    ],
)
def test_a_server_has_the_limits_of_the_newest_known_release_not_above_it(refusal, server, ir, opset):
    assert refusal(server=server, ir=ir, opsets=f'"": {opset}, "com.example": 99') is None
    assert f"export it with IR version {ir} or lower" in refusal(server=server, ir=ir + 1)
    assert f"export it with opset {opset} or lower" in refusal(server=server, opsets=f'"": {opset + 1}')
    assert "ai.onnx.ml opset 6" in refusal(server=server, opsets='"": 17, "ai.onnx.ml": 6')


def test_only_the_newer_backend_exchanges_bf16(refusal):
    graph = SAME.replace("float", "bfloat16")
    assert "input 'x' is BF16" in refusal(graph, kind="BF16")
    assert refusal(graph, kind="BF16", server=NEW) is None


@pytest.mark.parametrize(
    "case",
    [
        {"graph": SUMMED, "y": "dims: 1"},
        {"graph": OPEN, "x": "dims: -1", "y": "dims: -1"},
        {"graph": INFERRED},
        {"x": "dims: [1, 3] reshape { shape: 3 }"},
        {"x": "dims: [2, 3]", "y": "dims: [-1, 3]", "limit": 0},
        {"graph": RAGGED, "x": "dims: -1 allow_ragged_batch: true"},
        {"graph": SCALAR, "x": "dims: 1", "y": "dims: 1", "limit": 0},
    ],
)
def test_shapes_that_the_backend_takes(refusal, case):
    assert refusal(**case) is None


@pytest.mark.parametrize("server", [OLD, NEW])
@pytest.mark.parametrize(
    ("case", "words"),
    [
        ({"x": "dims: -1"}, "input 'x' is [-1, 3], and the config makes it [-1, -1]"),
        ({"graph": OPEN}, "output 'y' is [-1, -1], and the config makes it [-1, 3]"),
        ({"graph": INFERRED, "y": "dims: -1"}, "output 'y' is [-1, 3], and the config makes it [-1, -1]"),
        ({"graph": SAME.replace("[b", "[1")}, "input 'x' is [1, 3]"),
        ({"graph": SCALAR, "limit": 0}, "input 'x' is []"),
        ({"x": "dims: -1 allow_ragged_batch: true"}, "a ragged input must be [-1]"),
        ({"x": "dims: 3 optional: true"}, "input 'x' is optional"),
        ({"kind": "FP16"}, "the config says TYPE_FP16"),
        ({"graph": SAME.replace("x) =>", "x, float[b] mask) =>")}, "input 'mask' is missing from the config"),
    ],
)
def test_tensors_that_every_release_refuses(refusal, server, case, words):
    assert words in refusal(server=server, **case)


def test_a_file_that_is_not_onnx_is_refused(tmp_path):
    (tmp_path / "model.onnx").write_text("version https://git-lfs")
    assert "is not an ONNX file" in why_runtime_refuses(tmp_path / "model.onnx", parse_config(b""), OLD)
