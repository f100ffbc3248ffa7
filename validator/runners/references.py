"""Open the reference for a served model."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from validator.core.errors import BucketOutage, ReferenceUnusable, TritonError, UsageError
from validator.core.memory import request_byte_limit
from validator.core.paths import shown
from validator.core.results import ReferenceInfo
from validator.core.settings import Settings
from validator.core.tensors import Signature, Tensors
from validator.repository.buckets.files import outage_of
from validator.repository.config.traits import is_onnx, uses_tensorrt
from validator.repository.files import outage_for, shadow_names
from validator.repository.references import matching_version, onnx_file, reference_file
from validator.runners.base import Reference, Reply
from validator.runners.cached import AnswerCache, CachedReference
from validator.runners.ragged import as_served
from validator.runners.shadow import ShadowReference
from validator.triton.served import ServedModel, served_model
from validator.triton.server import TritonServer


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
    if named and named.model:
        host = _second_triton(stack, settings.for_other_triton(named.triton, named)) if named.triton else server
        own = named_shadow(host, named.model, named.version, version)
        if (host.address, *own.key) == (server.address, name, version):
            raise ReferenceUnusable("`reference` names the model itself; name its ONNX source or another version")
        return _shadow(host, own, settings, path, file)
    # A sibling that Triton already holds costs no more GPU memory, unlike our own copy of its file.
    if not (named or onnx_file(settings, name, version)) and (shadow := sibling_shadow(server, name, version)):
        return _shadow(server, shadow, settings, path, file)
    if path and not os.access(path, os.R_OK):
        raise ReferenceUnusable(f"{shown(path)} is missing or cannot be read; correct `reference`, or mount it")
    with suppress(TritonError):  # Only a private copy may be served, under another name.
        return file and as_served(file, server.config(name, version))
    return file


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


def named_shadow(server: TritonServer, name: str, wanted: str | None, engine_version: str) -> ServedModel:
    ready = server.versions(name)
    chosen = matching_version(ready, wanted or engine_version, newest=wanted is None)
    if chosen is None:
        which = f"version {wanted} of {name}" if wanted else name
        raise ReferenceUnusable(f"Triton at {server.address} does not serve {which}; load it, or correct `reference`")
    shadow = served_model(server, name, chosen)
    if is_onnx(shadow.config) and uses_tensorrt(shadow.config):
        raise ReferenceUnusable(
            f"{name} uses the TensorRT accelerator and may share the fault; remove it from its config"
        )
    return shadow
