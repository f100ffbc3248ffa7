"""The child process that holds an ONNX Runtime session. Only an exit frees a CUDA context."""

import ctypes
import signal
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from validator.onnx_file import BadOnnx, Flaw, external_files, graph_signature, load_graph
from validator.runners.onnx_source import OnnxSource
from validator.system.files import stamp
from validator.tensors import Array, Tensors

CUDA = "CUDAExecutionProvider"
CPU = "CPUExecutionProvider"
_GPU_FAILURES = ("allocat", "out of memory", "available memory", "cuda", "cudnn", "cublas")


class _Session:
    def __init__(self, path: str, gpu_memory: int | None) -> None:
        import onnxruntime  # Only now, so that the signature does not wait for it.

        self._path, self._runtime = path, onnxruntime
        self._session = (gpu_memory and self._on_gpu(gpu_memory)) or self._open(CPU)

    @property
    def provider(self) -> str:
        """Read back, because without CUDA's libraries ONNX Runtime quietly runs on the CPU."""
        return str(self._session.get_providers()[0])

    def run(self, inputs: Tensors) -> dict[str, Array]:
        try:
            values = self._session.run(None, dict(inputs))
        except Exception as error:
            if self.provider == CPU or not any(word in str(error).lower() for word in _GPU_FAILURES):
                raise
            self._session = self._open(CPU)
            values = self._session.run(None, dict(inputs))
        return dict(zip((output.name for output in self._session.get_outputs()), values, strict=True))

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
        session = self._runtime.InferenceSession(self._path, options, providers=list(providers))
        session.disable_fallback()
        return session


def _read_source(path: Path) -> OnnxSource:
    stamps = {path: stamp(path)}
    model = load_graph(path, weights_anywhere=True)
    stamps |= {path.parent / location: stamp(path.parent / location) for location in external_files(model)}
    try:
        return OnnxSource(path, graph_signature(model.graph), stamps)
    except LookupError:
        raise BadOnnx(path, Flaw.NOT_ONNX) from None


def serve(connection: Connection) -> None:
    """Each message is (result, None), or (None, error text). ONNX Runtime's exceptions share no base class."""
    try:
        path, gpu_memory = connection.recv()
        connection.send((_read_source(Path(path)), None))
        session = _Session(path, gpu_memory)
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
