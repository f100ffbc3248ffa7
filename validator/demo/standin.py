"""A CPU stand-in for a TensorRT engine: an ONNX graph with simulated faults, stored as a `model.plan`."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import product
from typing import Any

import numpy as np

from validator.core.errors import InferenceError
from validator.core.tensors import Tensors
from validator.demo.faults import Execution, Fault, add_rounding, inject
from validator.runners.base import Reply

MAGIC = b"triton-validator stand-in, not a TensorRT plan\n"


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
