"""`unchanged`: an engine answers a few remembered probes as it did before.

A difference from its own answers is a fault. One from the previous engine's is only news, since it may be retrained.
It runs last, and only on an engine that no other check has anything against.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from validator.check.arithmetic.distance import rough_distance
from validator.check.arithmetic.grades import LEAST_FAILING, Assessment, Grade, Row, assess, is_fault
from validator.check.arithmetic.limits import baseline_limit, is_beyond_rounding
from validator.check.arithmetic.outputs import (
    Items,
    Labels,
    Rule,
    Values,
    against_usual,
    compare,
    noise_at,
    noise_of,
    scales_of,
    tensors_of,
    usual_signals,
)
from validator.check.arithmetic.recognise import has_nan
from validator.check.case import rules_of
from validator.check.checks.base import CheckResult, not_run, off_by
from validator.check.pool import Entry, Pool
from validator.check.prober import Prober
from validator.check.recording import nudged_answer
from validator.check.reference import CaseReference
from validator.check.run import ALWAYS_MERGED
from validator.core.errors import InferenceError, Unsafe
from validator.core.results import Likeness, Outcome, Previous
from validator.core.settings import ModelSettings
from validator.core.tensors import Sample
from validator.inputs.baseline import as_inputs
from validator.inputs.constraints import is_outside_profiles
from validator.inputs.layout import Layout
from validator.inputs.remembered import PROBES, Answers, Recall, Thinned, thinned

_SAME = 1e-3
"""A model whose answers to one request are further apart may be random by design."""
_CAUSES = "A new driver, Triton or GPU can do that, as can a GPU that is failing"
_ACCEPT = "Once the answers are right, or to accept them, run `release --forget`"
TROUBLED = not_run("another check failed or is in doubt")


class _OtherTensors(InferenceError):
    """The engine does not take the probes, or lacks the outputs."""


class _Unconfirmed(Unsafe):
    """The answers differ, but other requests may have joined the probes."""

    def __init__(self, why: str, assessment: Assessment) -> None:
        super().__init__(why)
        self.doubt = replace(assessment, grade=Grade.DOUBT)


def probes_from(pool: Pool) -> tuple[Thinned, ...]:
    """Empty if they cannot be kept."""
    probes = tuple(thinned(entry.sample.inputs, lambda _: True) for entry in pool.entries[:PROBES])
    return probes if probes[0].tensors.keys() == pool.entries[0].sample.inputs.keys() else ()


@dataclass(frozen=True)
class Unchanged:
    prober: Prober
    layout: Layout
    settings: ModelSettings
    probes: tuple[Thinned, ...]
    """To remember its answers to, if it comes to that."""
    signals: Mapping[str, float]
    """Of each output, in the check's median case."""

    def check(self, recall: Recall) -> tuple[CheckResult, Previous | None]:
        result, previous = not_run("its answers have not been remembered yet"), None
        try:
            assessment = self._compare(recall.known) if recall.known else None
        except _OtherTensors:  # Of the same engine, that is a new config.
            previous = None if recall.is_own else Previous(recall.version, "changed", None, time.time())
        except InferenceError as error:
            return _judged(error.doubt) if isinstance(error, _Unconfirmed) and recall.is_own else not_run(
                str(error)
            ), None
        else:
            if assessment and recall.is_own:
                return _judged(assessment), None
            if assessment:
                answers: Likeness = (
                    "changed" if assessment.grade or is_beyond_rounding(assessment.key, assessment.error) else "same"
                )
                previous = Previous(recall.version, answers, assessment.error, time.time())
        if recall.keep:
            try:
                recall.keep(self._remember())
            except InferenceError as error:
                result = not_run(f"its answers cannot be remembered: {error}")
        return result, previous

    def _compare(self, known: Answers) -> Assessment:
        """A difference counts only for probes that ran alone, and get the same answer again."""
        pool = self._ask(known.inputs)
        assessment = self._assess(known, pool, range(len(pool.entries)))
        try:
            return self._assess(known, pool, self._steady(pool, known.inputs)) if assessment.grade else assessment
        except Unsafe as error:
            raise _Unconfirmed(str(error), assessment) from None

    def _assess(self, known: Answers, pool: Pool, numbers: Sequence[int]) -> Assessment:
        entries, stored = pool.entries, known.outputs[0]
        if not all(name in entries[0].outputs for name in stored.tensors):
            raise _OtherTensors
        rules, rows = list(_rules(pool, stored, known.signals)), []
        for at in numbers:
            expected, outputs = known.outputs[at], entries[at].outputs
            rows.append(Row(at, at, 1, 0, compare(rules, expected.like(outputs), expected.tensors)))
        limits = {
            key: baseline_limit(key, noise_at(known.noise, key), scale, self.settings)
            for key, scale in scales_of(rules).items()
        }
        if not (assessment := assess(rows, limits, len(rows))):
            raise _OtherTensors
        return assessment

    def _remember(self) -> Answers:
        if not self.probes:
            raise InferenceError("no generated input of it is small enough")
        pool = self._ask(self.probes)
        steady, rules = self._steady(pool, self.probes), against_usual(rules_of(pool).alone, self.signals)
        entries = [pool.entries[at] for at in steady]
        if any(has_nan(entry.outputs, self.settings) for entry in entries):
            raise InferenceError("they hold NaN")
        judged = {name: _can_thin(rule) for rule in rules for name in tensors_of(rule)}
        outputs = [thinned({name: entry.outputs[name] for name in judged}, judged.__getitem__) for entry in entries]
        kept = list(_rules(pool, outputs[0], signals := usual_signals(rules)))
        if not all(compare(kept, each.tensors, each.tensors).errors for each in outputs):
            raise InferenceError("they are too large")
        moves = (
            compare(kept, own.like(moved), own.tensors)
            for entry, own in zip(entries, outputs, strict=True)
            if (moved := nudged_answer(pool, entry, may_merge=False))
        )
        return Answers(tuple(self.probes[at] for at in steady), tuple(outputs), noise_of(moves), signals)

    def _steady(self, pool: Pool, probes: Sequence[Thinned]) -> list[int]:
        pairs = list(zip(pool.entries, self._ask(probes).entries, strict=True))
        sure = [at for at, pair in enumerate(pairs) if all(entry.ran_alone for entry in pair)]
        if len(sure) < min(LEAST_FAILING, len(probes)):
            raise Unsafe(ALWAYS_MERGED)
        if not all(self._is_same(*pairs[at]) for at in sure):
            raise InferenceError("one request gets several answers")
        return sure

    def _is_same(self, one: Entry, other: Entry) -> bool:
        """NaN in the same places is the same answer."""
        names = [name for name in one.outputs if not self.settings.output(name).ignore]
        first, again = ({name: np.nan_to_num(each.outputs[name]) for name in names} for each in (one, other))
        return rough_distance(first, again) <= _SAME

    def _ask(self, probes: Sequence[Thinned]) -> Pool:
        inputs = [as_inputs(probe.widened, self.layout, self.settings) for probe in probes]
        if not all(inputs):
            raise _OtherTensors
        samples = (Sample(each) for each in inputs if each)
        pool = Pool(self.prober, self.layout, CaseReference(None, self.layout), samples, self.settings)
        try:
            pool.grow_to(len(probes))
        except InferenceError as error:
            raise _OtherTensors(str(error)) if is_outside_profiles(str(error)) else error from None
        if len(pool.entries) < len(probes):
            raise Unsafe(ALWAYS_MERGED)
        return pool


def _judged(assessment: Assessment) -> CheckResult:
    if not assessment.grade:
        return CheckResult(Outcome.PASSED, assessment=assessment)
    outcome, word = (Outcome.FAILED, "Changed") if is_fault(assessment) else (Outcome.DOUBTFUL, "In doubt")
    summary = f"{word}: against what the same engine gave before, {off_by(assessment)}"
    sizes = frozenset([1] * is_fault(assessment))
    return CheckResult(outcome, summary, assessment, details=(_CAUSES, _ACCEPT), sizes_wrong=sizes)


def _can_thin(rule: Rule) -> bool:
    """Not where an entry's place may change, or a count says which are valid."""
    return (isinstance(rule, Values) or (isinstance(rule, Labels) and rule.choices is None)) and not rule.count


def _rules(pool: Pool, stored: Thinned, signals: Mapping[str, float]) -> Iterator[Rule]:
    """For what was kept of the answers."""
    for rule in rules_of(pool).alone:
        is_thinned = not stored.shapes.keys().isdisjoint(tensors_of(rule))
        if is_thinned and not _can_thin(rule):
            continue
        if isinstance(rule, Values):
            least_signal = signals.get(rule.name, rule.least_signal)
            yield replace(rule, least_signal=least_signal, scores=None if is_thinned else rule.scores)
        elif not isinstance(rule, Items):
            yield rule
        elif not stored.tensors.keys().isdisjoint(rule.members):
            yield rule.only(stored.tensors, pool.entries[0].outputs)
