"""What `serve` knows of one model's quarantine beyond the state folder, which sidecars of other Tritons may share."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from validator.errors import BucketOutage, Rejected, StorageError
from validator.modelconfig import ModelConfig
from validator.quarantine.state.record import Quarantine
from validator.results import ModelResult

_STORAGE_RETRY_SECONDS = 2.0
_RETRY_SECONDS = 5.0
_LONGEST_RETRY_SECONDS = 300.0
_TRIAL_SECONDS = 120.0
"""How long an engine that may be new, but cannot be hashed, serves uncapped while it waits for a verdict."""
_FASTEST_RESTART_SECONDS = 3.0


@dataclass
class RetryState:
    record: Quarantine | None = None
    """With how our own Triton was last seen."""
    fingerprint: int | None = None
    next_try: float = math.inf
    failures: int = 0
    problem: str = ""
    unanswered: tuple[Sequence[ModelResult], object] | None = None
    """Verdicts that could not be acted on, and the loads that they are about."""
    was_faulty: bool = False
    spoilt: set[str] = field(default_factory=set)
    """Versions whose response cache may be stale, until that is acted on."""
    was_replaced: bool = False
    """When it was last tended, Triton served another engine than the one on disk."""
    trial_began: float | None = None
    trial_checks: int = 0
    copies_tried: set[str | None] = field(default_factory=set)
    last_served: tuple[float, ModelConfig | None] = (-math.inf, None)

    @property
    def standing(self) -> object:
        record = self.record
        return record and (record.desired.phase, record.measure, record.status.effect, record.status.on_trial)

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self.next_try

    @property
    def trial_has_expired(self) -> bool:
        return self.trial_began is not None and time.monotonic() - self.trial_began > _TRIAL_SECONDS

    def follow(self, record: Quarantine | None) -> None:
        self.record = record
        if record and record.status.on_trial and record.status.effect == "pending":
            self.trial_began = self.trial_began or time.monotonic()
        else:
            self.trial_began, self.trial_checks = None, 0

    def fail(self, error: Exception) -> None:
        """A rollback says why in the record. A full disk or a lost bucket costs nothing to try again."""
        self.problem, self.failures = "" if isinstance(error, Rejected) else str(error), min(self.failures + 1, 16)
        backoff = min(_RETRY_SECONDS * 2**self.failures, _LONGEST_RETRY_SECONDS)
        is_storage = isinstance(error, StorageError | OSError | BucketOutage)
        self.next_try = time.monotonic() + (_STORAGE_RETRY_SECONDS if is_storage else backoff)

    def is_no_longer_replaced(self, is_replaced: bool) -> bool:
        """Since the last call."""
        was_replaced, self.was_replaced = self.was_replaced, is_replaced
        return was_replaced and not is_replaced

    def changed_without_restart(self, served: ModelConfig | None) -> bool:
        (then, before), self.last_served = self.last_served, (time.monotonic(), served)
        return bool(before and served and served != before and time.monotonic() - then < _FASTEST_RESTART_SECONDS)
