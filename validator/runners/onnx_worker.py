"""The child process that holds an ONNX Runtime session. Only an exit frees a CUDA context."""

import ctypes
import math
import signal
import sys
from collections.abc import Collection
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, inliner, numpy_helper, version_converter

from validator.core.files import stamp
from validator.core.tensors import Array, Tensors
from validator.repository.onnx_file import (
    BadOnnx,
    Flaw,
    bodies_of,
    external_files,
    graph_signature,
    graphs_in,
    load_graph,
)
from validator.runners.base import OnnxSource

_FIRST_OPSET_WITH_BF16 = 13
_LARGEST_PARAMETER = 16
"""A constant this small is more often a scale for a shape, or a mask's value, than a weight."""
_LONGEST_SHAPE = 1024
"""Shape inference needs the values of no larger constant."""
_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum")
CUDA = "CUDAExecutionProvider"
CPU = "CPUExecutionProvider"
_GPU_FAILURES = ("allocat", "out of memory", "available memory", "cuda", "cudnn", "cublas")


def widen(model: onnx.ModelProto, types: Collection[int]) -> bool:
    """Turn these number types into fp32, in place. False if there were none. Weights may stay in their files."""
    changed = False
    for graph in list(graphs_in(model.graph)):
        weights = {tensor.name for tensor in graph.initializer if tensor.data_type in types}
        for value in (*graph.input, *graph.output, *graph.value_info):
            if value.type.tensor_type.elem_type in types:
                value.type.tensor_type.elem_type, changed = TensorProto.FLOAT, True
        for attribute in (attribute for node in graph.node for attribute in node.attribute):
            if attribute.name in ("to", "dtype") and attribute.i in types:
                attribute.i, changed = TensorProto.FLOAT, True
            elif attribute.t.data_type in types:
                attribute.t.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(attribute.t).astype(np.float32)))
                changed = True
        for name in sorted(weights):
            graph.node.insert(0, _cast(_rename_weight(graph, name), name, TensorProto.FLOAT))
        changed |= bool(weights)
    return changed


def rounding_to_bf16(model: onnx.ModelProto) -> onnx.ModelProto:
    """Weights and whatever follows from the inputs' values are cast there and back. Arithmetic on shapes is not.

    May change `model`. Raises ValueError for a graph where that would miss much of the rounding.
    """
    model = inliner.inline_local_functions(model) if model.functions else model
    widen(model, (TensorProto.FLOAT16, TensorProto.BFLOAT16))
    if any(opset.domain in ("", "ai.onnx") and opset.version < _FIRST_OPSET_WITH_BF16 for opset in model.opset_import):
        model = version_converter.convert_version(model, _FIRST_OPSET_WITH_BF16)
    graph, types = model.graph, _inferred_types(model)
    data = {value.name for value in graph.input} - {tensor.name for tensor in graph.initializer}
    rounded: dict[str, str] = {}
    nodes = []
    for node in graph.node:
        inner = [each.op_type for body in bodies_of(node) for each in body.node]
        if node.op_type not in ("Shape", "Size") and (inner or not data.isdisjoint(node.input)):
            if set(inner) & set(_PRODUCTS) or not any(name in types for name in node.output):
                raise ValueError(f"rounding cannot be simulated in its {node.op_type}")
            data.update(filter(None, node.output))
            for position, name in enumerate(node.input):
                if name not in rounded and _is_fp32(types.get(name)) and (name in data or _is_weight(types[name])):
                    rounded[name] = f"{name}/rounded"
                    nodes += _there_and_back(name, rounded[name])
                node.input[position] = rounded.get(name, name)
        nodes.append(node)
    for value in graph.output:
        if _is_fp32(types[value.name]):
            nodes += _there_and_back(value.name, f"{value.name}/output")
            value.name += "/output"
    del graph.node[:]
    graph.node.extend(nodes)
    return model


def _inferred_types(model: onnx.ModelProto) -> dict[str, onnx.TypeProto]:
    """Without the weights' values, since inference copies all that it is given several times."""
    graph = model.graph
    constants = [
        each
        if math.prod(each.dims) <= _LONGEST_SHAPE
        else TensorProto(name=each.name, data_type=each.data_type, dims=each.dims, data_location=TensorProto.EXTERNAL)
        for each in graph.initializer
    ]
    outline = helper.make_graph(graph.node, graph.name, graph.input, graph.output, constants)
    outline.value_info.extend(graph.value_info)
    outline.sparse_initializer.extend(graph.sparse_initializer)
    light = helper.make_model(outline, ir_version=model.ir_version, opset_imports=model.opset_import)
    inferred = onnx.shape_inference.infer_shapes(light).graph
    types = {value.name: value.type for value in (*inferred.input, *inferred.value_info, *inferred.output)}
    return types | {each.name: helper.make_tensor_type_proto(each.data_type, each.dims) for each in constants}


def _is_fp32(kind: onnx.TypeProto | None) -> bool:
    return kind is not None and kind.tensor_type.elem_type == TensorProto.FLOAT


def _is_weight(kind: onnx.TypeProto) -> bool:
    return bool(np.prod([dim.dim_value for dim in kind.tensor_type.shape.dim]) > _LARGEST_PARAMETER)


def _rename_weight(graph: onnx.GraphProto, name: str) -> str:
    next(tensor for tensor in graph.initializer if tensor.name == name).name = f"{name}/stored"
    for value in [value for value in graph.input if value.name == name]:
        graph.input.remove(value)
    return f"{name}/stored"


def _there_and_back(source: str, target: str) -> list[onnx.NodeProto]:
    return [_cast(source, f"{target}/bf16", TensorProto.BFLOAT16), _cast(f"{target}/bf16", target, TensorProto.FLOAT)]


def _cast(source: str, target: str, to: int) -> onnx.NodeProto:
    return helper.make_node("Cast", [source], [target], to=to)


class _Session:
    def __init__(self, path: Path, model: onnx.ModelProto, gpu_memory: int | None, rounds: bool) -> None:
        import onnxruntime  # Only now, so that the signature does not wait for it.

        self._folder, self._runtime, self._rounds = path.parent, onnxruntime, rounds
        self._outputs = [output.name for output in model.graph.output]
        # ONNX Runtime has few bf16 operators, and takes no such array.
        is_rewritten = widen(model, [onnx.TensorProto.BFLOAT16]) or rounds
        self._graph = (rounding_to_bf16(model) if rounds else model).SerializeToString() if is_rewritten else str(path)
        self._session = (gpu_memory and self._on_gpu(gpu_memory)) or self._open(CPU)

    @property
    def provider(self) -> str:
        """Read back, because without CUDA's libraries ONNX Runtime quietly runs on the CPU."""
        return str(self._session.get_providers()[0])

    def run(self, inputs: Tensors) -> dict[str, Array]:
        wide = {value.name for value in self._session.get_inputs() if value.type == "tensor(float)"}
        inputs = {name: each.astype(np.float32, copy=False) if name in wide else each for name, each in inputs.items()}
        try:
            values = self._session.run(None, inputs)
        except Exception as error:
            if self.provider == CPU or not any(word in str(error).lower() for word in _GPU_FAILURES):
                raise
            self._session = self._open(CPU)
            values = self._session.run(None, inputs)
        return dict(zip(self._outputs, values, strict=True))

    def _on_gpu(self, memory: int) -> Any:
        if CUDA not in self._runtime.get_available_providers():
            return None
        options = {
            "use_tf32": 0,
            "gpu_mem_limit": memory,
            "arena_extend_strategy": "kSameAsRequested",
            "cudnn_conv_algo_search": "HEURISTIC",
            "cudnn_conv_use_max_workspace": 0,
        }
        try:
            ctypes.CDLL("libcuda.so.1")
            self._runtime.preload_dlls()
            return self._open((CUDA, options), CPU)
        except Exception:  # No driver, no libraries or no memory: the CPU gives the same answers.
            return None

    def _open(self, *providers: Any) -> Any:
        options = self._runtime.SessionOptions()
        options.log_severity_level = 4
        # Idle threads would otherwise spin, on cores that Triton needs.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if isinstance(self._graph, bytes):
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(self._folder))
        if self._rounds:  # The optimiser would take the casts out again.
            options.graph_optimization_level = self._runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = self._runtime.InferenceSession(self._graph, options, providers=list(providers))
        session.disable_fallback()
        return session


def _start(connection: Connection) -> _Session:
    path, gpu_memory, rounds = connection.recv()
    stamps = {path: stamp(path)}
    model = load_graph(path, weights_anywhere=True)
    stamps |= {path.parent / location: stamp(path.parent / location) for location in external_files(model)}
    try:
        connection.send((OnnxSource(path, graph_signature(model.graph), stamps), None))
    except LookupError:
        raise BadOnnx(path, Flaw.NOT_ONNX) from None
    return _Session(path, model, gpu_memory, rounds)


def serve(connection: Connection) -> None:
    """Each message is (result, None), or (None, error text). ONNX Runtime's exceptions share no base class."""
    try:
        session = _start(connection)
    except Exception as error:
        connection.send((None, f"it {error.problem}" if isinstance(error, BadOnnx) else str(error)))
        return
    connection.send((session.provider, None))
    while True:
        inputs = connection.recv()
        try:
            answer: tuple[Any, str | None] = (session.run(inputs), session.provider), None
        except Exception as error:
            answer = None, str(error)
        connection.send(answer)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    serve(Connection(int(sys.argv[1])))
