"""What is known about a plan: its tensors, the options that it was built with, and the software and GPU."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from validator.core.errors import ValidatorError
from validator.core.tensors import Shape, Signature, TensorSpec

EXTRAS = "the extra for your Triton, `triton-24-10` or `triton-26-07`, or else `gpu` with your Triton's TensorRT"


class NoTensorRT(ValidatorError):
    """There is no GPU, or a package that drives it is missing."""


class BuildFailed(ValidatorError):
    """TensorRT refused a graph or its options."""


class PlanUnreadable(ValidatorError):
    """A plan is damaged, or was built by another TensorRT or for another GPU."""


class ShapeRange(NamedTuple):
    min: Shape
    opt: Shape
    max: Shape


Profile = Mapping[str, ShapeRange]


@dataclass(frozen=True)
class Toolchain:
    """A plan runs only with the same product, version and type of GPU."""

    product: str
    version: str
    gpu: str
    cuda_driver: str = "unknown"
    weakly_typed: bool = False
    """Builder flags can choose the precision. Otherwise types come from the ONNX file."""

    @property
    def is_rtx(self) -> bool:
        return self.product == "TensorRT-RTX"

    def __str__(self) -> str:
        return f"{self.product} {self.version} on {self.gpu}"

    def to_json(self) -> dict[str, str]:
        return {"product": self.product, "version": self.version, "gpu": self.gpu, "cuda_driver": self.cuda_driver}


@dataclass(frozen=True)
class PlanFacts:
    tensorrt_version: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    """Shapes are whole, so they include any batch axis."""
    profiles: tuple[Profile, ...]


def as_declared(whole: Signature, max_batch_size: int) -> Signature:
    """An engine's tensors as a config with this `max_batch_size` lists them."""

    def declared(spec: TensorSpec) -> TensorSpec:
        return replace(spec, shape=spec.shape[1:]) if max_batch_size and not spec.is_shape_tensor else spec

    return Signature(tuple(map(declared, whole.inputs)), tuple(map(declared, whole.outputs)), max_batch_size)


@dataclass(frozen=True)
class BuildOptions:
    profile: Profile
    """For the inputs that have a variable dimension, batch axis included."""
    precision_flags: tuple[str, ...] = ()
    """Of `fp16`, `bf16` and `int8`. Only TensorRT 10 has them."""
    strongly_typed: bool = False
    """Only TensorRT 10 has the choice."""
    tf32: bool = True
    optimization_level: int | None = None
    max_aux_streams: int | None = None
    batch_ranges: tuple[tuple[int, int], ...] = ()
    """They divide the batch sizes of `profile` among several profiles."""

    @property
    def profiles(self) -> list[Profile]:
        divided: list[Profile] = [
            {name: _between(shapes, low, high) for name, shapes in self.profile.items()}
            for low, high in self.batch_ranges
        ]
        return divided or [self.profile] * bool(self.profile)

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "profile": {name: shapes._asdict() for name, shapes in self.profile.items()}}

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> BuildOptions:
        profile = {
            name: ShapeRange(**{end: tuple(shape) for end, shape in shapes.items()})
            for name, shapes in values["profile"].items()
        }
        flags, ranges = tuple(values["precision_flags"]), tuple(map(tuple, values.get("batch_ranges", ())))
        return cls(**{**values, "profile": profile, "precision_flags": flags, "batch_ranges": ranges})


def _between(shapes: ShapeRange, low: int, high: int) -> ShapeRange:
    return ShapeRange(*((min(max(shape[0], low), high), *shape[1:]) for shape in shapes))


def flags_for(precision: str | None) -> tuple[str, ...]:
    """What people pass to TensorRT 10 for an engine that they would call by this precision."""
    return {"fp16": ("fp16",), "bf16": ("bf16",), "int8": ("int8", "fp16")}.get(precision or "", ())
