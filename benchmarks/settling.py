"""Follow one start of `serve` from outside, by /verdicts and the limit that Triton serves, until it has settled."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from validator.core.errors import TritonError
from validator.demo.local_sidecar import LocalSidecar
from validator.triton.server import TritonServer

_POLL_SECONDS = 0.1
_STEADY_SECONDS = 0.5
"""A verdict is published before it is acted on, so one look could fall between the two."""


@dataclass
class Course:
    """Times are seconds since `serve` was started."""

    started: float
    """By `time.time`, like the clients' requests."""
    limits: list[tuple[float, int]]
    """Each limit that Triton served, and since when."""
    results: list[tuple[float, Mapping[str, Any]]] = field(default_factory=list)
    """Each result in /verdicts, and since when."""
    settled: bool = False

    @property
    def limit(self) -> int:
        return self.limits[-1][1]

    @property
    def result(self) -> Mapping[str, Any]:
        return self.results[-1][1] if self.results else {}

    @property
    def verdict(self) -> str:
        return str(self.result.get("verdict", "no verdict"))

    @property
    def was_provisional(self) -> bool:
        return any(result.get("provisional") for _, result in self.results)

    def contained_after(self, safe: int) -> float | None:
        """When the limit fell to `safe` or below for good."""
        since = None
        for seconds, limit in reversed(self.limits):
            if limit > safe:
                break
            since = seconds
        return since


def follow(sidecar: LocalSidecar, server: TritonServer, name: str, full_limit: int, patience: float) -> Course:
    """Gives up after `patience` seconds, or when `serve` exits."""
    course = Course(time.time() - (time.monotonic() - sidecar.started), [(0.0, full_limit)])
    last_unsettled = 0.0
    while not course.settled and sidecar.process.poll() is None and time.monotonic() - sidecar.started < patience:
        time.sleep(_POLL_SECONDS)
        result, limit = _result(sidecar, name), served_limit(server, name)
        now = time.monotonic() - sidecar.started
        if result and result != course.result:
            course.results.append((now, result))
        if limit and limit != course.limit:
            course.limits.append((now, limit))
        if not is_settled(result, limit, full_limit):
            last_unsettled = now
        course.settled = now - last_unsettled >= _STEADY_SECONDS
    return course


def is_settled(result: Mapping[str, Any] | None, limit: int | None, full_limit: int) -> bool:
    """Whether `serve` has said its last word until the next interval, and Triton serves what follows from it."""
    # `inconclusive` is retried within seconds, and so is a stale result, such as the one from before a cap.
    if not result or result.get("provisional") or result["stale"] or result["verdict"] in ("inconclusive", "skipped"):
        return False
    if result["verdict"] == "batch_divergent":
        return bool(result["contained"] and limit == result["safe_batch_size"])
    return limit == full_limit


def served_limit(server: TritonServer, name: str) -> int | None:
    """None while the model is out of service."""
    try:
        return int(server.config(name).max_batch_size)
    except TritonError:
        return None


def _result(sidecar: LocalSidecar, name: str) -> Mapping[str, Any]:
    try:
        return next((result for result in sidecar.json("/verdicts")["models"] if result["name"] == name), {})
    except ConnectionError:
        return {}
