"""What happened with one engine. Field names are those of the JSON; None stands for unknown."""

from collections.abc import Mapping
from dataclasses import dataclass

from validator.core.results import ModelResult


@dataclass(frozen=True)
class Pace:
    batch_size: int
    rows_per_second: float
    """Of one instance's compute time."""


@dataclass(frozen=True)
class Interval:
    start: float
    end: float | None


@dataclass(frozen=True)
class Cost:
    action: str | None
    """None if nothing is in force, and this is what keeping to the safe size would cost."""
    throughput_lost: float
    """An estimate of the share of the peak."""
    before: Pace | None = None
    after: Pace | None = None


@dataclass(frozen=True)
class Command:
    purpose: str
    command: str


@dataclass(frozen=True)
class Incident:
    model: str
    version: str | None
    triton: str
    state: str
    """`no_fault`, `exposed`, `contained` or `over`."""
    quarantine: str | None
    result: ModelResult | None
    engine_sha256: str | None
    safe_batch_size: int | None
    loaded_at: float | None
    first_seen_at: float | None
    last_healthy_at: float | None
    detected_at: float | None
    contained_at: float | None
    exposed_again_at: float | None
    exposed_again: tuple[Interval, ...]
    ended_at: float | None
    counted_at: float | None
    client_rows: int | None
    exposed_rows: int | None
    partial: bool
    """The record begins after the finding or the quarantine did, or ends before a release: counts are lower bounds."""
    exact: bool
    """No gap, and no probe of ours whose batch had to be guessed, bears on the counts."""
    uncertain_rows: int
    rows_per_request: float | None
    rows_by_batch_size: Mapping[int, int]
    cost: Cost | None
    changes: tuple[Mapping[str, str], ...]
    unknown: tuple[str, ...]
    next_steps: tuple[Command, ...]
