"""Guess the terms in which an output is used, from its name and the reference's answers."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from validator.check.arithmetic.agreement import LEAST_SIDE, Term, classes_first, holds_labels
from validator.check.arithmetic.outputs import Items, Labels, Ragged, Rule, Values, tensors_of
from validator.check.arithmetic.recognise import choose_rules
from validator.core.results import AgreementKind
from validator.core.settings import ModelSettings
from validator.core.settings.model import OutputSettings
from validator.core.tensors import Array, Tensors

_EMBEDDING_NAME = re.compile(r"embed|feat|hidden|pool|vector|latent|encod", re.I)
_CLASSES_NAME = re.compile(r"logit|prob|score|class|softmax|seg|mask", re.I)
_WIDTH_STEP = 64
"""Networks are a multiple of this wide, from twice it on. Few have such a number of classes."""
_COLOURS = 3
_MOST_CLASSES_IN_A_MAP = 64
_NOT_TEXT = -1
"""The label of bytes that were not compared."""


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
