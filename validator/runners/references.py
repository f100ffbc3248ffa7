"""Open the reference for a served model: an ONNX file, or a shadow that Triton serves."""

import os
import random
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from validator.core.errors import (
    BucketOutage,
    InferenceError,
    ReferenceUnusable,
    TritonError,
    TritonUnreachable,
    UsageError,
)
from validator.core.memory import request_byte_limit
from validator.core.paths import shown
from validator.core.results import ReferenceInfo
from validator.core.settings import Settings
from validator.core.tensors import VARIABLE, Signature, Tensors, TensorSpec, is_float
from validator.inputs.source import BF16_NUDGE, nudged
from validator.repository.buckets.files import outage_of
from validator.repository.config.traits import instance_count, is_onnx, queue_policy, signature_of, uses_tensorrt
from validator.repository.files import matching_version, onnx_file, outage_for, reference_file, shadow_names
from validator.runners.base import AsSent, Reference, Reply, Roundable
from validator.runners.cached import AnswerCache, CachedReference
from validator.runners.clients import ClientMemory
from validator.runners.pipeline import PipelineRunner
from validator.runners.ragged import as_served
from validator.runners.stage import as_inference_errors
from validator.runners.triton import TritonRunner
from validator.triton.served import ServedModel, served_model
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


class _Namesake(ShadowReference):
    """The same model on another Triton, as a baseline that is recorded on demand."""

    def __init__(self, server: TritonServer, model: ServedModel, guard_bytes: int) -> None:
        super().__init__(server, model, guard_bytes=guard_bytes)
        self.info = replace(self.info, is_earlier=True)

    def infer_rounded(self, inputs: Tensors) -> Reply:
        if moved := nudged(inputs, np.random.default_rng(0), BF16_NUDGE):
            return self.infer(moved)
        raise ReferenceUnusable("it has no input that can be nudged")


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


@dataclass(frozen=True)
class _Unusable:
    """Fails on first use like any other bad reference, so that the batch check still runs and says why."""

    error: ReferenceUnusable

    @property
    def info(self) -> ReferenceInfo:
        raise self.error

    @property
    def signature(self) -> Signature:
        raise self.error

    def infer(self, inputs: Tensors) -> Reply:
        raise self.error


@contextmanager
def open_reference(
    server: TritonServer, settings: Settings, name: str, version: str, cache: AnswerCache | None = None
) -> Iterator[Reference | None]:
    with ExitStack() as stack:
        try:
            reference = _open(stack, server, settings, name, version, cache or AnswerCache())
        except ReferenceUnusable as error:
            reference = _Unusable(error)
        except TritonError as error:
            reference = _Unusable(ReferenceUnusable(str(error)))
        yield reference


def _open(
    stack: ExitStack, server: TritonServer, settings: Settings, name: str, version: str, cache: AnswerCache
) -> Reference | None:
    named = settings.for_model(name).reference
    # What we last saw of a bucket may lack a reference, or hold an older engine's.
    if outage := outage_for(settings.repository, name) or outage_of([named.path] if named and named.path else []):
        raise BucketOutage(outage)
    path = reference_file(settings, name, version)
    file = stack.enter_context(closing(CachedReference(path, settings, cache))) if path else None
    if named and not named.path:
        host = _second_triton(stack, settings.for_other_triton(named.triton, named)) if named.triton else server
        is_default = name not in settings.models or settings.models[name].reference is None
        if named.is_namesake and is_default and all(entry.name != name for entry in host.index()):
            return _open(stack, server, _without_default(settings), name, version, cache)  # It is a new model.
        own = named_shadow(host, named.model or name, named.version, version, named.is_namesake)
        if (host.address, *own.key) == (server.address, name, version):
            raise ReferenceUnusable("`reference` names the model itself; name its ONNX source or another version")
        if named.is_namesake:
            return _Namesake(host, own, request_byte_limit(settings.max_request_bytes))
        if _is_served_from(own, path):
            return _shadow(host, own, settings, path, file)
    # A sibling that Triton already holds costs no more GPU memory, unlike our own copy of its file.
    shadow = None if named or onnx_file(settings, name, version) else sibling_shadow(server, name, version)
    if shadow and _is_served_from(shadow, path):
        return _shadow(server, shadow, settings, path, file)
    if path and not os.access(path, os.R_OK):
        raise ReferenceUnusable(f"{shown(path)} is missing or cannot be read; correct `reference`, or mount it")
    with suppress(TritonError):  # Only a private copy may be served, under another name.
        return file and as_served(file, server.config(name, version))
    return file


def _is_served_from(shadow: ServedModel, path: Path | None) -> bool:
    """Otherwise the disk has a version of the shadow that fits the engine better than the one that is served."""
    return path is None or shadow.version in (path.parent.name, path.parent.parent.name)


def _without_default(settings: Settings) -> Settings:
    return settings.model_copy(update={"defaults": settings.defaults.model_copy(update={"reference": None})})


def _shadow(
    host: TritonServer, model: ServedModel, settings: Settings, path: Path | None, file: CachedReference | None
) -> ShadowReference:
    guard_bytes = request_byte_limit(settings.max_request_bytes)
    return ShadowReference(host, model, path, file and as_served(file, model.config), guard_bytes)


def _second_triton(stack: ExitStack, settings: Settings) -> TritonServer:
    """The usual advice for a failed connection would point to the main server's keys."""
    try:
        host = stack.enter_context(TritonServer(settings))
        host.index()
    except UsageError as error:
        raise ReferenceUnusable(f"reference.{error}") from None
    except TritonError as error:
        raise ReferenceUnusable(f"{error}. This Triton's address and credentials go inside `reference`") from None
    return host


def sibling_shadow(server: TritonServer, name: str, version: str) -> ServedModel | None:
    for sibling in shadow_names(name):
        served = server.versions(sibling)
        if served and (chosen := matching_version(served, version, server.versions(name)[-1:] in ([version], []))):
            shadow = served_model(server, sibling, chosen)
            if is_onnx(shadow.config) and not uses_tensorrt(shadow.config):
                return shadow
    return None


def named_shadow(
    server: TritonServer, name: str, wanted: str | None, engine_version: str, is_namesake: bool = False
) -> ServedModel:
    ready = server.versions(name)
    chosen = matching_version(ready, wanted or engine_version, newest=wanted is None)
    if chosen is None:
        which = f"version {wanted} of {name}" if wanted else name
        raise ReferenceUnusable(f"Triton at {server.address} does not serve {which}; load it, or correct `reference`")
    shadow = served_model(server, name, chosen)
    if is_onnx(shadow.config) and uses_tensorrt(shadow.config) and not is_namesake:
        raise ReferenceUnusable(
            f"{name} uses the TensorRT accelerator and may share the fault; remove it from its config"
        )
    return shadow
