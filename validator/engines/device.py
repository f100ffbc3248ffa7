"""The first visible GPU, through CUDA's driver API, which suits a TensorRT built for any CUDA release."""

import functools
import weakref
from typing import Any

from validator.core.errors import InferenceError
from validator.core.tensors import Array
from validator.engines.facts import EXTRAS, NoTensorRT


def gpu_name() -> str:
    name: bytes = _call("cuDeviceGetName", 256, _device())
    return name.partition(b"\0")[0].decode().strip()


def cuda_version() -> str:
    number = _call("cuDriverGetVersion")
    return f"{number // 1000}.{number % 1000 // 10}"


def activate() -> None:
    """Each thread must do this before it touches the GPU."""
    _call("cuCtxSetCurrent", _context())


class Stream:
    def __init__(self) -> None:
        self.handle = int(_call("cuStreamCreate", 0))
        weakref.finalize(self, _driver().cuStreamDestroy, self.handle)

    def wait(self) -> None:
        _call("cuStreamSynchronize", self.handle)


class Buffer:
    """Device memory that only grows, so that it keeps what earlier requests left in it, as Triton's does."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._free: Any = lambda: None
        self._size = self.address = 0

    def reserve(self, size: int) -> int:
        # TensorRT wants an address even for an empty tensor.
        if (size := max(size, 1)) > self._size:
            self._free()
            self._size = 0
            self.address = int(_call("cuMemAlloc", size))
            self._size, self._free = size, weakref.finalize(self, _driver().cuMemFree, self.address)
        return self.address

    def upload(self, values: Array) -> int:
        self.reserve(values.nbytes)
        if values.nbytes:
            _call("cuMemcpyHtoDAsync", self.address, values.ctypes.data, values.nbytes, self._stream.handle)
            self._stream.wait()
        return self.address

    def download(self, into: Array) -> Array:
        if into.nbytes:
            _call("cuMemcpyDtoHAsync", into.ctypes.data, self.address, into.nbytes, self._stream.handle)
            self._stream.wait()
        return into


@functools.cache
def _driver() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError:
        raise NoTensorRT(f"cuda-bindings is not installed; install {EXTRAS}") from None
    return driver


@functools.cache
def _device() -> Any:
    _driver()
    try:
        _call("cuInit", 0)
        return _call("cuDeviceGet", 0)
    except (InferenceError, RuntimeError, OSError) as error:
        cause = str(error).strip().splitlines()[0]
        raise NoTensorRT(
            f"no NVIDIA GPU is usable ({cause}); install NVIDIA's driver, or give the container `--gpus all`"
        ) from None


@functools.cache
def _context() -> Any:
    """The primary context, which TensorRT uses too."""
    return _call("cuDevicePrimaryCtxRetain", _device())


def _call(function: str, *arguments: Any) -> Any:
    status, *results = getattr(_driver(), function)(*arguments)
    if int(status):
        raise InferenceError(f"{function} failed with {status.name}")
    return results[0] if results else None
