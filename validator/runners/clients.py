"""What Triton's statistics show of a model's other users, and how large a probe they can bear. Sends nothing."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

from validator.repository.config.traits import QueuePolicy
from validator.triton.statistics import Statistics, Window

_SHARE_OF_TIMEOUT = 0.5
"""The rest is for the wait that clients have anyway."""
_USUAL_FAILURES_TIMES = 3
_BACK_OFF_SECONDS = 6 * 3600
WATCH_SECONDS = 0.25
"""Long enough to see steady clients, and to average how many of their requests are under way."""


@dataclass
class ClientMemory:
    """What one check of a load leaves for the next."""

    last: Statistics | None = None
    harmful_rows: float = math.inf
    """Clients failed while this many rows of ours ran, and in an earlier check too, so it is hardly chance."""
    harmed_at: float = -math.inf


class Clients:
    def __init__(self, policy: QueuePolicy, memory: ClientMemory, first: Statistics, now: float) -> None:
        self._policy, self._memory, self._first = policy, memory, first
        self._own_rows = self._own_failures = self._most_rows = self._last_joinable = 0
        self._began, self._own_seconds, self._under_way = now, 0.0, 0.0
        self._pace: dict[Hashable, tuple[int, float]] = {}
        self.is_used = first.rows > 0
        self.largest_batch = 0
        """The most rows of theirs in one execution; 0 until they have been seen."""
        self._harmed_before = now - memory.harmed_at < _BACK_OFF_SECONDS
        self._harmful_rows = memory.harmful_rows = memory.harmful_rows if self._harmed_before else math.inf
        if memory.last and first.rows > memory.last.rows:
            self.largest_batch = max(Window(memory.last, first).executions, default=1)
        self._last = memory.last = first

    def count_own(self, rows: int = 0, failures: int = 0, seconds: float = 0.0) -> None:
        self._own_seconds += seconds
        self._own_rows += rows
        self._own_failures += failures

    def observe(self, counted: Statistics, now: float, joinable: int = 0, full: Counter[int] | None = None) -> None:
        """Since the last reading, ours were a request of `joinable` rows, and the `full` ones that none can join."""
        theirs = Window(self._last, counted).executions - (full or Counter())
        self._last = self._memory.last = counted
        # The last request of ours may be counted only now, if a client's execution was taken for it.
        joinable, self._last_joinable = max(joinable, self._last_joinable), joinable
        # Totals, since a backend counts an execution only after it has responded.
        if counted.rows - self._first.rows > self._own_rows:
            rows = (size - joinable if size >= joinable else size for size in theirs)
            self.largest_batch = max(1, self.largest_batch, *rows)
        if now - self._began >= WATCH_SECONDS:  # Little's law.
            seconds = counted.request_seconds - self._first.request_seconds - self._own_seconds
            self._under_way = max(0.0, seconds) / (now - self._began)

    @property
    def fill_the_queue(self) -> bool:
        """Whether a request of ours could take the place that a client needs, which also stalls the batcher."""
        peak = self._under_way + math.sqrt(self._under_way)
        return self.largest_batch > 0 and 0 < self._policy.size <= peak

    def note_pace(self, shape: Hashable, size: int, seconds_per_row: float) -> None:
        """The largest batch says most, as a row costs less the larger its batch."""
        self._most_rows = max(self._most_rows, size)
        if size >= self._pace.get(shape, (0, 0.0))[0]:
            self._pace[shape] = size, seconds_per_row

    def note_failures(self, rows: int, now: float) -> None:
        """Blame the last `rows` of ours if clients have begun to fail, unless their own batches are as large."""
        first, last = self._first, self._last
        failed = last.failures - first.failures - self._own_failures
        usual = first.failures / max(1, first.requests) * (last.requests - first.requests)
        if self.largest_batch and failed > _USUAL_FAILURES_TIMES * math.ceil(usual):
            self._own_failures += failed
            if rows > self.largest_batch:
                self._harmful_rows, self._memory.harmed_at = min(self._harmful_rows, rows), now
                if self._harmed_before:
                    self._memory.harmful_rows = self._harmful_rows

    def why_unsafe(self, shape: Hashable, rows: int, requests: int = 1) -> str | None:
        """Why `rows` of ours, in this many requests at once, might make a client fail."""
        policy = self._policy
        if not self.largest_batch or rows == 1:
            return None
        if self.nears_timeout(shape, rows):
            return f"clients would near their queue timeout of {1000 * policy.timeout:g} ms"
        if rows > max(self._harmful_rows / 2, self.largest_batch):
            return "clients' requests failed beside a larger probe"
        if policy.is_tight and (requests > 1 or rows > self._rows_within_queue()):
            return f"clients would overflow their `max_queue_size` of {policy.size}"
        return None

    def nears_timeout(self, shape: Hashable, rows: int) -> bool:
        """Whether a request would, that waits behind this many rows."""
        return 0 < _SHARE_OF_TIMEOUT * self._policy.timeout < rows * self._pace.get(shape, (0, 0.0))[1]

    def _rows_within_queue(self) -> int:
        """Triton counts an overflow nowhere, so double only while the batches behind ours fill under half the queue."""
        return max(2, self.largest_batch, 2 * self._most_rows * (2 * self.largest_batch < self._policy.size))
