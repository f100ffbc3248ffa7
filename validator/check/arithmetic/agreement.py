"""Count how often an engine predicts what the reference does, in the terms in which an output is used."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from validator.check.arithmetic.outputs import (
    Items,
    Labels,
    Ragged,
    Rule,
    Scores,
    Values,
    count_strangers,
    item_table,
    tensors_of,
)
from validator.core.results import SAME_DIRECTION, Agreement, AgreementKind
from validator.core.tensors import Array, Tensors

LEAST_SIDE = 8
"""Of a picture."""
_DETECTED, _STILL_DETECTED = 0.25, 0.2
"""A raw head has no threshold of its own, so a score that only just crosses ours is not held against it."""
_SAME_BOX = 0.1
"""Of its larger side."""

Mark = tuple[float, float]
"""All that is kept of a sample: how many of its predictions agree, of how many; or its score on both sides."""


@dataclass(frozen=True)
class Term:
    kind: AgreementKind
    output: str
    rule: Rule
    ranks_samples: bool = False
    """It is one score a sample, so the order is that of the samples."""

    def mark(self, actual: Tensors, expected: Tensors) -> Mark | None:
        """None if either side lacks the output."""
        rule = self.rule
        if not all(name in side for name in tensors_of(rule) for side in (actual, expected)):
            return None
        if self.kind == "detections" and isinstance(rule, Items):
            return _same_items(rule, actual, expected)
        found, wanted = (self._values(side) for side in (actual, expected))
        if not wanted.size:
            return 0, 0
        if isinstance(rule, Ragged) and found.ndim == wanted.ndim:
            found = found[tuple(map(slice, wanted.shape))]  # A batch pads it.
        if found.shape != wanted.shape or (~np.isfinite(found) & np.isfinite(wanted) & (found != -np.inf)).any():
            return (math.nan if self.ranks_samples else 0), self._mark(wanted, wanted)[1]
        return self._mark(found, wanted)

    def count(self, marks: Mapping[str, Mark], size: int) -> Agreement:
        first, second = np.array([*marks.values()], np.float64).reshape(-1, 2).T
        of, agreed = _pairs(first, second) if self.ranks_samples else (second, first)
        misses = (lost := of > agreed).sum(0) + lost.sum(1) if self.ranks_samples else of - agreed
        worst = sorted(zip(marks, misses, strict=True), key=lambda each: -each[1])
        differing = tuple(source for source, missed in worst if missed)
        return Agreement(self.kind, int(agreed.sum()), int(of.sum()), self.output, size, differing)

    def differs(self, source: str, marks: Mapping[str, Mark]) -> bool:
        """As `count` would have it, without going over every pair of samples."""
        if source not in marks or not self.ranks_samples:
            return source in marks and marks[source][0] != marks[source][1]
        found, wanted = (np.array([*marks.values()]) - marks[source]).T
        return bool(((wanted != 0) & (np.sign(found) != np.sign(wanted))).any())

    def _values(self, outputs: Tensors) -> Array:
        rule, values = self.rule, outputs[self.output]
        if not isinstance(rule, Ragged) and rule.count:
            table = item_table([self.output], rule.count, outputs)
            return np.full(1, np.nan) if table is None else table[:, 0] if table.shape[1] == 1 else table
        while values.ndim > 1 and values.shape[-1] == 1 and isinstance(rule, Values):
            values = values[..., 0]  # As after a pooling.
        return np.atleast_1d(values).astype(np.float64)

    def _mark(self, found: Array, wanted: Array) -> Mark:
        if self.ranks_samples:
            return float(found.flat[0]), float(wanted.flat[0])
        if self.kind == "cosine":
            return _cosine(found, wanted) >= SAME_DIRECTION, 1
        if self.kind == "detections":
            assert isinstance(self.rule, Values)
            assert self.rule.scores
            return _same_candidates(self.rule.scores, found, wanted)
        are_labels = holds_labels(self.rule, wanted)
        if self.kind == "rank":
            return _same_order(found.ravel(), wanted.ravel(), are_labels)
        if self.kind == "labels":
            return np.array_equal(found, wanted), 1
        if self.kind == "pixels":
            same = found == wanted if are_labels else _class_map(found, wanted) == _class_map(wanted, wanted)
        elif are_labels:
            same = found[..., 0] == wanted[..., 0]
        else:
            # Padding has been set to zero.
            same = np.atleast_1d(_best(found, wanted) == _best(wanted, wanted))[np.atleast_1d(wanted.any(axis=-1))]
        return int(np.count_nonzero(same)), same.size


class Tally:
    """The answers at one batch size. Only their marks are kept, since outputs can be large."""

    def __init__(self, terms: Sequence[Term], size: int) -> None:
        self.size = size
        self._marks: dict[Term, dict[str, Mark]] = {term: {} for term in terms}

    @property
    def answered(self) -> int:
        return len({source for marks in self._marks.values() for source in marks})

    def add(self, source: str, marks: Mapping[Term, Mark]) -> None:
        for term, mark in marks.items():
            self._marks[term][source] = mark

    def differs(self, source: str) -> bool:
        return any(term.differs(source, marks) for term, marks in self._marks.items())

    def agreements(self) -> dict[Term, Agreement]:
        counted = {term: term.count(marks, self.size) for term, marks in self._marks.items()}
        return {term: agreement for term, agreement in counted.items() if agreement.of}


def holds_labels(rule: Rule, values: Array) -> bool:
    if isinstance(rule, Items):
        return bool((values == np.round(values)).all())
    return rule.is_labels if isinstance(rule, Ragged) else isinstance(rule, Labels)


def _cosine(found: Array, wanted: Array) -> float:
    finite = np.isfinite(wanted)
    found, wanted = found[finite], wanted[finite]
    with np.errstate(all="ignore"):
        return 1.0 if np.array_equal(found, wanted) else found @ wanted / np.linalg.norm(found) / np.linalg.norm(wanted)


def _best(values: Array, wanted: Array) -> Array:
    """The class along the last axis. A lone score is a probability or a logit."""
    if values.shape[-1] > 1:
        return np.asarray(values.argmax(axis=-1))
    return np.asarray(values[..., 0] > (0.5 if wanted.min() >= 0 and wanted.max() <= 1 else 0))


def classes_first(values: Array) -> Array:
    first, middle, last = values.shape
    return np.moveaxis(values, -1, 0) if first == middle != last or last < LEAST_SIDE <= first else values


def _class_map(values: Array, wanted: Array) -> Array:
    values = np.squeeze(values)
    if values.ndim < 3:
        return _best(values[..., None], wanted)
    return np.asarray((classes_first(values) if values.ndim == 3 else values).argmax(axis=0))


def _pairs(found: Array, wanted: Array) -> tuple[Array, Array]:
    """Which pairs the reference puts in an order, and which of those the engine keeps in it."""
    ordered = wanted[:, None] > wanted
    return ordered, ordered & (found[:, None] > found)


def _same_order(found: Array, wanted: Array, are_ids: bool) -> Mark:
    """Among the reference's best hundred, since the pairs of a whole vocabulary would not fit in memory."""
    if are_ids:
        places = {each: -place for place, each in enumerate(found.tolist())}
        found = np.array([places.get(each, -math.inf) for each in wanted.tolist()])
        wanted = -np.arange(wanted.size)
    best = np.argsort(-wanted)[:100]
    ordered, kept = _pairs(found[best], wanted[best])
    return int(kept.sum()), int(ordered.sum())


def _same_items(rule: Items, actual: Tensors, expected: Tensors) -> Mark:
    """Both a lost detection and a new one count against it."""
    found, wanted = (item_table(rule.members, rule.count, side) for side in (actual, expected))
    if wanted is None or wanted.shape[1] != len(rule.weights):
        return 0, 0
    if found is None or found.shape[1] != wanted.shape[1]:
        return 0, max(1, len(wanted))
    found, wanted = found * rule.weights, wanted * rule.weights
    sides = ((found, wanted), (wanted, found))
    matched = min(len(one) - count_strangers(one, other) for one, other in sides) if len(found) and len(wanted) else 0
    return matched, max(len(found), len(wanted))


def _same_candidates(scores: Scores, found: Array, wanted: Array) -> Mark:
    """Of a raw head's candidates that either side detects, those with the same class and box on both."""
    heads = np.stack([np.moveaxis(side, scores.axis, 0) for side in (found, wanted)])
    boxes, classes = heads[:, :4], heads[:, scores.channels]
    if scores.axis == 1 and len(scores.channels) > 1:  # As in YOLOv5, whose first score is for any object.
        classes = classes[:, :1] * classes[:, 1:]
    best = classes.max(axis=1)
    detected = best.max(axis=0) > _DETECTED
    same = (best.min(axis=0) > _STILL_DETECTED) & np.equal(*classes.argmax(axis=1))
    same &= np.abs(boxes[0] - boxes[1]).max(axis=0) <= _SAME_BOX * np.abs(boxes[1, 2:]).max(axis=0)
    return int(np.count_nonzero(detected & same)), int(np.count_nonzero(detected))
