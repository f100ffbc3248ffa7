"""What each check found, what the probes covered, and what they left out."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum

MERGED_REQUESTS = "merged requests"


class Outcome(str, Enum):
    """From the least grave to the most."""

    NOT_RUN = "not_run"
    PASSED = "passed"
    DOUBTFUL = "doubtful"
    FAILED = "failed"

    def __str__(self) -> str:
        return self.value

    @property
    def gravity(self) -> int:
        return list(Outcome).index(self)


@dataclass(frozen=True)
class CheckSummary:
    """One check at its worst, over all the inputs that were tried."""

    name: str
    result: Outcome
    error: float | None = None
    limit: float | None = None
    why: str | None = None
    """Why it did not run."""
    safe_batch_size: int | None = None
    """For a failure, the cap that cures it."""


@dataclass(frozen=True)
class Covered:
    shape: Mapping[str, tuple[int, ...]]
    """Of one row of each input."""
    inputs: str
    """Where the values came from, in words."""
    batch_sizes: tuple[int, ...]


class GapKind(str, Enum):
    BATCHES = "batches"
    """Batch sizes that the load or their bytes kept from being sent."""
    MERGES = "merges"
    REFERENCE = "reference"
    OPEN = "open"
    """Left for a later check."""
    OTHER = "other"


@dataclass(frozen=True)
class Gap:
    """Something that a verdict does not cover."""

    what: str
    why: str
    kind: GapKind = GapKind.OTHER

    def __str__(self) -> str:
        return f"Not checked: {self.what}" + f" ({self.why})" * bool(self.why)
