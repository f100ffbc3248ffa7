"""Find TensorRT 10, TensorRT 11 or TensorRT-RTX, which share one Python API."""

import collections
import functools
import importlib
import importlib.util
from typing import Any

from validator.engines.device import cuda_version, gpu_name
from validator.engines.facts import EXTRAS, NoTensorRT, Toolchain

_PRODUCTS = {"tensorrt": "TensorRT", "tensorrt_rtx": "TensorRT-RTX"}
_INSTALL = f"install {EXTRAS}"
_errors: collections.deque[str] = collections.deque(maxlen=4)


@functools.cache
def tensorrt() -> Any:
    name = next((name for name in _PRODUCTS if importlib.util.find_spec(name)), None)
    if name is None:
        raise NoTensorRT(f"TensorRT is not installed; {_INSTALL}")
    try:
        module = importlib.import_module(name)
    except (ImportError, OSError) as error:
        raise NoTensorRT(f"{name} cannot be imported ({error}); {_INSTALL}") from None
    if name == "tensorrt" and _major(module) < 10:
        raise NoTensorRT(f"TensorRT {module.__version__} is too old, and 10 or later is needed; {_INSTALL}")
    return module


def toolchain() -> Toolchain:
    trt = tensorrt()
    # TensorRT-RTX still lists the precision flags, but ignores them.
    weakly_typed = trt.__name__ == "tensorrt" and _major(trt) == 10
    return Toolchain(_PRODUCTS[trt.__name__], trt.__version__, gpu_name(), cuda_version(), weakly_typed)


@functools.cache
def logger() -> Any:
    """TensorRT takes one logger for the life of the process, and explains its failures only there."""
    trt = tensorrt()

    def log(_self: Any, severity: Any, message: str) -> None:
        if severity in (trt.ILogger.Severity.INTERNAL_ERROR, trt.ILogger.Severity.ERROR):
            _errors.append(" ".join(message.split())[:400])

    instance = type("ErrorCollector", (trt.ILogger,), {"log": log})()
    trt.init_libnvinfer_plugins(instance, "")
    return instance


def take_errors() -> str:
    """What TensorRT logged since the last call."""
    text = "; ".join(dict.fromkeys(_errors))
    _errors.clear()
    return text or "it logged no reason"


def _major(module: Any) -> int:
    return int(module.__version__.split(".")[0])
