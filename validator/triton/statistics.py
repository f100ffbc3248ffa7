"""Triton's counters for one model version, and what ran between two readings of them."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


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
