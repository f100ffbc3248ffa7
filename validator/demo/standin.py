"""A CPU stand-in for a TensorRT engine: an ONNX graph with simulated faults, stored as a `model.plan`."""

from __future__ import annotations

import json
import time
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import product
from typing import Any, Literal

import numpy as np

from validator.core.errors import InferenceError
from validator.core.tensors import Array, Tensors, is_float
from validator.runners.base import Reply

MAGIC = b"triton-validator stand-in, not a TensorRT plan\n"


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


@dataclass(frozen=True)
class StandIn:
    onnx: bytes = field(default=b"", repr=False)
    """With no graph, the backend answers zeros for whatever outputs the config lists."""
    faults: tuple[Fault, ...] = ()
    noise: float = 0.0
    """Rounding error at every batch size."""
    batch_noise: float = 0.0
    """Further rounding error in a batch, different at each size."""
    profiles: tuple[tuple[int, int], ...] = ()
    """The smallest and largest batch of each optimisation profile. With none, any batch runs."""
    length_range: tuple[int, int] | None = None
    """What the profile admits on axis 1."""
    length_ranges: tuple[tuple[int, int], ...] = ()
    """The same for each of several profiles."""
    seconds: float = 0.0
    """Added to each execution."""
    seconds_per_row: float = 0.0
    """Added for each row of an execution, so that a large batch holds up the requests behind it."""

    def to_plan(self) -> bytes:
        header = asdict(self)
        del header["onnx"]
        return MAGIC + json.dumps(header).encode() + b"\n" + self.onnx

    @classmethod
    def from_plan(cls, plan: bytes) -> StandIn:
        header, _, onnx = plan.removeprefix(MAGIC).partition(b"\n")
        parsed = cls(onnx, **json.loads(header))
        return replace(parsed, faults=tuple(Fault(**fault) for fault in json.loads(header)["faults"]))


def cpu_session(onnx: bytes | str) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(onnx, options, providers=["CPUExecutionProvider"])


class StandInRunner:
    """Runs a stand-in in this process. Triton's stand-in backend wraps one."""

    def __init__(self, standin: StandIn, instance: int = 0, session: Any = None) -> None:
        self._standin, self._instance = standin, instance
        self._session = session or cpu_session(standin.onnx)
        self._output_names = [output.name for output in self._session.get_outputs()]
        self._executions = 0
        self._sizes_run: set[object] = set()
        self._previous: Tensors = {}

    def infer(
        self, inputs: Tensors, merged: bool = False, overlapping: bool = False, ragged: Sequence[Tensors] = ()
    ) -> Reply:
        """`ragged` has the requests that `inputs` was flattened from. Faults and profiles go by their shapes."""
        standin, rows = self._standin, _padded(ragged) if ragged else inputs
        self._refuse_outside_profile(rows)
        try:
            right = dict(zip(self._output_names, self._session.run(None, dict(inputs)), strict=True))
        except Exception as error:  # ONNX Runtime's exceptions share no base class.
            raise InferenceError(str(error)) from None
        self._executions += 1
        size = rows[min(rows)].shape[:1]
        unequal = any(each[name].shape[1:] != rows[name].shape[1:] for each in ragged for name in rows)
        warm = size in self._sizes_run
        execution = Execution(
            rows, self._executions, self._previous, merged, self._instance, warm, unequal, overlapping
        )
        self._sizes_run.add(size)
        self._previous, outputs = right, {}
        for name, values in right.items():
            values = add_rounding(values, standin.noise, kernel=0)
            if standin.batch_noise and len(values) > 1:
                values = add_rounding(values, standin.batch_noise, kernel=len(values))
            for fault in standin.faults:
                values = inject(fault, name, values, execution)
            outputs[name] = values
        if standin.seconds or standin.seconds_per_row:
            time.sleep(standin.seconds + standin.seconds_per_row * len(execution.first_input))
        return Reply(outputs)

    def _refuse_outside_profile(self, inputs: Tensors) -> None:
        """In the words of the TensorRT backend's source, which are the only hint of a profile that a client gets."""
        standin = self._standin
        batches, lengths = standin.profiles or (None,), standin.length_ranges or (standin.length_range,)
        profiles = zip(batches, lengths, strict=True) if len(batches) == len(lengths) else product(batches, lengths)
        refusals = [next(_refusals(inputs, profile), None) for profile in profiles]
        if all(refusals):  # The backend then goes on with the first profile.
            raise InferenceError(refusals[0])


def _padded(requests: Sequence[Tensors]) -> Tensors:
    """As one batch, with zeros after the shorter rows."""
    batch = {}
    for name in requests[0]:
        longest = np.max([each[name].shape for each in requests], axis=0)
        gaps = ([(0, 0), *((0, gap) for gap in (longest - each[name].shape)[1:])] for each in requests)
        batch[name] = np.concatenate([np.pad(each[name], gap) for each, gap in zip(requests, gaps, strict=True)])
    return batch


def _refusals(inputs: Tensors, profile: Sequence[tuple[int, int] | None]) -> Iterator[str]:
    for name, values in inputs.items():
        for axis, (size, ends) in enumerate(zip(values.shape, profile, strict=False)):
            if ends and not ends[0] <= size <= ends[1]:
                yield (
                    f"request specifies invalid shape for input '{name}' for stand-in. Error details: "
                    f"model expected the shape of dimension {axis} to be between {ends[0]} and {ends[1]} "
                    f"but received {size}"
                )
