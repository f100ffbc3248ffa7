"""Triton's counters for one model version, what ran between two readings, and how much of that this process sent."""

from __future__ import annotations

import math
import operator
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple


@dataclass(frozen=True)
class Statistics:
    """Counters of one model version, shared by all clients. A reload resets them."""

    name: str
    version: str
    rows: int
    executions_by_size: Mapping[int, int]
    seconds_by_size: Mapping[int, float]
    cache_hits: int
    requests: int
    request_seconds: float
    failures: int
    """Timeouts and a backend's errors. A request that meets a full queue is counted nowhere."""
    infer_ns_by_size: Mapping[int, int] = field(default_factory=dict, compare=False)
    """Only for the sizes that did not run while Triton wrote its reply, so each belongs to its count."""

    @property
    def compute_seconds(self) -> float:
        return sum(self.seconds_by_size.values())

    def is_reset_since(self, before: Statistics) -> bool:
        """`before` must have come back before these were asked for.

        Triton reads its counters one by one while they change, so each is compared only with its own earlier value.
        """
        if self is before:
            return False
        counts, times = self.executions_by_size, self.infer_ns_by_size
        return (
            any(map(operator.lt, self._totals(), before._totals()))
            or any(counts.get(size, 0) < count for size, count in before.executions_by_size.items())
            or any(self.seconds_by_size.get(size, 0) < seconds for size, seconds in before.seconds_by_size.items())
            # As many executions as before, but not the same ones.
            or any(
                counts[size] == before.executions_by_size[size] and times[size] != before.infer_ns_by_size[size]
                for size in times.keys() & before.infer_ns_by_size.keys()
            )
        )

    def _totals(self) -> tuple[float, ...]:
        return self.rows, self.requests - self.failures, self.failures, self.cache_hits, self.request_seconds


@dataclass(frozen=True)
class Window:
    """What a model executed between two readings of its statistics."""

    before: Statistics
    after: Statistics

    @property
    def executions(self) -> Counter[int]:
        return Counter(self.after.executions_by_size) - Counter(self.before.executions_by_size)

    @property
    def requests(self) -> int:
        return self.after.requests - self.before.requests

    @property
    def failures(self) -> int:
        return self.after.failures - self.before.failures

    @property
    def request_seconds(self) -> float:
        return self.after.request_seconds - self.before.request_seconds

    @property
    def cache_hits(self) -> int:
        return self.after.cache_hits - self.before.cache_hits

    @property
    def has_merges(self) -> bool:
        return self.executions.total() + self.cache_hits < self.requests

    def seconds_per_row(self, size: int) -> float:
        seconds = self.after.seconds_by_size[size] - self.before.seconds_by_size.get(size, 0.0)
        return seconds / self.executions[size] / size


def parse_statistics(model: Any) -> Statistics:
    requests, batches = model.inference_stats, model.batch_stats
    return Statistics(
        name=model.name,
        version=model.version,
        rows=model.inference_count,
        executions_by_size={batch.batch_size: batch.compute_infer.count for batch in batches},
        # TensorRT's backend times the phases by two clocks, so one may be negative, and has then wrapped around.
        seconds_by_size={
            batch.batch_size: (batch.compute_input.ns + batch.compute_infer.ns + batch.compute_output.ns) % 2**64 / 1e9
            for batch in batches
        },
        cache_hits=requests.cache_hit.count,
        requests=requests.success.count + requests.fail.count,
        request_seconds=requests.success.ns / 1e9,
        failures=requests.fail.count,
        # The three counts are one counter, which Triton reads before and after this duration.
        infer_ns_by_size={
            batch.batch_size: batch.compute_infer.ns
            for batch in batches
            if batch.compute_input.count == batch.compute_output.count
        },
    )


class Sent(NamedTuple):
    version: str
    """Empty for the newest."""
    rows: int
    fate: Literal["answered", "failed", "passed on"]
    """A failed request may not have run, and an ensemble's step may pass on another number of rows."""


class _Flight(NamedTuple):
    thread_id: int
    began: float
    models: frozenset[str]


class SentLog:
    """It keeps count only for the models that someone has asked about. Times are monotonic."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._flights: list[_Flight] = []
        self._untaken: dict[str, Counter[Sent]] = {}
        self._changed_at: dict[str, float] = {}
        """When a request to the model last ended, or its requests were last taken."""

    @contextmanager
    def sending(self, requests: Sequence[Any], through: Sequence[tuple[str, str]] = ()) -> Iterator[None]:
        """`through` has the name and version of each step, if the requests go to an ensemble."""
        models = frozenset([*(each.model_name for each in requests), *(name for name, _ in through)])
        flight = _Flight(threading.get_ident(), time.monotonic(), models)
        with self._lock:
            self._flights.append(flight)
        answered = False
        try:
            yield
            answered = True
        finally:
            with self._lock:
                self._flights.remove(flight)
                for each in requests:
                    self._add(
                        each.model_name, Sent(each.model_version, _rows(each), "answered" if answered else "failed")
                    )
                    for name, version in through:
                        self._add(name, Sent(version, _rows(each), "passed on" if answered else "failed"))

    def take(self, model: str, asked_at: float) -> Counter[Sent] | None:
        """What it was sent since the last call, to go with the statistics that were asked for at that time.

        None if those are of no use: they may lack one of our requests, or be older than those of the last call.
        """
        with self._lock:
            if asked_at < self._changed_at.setdefault(model, -math.inf) or self._is_busy(model):
                return None
            self._changed_at[model] = time.monotonic()
            return self._untaken.pop(model, Counter())

    def addressees(self) -> list[str]:
        """The models that have requests to take, and none in flight."""
        with self._lock:
            return [name for name in self._untaken if not self._is_busy(name)]

    def waited(self, thread_id: int) -> float:
        """For how many seconds that thread's request has been in flight, or 0."""
        with self._lock:
            now = time.monotonic()
            return max((now - each.began for each in self._flights if each.thread_id == thread_id), default=0.0)

    def _is_busy(self, model: str) -> bool:
        return any(model in each.models for each in self._flights)

    def _add(self, name: str, sent: Sent) -> None:
        if name in self._changed_at:
            self._changed_at[name] = time.monotonic()
            self._untaken.setdefault(name, Counter())[sent] += 1


def _rows(request: Any) -> int:
    """A shape tensor has no batch axis, and so fewer dimensions than the others."""
    shape = max((tensor.shape for tensor in request.inputs), key=len, default=())
    return int(shape[0]) if shape else 1
