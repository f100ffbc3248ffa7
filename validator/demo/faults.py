"""Simulated miscompiles and rounding, applied to right answers."""

import zlib
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from validator.core.errors import InferenceError
from validator.core.tensors import Array, Tensors, is_float


@dataclass(frozen=True)
class Fault:
    """By default every row of every output is garbage in any batch of two or more."""

    effect: Literal["garbage", "scale", "zeros", "nan", "leak", "stale", "truncate", "crash"] = "garbage"
    amount: float = 1.0
    """The relative error of `garbage` and `scale`."""
    from_size: int = 2
    to_size: int | None = None
    rows: Literal["all", "later", "last", "past_previous_size"] = "all"
    output: str | None = None
    patch: int | None = None
    """Touch only this many neighbouring elements of a row."""
    lengths: tuple[int, ...] = ()
    """Strike only when the first input has one of these among its dimensions."""
    first_value_above: float | None = None
    """Strike only rows whose first input starts with more than this."""
    every: int = 1
    """Strike one execution in this many."""
    share: float = 1.0
    """Strike this share of executions, drawn from `seed` and the execution's number."""
    seed: int = 0
    same_at_every_size: bool = False
    """Otherwise `garbage` in batches differs from size to size, as most real faults do."""
    only_merged: bool = False
    only_unequal: bool = False
    """Strike only when ragged requests of unequal lengths were merged."""
    only_overlapping: bool = False
    """Strike only an execution that starts while another instance of the model is executing."""
    only_warm: bool = False
    """Strike only at a size that has run before, as when a specialised kernel replaces a general one."""
    instance: int | None = None
    batch_axis: int = 0
    """Where the output has its rows."""


@dataclass(frozen=True)
class Execution:
    inputs: Tensors
    number: int
    previous_outputs: Tensors
    merged: bool
    instance: int
    warm: bool
    unequal: bool = False
    overlapping: bool = False

    @property
    def first_input(self) -> Array:
        return self.inputs[min(self.inputs)]


def inject(fault: Fault, name: str, values: Array, execution: Execution) -> Array:
    if fault.output not in (None, name) or not _strikes(fault, execution):
        return values
    if fault.effect == "crash":
        raise InferenceError("unable to enqueue for inference stand-in")  # All that the TensorRT backend says.
    if fault.effect == "truncate":
        return values[..., :-1]
    if fault.batch_axis:
        rows_first = inject(replace(fault, batch_axis=0), name, np.moveaxis(values, fault.batch_axis, 0), execution)
        return np.moveaxis(rows_first, 0, fault.batch_axis)
    right = values.reshape(len(values), -1)
    previous = execution.previous_outputs.get(name, values)
    rows = _rows_struck(fault, execution, len(right), len(previous))
    columns = slice(right.shape[1] // 3, right.shape[1] // 3 + fault.patch) if fault.patch else slice(None)
    spoiled = right.copy()
    spoiled[rows, columns] = _spoil(fault, right, previous)[rows, columns]
    return spoiled.reshape(values.shape)


def add_rounding(values: Array, level: float, kernel: int) -> Array:
    """Noise of this relative size. The same row under the same kernel always gets the same noise."""
    if not level or not is_float(values.dtype):
        return values
    rows = values.reshape(len(values), -1).astype(np.float32)
    for row in rows:
        noise = np.random.default_rng([zlib.crc32(row.tobytes()), kernel]).standard_normal(row.size, np.float32)
        row += level * np.sqrt(np.mean(np.square(row, dtype=np.float64), where=np.isfinite(row))) * noise
    return rows.astype(values.dtype).reshape(values.shape)


def _strikes(fault: Fault, execution: Execution) -> bool:
    size, *dimensions = execution.first_input.shape
    return (
        fault.from_size <= size <= (fault.to_size or size)
        and (not fault.lengths or any(length in dimensions for length in fault.lengths))
        and execution.number % fault.every == 0
        and (fault.share >= 1 or np.random.default_rng([fault.seed, execution.number]).random() < fault.share)
        and (execution.merged or not fault.only_merged)
        and (execution.unequal or not fault.only_unequal)
        and (execution.overlapping or not fault.only_overlapping)
        and (execution.warm or not fault.only_warm)
        and fault.instance in (None, execution.instance)
    )


def _rows_struck(fault: Fault, execution: Execution, size: int, previous_size: int) -> Array:
    first = {"all": 0, "later": 1, "last": size - 1, "past_previous_size": previous_size}[fault.rows]
    struck: Array = np.arange(size) >= first
    if fault.first_value_above is not None:
        struck &= execution.first_input.reshape(size, -1)[:, 0] > fault.first_value_above
    return struck


def _spoil(fault: Fault, right: Array, previous: Array) -> Array:
    if fault.effect in ("zeros", "nan"):
        return np.full_like(right, np.nan if fault.effect == "nan" and is_float(right.dtype) else 0)
    if fault.effect == "leak":
        return np.broadcast_to(right[0], right.shape)
    if fault.effect == "stale":
        return np.resize(previous, right.shape)
    if not is_float(right.dtype):
        return ~right if right.dtype == bool else right + 1
    # Garbage does not depend on the row's place, so twin rows agree with each other, as in the best-known real fault.
    shift = right.shape[1] // 2 + (0 if fault.same_at_every_size or fault.from_size == 1 else len(right) - 2)
    return right + fault.amount * (right if fault.effect == "scale" else np.roll(right, shift, axis=1))
