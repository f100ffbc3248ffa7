"""A TensorRT engine that runs in this process."""

import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from validator.core.errors import InferenceError
from validator.core.tensors import VARIABLE, Array, Shape, Signature, Tensors, TensorSpec
from validator.engines import device
from validator.engines.facts import PlanUnreadable, Profile
from validator.engines.library import facts_of, load_engine, take_errors, tensorrt
from validator.runners.base import Reply


class TensorRTRunner:
    def __init__(self, plan: bytes, specialise: bool | None = None, profiles: Sequence[int] | None = (0,)) -> None:
        """`specialise` makes TensorRT-RTX compile kernels for each shape at once or never, not in the background.

        A request runs in the first of `profiles` that takes it. None stands for all of the engine's.
        """
        self._engine = load_engine(plan)
        self.facts = facts_of(self._engine)
        self.signature = Signature(self.facts.inputs, self.facts.outputs)
        self._profiles = range(len(self.facts.profiles)) if profiles is None else profiles
        self._active = 0
        self._context, self._config = _start(self._engine, specialise)
        if self._context is None:
            raise PlanUnreadable(f"TensorRT cannot start the engine: {take_errors()}")
        self._stream = device.Stream()
        self._buffers = {spec.name: device.Buffer(self._stream) for spec in (*self.facts.inputs, *self.facts.outputs)}
        self._on_host: dict[str, Array] = {}
        self._allocators: dict[str, Any] = {}

    def infer(self, inputs: Tensors) -> Reply:
        self._bind(inputs)
        self._execute(1)
        return Reply({spec.name: self._fetch(spec) for spec in self.facts.outputs})

    def seconds_per_run(self, inputs: Tensors, runs: int) -> float:
        """With the inputs already on the GPU and the outputs left there."""
        self._bind(inputs)
        self._execute(1)
        start = time.perf_counter()
        self._execute(runs)
        return (time.perf_counter() - start) / runs

    def _bind(self, inputs: Tensors) -> None:
        device.activate()
        for spec in self.facts.inputs:
            if spec.name not in inputs or inputs[spec.name].dtype != spec.dtype:
                raise InferenceError(f"the engine needs an input {spec.name} of type {spec.dtype}")
        self._select_profile(inputs)
        for spec in self.facts.inputs:
            values = np.require(inputs[spec.name], requirements="C")
            if not self._context.set_input_shape(spec.name, values.shape):
                raise InferenceError(f"TensorRT refuses the shape of {spec.name}: {take_errors()}")
            if self._is_on_host(spec):
                self._bind_on_host(spec, values)
            else:
                self._context.set_tensor_address(spec.name, self._buffers[spec.name].upload(values))
        for spec in self.facts.outputs:
            self._bind_output(spec)

    def _select_profile(self, inputs: Tensors) -> None:
        refusals = [next(_refusals(self.facts.profiles[number], inputs), "") for number in self._profiles]
        if all(refusals):
            raise InferenceError(refusals[0])
        number = self._profiles[refusals.index("")]
        if number != self._active and not self._context.set_optimization_profile_async(number, self._stream.handle):
            raise InferenceError(f"TensorRT cannot select profile {number}: {take_errors()}")
        self._active = number

    def _bind_output(self, spec: TensorSpec) -> None:
        shape, buffer = self._shape_of(spec), self._buffers[spec.name]
        if spec.name in self._allocators:
            return
        if VARIABLE in shape:
            self._allocators[spec.name] = _output_allocator(buffer)
            self._context.set_output_allocator(spec.name, self._allocators[spec.name])
        elif self._is_on_host(spec):
            self._bind_on_host(spec, np.empty(shape, spec.dtype))
        else:
            self._context.set_tensor_address(spec.name, buffer.reserve(math.prod(shape) * spec.dtype.itemsize))

    def _bind_on_host(self, spec: TensorSpec, values: Array) -> None:
        self._on_host[spec.name] = values
        self._context.set_tensor_address(spec.name, values.ctypes.data)

    def _is_on_host(self, spec: TensorSpec) -> bool:
        return bool(self._engine.get_tensor_location(spec.name) == tensorrt().TensorLocation.HOST)

    def _shape_of(self, spec: TensorSpec) -> Shape:
        try:
            return tuple(self._context.get_tensor_shape(spec.name))
        except ValueError:  # The rank is -1 when the inputs' shapes contradict each other.
            raise InferenceError(f"TensorRT cannot work out the shape of {spec.name}: {take_errors()}") from None

    def _execute(self, runs: int) -> None:
        for _ in range(runs):
            if not self._context.execute_async_v3(self._stream.handle):
                raise InferenceError(f"TensorRT cannot run the engine: {take_errors()}")
        self._stream.wait()

    def _fetch(self, spec: TensorSpec) -> Array:
        if spec.name in self._on_host:
            return self._on_host[spec.name]
        shape = self._allocators[spec.name].shape if spec.name in self._allocators else self._shape_of(spec)
        return self._buffers[spec.name].download(np.empty(shape, spec.dtype))


def _start(engine: Any, specialise: bool | None) -> tuple[Any, Any]:
    """An execution context, and the configuration that must outlive it."""
    if specialise is None:
        return engine.create_execution_context(), None
    config, strategies = engine.create_runtime_config(), tensorrt().DynamicShapesKernelSpecializationStrategy
    config.dynamic_shapes_kernel_specialization_strategy = strategies.EAGER if specialise else strategies.NONE
    return engine.create_execution_context(config), config


def _refusals(profile: Profile, inputs: Tensors) -> Iterator[str]:
    """In the words of Triton's TensorRT backend, from which the probes learn what an engine takes."""
    for name, allowed in profile.items():
        if len(shape := inputs[name].shape) != len(allowed.min):
            yield f"input {name} has {len(shape)} dimensions, but the engine takes {len(allowed.min)}"
        for axis, (size, low, high) in enumerate(zip(shape, allowed.min, allowed.max, strict=False)):
            if not low <= size <= high:
                yield out_of_range(name, axis, size, low, high)


def out_of_range(name: str, axis: int, size: int, low: int, high: int) -> str:
    return (
        f"request specifies invalid shape for input '{name}' for the engine. Error details: "
        f"model expected the shape of dimension {axis} to be between {low} and {high} but received {size}"
    )


def _output_allocator(buffer: device.Buffer) -> Any:
    """For an output whose size depends on the data, such as a list of detections."""

    def reallocate(_self: Any, _name: str, _memory: Any, size: int, *_: Any) -> int:
        return buffer.reserve(size)

    def notify_shape(self: Any, _name: str, shape: Any) -> None:
        self.shape = tuple(shape)

    methods = {"reallocate_output": reallocate, "reallocate_output_async": reallocate, "notify_shape": notify_shape}
    return type("OutputAllocator", (tensorrt().IOutputAllocator,), methods)()
