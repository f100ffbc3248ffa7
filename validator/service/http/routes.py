"""The HTTP answers. None changes anything, and none waits for the worker."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from http import HTTPStatus
from importlib.resources import files
from typing import Any, Protocol
from urllib.parse import parse_qsl

from prometheus_client import generate_latest

from validator.results import Report
from validator.results.codec import report_json, result_json
from validator.service.http.faults import FaultLabeller
from validator.service.http.gate import Decision, decide, why_not_proven
from validator.service.http.metrics import registry_for
from validator.service.http.readiness import RestartWatch
from validator.service.snapshot import Snapshot
from validator.settings import Settings
from validator.triton.server import TritonServer

_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class Progress(Protocol):
    """The worker, as HTTP sees it."""

    snapshot: Snapshot
    has_been_ready: bool

    def is_alive(self) -> bool: ...


@dataclass(frozen=True)
class Request:
    query: str = ""
    body: bytes = b""


@dataclass(frozen=True)
class Response:
    status: HTTPStatus
    body: bytes
    content_type: str = "text/plain; charset=utf-8"


Route = Callable[[Request], Response]


def text(status: HTTPStatus, message: str) -> Response:
    return Response(status, f"{message}\n".encode(errors="replace"))


def _json(status: HTTPStatus, document: Mapping[str, Any]) -> Response:
    return Response(status, json.dumps(document).encode() + b"\n", "application/json")


def _runbook(_: Request) -> Response:
    page = files("validator.service.http") / "runbook.html"
    return Response(HTTPStatus.OK, page.read_bytes(), "text/html; charset=utf-8")


class Routes:
    def __init__(self, worker: Progress, server: TritonServer, settings: Settings) -> None:
        """`server` is a connection of the routes' own, with a short deadline."""
        self._worker, self._server, self._settings = worker, server, settings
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
            required = _requires_reference(parse_qsl(request.query, keep_blank_values=True))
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
        return _json(HTTPStatus.OK, document)

    def _gate(self, request: Request) -> Response:
        """Argo Rollouts takes any status but 2xx for an error of its own, so the body carries the answer."""
        return _json(HTTPStatus.OK, _decision_json(self._decide(request)))

    def _strict_gate(self, request: Request) -> Response:
        """Flagger reads only the status."""
        decision = self._decide(request)
        return _json(HTTPStatus.OK if decision.passed else HTTPStatus.PRECONDITION_FAILED, _decision_json(decision))

    def _decide(self, request: Request) -> Decision:
        try:
            asked = _asked_in_query(request.query) + _asked_in_body(request.body)
            required = _requires_reference(asked)
        except ValueError as error:
            return Decision(False, True, str(error))
        names = [value for key, value in asked if key == "model" and value]
        return decide(self._worker.snapshot, names, self._server, self._settings, required)


def _decision_json(decision: Decision) -> dict[str, Any]:
    models = [result_json(result) for result in decision.models]
    return {"passed": decision.passed, "decided": decision.decided, "reason": decision.reason, "models": models}


def _asked_in_query(query: str) -> list[tuple[str, str]]:
    """A misspelt parameter must not pass a rollout on the strength of other models, or without a reference."""
    pairs = parse_qsl(query, keep_blank_values=True)
    if unknown := [key for key, _ in pairs if key not in ("model", "require_reference")]:
        raise ValueError(f"unknown parameter {unknown[0]!r}; the only ones are `model` and `require_reference`")
    return pairs


def _asked_in_body(body: bytes) -> list[tuple[str, str]]:
    try:
        metadata = json.loads(body).get("metadata") or {} if body.strip() else {}
        names = [("model", name.strip()) for name in metadata.get("model", "").split(",")]
        return names + [(key, str(value)) for key, value in metadata.items() if key != "model"]
    except (ValueError, AttributeError, RecursionError):
        raise ValueError('the body must be empty, or JSON like {"metadata": {"model": "a,b"}}') from None


def _requires_reference(asked: list[tuple[str, str]]) -> bool:
    """Other keys may be anyone's, but a near miss must not pass for the default."""
    said = {f"{key}={value.lower()}" for key, value in asked if re.match("requ.*ref", key.lower())}
    if unknown := said - {"require_reference=true", "require_reference=false"}:
        raise ValueError(f"expected require_reference=true or false, not {min(unknown)!r}")
    return "require_reference=true" in said
