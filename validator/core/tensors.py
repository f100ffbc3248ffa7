"""Tensors and their declared shapes, in terms that Triton, ONNX Runtime and TensorRT share."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Tensors = Mapping[str, Array]
Shape = tuple[int, ...]
Noise = Mapping[str, tuple[float, float]]
"""By output, how far rounding to bf16 moves a whole row, and its worst part."""

VARIABLE = -1
BFLOAT16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)

DTYPES: Mapping[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    **{f"INT{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": BFLOAT16,
    "BYTES": np.dtype(object),
}
TRITON_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or dtype == BFLOAT16


def one_row(tensors: Tensors, row: int) -> Tensors:
    """As a batch of 1."""
    return {name: values[row : row + 1] for name, values in tensors.items()}


def fits(shape: Sequence[int], declared: Sequence[int]) -> bool:
    return len(shape) == len(declared) and all(
        VARIABLE in pair or pair[0] == pair[1] for pair in zip(shape, declared, strict=True)
    )


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: np.dtype[Any]
    shape: Shape
    optional: bool = False
    is_shape_tensor: bool = False
    dim_names: tuple[str | None, ...] = ()
    """Per axis, where the source names them. Axes that share a name must be equally long."""
    index_limit: int | None = None
    """For an integer input that indexes a table: the number of entries."""
    is_non_linear: bool = False
    """Its elements are in one of TensorRT's vectorised orders."""
    is_ragged: bool = False
    """Triton merges requests in which this input differs in shape."""
    is_shared: bool = False
    """Under a limit of 0, it has no batch axis and serves all rows of a request. `shape` is the whole tensor's."""

    @property
    def is_per_request(self) -> bool:
        """One value goes with every row."""
        return self.is_shape_tensor or self.is_shared


def least_bytes(specs: Sequence[TensorSpec]) -> int:
    """With every variable axis at 1."""
    return sum(abs(math.prod(spec.shape)) * spec.dtype.itemsize for spec in specs)


@dataclass(frozen=True)
class Signature:
    """A model's tensors as Triton declares them: without the batch axis if `max_batch_size` is above 0."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    max_batch_size: int = 0
    profiles: int = 1
    """How many of the engine's optimisation profiles are in use."""
    joins_rows: bool = False
    """The engine is told where each request ends, and not where each row does."""


@dataclass(frozen=True)
class Sample:
    """One row of a request, without the batch axis, and the right answer to it where that is on record."""

    inputs: Tensors
    expected: Tensors = field(default_factory=dict)
    source: str = ""
    """The user's file, and the place in it, in words. Empty for a generated sample."""
    label: str = ""
    """For one that has no source, and whose prediction is counted all the same."""
    noise: Noise | None = None
    """None unless `expected` is from a baseline."""

    @property
    def name(self) -> str:
        return self.source or self.label
