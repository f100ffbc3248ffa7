"""A small network, and the model folders that serve it."""

from pathlib import Path

import numpy as np
import onnx.parser
from onnx import numpy_helper

from validator.core.tensors import Array
from validator.demo.standin import StandIn


def compile_graph(text: str, **weights: Array) -> bytes:
    """An ONNX file from ONNX's text syntax."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 19]>\n{text}')
    model.graph.initializer.extend(numpy_helper.from_array(values, name) for name, values in weights.items())
    return bytes(model.SerializeToString())


def toy_onnx(width: int = 64, seed: int = 0) -> bytes:
    """x[batch, width] -> y[batch, width]"""
    weights = np.random.default_rng(seed).standard_normal((width, width)) / np.sqrt(width)
    return compile_graph(
        f"toy (float[batch, {width}] x) => (float[batch, {width}] y) {{ h = MatMul(x, w)\n y = Tanh(h) }}",
        w=weights.astype(np.float32),
    )


def toy_config(max_batch_size: int = 8, extra: str = "dynamic_batching {}", platform: str = "tensorrt_plan") -> str:
    return (
        f'platform: "{platform}"\n'
        f"max_batch_size: {max_batch_size}\n"
        'input [{ name: "x" data_type: TYPE_FP32 dims: [64] }]\n'
        'output [{ name: "y" data_type: TYPE_FP32 dims: [64] }]\n'
        "instance_group [{ kind: KIND_CPU count: 1 }]\n"
        f"{extra}\n"
    )


def write_model(
    repository: Path, name: str, standin: StandIn, config: str | None = None, version: int = 1, reference: bool = True
) -> Path:
    """Write `model.plan` and, with `reference`, the faultless graph beside it. Returns the model's folder."""
    folder = repository / name
    (folder / str(version)).mkdir(parents=True, exist_ok=True)
    (folder / str(version) / "model.plan").write_bytes(standin.to_plan())
    if reference and standin.onnx:
        (folder / str(version) / "model.onnx").write_bytes(standin.onnx)
    (folder / "config.pbtxt").write_text(toy_config() if config is None else config)
    return folder
