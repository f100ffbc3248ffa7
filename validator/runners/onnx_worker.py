"""The child process that holds an ONNX Runtime session. Only an exit frees a CUDA context."""

import ctypes
import signal
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from validator.core.files import stamp
from validator.core.tensors import Array, Tensors
from validator.repository.onnx_file import BadOnnx, Flaw, external_files, graph_signature, load_graph
from validator.runners.onnx_rounding import rounding_to_bf16, widen
from validator.runners.onnx_source import OnnxSource

CUDA = "CUDAExecutionProvider"
CPU = "CPUExecutionProvider"
_GPU_FAILURES = ("allocat", "out of memory", "available memory", "cuda", "cudnn", "cublas")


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
