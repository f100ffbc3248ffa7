"""The ways to compare an output: as values, as labels, up to its own length, or as items in any order."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import NamedTuple

import numpy as np

from validator.check.arithmetic.distance import UNCOMPARABLE, RowError, mismatch_share, missing_share, row_error
from validator.core.tensors import Array, Noise, Tensors

FP16_STEP, BF16_STEP = 2**-10, 2**-7


class Statistic(Enum):
    WHOLE = "whole"
    PART = "part"
    SHARE = "share"


class OutputKey(NamedTuple):
    output: str
    statistic: Statistic


class OutputScale(NamedTuple):
    """How finely an output can be judged."""

    spread: float = 1.0
    """How much its values differ, between samples and within one, over their magnitude."""
    step: float = FP16_STEP
    """Of its number format, relative to a value. TF32 may be at work in an fp32 engine, and its step is fp16's."""
    averages: bool = False
    """A row has enough elements for its error not to be a matter of luck."""


@dataclass(frozen=True)
class Difference:
    errors: Mapping[OutputKey, float]
    places: Mapping[str, frozenset[int]] = field(default_factory=dict)
    empty: frozenset[str] = frozenset()
    """Outputs with nothing in them on either side. They agree, but that is no vote for the engine."""


@dataclass(frozen=True, eq=False)
class Scores:
    """The channels of a detection head that hold scores, which pixel coordinates beside them would drown."""

    axis: int
    channels: Array
    least_signal: float

    def of(self, values: Array) -> Array:
        return values.take(self.channels, self.axis)


@dataclass(frozen=True)
class Values:
    name: str
    least_signal: float
    count: str | None = None
    may_be_infinite: bool = True
    scores: Scores | None = None
    scale: OutputScale = field(default_factory=OutputScale)

    def compare(self, actual: Tensors, expected: Tensors) -> Difference:
        found, wanted = _valid_in_both(self.name, self.count, actual, expected)
        error = row_error(found, wanted, self.least_signal)
        if self.scores and found.shape == wanted.shape:
            of_scores = row_error(self.scores.of(found), self.scores.of(wanted), self.scores.least_signal)
            error = max(error, of_scores, key=lambda each: each.part)
        overflowed = not self.may_be_infinite and bool((found == np.inf).any())
        return _difference(self.name, replace(error, whole=math.inf) if overflowed else error)


@dataclass(frozen=True)
class Labels:
    name: str
    count: str | None = None
    choices: int | None = None
    """The axis that holds top-k ids, where near-ties swap places."""

    def compare(self, actual: Tensors, expected: Tensors) -> Difference:
        found, wanted = _valid_in_both(self.name, self.count, actual, expected)
        share = mismatch_share(found, wanted)
        if self.choices is not None and 0 < share < math.inf:
            share = missing_share(*(np.moveaxis(side, self.choices, -1) for side in (found, wanted)))
        return _share(self.name, share, empty=not (found.any() or wanted.any()))


@dataclass(frozen=True)
class Ragged:
    """Its length depends on the sample, so a batch pads it, and one tie can shift all that follows."""

    name: str
    is_labels: bool
    follows_input: bool = False
    """It has values for each position of the input, so no tie can shift them."""

    def compare(self, actual: Tensors, expected: Tensors) -> Difference:
        found, wanted = actual[self.name], expected[self.name]
        common = [min(sizes) for sizes in zip(found.shape, wanted.shape, strict=False)]
        # Some tokenizers pad on the left.
        parts = tuple(map(slice, common)), tuple(slice(-size or None, None if size else 0) for size in common)
        if self.follows_input:
            ends = [row_error(found[part], wanted) for part in parts] if found.ndim == wanted.ndim else [UNCOMPARABLE]
            return _difference(self.name, min(ends, key=lambda each: each.whole))
        if found.ndim != wanted.ndim:
            return _share(self.name, math.inf)
        error = min(self._error(found[part], wanted[part]) for part in parts)
        if wanted.size and math.isfinite(error):
            error = min(1, max(error, 1 - math.prod(common) / wanted.size))
        return _share(self.name, error, empty=not wanted.size)

    def _error(self, found: Array, wanted: Array) -> float:
        return mismatch_share(found, wanted) if self.is_labels else row_error(found, wanted).whole


@dataclass(frozen=True, eq=False)
class Items:
    """Outputs that together list detections or top-k entries. Equal scores swap, and the last entries come and go."""

    members: tuple[str, ...]
    count: str | None
    weights: Array
    """Per column, so that one distance can judge coordinates, scores and labels. Within 1, two items are one."""

    def compare(self, actual: Tensors, expected: Tensors) -> Difference:
        found, wanted = (item_table(self.members, self.count, side) for side in (actual, expected))
        empty = all(side is not None and not len(side) for side in (found, wanted))
        return _share(self.members[0], self._unmatched_share(found, wanted), empty)

    def only(self, stored: Tensors, whole: Tensors) -> "Items":
        """With the members that `stored` has. `whole` has them all."""
        widths = [math.prod(as_list(whole[name], self.count is not None).shape[1:]) for name in self.members]
        columns = np.repeat([name in stored for name in self.members], widths)
        return Items(tuple(name for name in self.members if name in stored), self.count, self.weights[columns])

    def _unmatched_share(self, found: Array | None, wanted: Array | None) -> float:
        if found is None or wanted is None or not found.shape[1] == wanted.shape[1] == len(self.weights):
            return math.inf
        if not (len(found) and len(wanted)):
            return float(len(found) != len(wanted))
        found, wanted = found * self.weights, wanted * self.weights
        shorter = min(len(found), len(wanted))
        forgiven = math.ceil(shorter / 10) if shorter > 2 else 0
        sides = ((found, wanted), (wanted, found))
        return max(max(0, count_strangers(items, others) - forgiven) / len(items) for items, others in sides)


Rule = Values | Labels | Ragged | Items


def compare(rules: Sequence[Rule], actual: Tensors, expected: Tensors) -> Difference:
    """Rules for outputs that `expected` lacks are passed over: a reference may have fewer than the engine."""
    parts = [rule.compare(actual, expected) for rule in rules if all(name in expected for name in tensors_of(rule))]
    return Difference(
        {key: error for part in parts for key, error in part.errors.items()},
        {name: places for part in parts for name, places in part.places.items()},
        frozenset(name for part in parts for name in part.empty),
    )


def scales_of(rules: Sequence[Rule]) -> dict[OutputKey, OutputScale]:
    """For every statistic that these rules give."""
    scales: dict[OutputKey, OutputScale] = {}
    for rule in rules:
        name, scale = tensors_of(rule)[0], rule.scale if isinstance(rule, Values) else OutputScale()
        is_values = isinstance(rule, Values) or (isinstance(rule, Ragged) and rule.follows_input)
        scales |= {
            OutputKey(name, each): scale
            for each in ((Statistic.WHOLE, Statistic.PART) if is_values else (Statistic.SHARE,))
        }
    return scales


def against_usual(rules: Sequence[Rule], signals: Mapping[str, float]) -> list[Rule]:
    """A score that is near zero in one case keeps the rounding that it has in the others."""
    return [
        replace(rule, least_signal=max(rule.least_signal, signals.get(rule.name, 0)))
        if isinstance(rule, Values) and not rule.scale.averages
        else rule
        for rule in rules
    ]


def usual_signals(rules: Iterable[Rule]) -> dict[str, float]:
    """Of each output, over the rules of several cases."""
    signals = defaultdict(list)
    for rule in (rule for rule in rules if isinstance(rule, Values)):
        signals[rule.name].append(rule.least_signal)
    return {name: statistics.median(each) for name, each in signals.items()}


def noise_of(differences: Iterable[Difference]) -> Noise:
    """The worst finite errors, of the outputs that are compared as values."""
    worst: dict[OutputKey, float] = defaultdict(float)
    for key, error in (each for difference in differences for each in difference.errors.items()):
        worst[key] = max(worst[key], error if math.isfinite(error) else 0)
    names = [key.output for key in worst if key.statistic is Statistic.WHOLE]
    return {name: (worst[OutputKey(name, Statistic.WHOLE)], worst[OutputKey(name, Statistic.PART)]) for name in names}


def noise_at(noise: Noise, key: OutputKey) -> float:
    return noise.get(key.output, (0.0, 0.0))[key.statistic is Statistic.PART]


def tensors_of(rule: Rule) -> tuple[str, ...]:
    if isinstance(rule, Ragged):
        return (rule.name,)
    return (*(rule.members if isinstance(rule, Items) else (rule.name,)), *((rule.count,) if rule.count else ()))


def as_list(values: Array, listed_by_count: bool) -> Array:
    """Items along axis 0. TAO's NMS output has a spare leading axis of 1."""
    return values[0] if listed_by_count and values.ndim > 2 and len(values) == 1 else np.atleast_1d(values)


def item_table(members: Sequence[str], count: str | None, outputs: Tensors) -> Array | None:
    """The valid items, one to a line; None if they are not all finite."""
    lists = [as_list(outputs[name], count is not None) for name in members]
    length = min(len(items) for items in lists)
    if count:
        length = min(length, _count(outputs[count]))
    columns = [items[:length].reshape(length, math.prod(items.shape[1:])).astype(np.float64) for items in lists]
    table = np.hstack(columns)
    if not np.isfinite(table).all():
        return None
    # With no count, padding is told by being nothing but 0 and -1.
    return table if count else table[~np.isin(table, (0, -1)).all(axis=1)]


def _difference(name: str, error: RowError) -> Difference:
    errors = {OutputKey(name, Statistic.WHOLE): error.whole, OutputKey(name, Statistic.PART): error.part}
    return Difference(errors, {name: error.places})


def _share(name: str, error: float, empty: bool = False) -> Difference:
    return Difference({OutputKey(name, Statistic.SHARE): error}, empty=frozenset([name] if empty and not error else []))


def _count(values: Array) -> int:
    count = float(values.ravel()[0]) if values.size else 0
    return max(0, round(count)) if math.isfinite(count) else 0


def _valid_in_both(name: str, count: str | None, actual: Tensors, expected: Tensors) -> tuple[Array, Array]:
    if count is None:
        return actual[name], expected[name]
    length = min(_count(actual[count]), _count(expected[count]))
    return as_list(actual[name], True)[:length], as_list(expected[name], True)[:length]


def count_strangers(items: Array, others: Array) -> int:
    """How many items have no match among the others."""
    if items.shape == others.shape:
        items = items[np.square(items - others).sum(axis=1) > 1]
    lengths, strangers = np.square(others).sum(axis=1), 0
    for start in range(0, len(items), 256):
        some = items[start : start + 256]
        distances = np.square(some).sum(axis=1)[:, None] - 2 * some @ others.T + lengths
        strangers += int(np.count_nonzero(distances.min(axis=1) > 1))
    return strangers
