"""Small networks with seeded weights. Three are written node for node as PyTorch exports them.

TensorRT-RTX 1.4 compiles them wrongly on an H100: `encoder_block` in any batch, `window_attention` at every size in
fp16, and `perceptron` in a batch once its kernels are specialised. The roundabout shape arithmetic is the exporter's,
and is kept because a compiler's faults depend on such details.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from validator.core.tensors import Array, Shape

_TYPES = {"fp32": np.float32, "fp16": np.float16}


class _Graph:
    """Each method adds nodes and returns the name of their result."""

    def __init__(self, precision: str) -> None:
        self.dtype = np.dtype(_TYPES[precision])
        self._rng = np.random.default_rng(0)
        self._nodes: list[onnx.NodeProto] = []
        self._weights: list[onnx.TensorProto] = []

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"{kind}_{sum(node.op_type == kind for node in self._nodes)}"
        self._nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def constant(self, value: Any, dtype: Any = np.int64) -> str:
        return self.op("Constant", value=numpy_helper.from_array(np.array(value, dtype)))

    def weight(self, values: Array) -> str:
        self._weights.append(numpy_helper.from_array(values.astype(self.dtype), f"weight_{len(self._weights)}"))
        return str(self._weights[-1].name)

    def random_weight(self, fan_in: int, *shape: int) -> str:
        return self.weight(self._rng.uniform(-1, 1, shape) / math.sqrt(fan_in))

    def linear(self, x: str, width_in: int, width_out: int) -> str:
        product = self.op("MatMul", x, self.random_weight(width_in, width_in, width_out))
        return self.op("Add", self.random_weight(width_in, width_out), product)

    def convolution(self, x: str, width: int, kernel: int, group: int = 1, **attributes: Any) -> str:
        fan_in = width // group * kernel**2
        weights = self.random_weight(fan_in, width, width // group, kernel, kernel), self.random_weight(fan_in, width)
        return self.op("Conv", x, *weights, kernel_shape=[kernel, kernel], group=group, **attributes)

    def norm(self, x: str, width: int) -> str:
        return self.op("LayerNormalization", x, self.weight(np.ones(width)), self.weight(np.zeros(width)), axis=-1)

    def length(self, x: str, axis: int) -> str:
        return self.op("Gather", self.op("Shape", x), self.constant(axis), axis=0)

    def reshape(self, x: str, *sizes: str | int) -> str:
        parts = [
            self.constant([size]) if isinstance(size, int) else self.op("Unsqueeze", size, self.constant([0]))
            for size in sizes
        ]
        return self.op("Reshape", x, self.op("Concat", *parts, axis=0))

    def transpose(self, x: str, *order: int) -> str:
        return self.op("Transpose", x, perm=order)

    def model(self, name: str, row_in: Shape, row_out: Shape) -> onnx.ModelProto:
        """From `x` to the last node's result, which becomes `y`."""
        self._nodes[-1].output[0] = "y"
        element = helper.np_dtype_to_tensor_dtype(self.dtype)
        x = helper.make_tensor_value_info("x", element, ["batch", *row_in])
        y = helper.make_tensor_value_info("y", element, ["batch", *row_out])
        graph = helper.make_graph(self._nodes, name, [x], [y], self._weights)
        return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)])


def encoder_block(precision: str) -> onnx.ModelProto:
    """A SegFormer stage-2 block, cut after its depthwise convolution."""
    g, width, side, heads = _Graph(precision), 128, 64, 2

    def by_head(tokens: str, *order: int) -> str:
        projected = g.linear(tokens, width, width)
        return g.transpose(g.reshape(projected, g.length(projected, 0), -1, heads, width // heads), *order)

    batch = g.length("x", 0)
    tokens = g.norm("x", width)
    queries = by_head(tokens, 0, 2, 1, 3)
    coarse = g.convolution(g.reshape(g.transpose(tokens, 0, 2, 1), batch, width, side, side), width, 4, strides=[4, 4])
    coarse = g.norm(g.transpose(g.reshape(coarse, batch, width, -1), 0, 2, 1), width)
    scores = g.op("MatMul", queries, by_head(coarse, 0, 2, 3, 1))
    shares = g.op("Softmax", g.op("Div", scores, g.constant(math.sqrt(width // heads), g.dtype)), axis=-1)
    attended = g.transpose(g.op("MatMul", shares, by_head(coarse, 0, 2, 1, 3)), 0, 2, 1, 3)
    residual = g.op("Add", "x", g.linear(g.reshape(attended, batch, -1, width), width, width))
    wide = g.transpose(g.linear(g.norm(residual, width), width, 4 * width), 0, 2, 1)
    g.convolution(g.reshape(wide, batch, 4 * width, side, side), 4 * width, 3, group=4 * width, pads=[1, 1, 1, 1])
    return g.model("encoder_block", (side * side, width), (4 * width, side, side))


def window_attention(precision: str) -> onnx.ModelProto:
    """Attention whose joint projection reads a 4-D tensor."""
    g, width, side, heads = _Graph(precision), 256, 24, 8
    batch, rows, columns, channels = (g.length("x", axis) for axis in range(4))
    joint = g.reshape(g.linear("x", width, 3 * width), batch, g.op("Mul", rows, columns), 3, heads, -1)
    parts = g.transpose(joint, 2, 0, 3, 1, 4)
    queries, keys, values = (g.op("Gather", parts, g.constant(part), axis=0) for part in range(3))
    scale = g.constant((width // heads) ** -0.25, g.dtype)
    scores = g.op("MatMul", g.op("Mul", queries, scale), g.op("Mul", g.transpose(keys, 0, 1, 3, 2), scale))
    attended = g.op("MatMul", g.op("Softmax", scores, axis=-1), values)
    grid = g.transpose(g.reshape(attended, batch, heads, rows, columns, -1), 0, 2, 3, 1, 4)
    g.linear(g.reshape(grid, batch, rows, columns, channels), width, width)
    return g.model("window_attention", (side, side, width), (side, side, width))


def perceptron(precision: str) -> onnx.ModelProto:
    g = _Graph(precision)

    def dense(x: str, width_in: int, width_out: int) -> str:
        weights = g.random_weight(width_in, width_out, width_in), g.random_weight(width_in, width_out)
        return g.op("Gemm", x, *weights, transB=1)

    def gelu(x: str) -> str:
        gate = g.op("Add", g.op("Erf", g.op("Div", x, g.constant(math.sqrt(2), g.dtype))), g.constant(1, g.dtype))
        return g.op("Mul", g.op("Mul", x, gate), g.constant(0.5, g.dtype))

    dense(gelu(dense(gelu(dense("x", 512, 1024)), 1024, 1024)), 1024, 64)
    return g.model("perceptron", (512,), (64,))


def drill(precision: str, mixes_rows: bool = False) -> onnx.ModelProto:
    """With `mixes_rows`, a simulated fault that any compiler keeps: each row gets the sum of the other rows too."""
    g = _Graph(precision)
    others = g.op("Sub", g.op("ReduceSum", "x", g.constant([0])), "x") if mixes_rows else g.constant(0, g.dtype)
    g.op("Tanh", g.op("Add", "x", others))
    return g.model("drill", (64,), (64,))


NETWORKS: Mapping[str, Callable[[str], onnx.ModelProto]] = {
    network.__name__: network for network in (encoder_block, window_attention, perceptron, drill)
}
