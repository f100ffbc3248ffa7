"""Which model to check next, and when. Pure: the caller passes the time in."""

import random
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field

_JITTER = 0.1
"""Each interval is up to this much longer or shorter, so that replicas drift apart."""
_CHANGE_JITTER_SECONDS = 1.0
"""Replicas start, and see a deployment, at the same moment."""
_HEADROOM = 0.9
"""A check's cost is known only afterwards, so aim a little under the budget."""
_FIRST_RETRY_SECONDS = 2.0
_QUICK_RETRIES = 3
"""These do not wait for the budget, though they are charged to it."""


@dataclass(frozen=True)
class Job:
    name: str
    routine: bool
    """A repeat check of an unchanged model, which counts against the budget."""
    began: float = field(default=0.0, compare=False)


@dataclass
class _Slot:
    identity: Hashable
    due: float = 0.0
    changed_at: float | None = None
    """Set until the change has been checked."""
    cost: float = 0.0
    failures: int = 0
    goes_last: bool = False
    wins_ties: bool = False


class CheckQueue:
    def __init__(self, interval: float, budget: float, now: float, rng: random.Random) -> None:
        self._interval, self._rate, self._rng = interval, budget * _HEADROOM, rng
        self._slots: dict[str, _Slot] = {}
        self._credit, self._credited_at = 0.0, now
        self.interval = interval
        """The interval in force: the setting, or longer if the budget needs it."""

    def follow(
        self, identities: Mapping[str, Hashable], now: float, first: Collection[str] = (), last: Collection[str] = ()
    ) -> None:
        """Take on the served models. One whose identity is new goes to the front.

        Those in `first` go before others that changed at the same moment, and those in `last` behind all changes.
        """
        self._slots = {name: self._slots.get(name) or _Slot(None) for name in identities}
        delay = self._rng.uniform(0, min(_CHANGE_JITTER_SECONDS, self._interval))
        for name, slot in self._slots.items():
            slot.wins_ties, slot.goes_last = name in first, name in last
            if slot.identity != identities[name]:
                slot.identity = identities[name]
                self.hurry(name, now, delay)

    def hurry(self, name: str, now: float, delay: float = 0.0) -> None:
        if (slot := self._slots.get(name)) and slot.changed_at is None:
            slot.changed_at, slot.due, slot.failures = now, now + delay, 0
        elif slot:
            slot.changed_at = now

    def next_job(self, now: float, busy: Collection[str] = ()) -> Job | None:
        """Changes come first, the latest foremost: it must not wait for the 200 models of a restart."""
        due = sorted((slot.due, name) for name, slot in self._slots.items() if slot.due <= now and name not in busy)
        if not due:
            return None
        self._accrue(now)
        ranks = {
            name: (slot.failures, slot.goes_last, -slot.changed_at, not slot.wins_ties)
            for _, name in due
            if (slot := self._slots[name]).changed_at is not None
        }
        if ranks:
            return Job(min(ranks, key=ranks.__getitem__), False, now)
        retries = [name for _, name in due if self.is_retrying(name)]
        affordable = [name for _, name in due[:1] if self._slots[name].cost <= self._credit]
        return next((Job(name, True, now) for name in (*retries, *affordable)), None)

    def has_fresh_changes(self) -> bool:
        return any(slot.changed_at is not None and not slot.failures for slot in self._slots.values())

    def is_retrying(self, name: str) -> bool:
        return name in self._slots and 0 < self._slots[name].failures <= _QUICK_RETRIES

    def charge(self, job: Job, cost: float, now: float) -> None:
        self._accrue(now)
        self._credit -= cost if job.routine else 0

    def finish(self, job: Job, cost: float, decided: bool, now: float) -> None:
        if slot := self._slots.get(job.name):
            slot.cost = cost
            slot.failures = 0 if decided else slot.failures + 1
            # What changed during the check still needs one of its own.
            if slot.changed_at is None or slot.changed_at <= job.began:
                slot.changed_at = None
                self._plan(slot, now)
            self.interval = max(self._interval, (self._round_cost() - min(0, self._credit)) / self._rate)

    def postpone(self, name: str, now: float) -> None:
        """The check was cut short. Back off, so that a model that crashes Triton cannot keep the others waiting."""
        if slot := self._slots.get(name):
            slot.failures += 1
            self._plan(slot, now)

    def _plan(self, slot: _Slot, now: float) -> None:
        backoff = _FIRST_RETRY_SECONDS * 2 ** min(slot.failures - 1, 30) if slot.failures else self._interval
        slot.due = now + min(backoff, self._interval) * self._rng.uniform(1 - _JITTER, 1 + _JITTER)

    def _accrue(self, now: float) -> None:
        """Savings stop at one round, or a quiet week would pay for a burst."""
        self._credit = min(self._credit + (now - self._credited_at) * self._rate, self._round_cost())
        self._credited_at = now

    def _round_cost(self) -> float:
        return sum(slot.cost for slot in self._slots.values())
