"""The verdict is the worst result of any check in any case. Its reason is written last, and no code reads it."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from validator.check.arithmetic.grades import Assessment, worst_of
from validator.check.case import CaseReport
from validator.check.checks.accuracy import AGAINST_REFERENCE
from validator.check.checks.base import TOO_BUSY, CheckResult, not_run
from validator.check.evaluate import WITH_REFERENCE, WITHOUT_REFERENCE
from validator.core.errors import BucketError, BucketOutage, ReferenceUnusable
from validator.core.results import (
    UNCHANGED,
    CheckSummary,
    Evidence,
    Gap,
    GapKind,
    Likeness,
    ModelResult,
    Outcome,
    Previous,
    ReferenceInfo,
    Verdict,
)
from validator.core.settings import ModelSettings
from validator.core.text import percent, spans
from validator.inputs.baseline import Recording
from validator.inputs.layout import Layout

_ALIKE_IN_NOISE = (
    "Every sample gave much the same answer, as when a detector finds nothing in noise; give real `samples`"
)
_ALIKE_ON_SAMPLES = (
    "The `samples` and their variations all gave much the same answer; "
    "add some, so that at least two of one shape get different answers"
)
_NOTHING = "There was nothing to compare: no batch above 1 ran, and there is no reference; set one, or a `baseline`"
_LIKENESS: Mapping[Outcome, Likeness] = {
    Outcome.NOT_RUN: "not_compared",
    Outcome.PASSED: "same",
    Outcome.DOUBTFUL: "in_doubt",
    Outcome.FAILED: "changed",
}


@dataclass
class Findings:
    layout: Layout
    cases: list[CaseReport] = field(default_factory=list)
    obstacles: list[CheckResult] = field(default_factory=list)
    """Of the cases that could not begin."""
    gaps: list[Gap] = field(default_factory=list)
    avoids_negatives: bool = False
    agreement: CheckResult = field(default_factory=lambda: not_run("these outputs are not the model's own"))
    disagreement: Evidence | None = None
    reference: ReferenceInfo | None = None
    reference_problem: ReferenceUnusable | None = None
    unchanged: CheckResult | None = None
    """None unless the caller remembers answers."""
    previous: Previous | None = None
    recording: Recording | None = None

    def add(self, case: CaseReport) -> None:
        """Only the worst case keeps its evidence, which holds whole batches."""
        worst = max([*self.cases, case], key=lambda each: each.worst.rank)
        self.cases = [each if each is worst else replace(each, evidence=None) for each in (*self.cases, case)]

    @property
    def results(self) -> list[CheckResult]:
        return [*(each for case in self.cases for each in case.results.values()), *self.once.values(), *self.obstacles]

    @property
    def once(self) -> dict[str, CheckResult]:
        """Of the checks that are over all cases."""
        return {"agreement": self.agreement} | ({UNCHANGED: self.unchanged} if self.unchanged else {})

    def results_of(self, check: str) -> list[CheckResult]:
        return [self.once[check]] if check in self.once else [case.results[check] for case in self.cases]

    @property
    def worst(self) -> CheckResult:
        return max(self.results, key=lambda each: each.rank)

    @property
    def worst_case(self) -> CaseReport | None:
        worst = self.worst
        return next((case for case in self.cases if case.worst is worst), None)

    @property
    def cap(self) -> int | None:
        """The smallest that any failure calls for. It also stays below any size that is in doubt."""
        caps = [each.safe_size for each in self.results if each.safe_size]
        return min([*caps, *(size - 1 for each in self.results for size in each.sizes_in_doubt)]) if caps else None

    def assessment_of(self, *checks: str) -> Assessment | None:
        """The error that tells most. For a fault, that is the one at the smallest size."""
        results = [each for check in checks for each in self.results_of(check) if each.assessment]
        worst = max(results, key=lambda each: each.rank, default=None)
        return worst.assessment if worst and worst.has_failed else worst_of(each.assessment for each in results)

    def all_gaps(self) -> Iterator[Gap]:
        """What every case left out is said once, and anything else with the name of its case."""
        thorough = [_gaps_of(case) for case in self.cases if case.setup.is_thorough and not case.setup.is_mixed]
        for case in self.cases:
            for gap in _gaps_of(case):
                is_general = not case.label or all(gap in other for other in thorough)
                yield gap if is_general else replace(gap, what=f"{gap.what} of {case.label}")
        yield from (gap for each in (*self.obstacles, self.agreement) for gap in each.gaps)
        yield from self.gaps


def _gaps_of(case: CaseReport) -> Sequence[Gap]:
    return [*(gap for each in case.results.values() for gap in each.gaps), *case.gaps]


def trouble(found: Findings) -> Iterator[str]:
    """What is wrong or in doubt, from which size, and what is safe."""
    worst, case, cap, can_cap = found.worst, found.worst_case, found.cap, found.layout.declared
    if worst.safe_size:
        safe = f"Safe batch size: {cap}" if can_cap else f"Clients must send at most {cap} at a time"
        yield f"{worst.summary}. {safe}"
    else:
        yield f"{worst.summary}. No cap cures that" if worst.has_failed else worst.summary
    if assessment := worst.assessment:
        inputs = f"With {case.label}, in" if case and case.label else "In"
        row = f", row {assessment.row.position}" if assessment.row.size > 1 else ""
        passed = assessment.limit.fault if assessment.error > assessment.limit.fault else assessment.limit.suspect
        limit = f"; the limit is {percent(passed)}" if math.isfinite(assessment.error) else ""
        yield f"{inputs} output {assessment.key.output}{row}{limit}"
    yield from worst.details
    on_samples = [each.worst for each in found.cases if each.setup.is_real]
    if on_samples and not worst.safe_size and not any(each.is_troubled for each in (*on_samples, *found.once.values())):
        yield "Only generated inputs showed it. If no client sends such inputs, set `generated_inputs: false`"
    if worst.safe_size and not can_cap:
        yield "Its max_batch_size is 0, so no cap can contain it"
    elif cap and worst.safe_size and cap < worst.safe_size:
        yield f"The safe size stays below {cap + 1}, which is in doubt"
    elif cap and can_cap and not worst.safe_size:
        second = max((each for each in found.results if each.safe_size), key=lambda each: each.rank)
        yield f"It has a second fault, which a cap of {cap} cures. {second.summary}"


def closeness(found: Findings) -> Iterator[str]:
    """Of an engine that passed."""
    batched, alone = found.assessment_of("batch", "batch_precision"), found.assessment_of("accuracy")
    if batched:
        largest = max(size for case in found.cases for size in case.covered.batch_sizes)
        base = min(case.setup.base for case in found.cases)
        where = "alone" if base == 1 else f"in row 0 of batch {base}"
        yield f"Batches up to {largest} are within {percent(batched.error)} of the same samples {where}"
    elif merged := found.assessment_of("merged"):
        yield f"Merged requests are within {percent(merged.error)} of the same requests alone"
    if alone:
        is_earlier = found.reference and found.reference.is_earlier
        yield f"Alone it is within {percent(alone.error)} of {'its earlier answers' if is_earlier else 'the reference'}"
    if not found.assessment_of("batch", "merged", "accuracy"):
        yield "It passed every check that could run"


def remarks(found: Findings, failing_sample: str | None) -> Iterator[str]:
    if failing_sample:
        yield f"The failing sample is {failing_sample}"
    if found.agreement.agreement and found.worst is not found.agreement:
        words = str(found.agreement.agreement)
        yield words[0].upper() + words[1:]
    for sizes in filter(None, (case.sizes_outside_profiles for case in found.cases)):
        yield f"The engine's profiles refuse batches of {spans(sizes)}"
    if found.avoids_negatives:
        yield "Negative inputs gave NaN, so only positive ones were used"


def conclude(blank: ModelResult, found: Findings, settings: ModelSettings, requires_reference: bool) -> ModelResult:
    worst, case = found.worst, found.worst_case
    gaps, lacks_reference = _reference_gaps(found, settings, requires_reference)
    if worst.has_failed:
        verdict, lines = Verdict.BATCH_DIVERGENT if worst.safe_size else Verdict.WRONG, [*trouble(found)]
    elif worst.is_troubled:
        verdict, lines = Verdict.SUSPECT, [*trouble(found)]
    elif obstacle := worst.summary if worst.blocks_pass else _why_no_pass(found) or lacks_reference:
        verdict, lines = Verdict.INCONCLUSIVE, [obstacle]
    else:
        verdict, lines = Verdict.HEALTHY, [*closeness(found)]
    evidence = case.evidence if case else found.disagreement if worst is found.agreement and worst.has_failed else None
    failing_sample = (evidence.failing_sample or None) if evidence else None
    summary, *details = dict.fromkeys(
        f"{line.removesuffix('.')}." for line in (*lines, *remarks(found, failing_sample))
    )
    result = replace(
        blank,
        verdict=verdict,
        summary=summary,
        details=tuple(details),
        gaps=tuple(dict.fromkeys((*found.all_gaps(), *gaps))),
        checks=tuple(_summary(name, found) for name in (*WITHOUT_REFERENCE, *WITH_REFERENCE, *found.once)),
        covered=tuple(each.covered for each in found.cases),
        needs_merge=any(each.needs_merge for each in found.results),
        blames_export=worst.blames_export,
        errored=any(each.errored for each in found.results) or found.reference_problem is not None,
        evidence=evidence,
        failing_sample=failing_sample,
        agreement=found.agreement.agreement,
    )
    return _with_likeness(_with_errors(_with_cap(_with_sizes(result, found), found), found), found)


def _with_sizes(result: ModelResult, found: Findings) -> ModelResult:
    # `batch_precision` sees the same requests as `batch`, and none may count twice.
    own = (each for case in found.cases for name, each in case.results.items() if name != "batch_precision")
    intermittent, is_suspect = (
        sorted(size for each in own for size in each.intermittent),
        result.verdict is Verdict.SUSPECT,
    )
    return replace(
        result,
        sizes_confirmed=_union(case.sizes_confirmed for case in found.cases),
        sizes_wrong=_union([intermittent, *(each.sizes_wrong for each in found.results)]),
        sizes_in_doubt=_union(each.sizes_in_doubt for each in found.results) if is_suspect else (),
        gross_errors=tuple(intermittent) if is_suspect else (),
    )


def _with_cap(result: ModelResult, found: Findings) -> ModelResult:
    if result.verdict is not Verdict.BATCH_DIVERGENT:
        return replace(result, safe_batch_size=None if result.verdict.faulty else result.max_batch_size)
    capping = [(case, each) for case in found.cases for each in case.results.values() if each.safe_size]
    lowest = [each for _, each in capping if each.safe_size == found.cap]
    return replace(
        result,
        safe_batch_size=found.cap if found.layout.declared else None,
        unproven=found.layout.declared and bool(lowest) and all(each.unproven for each in lowest),
        provisional=all(
            each.provisional or not case.is_right_alone for case, each in capping if each.safe_size == case.cap
        ),
    )


def _with_errors(result: ModelResult, found: Findings) -> ModelResult:
    merging = ["merged"] if any(each.is_troubled for each in found.results_of("merged")) else []
    batched, alone = found.assessment_of("batch", *merging, "batch_precision"), found.assessment_of("accuracy")
    against = [alone.error if alone else None, *(case.worst_against_reference for case in found.cases)]
    return replace(
        result,
        batch_divergence=batched.error if batched else None,
        batch_limit=batched.limit.fault if batched else None,
        reference=found.reference,
        reference_divergence=max((error for error in against if error is not None), default=None),
        reference_limit=alone.limit.fault if alone else None,
        measurements=tuple(each for case in found.cases for each in case.measurements),
    )


def _with_likeness(result: ModelResult, found: Findings) -> ModelResult:
    """To its baseline, and to the answers that were remembered."""
    compared = [case.results["accuracy"] for case in found.cases if case.is_against_earlier]
    worst = max(compared, key=lambda each: (each.outcome.gravity, each.rank), default=None)
    drift = found.unchanged if found.unchanged and found.unchanged.is_troubled else None
    errors = [each.assessment.error for each in (drift, worst) if each and each.assessment]
    return replace(
        result,
        against_baseline=_LIKENESS[worst.outcome] if worst else None,
        baseline_divergence=next(iter(errors), None),
        previous=found.previous,
    )


def _union(sizes: Iterable[Iterable[int]]) -> tuple[int, ...]:
    return tuple(sorted(set[int]().union(*sizes)))


def _why_no_pass(found: Findings) -> str:
    """A pass needs a case whose answers differ between samples, and were compared with something."""
    whys = [each.summary for each in found.obstacles]
    for case in found.cases:
        batch, merged, accuracy = (case.results[name] for name in ("batch", "merged", "accuracy"))
        batches_pass = batch.has_passed or (merged.has_passed and not case.setup.is_mixed)
        if not case.setup.outputs_vary:
            whys.append(_ALIKE_ON_SAMPLES if case.setup.is_real else _ALIKE_IN_NOISE)
        elif batch.blocks_case or (batches_pass and not (case.ran_alone or accuracy.has_passed)):
            whys.append(batch.summary if batch.blocks_case else TOO_BUSY)
        elif batches_pass or (accuracy.has_passed and not case.setup.is_mixed):
            return ""
        else:
            whys.append(accuracy.summary if accuracy.blocks_case else _NOTHING)
    return whys[0]


def _summary(check: str, found: Findings) -> CheckSummary:
    results = found.results_of(check) or [not_run("no case could begin")]
    worst = max(results, key=lambda each: (each.outcome.gravity, each.rank))
    if worst.outcome is Outcome.NOT_RUN:
        return CheckSummary(check, worst.outcome, why=worst.summary)
    error, limit = (worst.assessment.error, worst.assessment.limit.fault) if worst.assessment else (None, None)
    if worst.agreement:
        error, limit = 1 - worst.agreement.ratio, worst.allowed
    is_cured = found.layout.declared and any(each.safe_size for each in results)
    return CheckSummary(check, worst.outcome, error, limit, safe_batch_size=found.cap if is_cured else None)


def _reference_gaps(found: Findings, settings: ModelSettings, is_required: bool) -> tuple[list[Gap], str]:
    """Also why there can be no pass: a reference that was named, required or out of reach must have run."""
    accuracy, is_faulty = found.results_of("accuracy"), found.worst.has_failed
    if problem := found.reference_problem:
        why = f"the reference did not run: {problem}"
        if isinstance(problem, BucketOutage) and is_faulty:  # This reason outlasts the outage.
            why = "its bucket could not be read at the time"
        is_insisted = settings.reference or (is_required and not found.reference) or isinstance(problem, BucketError)
        obstacle = f"The reference did not run: {problem}" if is_insisted else ""
    elif not found.reference:
        why = "there is no reference" + ("" if is_faulty else ", so an engine that is wrong at every size would pass")
        obstacle = "A reference is required and none was found; set `reference` or `baseline`" if is_required else ""
    elif any(each.outcome is not Outcome.NOT_RUN or each.gaps for each in accuracy) or not accuracy:
        return [], ""
    else:
        why = obstacle = max(accuracy, key=lambda each: each.blocks_case).summary
    return [Gap(AGAINST_REFERENCE, why, GapKind.REFERENCE)], obstacle
