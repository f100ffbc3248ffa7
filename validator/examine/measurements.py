"""Measure answers against the pool, and keep the figures. Nothing here sends the engine a request."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from validator.examine.pool import Entry
from validator.examine.prober import Answer
from validator.examine.yardstick import Yardstick
from validator.judge.limits import Limit, batch_limit, is_worse_alone
from validator.judge.outputs import Difference, Items, Key, Labels, Statistic, Values, compare, grain_of
from validator.judge.recognise import choose_rules
from validator.judge.weigh import Grade, Reading, Row, gravest, level, severity, weigh
from validator.probe.batches import POOL, Batch
from validator.results import Measurement
from validator.runners.base import AsSent
from validator.settings import ModelSettings
from validator.tensors import Tensors

_LEAST_VARIATION = 1e-3
"""Samples whose answers are closer than TF32's rounding could be swapped without a trace."""


@dataclass(frozen=True)
class Measured:
    batch: Batch
    rows: tuple[Row, ...]
    against_reference: tuple[Row, ...]
    sure: bool
    may_be_padded: bool
    """An output has another shape, and a client's longer row in the same batch could be why."""

    @property
    def worst(self) -> float:
        return max(error for row in self.rows for error in row.difference.errors.values())


class Measurements:
    def __init__(self, entries: Sequence[Entry], base: int, settings: ModelSettings) -> None:
        """`entries` is the pool's own list, and grows with it."""
        self._entries, self._base, self._settings = entries, base, settings
        self.rules = choose_rules([e.alone for e in entries], [e.reference for e in entries], settings)
        self.keys = tuple(compare(self.rules, entries[0].alone, entries[0].alone).errors)
        self.alone: list[Row] = []
        self._calibrating: list[Row] = []
        self.batches: list[Measured] = []
        self.by_size: dict[int, list[Row]] = defaultdict(list)
        self.merged: list[Measured] = []
        """Requests that may have run at another size than they were sent at."""
        self._referenced: set[Key] = set()
        self._calibrated: set[Key] = set()
        self._own: dict[int, Difference] = {}
        self.limits: Mapping[Key, Limit] = {}
        self._yardstick = Yardstick(entries, self.rules, settings)

    @property
    def reference_limits(self) -> Mapping[Key, Limit]:
        return {key: self._yardstick.limit(key) for key in self.keys}

    @property
    def referenced(self) -> bool:
        return bool(self._referenced)

    def add_alone(self, sample: int, entry: Entry, counts: bool = True, calibrates: bool = True) -> None:
        """If it `counts` it is judged, and if it `calibrates` it refines the engine's own error and so the limits."""
        row = self.measure_alone(sample, entry)
        self._referenced.update(key for key in row.difference.errors if key.output in entry.reference)
        self._own.setdefault(sample, row.difference)
        self.alone += [row] * counts
        self._calibrating += [row] * calibrates
        self._calibrate()

    def _calibrate(self) -> None:
        own_errors = {key: self._own_error(key) for key in self.keys}
        self._calibrated = {key for key, error in own_errors.items() if error is not None}
        self.limits = {
            key: batch_limit(key, error, grain_of(self.rules, key), self._settings) for key, error in own_errors.items()
        }

    def measure_alone(self, sample: int, entry: Entry) -> Row:
        difference = compare(self.rules, entry.alone, entry.reference)
        self._yardstick.explain(sample, difference)
        if len(difference.errors) < len(self.keys):
            itself = compare(self.rules, entry.alone, entry.alone).errors
            broken = {key: error for key, error in itself.items() if math.isinf(error)}
            difference = replace(difference, errors={**broken, **difference.errors})
        return Row(sample, entry.request, self._base, 0, difference)

    def measure(self, batch: Batch, answer: Answer) -> Measured:
        rows, against_reference = [], []
        last: dict[int, tuple[Tensors, Difference, Difference]] = {}
        for position, (sample, outputs) in enumerate(zip(batch.samples, answer.rows, strict=True)):
            if sample not in last or not _identical(outputs, last[sample][0]):
                last[sample] = outputs, *self._differences(sample, outputs)
            _, moved, off = last[sample]
            rows.append(Row(sample, answer.request, batch.size, position, moved))
            against_reference.append(replace(rows[-1], difference=off))
        alone = self._entries[batch.samples[0]].alone
        reshaped = any(
            answer.rows[0][rule.name].shape != alone[rule.name].shape
            for rule in self.rules
            if isinstance(rule, Values | Labels)
        )
        sure = answer.as_sent is AsSent.SURE
        return Measured(batch, tuple(rows), tuple(against_reference), sure, reshaped and not sure)

    def add(self, measured: Measured) -> None:
        self.batches.append(measured)
        self.by_size[measured.batch.size] += measured.rows

    def weigh_alone(self) -> Reading | None:
        # Recorded answers may cover only a few samples.
        available = sum(bool(entry.reference) for entry in self._entries) or len(self._entries)
        return weigh(self.alone, self.reference_limits, available)

    def weigh(self, rows: Sequence[Row]) -> Reading | None:
        return weigh(rows, self.limits, len(self._entries), self._calibrated)

    def weigh_unconfirmed(self, rows: Sequence[Row]) -> Reading | None:
        """Rows that no fresh probes followed up prove no fault, and a few flipped labels prove nothing."""
        readings = []
        for key, limit in self.limits.items():
            if reading := weigh(rows, {key: limit}, len(self._entries)):
                if key.statistic is Statistic.SHARE and math.isfinite(reading.error):
                    reading = replace(reading, grade=Grade.PASS, error=min(level(rows, key) or 0.0, limit.suspect))
                readings.append(replace(reading, grade=min(reading.grade, Grade.DOUBT)))
        return gravest(readings)

    def calls_for_a_look(self, rows: Sequence[Row]) -> bool:
        return any(severity(rows, key, limit) for key, limit in self.limits.items())

    def sizes_in_doubt(self) -> frozenset[int]:
        readings = {size: self.weigh(rows) for size, rows in self.by_size.items() if size > self._base}
        return frozenset(size for size, reading in readings.items() if reading and reading.grade)

    def wrong_when_merged(self) -> list[Measured]:
        return list(filter(self.is_wrong_when_merged, self.merged))

    def is_wrong_when_merged(self, measured: Measured) -> bool:
        return not measured.may_be_padded and self.is_over_limit(measured)

    def is_over_limit(self, measured: Measured) -> bool:
        return _is_over(measured.rows, self.limits)

    def is_wrong_alone(self, sample: int, entry: Entry) -> bool:
        return _is_over([self.measure_alone(sample, entry)], self.reference_limits)

    def beyond_the_limit(self, entry: Entry) -> float:
        """The error of an entry from outside the pool, or 0 if a tie or the rounding seen so far could explain it."""
        errors, limits = compare(self.rules, entry.alone, entry.reference).errors, self.reference_limits
        over = (
            error
            for key, error in errors.items()
            if key in limits and error > limits[key].fault and (key.statistic is Statistic.WHOLE or math.isinf(error))
        )
        return max(over, default=0.0)

    def was_surely_right_alone(self) -> bool:
        """Against the reference or, with none, against itself."""
        if not self.referenced:
            repeats = self.by_size[self._base]
            return bool(repeats) and not self.calls_for_a_look(repeats)
        right = [self._entries[row.sample] for row in self.alone if not _is_over([row], self.reference_limits)]
        return len(right) >= len(self._entries) and any(entry.sure for entry in right)

    def batches_over_limit(self) -> list[Measured]:
        """Against the samples alone or against the reference. Without a confirmed fault this proves nothing."""
        wrong_alone = (alone := self.weigh_alone()) is not None and alone.grade is Grade.FAULT
        return [
            measured
            for measured in self.batches
            if self.is_over_limit(measured)
            or (wrong_alone and _is_over(measured.against_reference, self.reference_limits))
        ]

    def is_worse_alone(self) -> bool:
        batched = [row for batch in self.batches if batch.batch.size > self._base for row in batch.against_reference]
        return any(
            is_worse_alone(level(self.alone, key) or 0.0, error)
            for key in self._referenced
            if key.statistic is Statistic.WHOLE and (error := level(batched, key)) is not None
        )

    def worst_against_reference(self) -> float | None:
        rows = [*self.alone, *(row for batch in self.batches for row in batch.against_reference)]
        return max(
            (level(rows, key) or 0.0 for key in self._referenced if key.statistic is not Statistic.PART), default=None
        )

    def outputs_vary(self) -> bool:
        first, *others = (entry.alone for entry in self._entries)
        lists = [rule for rule in self.rules if isinstance(rule, Items)]
        if lists and all(len(compare(lists, outputs, outputs).empty) == len(lists) for outputs in (first, *others)):
            return False
        differences = (compare(self.rules, outputs, first).errors.values() for outputs in others)
        return any(error > _LEAST_VARIATION for errors in differences for error in errors)

    def for_report(self, shape: str) -> tuple[Measurement, ...]:
        def seen(kind: str, rows: Sequence[Row], reading: Reading) -> Measurement:
            errors = tuple(row.difference.errors.get(reading.key, 0.0) for row in rows)
            return Measurement(rows[0].size, kind, shape, reading.key.output, errors, reading.limit.fault)

        alone = self.weigh_alone()
        return (
            *(seen("alone", [row], alone) for row in self.alone if alone and alone.key in row.difference.errors),
            *(seen(m.batch.kind, m.rows, reading) for m in self.batches if (reading := self.weigh(m.rows))),
        )

    def _own_error(self, key: Key) -> float | None:
        """None if too few samples have a reference for their errors to stand for the rest."""
        rows = [row for row in self._calibrating if key in row.difference.errors]
        if len({row.sample for row in rows}) < POOL:
            return None
        return level((row for row in rows if math.isfinite(row.difference.errors[key])), key)

    def _differences(self, sample: int, outputs: Tensors) -> tuple[Difference, Difference]:
        """From the sample alone, and from the reference."""
        entry, own = self._entries[sample], self._own[sample]
        if _identical(outputs, entry.alone):
            empty = compare([rule for rule in self.rules if not isinstance(rule, Values)], outputs, outputs).empty
            return Difference(dict.fromkeys(self.keys, 0.0), empty=empty), own
        moved, off = compare(self.rules, outputs, entry.alone), compare(self.rules, outputs, entry.reference)
        limits = self.limits
        # A row that moved toward the reference, or away from NaN, shows that alone is the wrong one.
        excused = {
            key: 0.0
            for key, error in own.errors.items()
            if moved.errors[key] > limits[key].suspect and (math.isinf(error) or off.errors[key] < error)
        }
        return replace(moved, errors={**moved.errors, **excused}), off


def _is_over(rows: Sequence[Row], limits: Mapping[Key, Limit]) -> bool:
    return any((level(rows, key) or 0.0) > limit.fault for key, limit in limits.items())


def _identical(one: Tensors, other: Tensors) -> bool:
    return all(np.array_equal(values, other[name]) for name, values in one.items())
