"""Deserialize a plan in this process and read its tensors and profiles."""

import functools
from pathlib import Path
from typing import Any

from validator.core.tensors import DTYPES, TensorSpec
from validator.engines import device
from validator.engines.facts import PlanFacts, PlanUnreadable, ShapeRange
from validator.engines.library import logger, take_errors, tensorrt, toolchain

_TRITON_TYPES = {"FLOAT": "FP32", "HALF": "FP16"}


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
