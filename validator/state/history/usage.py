"""Tell clients' rows from our own in Triton's statistics, and whom a cap would hit. Pure."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from validator.core.impact import Callers, CapImpact, Refusals
from validator.triton.statistics import Sent, Statistics, Window

_NOTHING_RAN = Statistics("", "", 0, {}, {}, 0, 0, 0.0, 0)
_LAG_SECONDS = 2.0
"""A backend counts an execution only after it has responded."""
_IDLE_SECONDS = 0.25
"""Clients that have sent nothing for this long are taken to have stopped."""
_UNWATCHED_SECONDS = 3.0
_MOST_GAPS = 8


@dataclass(frozen=True)
class Gap:
    """Triton reset its statistics between these two readings, so the rows before the reset are not counted."""

    start: float
    end: float


@dataclass(frozen=True)
class Usage:
    rows: Mapping[int, int] = field(default_factory=dict)
    """Clients' rows, by the size of the batch that they ran in."""
    further_rows: int = 0
    """Clients' rows beyond the first of each request."""
    unplaced: Mapping[int, int] = field(default_factory=dict)
    """Our rows whose batch had to be guessed, by the size that they were sent at, or 0 if they may not have run so."""
    seconds_per_row: Mapping[int, float] = field(default_factory=dict)
    """By batch size, whoever sent it. The least between two readings, since a mean would include the warming up."""
    gaps: tuple[Gap, ...] = ()

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            Counter(self.rows) + Counter(other.rows),
            self.further_rows + other.further_rows,
            Counter(self.unplaced) + Counter(other.unplaced),
            dict(sorted([*self.seconds_per_row.items(), *other.seconds_per_row.items()], reverse=True)),
            (*self.gaps, *other.gaps)[-_MOST_GAPS:],
        )

    def __sub__(self, other: Usage) -> Usage:
        rows = Counter(self.rows) - Counter(other.rows)
        return replace(self, rows=rows, further_rows=self.further_rows - other.further_rows)

    def rows_above(self, size: int) -> int:
        return sum(rows for ran_at, rows in self.rows.items() if ran_at > size)

    def rows_per_second(self, at_most: float = math.inf) -> tuple[int, float] | None:
        """The batch size with the best pace, and that pace."""
        paces = [(size, 1 / each) for size, each in self.seconds_per_row.items() if each > 0 and size <= at_most]
        return max(paces, key=lambda pace: pace[1], default=None)


@dataclass(frozen=True)
class Load:
    """One model version, from one reset of its statistics to the next."""

    limit: int
    is_tensorrt: bool
    merges: bool
    seen_at: float
    is_splitter: bool = False
    read_at: float = 0.0
    counters: Statistics = _NOTHING_RAN
    usage: Usage = Usage()
    owed: Mapping[int, int] = field(default_factory=dict)
    """Our rows that Triton has yet to count, by the size that they were sent at."""
    sent_at: float = 0.0
    used_at: float = 0.0
    """When we, and when clients, were last seen to send."""
    piece_size: int = 1
    """Of a splitter."""
    demands: str = ""
    """What its config asks of the engine, unless something else answers in the engine's place."""

    @property
    def engine_limit(self) -> int:
        """Negated for a splitter, whose statistics show neither the engine's batches nor its pace."""
        return -self.piece_size if self.is_splitter else self.limit

    @property
    def kind(self) -> object:
        return self.limit, self.is_tensorrt, self.engine_limit

    def after(self, counters: Statistics, sent: Counter[Sent], now: float) -> Load:
        """With one more reading. `sent` is what we have sent since the last."""
        if counters == self.counters and not (sent or self.owed):
            return replace(self, read_at=now)
        window, owed = Window(self.counters, counters), Counter(self.owed)
        further = counters.rows - self.counters.rows - window.requests + window.cache_hits + window.failures
        guessed = 0
        for each, count in sent.items():
            size = each.rows if self.limit else 1
            if each.fate != "failed" or window.failures:
                owed[size] += size * count
                guessed += size * count * (each.fate != "answered" or window.cache_hits > 0)
            further -= (size - 1) * count * (each.fate != "failed")
        rows, unplaced = self._without(owed, window.executions)
        if guessed and window.requests <= sent.total():
            rows, further = Counter(), 0
        paces = {size: window.seconds_per_row(size) for size in window.executions}
        # What a response cache has answered is never counted.
        is_awaited = not window.cache_hits and (sent or now - self.sent_at < _LAG_SECONDS)
        return replace(
            self,
            read_at=now,
            counters=counters,
            usage=self.usage + Usage(rows, further, unplaced + Counter({0: guessed}) if rows else {}, paces),
            owed=+owed if is_awaited else {},
            sent_at=now if sent else self.sent_at,
            used_at=now if rows and self.read_at else self.used_at,
        )

    def probes_until(self, after: Load) -> Usage:
        """What a process that knew nothing of our probes would have counted besides."""
        ours = replace(self, owed={}).after(after.counters, Counter(), 0).usage - after.usage
        return Usage(ours.rows, ours.further_rows)

    def unwatched(self) -> Load:
        """Nobody has read its statistics for a while, in which clients may have sent anything."""
        return replace(self, used_at=self.read_at)

    def ended(self, now: float) -> Usage:
        """Its statistics have been reset since the last reading."""
        may_lack_rows = self.read_at - self.used_at < _IDLE_SECONDS or now - self.read_at > _UNWATCHED_SECONDS
        return self.usage + Usage(gaps=(Gap(self.read_at, now),) * may_lack_rows)

    def _without(self, owed: Counter[int], executions: Counter[int]) -> tuple[Counter[int], Counter[int]]:
        """The rows left once each of ours is taken from the smallest batch that can have held it. Reduces `owed`."""
        rows, unplaced = Counter({size: size * count for size, count in executions.items()}), Counter[int]()
        for sent_at in sorted(owed, reverse=True):
            possible = sorted(size for size in rows if size == sent_at or (self.merges and size > sent_at))
            unplaced[sent_at] = owed[sent_at] * (len(possible) > 1)
            for size in possible:
                ours = min(owed[sent_at], rows[size])
                owed[sent_at] -= ours
                rows[size] -= ours
        return +rows, unplaced


def cap_impact(cap: int, loads: Mapping[str, Sequence[Load]]) -> CapImpact:
    """`loads` has every version of the model, and then of each ensemble above it."""
    return CapImpact(cap, tuple(callers_of(name, versions, cap) for name, versions in loads.items() if versions))


def callers_of(name: str, versions: Sequence[Load], cap: int) -> Callers:
    usage = sum((load.usage for load in versions), Usage())
    rows, above = usage.rows_above(0), usage.rows_above(cap)
    mean = round(rows / min(rows, max(1, rows - usage.further_rows)), 2) if rows else None
    refusals: Refusals
    if not above or mean is None or mean == 1:
        refusals = "none"
    else:  # With a batcher, a large batch may be made of small requests.
        refusals = "some" if mean > cap or not any(load.merges for load in versions) else "possibly"
    return Callers(name, max(load.limit for load in versions), rows, mean, above, refusals)
