"""Runs inside Triton's Python backend, in place of the C++ TensorRT and ONNX Runtime backends.

A `model.plan` may be a real engine or a stand-in. `load_rules` has what the C++ backends fill in and refuse.
"""

import fcntl
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np
import triton_python_backend_utils as pb

from validator.core.errors import InferenceError
from validator.core.tensors import DTYPES, Tensors
from validator.demo.load_rules import onnxruntime, tensorrt
from validator.demo.load_rules.tensors import Config, session_tensors
from validator.demo.standin import MAGIC, StandIn, StandInRunner, cpu_session
from validator.runners.base import Reply, Runner
from validator.runners.ragged import Joining

if TYPE_CHECKING:
    from validator.runners.tensorrt import TensorRTRunner


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config: Any) -> Any:
        # The dictionary is Triton's own, and takes changes that the setters refuse, such as a `reshape`.
        _ModelFile(config.as_dict()).complete_config()
        return config

    def initialize(self, arguments: dict[str, str]) -> None:
        self._config: Config = json.loads(arguments["model_config"])
        self._joining, file = Joining(self._config), _ModelFile(self._config)
        self._runner = file.open(instance=int(arguments["model_instance_name"].rsplit("_", 1)[-1]))
        self._lock = file.open_as_lock()

    def execute(self, requests: list[Any]) -> list[Any]:
        """Joins the requests into one batch, as the real backends do."""
        # DLPack, because under NumPy 2 `as_numpy` and `pb.Tensor` silently give empty data.
        parts = [{tensor.name(): np.from_dlpack(tensor) for tensor in request.inputs()} for request in requests]
        try:
            replies = self._joining.split(self._run(parts), parts)
        except InferenceError as error:
            return [pb.InferenceResponse(error=pb.TritonError(str(error))) for _ in requests]
        responses = []
        for request, outputs in zip(requests, replies, strict=True):
            tensors = [
                pb.Tensor.from_dlpack(name, np.require(outputs[name], requirements=["C", "W"]))
                for name in request.requested_output_names()
                if name in outputs
            ]
            responses.append(pb.InferenceResponse(tensors))
        return responses

    def _run(self, parts: Sequence[Tensors]) -> Tensors:
        joined = self._joining.join(parts)
        if not isinstance(self._runner, StandInRunner):
            return self._runner.infer(joined).outputs
        with _executing(self._lock) if self._lock else nullcontext(False) as overlapping:
            return self._runner.infer(
                joined, len(parts) > 1, overlapping, parts if self._joining.ragged else ()
            ).outputs


@contextmanager
def _executing(lock: IO[bytes]) -> Iterator[bool]:
    """Whether another instance is executing already. Each is a process, and shares the lock while it executes."""
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        overlapping = False
    except BlockingIOError:
        overlapping = True
    fcntl.flock(lock, fcntl.LOCK_SH)
    try:
        yield overlapping
    finally:
        fcntl.flock(lock, fcntl.LOCK_UN)


class _Zeros:
    def __init__(self, config: Config) -> None:
        self._config = config

    def infer(self, inputs: Tensors) -> Reply:
        batch = [len(next(iter(inputs.values())))] if self._config["max_batch_size"] else []
        return Reply(
            {
                output["name"]: np.zeros(
                    batch + [abs(size) for size in output.get("reshape", {}).get("shape", output["dims"])],
                    DTYPES[output["data_type"].removeprefix("TYPE_")],
                )
                for output in self._config["output"]
            }
        )


class _ModelFile:
    """The file that the config names. It is read no further than a rule needs, since auto-completion reads it too."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._is_onnx = config["backend"] == "onnxruntime"
        path = Path(pb.get_model_dir()) / (onnxruntime if self._is_onnx else tensorrt).file_name(config)
        self._path = path / "model.onnx" if path.is_dir() else path
        with self._path.open("rb") as file:
            is_standin = file.read(len(MAGIC)) == MAGIC
        self._standin = StandIn.from_plan(self._path.read_bytes()) if is_standin else None
        self._has_graph = self._standin is None or bool(self._standin.onnx)

    def complete_config(self) -> None:
        config = self._config
        if not self._is_onnx:
            tensorrt.complete(config, self._engine(with_tensors=tensorrt.leaves_gaps(config)))
        elif self._has_graph and onnxruntime.leaves_gaps(config):
            onnxruntime.complete(config, session_tensors(self._session))

    def open(self, instance: int) -> Runner:
        if not self._is_onnx:
            tensorrt.check(self._config, self._engine(with_tensors=True))
        elif self._has_graph:
            onnxruntime.check(self._config, session_tensors(self._session))
        if not self._has_graph:
            return _Zeros(self._config)
        if self._standin or self._is_onnx:
            return StandInRunner(self._standin or StandIn(), instance, self._session)
        return self._real_engine

    def open_as_lock(self) -> IO[bytes] | None:
        """Only for a fault that needs it."""
        is_needed = self._standin and any(fault.only_overlapping for fault in self._standin.faults)
        return self._path.open("rb") if is_needed else None

    def _engine(self, with_tensors: bool) -> tensorrt.Engine:
        if self._standin is None:
            return tensorrt.real_engine(self._real_engine.facts)
        tensors = session_tensors(self._session) if with_tensors and self._has_graph else None
        return tensorrt.Engine(self._standin.profiles, tensors)

    @cached_property
    def _session(self) -> Any:
        if self._standin:
            return cpu_session(self._standin.onnx)
        onnxruntime.check_versions(self._path)
        return cpu_session(str(self._path))

    @cached_property
    def _real_engine(self) -> "TensorRTRunner":
        from validator.runners.tensorrt import TensorRTRunner

        listed = {int(number) for group in self._config["instance_group"] for number in group["profile"]}
        return TensorRTRunner(self._path.read_bytes(), profiles=sorted(listed) or [0])
