"""What is known about a plan, and about the software and GPU that built it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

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
