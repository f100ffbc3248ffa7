"""Read and build plans in this process, with TensorRT 10, TensorRT 11 or TensorRT-RTX, which share one Python API."""

import collections
import functools
import importlib
import importlib.util
from pathlib import Path
from typing import Any

from validator.core.files import write_whole
from validator.core.tensors import DTYPES, TensorSpec
from validator.engines import device
from validator.engines.device import cuda_version, gpu_name
from validator.engines.facts import (
    EXTRAS,
    BuildFailed,
    BuildOptions,
    NoTensorRT,
    PlanFacts,
    PlanUnreadable,
    ShapeRange,
    Toolchain,
)

_PRODUCTS = {"tensorrt": "TensorRT", "tensorrt_rtx": "TensorRT-RTX"}
_INSTALL = f"install {EXTRAS}"
_errors: collections.deque[str] = collections.deque(maxlen=4)
_TRITON_TYPES = {"FLOAT": "FP32", "HALF": "FP16"}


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


def load_engine(plan: bytes) -> Any:
    runtime = _runtime()
    device.activate()
    engine = runtime.deserialize_cuda_engine(plan) if plan else None
    if engine is None:
        reason = take_errors() if plan else "it is empty"
        raise PlanUnreadable(f"{toolchain()} cannot load the plan ({reason}); build it where it will be served")
    return engine


def read_facts(path: Path) -> PlanFacts:
    try:
        plan = path.read_bytes()
    except OSError as error:
        raise PlanUnreadable(f"cannot read {path}: {error.strerror}") from None
    return facts_of(load_engine(plan))


def facts_of(engine: Any) -> PlanFacts:
    trt = tensorrt()
    names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
    inputs, outputs = (
        tuple(_spec(engine, name) for name in names if engine.get_tensor_mode(name) == mode)
        for mode in (trt.TensorIOMode.INPUT, trt.TensorIOMode.OUTPUT)
    )
    profiles = tuple(
        {spec.name: ShapeRange(*map(tuple, engine.get_tensor_profile_shape(spec.name, index))) for spec in inputs}
        for index in range(engine.num_optimization_profiles)
    )
    return PlanFacts(trt.__version__, inputs, outputs, profiles)


@functools.cache
def _runtime() -> Any:
    """It must outlive its engines."""
    log = logger()
    device.activate()
    return tensorrt().Runtime(log)


def _spec(engine: Any, name: str) -> TensorSpec:
    type_name = engine.get_tensor_dtype(name).name
    if (dtype := DTYPES.get(_TRITON_TYPES.get(type_name, type_name))) is None:
        raise PlanUnreadable(f"tensor {name} is {type_name}, which Triton cannot carry; cast it inside the graph")
    shape = tuple(engine.get_tensor_shape(name))
    return TensorSpec(name, dtype, shape, is_shape_tensor=engine.is_shape_inference_io(name))


def build_plan(onnx_path: Path, options: BuildOptions, plan_path: Path, timing_cache: Path | None = None) -> None:
    trt, tools = tensorrt(), toolchain()
    device.activate()
    builder = trt.Builder(logger())
    weak = tools.weakly_typed and not options.strongly_typed
    network = builder.create_network(0 if weak else 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger())
    # From the file, because external weights are found relative to it.
    if not parser.parse_from_file(str(onnx_path)):
        reasons = "; ".join(str(parser.get_error(index)) for index in range(min(parser.num_errors, 3)))
        raise BuildFailed(f"TensorRT cannot parse the graph: {reasons or take_errors()}")
    config = _configure(builder, options, weak)
    # TensorRT-RTX times no kernels, so it has nothing to keep.
    cache = _attach_cache(config, timing_cache) if timing_cache and trt.__name__ == "tensorrt" else None
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise BuildFailed(f"TensorRT cannot build the engine: {take_errors()}")
    write_whole(plan_path, plan)
    if timing_cache and cache is not None:
        write_whole(timing_cache, config.get_timing_cache().serialize())


def _configure(builder: Any, options: BuildOptions, weakly_typed: bool) -> Any:
    trt, config = tensorrt(), builder.create_builder_config()
    for flag in options.precision_flags if weakly_typed else ():
        config.set_flag(getattr(trt.BuilderFlag, flag.upper()))
    if not options.tf32:
        config.clear_flag(trt.BuilderFlag.TF32)
    if options.optimization_level is not None:
        config.builder_optimization_level = options.optimization_level
    if options.max_aux_streams is not None:
        config.max_aux_streams = options.max_aux_streams
    for ranges in options.profiles:
        profile = builder.create_optimization_profile()
        for name, shapes in ranges.items():
            try:
                profile.set_shape(name, *shapes)
            except (ValueError, RuntimeError) as error:
                raise BuildFailed(f"TensorRT refuses the shapes {shapes} for {name}: {error}") from None
        config.add_optimization_profile(profile)
    return config


def _attach_cache(config: Any, path: Path) -> Any:
    """The config does not own the cache, so the caller keeps it until the build is over."""
    cache = config.create_timing_cache(path.read_bytes() if path.exists() else b"")
    return cache if cache is not None and config.set_timing_cache(cache, False) else None
