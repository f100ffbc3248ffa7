"""Decide whether rows that passed a limit amount to a fault, a doubt or chance."""

import math
import statistics
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum

from validator.check.arithmetic.limits import Limit
from validator.check.arithmetic.outputs import Difference, OutputKey, Statistic

LEAST_FAILING = 3
"""Distinct samples and distinct requests that must show a fault. One sample may sit on a threshold by chance."""
_FAULT_QUORUM = 2 / 3
_DOUBT_QUORUM = 1 / 3
"""Of the samples, for labels and lists: a tie flips a few of them, a fault most."""
_LEAST_VOTERS = 5
_TAIL_TIMES = 4


class Grade(IntEnum):
    PASS = 0
    DOUBT = 1
    FAULT = 2


@dataclass(frozen=True, eq=False)
class Row:
    sample: int
    request: int
    size: int
    position: int
    difference: Difference
    digests: Mapping[str, int] = field(default_factory=dict)
    """Of each output, for an answer alone or one that looks off."""
    variant: int = 0
    """Which of its sample's distinct answers it is, from 1, if it looks off."""
    novelty: Mapping[OutputKey, float] = field(default_factory=dict)
    """For a new variant, how far it is from the nearest that came before."""

    def at(self, position: int) -> "Row":
        return self if position == self.position else replace(self, position=position)


@dataclass(frozen=True)
class Assessment:
    """The telling error among some rows, and what it amounts to."""

    grade: Grade
    key: OutputKey
    error: float
    limit: Limit
    row: Row

    @property
    def rank(self) -> tuple[Grade, bool, float]:
        """At one grade the whole row's error is shown, since it can be compared between models."""
        return self.grade, self.key.statistic is not Statistic.PART, self.error / self.limit.fault


def assess(
    rows: Sequence[Row],
    limits: Mapping[OutputKey, Limit],
    samples_available: int,
    calibrated: Collection[OutputKey] = (),
) -> Assessment | None:
    """The worst assessment over all outputs. `calibrated` names the limits that the engine's own error set."""
    assessments = [
        _assess_key(relevant, key, limit, samples_available, key in calibrated)
        for key, limit in limits.items()
        if (relevant := [row for row in rows if key in row.difference.errors])
    ]
    return worst_of(assessments)


def assess_unconfirmed(
    rows: Sequence[Row], limits: Mapping[OutputKey, Limit], samples_available: int
) -> Assessment | None:
    """Rows that no fresh probes followed up prove no fault, and a few flipped labels prove nothing."""
    assessments = []
    for key, limit in limits.items():
        if assessment := assess(rows, {key: limit}, samples_available):
            if key.statistic is Statistic.SHARE and math.isfinite(assessment.error):
                assessment = replace(assessment, grade=Grade.PASS, error=min(level(rows, key) or 0.0, limit.suspect))
            assessments.append(replace(assessment, grade=min(assessment.grade, Grade.DOUBT)))
    return worst_of(assessments)


def is_fault(assessment: Assessment | None) -> bool:
    return assessment is not None and assessment.grade is Grade.FAULT


def worst_of(assessments: Iterable[Assessment | None]) -> Assessment | None:
    return max(
        (assessment for assessment in assessments if assessment), key=lambda assessment: assessment.rank, default=None
    )


def level(rows: Iterable[Row], key: OutputKey) -> float | None:
    """One figure for many rows: the worst or, where ties make outliers, the median over the samples."""
    errors = _worst_by_sample(rows, key).values()
    if not errors:
        return None
    return statistics.median(errors) if key.statistic is Statistic.SHARE else max(errors)


def severity(rows: Sequence[Row], key: OutputKey, limit: Limit) -> float:
    """Above 0 if any row calls for a closer look, and the higher the more rows do."""
    errors = (row.difference.errors.get(key, 0) for row in rows)
    return sum((error > limit.suspect) + (error > limit.fault) for error in errors) / max(1, len(rows))


def _assess_key(rows: Sequence[Row], key: OutputKey, limit: Limit, available: int, calibrated: bool) -> Assessment:
    worst = max(rows, key=lambda row: row.difference.errors[key])
    error = worst.difference.errors[key]
    if math.isinf(error):
        # No rounding gives NaN or another shape, so one sample is enough.
        requests = {row.request for row in rows if math.isinf(row.difference.errors[key])}
        if len(requests) >= LEAST_FAILING:
            return Assessment(Grade.FAULT, key, error, limit, worst)
    if key.statistic is Statistic.SHARE:
        grade = max(_vote(rows, key, limit, available), Grade.DOUBT if math.isinf(error) else Grade.PASS)
        return Assessment(grade, key, error if grade else level(rows, key) or 0.0, limit, worst)
    failed = [row for row in rows if row.difference.errors[key] > limit.fault]
    failing_samples = len({row.sample for row in failed})
    if not calibrated and _is_tail_of_rounding(rows, key, limit) and key.statistic is Statistic.WHOLE:
        failing_samples = 0
    elif not calibrated and key.statistic is Statistic.PART:
        failing_samples = _most_samples_at_one_place(failed, key.output)
    if failing_samples >= min(LEAST_FAILING, available) and len({row.request for row in failed}) >= min(
        LEAST_FAILING, available
    ):
        return Assessment(Grade.FAULT, key, error, limit, worst)
    # Rounding moves one part of the odd sample that far, as it does one token in T5.
    needed = min(2, available) if key.statistic is Statistic.PART and error <= limit.fault else 1
    doubters = {row.sample for row in rows if row.difference.errors[key] > limit.suspect}
    return Assessment(Grade.DOUBT if len(doubters) >= needed else Grade.PASS, key, error, limit, worst)


def _vote(rows: Sequence[Row], key: OutputKey, limit: Limit, available: int) -> Grade:
    errors = list(_worst_by_sample(rows, key).values())
    if not errors:
        return Grade.PASS
    failed = sum(error > limit.fault for error in errors) / len(errors)
    if failed > _FAULT_QUORUM and len(errors) >= min(_LEAST_VOTERS, available):
        return Grade.FAULT
    doubters = sum(error > limit.suspect for error in errors)
    return Grade.DOUBT if doubters > _DOUBT_QUORUM * len(errors) and doubters >= min(2, len(errors)) else Grade.PASS


def _is_tail_of_rounding(rows: Sequence[Row], key: OutputKey, limit: Limit) -> bool:
    """A row of few elements averages nothing out, so some such rows pass a limit that the samples as a whole keep."""
    errors = _worst_by_sample(rows, key).values()
    typical = math.hypot(*errors) / math.sqrt(len(errors))
    return typical <= limit.fault and max(errors) <= _TAIL_TIMES * limit.fault


def _most_samples_at_one_place(rows: Sequence[Row], output: str) -> int:
    """A threshold inside a healthy network flips a spot here or there; a miscompile hits the same spot each time."""
    hits = {(row.sample, place) for row in rows for place in row.difference.places.get(output, ())}
    return max(Counter(place for _, place in hits).values(), default=0)


def _worst_by_sample(rows: Iterable[Row], key: OutputKey) -> dict[int, float]:
    worst: dict[int, float] = {}
    for row in rows:
        if key in row.difference.errors and key.output not in row.difference.empty:
            worst[row.sample] = max(worst.get(row.sample, 0.0), row.difference.errors[key])
    return worst
