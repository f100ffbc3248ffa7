"""Find the terms in which an output is used, and count how often an engine predicts what the reference does."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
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
from validator.check.arithmetic.recognise import choose_rules
from validator.core.results import SAME_DIRECTION, Agreement, AgreementKind
from validator.core.settings import ModelSettings
from validator.core.settings.schema import OutputSettings
from validator.core.tensors import Array, Tensors

LEAST_SIDE = 8
"""Of a picture."""
_DETECTED, _STILL_DETECTED = 0.25, 0.2
"""A raw head has no threshold of its own, so a score that only just crosses ours is not held against it."""
_SAME_BOX = 0.1
"""Of its larger side."""

Mark = tuple[float, float]
"""All that is kept of a sample: how many of its predictions agree, of how many; or its score on both sides."""
_EMBEDDING_NAME = re.compile(r"embed|feat|hidden|pool|vector|latent|encod", re.I)
_CLASSES_NAME = re.compile(r"logit|prob|score|class|softmax|seg|mask", re.I)
_WIDTH_STEP = 64
"""Networks are a multiple of this wide, from twice it on. Few have such a number of classes."""
_COLOURS = 3
_MOST_CLASSES_IN_A_MAP = 64
_NOT_TEXT = -1
"""The label of bytes that were not compared."""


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


class Votes:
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


def choose_terms(references: Sequence[Tensors], settings: ModelSettings) -> list[Term]:
    """From the reference's answers to samples of one shape. Those that say least about predictions come last."""
    terms = []
    for rule in choose_rules(references, references, settings):
        names = rule.members if isinstance(rule, Items) else (rule.name,)
        named = [(name, kind) for name in names if (kind := settings.output(name).agreement)]
        for name, kind in named or _guess(rule, references):
            if kind == "detections":
                terms.append(Term(kind, name, _as_detections(rule, name, references)))
            elif kind != "none":
                terms.append(Term(kind, name, rule, kind == "rank" and all(r[name].size == 1 for r in references)))
    return sorted(terms, key=lambda term: term.kind == "cosine")


def _guess(rule: Rule, references: Sequence[Tensors]) -> Iterator[tuple[str, AgreementKind]]:
    if isinstance(rule, Items):
        ids = [name for name in rule.members if references[0][name].dtype.kind in "iu"]
        is_top_k = ids and not rule.count and all(references[0][name].ndim == 1 for name in rule.members)
        yield (ids[0], "top1") if is_top_k else (rule.members[0], "detections")
    elif isinstance(rule, Values) and rule.scores:
        yield rule.name, "detections"
    elif not holds_labels(rule, references[0][rule.name]):
        yield rule.name, _kind_of_values(rule.name, [each[rule.name] for each in references])
    elif not all((each[rule.name] == _NOT_TEXT).all() for each in references):
        yield rule.name, _kind_of_labels(rule, references[0][rule.name])


def _kind_of_labels(rule: Rule, values: Array) -> AgreementKind:
    if isinstance(rule, Labels) and (values.size == 1 or rule.choices == -1):
        return "top1"
    # Colours and audio are quantities, where being off by one is rounding.
    if values.itemsize <= 2 and len(np.unique(values)) > _MOST_CLASSES_IN_A_MAP:
        return "cosine"
    return "pixels" if _is_a_picture(np.squeeze(values).shape) else "labels"


def _kind_of_values(name: str, answers: Sequence[Array]) -> AgreementKind:
    values = np.squeeze(answers[0]).astype(np.float64)
    if all(each.size == 1 for each in answers):
        return "rank"
    if _EMBEDDING_NAME.search(name) or values.size < 2:
        return "cosine"
    is_named = bool(_CLASSES_NAME.search(name))
    if values.ndim == 3 and _is_a_picture((shape := classes_first(values).shape)[1:]):
        return "pixels" if is_named or not (shape[0] == _COLOURS or _is_a_width(shape[0])) else "cosine"
    if values.ndim == 2 and is_named and _is_a_picture(values.shape) and re.search("seg|mask", name, re.I):
        return "pixels"
    with np.errstate(all="ignore"):
        if is_named or (values.min() >= 0 and np.allclose(values.sum(axis=-1), 1, atol=0.01)):
            return "top1"
        is_unit = abs(np.linalg.norm(values) - 1) < 0.01
    return "cosine" if values.ndim > 1 or is_unit or _is_a_width(values.size) else "top1"


def _is_a_width(size: int) -> bool:
    return size > _WIDTH_STEP and size % _WIDTH_STEP == 0


def _is_a_picture(shape: Sequence[int]) -> bool:
    return len(shape) >= 2 and min(shape[-2:]) >= LEAST_SIDE


def _as_detections(rule: Rule, name: str, references: Sequence[Tensors]) -> Rule:
    """An output that was not recognised as detections is read as a list of them."""
    if isinstance(rule, Items) or (isinstance(rule, Values) and rule.scores):
        return rule
    count = None if isinstance(rule, Ragged) else rule.count
    own = [{each: outputs[each] for each in tensors_of(rule)} for outputs in references]
    return choose_rules(own, own, ModelSettings(outputs={name: OutputSettings(unordered=True, valid_count=count)}))[0]
