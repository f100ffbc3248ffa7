"""Calls to one Triton. Each has a deadline, and each failure becomes an error that says what to do."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import grpc
from google.protobuf import json_format
from tritonclient.grpc import service_pb2, service_pb2_grpc

from validator.core.errors import (
    NoListener,
    NotExplicit,
    NotServed,
    QueueTimeout,
    Restricted,
    TritonError,
    TritonTimeout,
    TritonUnreachable,
    UnreadableFolder,
    UsageError,
)
from validator.core.settings.schema import ConnectionSettings, Secret
from validator.repository.config import ModelConfig
from validator.triton.statistics import SentLog, Statistics, parse_statistics

_HEADER_PREFIX = "triton-grpc-protocol-"
_OPTIONS = (
    ("grpc.max_send_message_length", 2**31 - 1),
    ("grpc.max_receive_message_length", 2**31 - 1),
    # gRPC backs off for up to two minutes by default, which would hide a restarted Triton for that long.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
)
# Only the text tells these apart, and tells them from a lost connection, which is UNAVAILABLE too.
_REFUSALS = {
    "is not allowed if polling": NotExplicit,
    "failed to poll": UnreadableFolder,
    "not at ready state": NotServed,
    "unknown model": NotServed,
    "requested model": NotServed,
    "timeout expired": QueueTimeout,
    "queue size": TritonError,
}
_TRIES = 5

TraceSettings = Mapping[str, Sequence[str]]


def uses_tls(settings: ConnectionSettings) -> bool:
    return bool(settings.tls or settings.tls_ca or settings.tls_certificate)


def open_channel(settings: ConnectionSettings) -> grpc.Channel:
    if not uses_tls(settings):
        return grpc.insecure_channel(settings.triton, _OPTIONS)
    credentials = grpc.ssl_channel_credentials(
        root_certificates=_read_pem(settings.tls_ca, "tls_ca"),
        private_key=_read_pem(settings.tls_key, "tls_key"),
        certificate_chain=_read_pem(settings.tls_certificate, "tls_certificate"),
    )
    name = [("grpc.ssl_target_name_override", settings.tls_server_name)] if settings.tls_server_name else []
    return grpc.secure_channel(settings.triton, credentials, [*_OPTIONS, *name])


def read_headers(settings: ConnectionSettings) -> tuple[tuple[str, str], ...]:
    return tuple((_header_name(key), _read_secret(key, secret)) for key, secret in settings.headers.items())


def _header_name(key: str) -> str:
    if not key.isascii() or not key.translate(str.maketrans("", "", "-_.")).isalnum():
        raise UsageError(f"headers.{key}: a header name takes only letters, digits, '-', '_' and '.'")
    return _HEADER_PREFIX + key.lower().removeprefix(_HEADER_PREFIX)


def _read_secret(key: str, secret: Secret) -> str:
    """Messages name neither the file nor the variable: the secret itself may have been put in their place."""
    if secret.file:
        value = _read(secret.file, f"headers.{key}", "its file").decode("utf-8-sig", "replace").strip()
    else:
        value = os.environ.get(secret.env or "", "").strip()
    if not value or not (value.isascii() and value.isprintable()):
        raise UsageError(
            f"headers.{key}: its {'file' if secret.file else 'variable'} must hold one line of printable ASCII"
        )
    return value


def _read_pem(path: Path | None, key: str) -> bytes | None:
    if path is None:
        return None
    if "-----BEGIN" in str(path):
        raise UsageError(f"{key}: give the path of a PEM file, not its content")
    content = _read(path, key, str(path))
    if b"-----BEGIN" not in content:
        raise UsageError(f"{key}: {path} is not a PEM file; convert it with openssl")
    return content


def _read(path: Path, key: str, shown_as: str) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"{key}: cannot read {shown_as}: {error.strerror}") from None


class IndexEntry(NamedTuple):
    """`version` and `state` are empty for a model that was never loaded."""

    name: str
    version: str
    state: str
    reason: str
    hidden: bool = False
    """Served, though no repository has its folder: that was deleted, or its files came through the API."""

    @property
    def ready(self) -> bool:
        return self.state == "READY"

    @property
    def loading(self) -> bool:
        return self.state == "LOADING"

    @property
    def unloaded(self) -> bool:
        """By a call, or along with a member."""
        return self.reason == "unloaded"


class Look(NamedTuple):
    entries: list[IndexEntry]
    statistics: list[Statistics]
    """Of every ready version, read just after the index."""


class TritonServer:
    def __init__(self, settings: ConnectionSettings) -> None:
        self.address = settings.triton
        self._settings = settings
        self._headers = read_headers(settings)
        self._channel = open_channel(settings)
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        self._parsed: Mapping[bytes, Statistics] = {}
        """By message, from the last reply about all models. It is only ever replaced, so threads need no lock."""
        self.sent = SentLog()

    def __enter__(self) -> TritonServer:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Also cancels calls in flight on other threads."""
        self._channel.close()

    def version(self) -> str:
        return str(self._call("ServerMetadata", service_pb2.ServerMetadataRequest()).version)

    def is_ready(self) -> bool:
        return bool(self._call("ServerReady", service_pb2.ServerReadyRequest()).ready)

    def look(self) -> Look:
        """Triton's index lists only folders. Its statistics add the models that it serves without one."""
        reply = self._call("RepositoryIndex", service_pb2.RepositoryIndexRequest())
        listed = [IndexEntry(model.name, model.version, model.state, model.reason) for model in reply.models]
        names, statistics = {entry.name for entry in listed}, self.statistics()
        hidden = (each for each in statistics if each.name not in names)
        return Look(listed + [IndexEntry(each.name, each.version, "READY", "", True) for each in hidden], statistics)

    def index(self) -> list[IndexEntry]:
        return self.look().entries

    def versions(self, name: str) -> list[str]:
        """Those that are served, oldest first."""
        with suppress(NotServed):
            return sorted((each.version for each in self.statistics(name)), key=int)
        return []

    def config(self, name: str, version: str = "", timeout: float | None = None) -> ModelConfig:
        """The config as served, after auto-completion."""
        return self._call("ModelConfig", service_pb2.ModelConfigRequest(name=name, version=version), timeout).config

    def statistics(self, name: str = "", version: str = "") -> list[Statistics]:
        """Of one version, one model or, with no name, every ready model. Then an idle one keeps its object."""
        if name:
            request = service_pb2.ModelStatisticsRequest(name=name, version=version)
            return list(map(parse_statistics, self._call("ModelStatistics", request).model_stats))
        known, parsed = self._parsed, {}
        for model in self._statistics_of_all().model_stats:
            message = model.SerializeToString()
            parsed[message] = known.get(message) or parse_statistics(model)
        self._parsed = parsed
        return list(parsed.values())

    def load(self, name: str, config: ModelConfig | None = None, files: Mapping[str, bytes] | None = None) -> None:
        """`config` replaces the one on disk. `files` maps paths such as `1/model.onnx` to their bytes."""
        request = service_pb2.RepositoryModelLoadRequest(model_name=name)
        if config is not None:
            request.parameters["config"].string_param = json_format.MessageToJson(
                config, preserving_proto_field_name=True
            )
        for path, content in (files or {}).items():
            request.parameters[f"file:{path}"].bytes_param = content
        self._call("RepositoryModelLoad", request, self._settings.load_timeout)

    def unload(self, name: str) -> None:
        self._call("RepositoryModelUnload", service_pb2.RepositoryModelUnloadRequest(model_name=name))

    def is_explicit(self) -> bool:
        """Whether Triton takes load calls. To find out, we unload a name that nothing has.

        Like any load call, that reloads each ensemble whose member was last reloaded through another ensemble.
        """
        try:
            self.unload(f"triton-validator-{uuid.uuid4().hex}")
        except NotExplicit:
            return False
        return True

    def trace_settings(self, name: str, changes: TraceSettings | None = None) -> TraceSettings:
        """Of a model or, with no name, the global ones. A change to no value makes the model inherit it again."""
        settings = {key: {"value": values} for key, values in (changes or {}).items()}
        reply = self._call("TraceSetting", service_pb2.TraceSettingRequest(model_name=name, settings=settings))
        return {key: list(setting.value) for key, setting in reply.settings.items()}

    def has_shared_memory(self) -> bool:
        """Whether any client has registered a region."""
        system = self._call("SystemSharedMemoryStatus", service_pb2.SystemSharedMemoryStatusRequest())
        cuda = self._call("CudaSharedMemoryStatus", service_pb2.CudaSharedMemoryStatusRequest())
        return bool(system.regions or cuda.regions)

    def infer(self, request: Any, timeout: float | None = None) -> Any:
        with self.sent.sending([request]):
            return self._call("ModelInfer", request, timeout)

    def infer_together(self, requests: Sequence[Any], through: Sequence[tuple[str, str]] = ()) -> Iterator[Any]:
        """Separate calls, so small requests mostly reach the scheduler in this order. `through` is for `sent`."""
        timeout = self._settings.timeout * len(requests)
        with self.sent.sending(requests, through), self._explained(timeout):
            calls = [self._stub.ModelInfer.future(each, timeout=timeout, metadata=self._headers) for each in requests]
            yield from (call.result() for call in calls)

    def infer_in_order(self, requests: Sequence[Any]) -> Iterator[Any]:
        """One stream, so the requests reach the scheduler in this order. Replies come in any order."""
        timeout = self._settings.timeout * len(requests)
        with self.sent.sending(requests), self._explained(timeout):
            for reply in self._stub.ModelStreamInfer(iter(requests), timeout=timeout, metadata=self._headers):
                if reply.error_message:
                    raise self._explain("UNKNOWN", reply.error_message, timeout)
                yield reply.infer_response

    def _statistics_of_all(self) -> Any:
        request = service_pb2.ModelStatisticsRequest()
        for _ in range(_TRIES - 1):
            with suppress(NotServed):  # A model went away during the call.
                return self._call("ModelStatistics", request)
        return self._call("ModelStatistics", request)

    def _call(self, method: str, request: Any, timeout: float | None = None) -> Any:
        timeout = timeout or self._settings.timeout
        with self._explained(timeout):
            return getattr(self._stub, method)(request, timeout=timeout, metadata=self._headers)

    @contextmanager
    def _explained(self, timeout: float) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            raise self._explain(error.code().name, error.details() or "", timeout) from None
        except ValueError as error:
            if "closed channel" not in str(error).lower():
                raise
            raise TritonUnreachable(f"the connection to {self.address} was closed", "CANCELLED") from None

    def _explain(self, code: str, detail: str, timeout: float) -> TritonError:
        if code == "DEADLINE_EXCEEDED":
            advice = "It is overloaded, frozen or behind a firewall; if it is only slow, raise `timeout`"
            return TritonTimeout(f"Triton at {self.address} did not answer in {timeout:g} s. {advice}", code, detail)
        if "protocol is restricted" in detail:
            return Restricted(f"Triton at {self.address}: {detail}. Give its value under `headers`", code, detail)
        refusal = next((kind for words, kind in _REFUSALS.items() if words in detail), None)
        if refusal or code not in ("UNAVAILABLE", "CANCELLED"):
            return (refusal or TritonError)(detail, code)
        if "refused" in detail.lower():
            advice = "nothing listens there. Start Triton, wait for it to load its models, or correct --triton"
            return NoListener(f"cannot reach Triton at {self.address}: {advice}", code, detail)
        return TritonUnreachable(f"cannot reach Triton at {self.address}: {self._likely_cause(detail)}", code, detail)

    def _likely_cause(self, detail: str) -> str:
        text = detail.lower()
        if "dns" in text or "resolv" in text:
            return "the host name does not resolve. Correct --triton"
        if "server not ready" in text or "exiting" in text:
            return "it is starting or shutting down"
        if uses_tls(self._settings):
            return (
                f"it may be restarting, not use TLS, or want other certificates; check the `tls_*` settings ({detail})"
            )
        return f"it may be restarting, want TLS (`tls: true`), or this is its HTTP port, not gRPC (8001) ({detail})"
