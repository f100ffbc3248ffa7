"""A model that Triton serves, used as the reference. For a pipeline, that is another ensemble."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from validator.core.errors import InferenceError, ReferenceUnusable, TritonUnreachable
from validator.core.results import ReferenceInfo
from validator.core.tensors import VARIABLE, Signature, Tensors, TensorSpec, is_float
from validator.repository.config.traits import instance_count, is_onnx, queue_policy, signature_of, uses_tensorrt
from validator.runners.base import AsSent, Reference, Reply
from validator.runners.clients import ClientMemory
from validator.runners.onnx_source import Roundable
from validator.runners.pipeline import PipelineRunner
from validator.runners.stage import as_inference_errors
from validator.runners.triton import TritonRunner
from validator.triton.served import ServedModel
from validator.triton.server import TritonServer
from validator.triton.wire import can_be_salted, decode, digest, encode, salted

_TRIES = 12
_ALIKE = 0.01
"""Of the largest value. It leaves room for the bits that are flipped to get past a response cache."""


class ShadowReference:
    def __init__(
        self,
        server: TritonServer,
        model: ServedModel,
        onnx_path: Path | None = None,
        file: Roundable | None = None,
        guard_bytes: int = 0,
    ) -> None:
        self.server, self.model, self._file, self._guard_bytes = server, model, file, guard_bytes
        config, parts = model.config, (model, *model.members)
        is_engine = bool(model.engines) if model.members else uses_tensorrt(config) or not is_onnx(config)
        source = f"model {model.name} v{model.version} on {server.address}"
        self.info = ReferenceInfo(source, "triton", onnx_path, is_engine)
        self.must_run_as_sent = is_engine and any(queue_policy(part.config).merges for part in parts)
        """It may be wrong in batches, and its batcher may put our request into one."""
        self._caches = any(part.config.response_cache.enable for part in parts)
        self._may_be_overtaken = self._caches or instance_count(config) > 1
        """By its guard. A client's lone request then passes for ours if that is counted late, so it takes two."""
        self._answers: dict[bytes, Reply] = {}
        """To questions that its response cache would answer from now on."""
        self._gave_up = False
        """On the last question. To spare its clients, the next gets one try."""
        declared = signature_of(config)

        def whole(spec: TensorSpec) -> TensorSpec:
            has_rows = declared.max_batch_size and not spec.is_shape_tensor
            return replace(spec, shape=(VARIABLE, *spec.shape)) if has_rows else spec

        self.signature = Signature(tuple(map(whole, declared.inputs)), tuple(map(whole, declared.outputs)))

    def infer(self, inputs: Tensors) -> Reply:
        try:
            if self.must_run_as_sent:
                return self._infer_as_sent(inputs)
            request = encode(*self.model.key, salted(inputs) if self._caches else inputs)
            with as_inference_errors():
                return Reply(decode(self.server.infer(request)))
        except TritonUnreachable as error:
            raise ReferenceUnusable(str(error)) from None

    def infer_rounded(self, inputs: Tensors) -> Reply:
        if self._file is None:
            raise ReferenceUnusable("its ONNX file is not at hand")
        return self._file.infer_rounded(inputs)

    def _infer_as_sent(self, inputs: Tensors) -> Reply:
        if not self._caches or can_be_salted(inputs):
            return self.retry_until_as_sent(self._runner.infer_apart, inputs)
        if (key := digest(inputs)) not in self._answers:
            self._answers[key] = self.retry_until_as_sent(self._runner.infer_apart, inputs)
        return self._answers[key]

    def retry_until_as_sent(self, infer: Callable[[Tensors], Reply], inputs: Tensors) -> Reply:
        """Only `SURE` will do. Doubtful answers that agree prove nothing, since merges of one size spoil alike."""
        sure: list[Tensors] = []
        for _ in range((1 if self._gave_up else _TRIES) * (1 + self._may_be_overtaken)):
            started, reply = time.monotonic(), infer(inputs)
            if reply.as_sent is AsSent.CACHED:
                raise InferenceError("its response cache holds an answer that may come from a batch; turn it off")
            if reply.clients:  # Their turn. Uneven, to fall out of step with them.
                time.sleep(random.uniform(0.5, 1.5) * (time.monotonic() - started))
            if reply.as_sent is not AsSent.SURE:
                continue
            if not (reply.clients and self._may_be_overtaken) or any(_are_alike(reply.outputs, each) for each in sure):
                self._gave_up = False
                return Reply(reply.outputs)
            sure.append(reply.outputs)
        self._gave_up = True
        raise InferenceError(
            "it is too busy to run our request apart from its clients', and an engine may be wrong in batches; "
            "use the ONNX file as the reference, or a copy that has no clients"
        )

    @cached_property
    def _runner(self) -> TritonRunner | PipelineRunner:
        server, model = self.server, self.model
        runner = (
            PipelineRunner(server, model, {})
            if model.members
            else TritonRunner(server, model.config, model.version, self._guard_bytes, ClientMemory(), False)
        )
        runner.has_clients_to_join(look_closely=True)  # So that the first question has its guards too.
        return runner


def _are_alike(one: Tensors, other: Tensors) -> bool:
    for name, values in one.items():
        room = _ALIKE * float(np.abs(values[np.isfinite(values)]).max(initial=0)) if is_float(values.dtype) else 0
        pair = values.astype(np.float64), other[name].astype(np.float64)
        if values.shape != other[name].shape or not np.allclose(*pair, 0, room, equal_nan=True):
            return False
    return True


@dataclass(frozen=True)
class _PipelineReference:
    info: ReferenceInfo
    signature: Signature
    shadow: ShadowReference
    runner: PipelineRunner

    def infer(self, inputs: Tensors) -> Reply:
        shadow, infer = self.shadow, partial(self.runner.infer_on, self.shadow.model)
        try:
            return shadow.retry_until_as_sent(infer, inputs) if shadow.must_run_as_sent else infer(inputs)
        except TritonUnreachable as error:
            raise ReferenceUnusable(str(error)) from None


def beside_pipeline(reference: Reference | None, server: TritonServer, runner: PipelineRunner) -> Reference | None:
    if isinstance(reference, ShadowReference) and reference.server is server and reference.model.members:
        for name in (engine.name for engine in reference.model.engines if engine in runner.model.engines):
            runner.uncompared[f"{name} against a reference"] = "the reference holds that engine too"
        return _PipelineReference(reference.info, reference.signature, reference, runner)
    return reference
