"""The HTTP answers. None changes anything, and none waits for the worker."""

import json
import re
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from http import HTTPStatus
from importlib.resources import files
from typing import Protocol
from urllib.parse import parse_qsl

from prometheus_client import generate_latest

from validator.core.errors import TritonError, TritonTimeout, TritonUnreachable
from validator.core.results import Report
from validator.core.results_json import report_json
from validator.core.settings import Settings
from validator.repository.config import ModelConfig
from validator.repository.config.marks import is_marked
from validator.repository.config.traits import uses_tensorrt
from validator.serve.http.gate import Decision, Gate, Question, why_not_proven
from validator.serve.http.metrics import FaultLabeller, registry_for
from validator.serve.snapshot import Snapshot
from validator.state.record import Mitigation
from validator.triton.configs import served_config
from validator.triton.server import TritonServer

_SECONDS = 3.0
"""For all the calls together, well inside a probe's timeout."""
_SWITCHES = {"require_reference": "requ.*ref", "same_answers": "same.*ans"}
"""Each with the pattern of its near misses."""
_JSON_TYPE = "application/json"
_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class RestartWatch:
    """The one thing that takes readiness back: a restart has cost Triton a quarantine that only its memory held.

    A mere load does not, since a deployment reaches all replicas at once and would drain them together.
    Triton is asked at each request, since it can go and come back before the worker looks again.
    """

    def __init__(self, server: TritonServer) -> None:
        self._server, self._lock = server, threading.Lock()
        self._outages = 0
        self._lost: set[str] = set()
        """Models whose quarantine has not been seen since Triton went away."""

    def why_not_ready(self, snapshot: Snapshot) -> str | None:
        overrides, deadline = snapshot.overrides, time.monotonic() + _SECONDS
        with self._lock:
            if snapshot.outages > self._outages:
                self._outages, self._lost = snapshot.outages, set(overrides)
            self._lost &= overrides.keys()
            try:
                for name in sorted(self._lost) or list(overrides)[:1]:
                    served = served_config(self._server, name, timeout=max(0.001, deadline - time.monotonic()))
                    if _holds(overrides[name], served):
                        self._lost.discard(name)
                    elif served and name in self._lost:
                        return f"Triton has lost the {overrides[name]} of {name}, and it is not back yet"
            except TritonError as error:
                if isinstance(error, TritonUnreachable) and not isinstance(error, TritonTimeout):
                    self._lost = set(overrides)
                if self._lost:
                    return f"Triton comes back without the quarantine of {min(self._lost)}: {error}"
        return None


def _holds(mitigation: Mitigation, served: ModelConfig | None) -> bool:
    if served is None or mitigation.action == "unload":
        return served is None and mitigation.action == "unload"
    if mitigation.barred:
        return is_marked(served)
    return not uses_tensorrt(served) if mitigation.action == "fallback" else mitigation.allows(served.max_batch_size)


class Progress(Protocol):
    """The worker, as HTTP sees it."""

    snapshot: Snapshot
    has_been_ready: bool

    def is_alive(self) -> bool: ...


@dataclass(frozen=True)
class Request:
    query: str = ""
    body: bytes = b""
    arrived_at: float = field(default_factory=time.monotonic)


@dataclass(frozen=True)
class Response:
    status: HTTPStatus
    body: bytes
    content_type: str = "text/plain; charset=utf-8"


Route = Callable[[Request], Response]


def text(status: HTTPStatus, message: str) -> Response:
    return Response(status, f"{message}\n".encode(errors="replace"))


def _runbook(_: Request) -> Response:
    page = files("validator.serve.http") / "runbook.html"
    return Response(HTTPStatus.OK, page.read_bytes(), "text/html; charset=utf-8")


class Routes:
    def __init__(self, worker: Progress, server: TritonServer, settings: Settings) -> None:
        """`server` is a connection of the routes' own, with a short deadline."""
        self._worker, self._settings = worker, settings
        self._decisions = Gate(lambda: worker.snapshot, server, settings)
        self._registry = registry_for(lambda: worker.snapshot, FaultLabeller(settings))
        self._restarts, self._has_been_proven = RestartWatch(server), False
        self.by_path: Mapping[str, Mapping[str, Route]] = {
            "/metrics": {"GET": self._metrics},
            "/healthz": {"GET": self._health},
            "/readyz": {"GET": self._readiness},
            "/verdicts": {"GET": self._verdicts},
            "/gate": {"GET": self._gate},
            "/gate/strict": {"GET": self._strict_gate, "POST": self._strict_gate},
            "/runbook": {"GET": _runbook},
        }

    def _metrics(self, _: Request) -> Response:
        return Response(HTTPStatus.OK, generate_latest(self._registry), _METRICS_TYPE)

    def _health(self, _: Request) -> Response:
        if self._worker.is_alive():
            return text(HTTPStatus.OK, "ok")
        return text(HTTPStatus.SERVICE_UNAVAILABLE, "the worker has outlasted every deadline; restart this process")

    def _readiness(self, request: Request) -> Response:
        try:
            required = _is_on("require_reference", parse_qsl(request.query, keep_blank_values=True))
        except ValueError as error:
            return text(HTTPStatus.BAD_REQUEST, str(error))
        snapshot, has_been_ready = self._worker.snapshot, self._worker.has_been_ready
        reason = snapshot.why_not_ready()
        if required:
            reason = reason or why_not_proven(snapshot)
            if reason is None:
                self._has_been_proven = True
            has_been_ready = self._has_been_proven
        if has_been_ready or reason is None:
            reason = self._restarts.why_not_ready(snapshot)
        if reason is None:
            return text(HTTPStatus.OK, "ready")
        return text(HTTPStatus.SERVICE_UNAVAILABLE, f"not ready: {reason}")

    def _verdicts(self, _: Request) -> Response:
        snapshot = self._worker.snapshot
        results = tuple(view.result for view in snapshot.views)
        document = report_json(Report(results, self._settings.triton, snapshot.versions, snapshot.triton_error))
        for fields, view in zip(document["models"], snapshot.views, strict=True):
            fields |= {"stale": view.stale, "contained": snapshot.is_contained(view)}
        document["waiting"] = [{"name": name, "version": version} for name, version in snapshot.waiting]
        document["quarantines"] = [asdict(status) for status in snapshot.quarantines.values()]
        return Response(HTTPStatus.OK, json.dumps(document).encode() + b"\n", _JSON_TYPE)

    def _gate(self, request: Request) -> Response:
        """Argo Rollouts takes any status but 2xx for an error of its own, so the body carries the answer."""
        return Response(HTTPStatus.OK, self._decide(request).body, _JSON_TYPE)

    def _strict_gate(self, request: Request) -> Response:
        """Flagger reads only the status."""
        decision = self._decide(request)
        return Response(HTTPStatus.OK if decision.passed else HTTPStatus.PRECONDITION_FAILED, decision.body, _JSON_TYPE)

    def _decide(self, request: Request) -> Decision:
        try:
            asked = _asked_in_query(request.query) + _asked_in_body(request.body)
            switches = {name: _is_on(name, asked) for name in _SWITCHES}
        except ValueError as error:
            return Decision(False, True, str(error))
        names = tuple(value for key, value in asked if key == "model" and value)
        return self._decisions.ask(Question(names, **switches), request.arrived_at)


def _asked_in_query(query: str) -> list[tuple[str, str]]:
    """A misspelt parameter must not pass a rollout on the strength of other models, or without a reference."""
    pairs = parse_qsl(query, keep_blank_values=True)
    if unknown := [key for key, _ in pairs if key not in ("model", *_SWITCHES)]:
        raise ValueError(f"unknown parameter {unknown[0]!r}; the only ones are `model`, `{'` and `'.join(_SWITCHES)}`")
    return pairs


def _asked_in_body(body: bytes) -> list[tuple[str, str]]:
    try:
        metadata = json.loads(body).get("metadata") or {} if body.strip() else {}
        names = [("model", name.strip()) for name in metadata.get("model", "").split(",")]
        return names + [(key, str(value)) for key, value in metadata.items() if key != "model"]
    except (ValueError, AttributeError, RecursionError):
        raise ValueError('the body must be empty, or JSON like {"metadata": {"model": "a,b"}}') from None


def _is_on(switch: str, asked: list[tuple[str, str]]) -> bool:
    """Other keys may be anyone's, but a near miss must not pass for the default."""
    said = {f"{key}={value.lower()}" for key, value in asked if re.match(_SWITCHES[switch], key.lower())}
    if unknown := said - {f"{switch}=true", f"{switch}=false"}:
        raise ValueError(f"expected {switch}=true or false, not {min(unknown)!r}")
    return f"{switch}=true" in said
