"""The verdict is the worst result of any check in any case, and the safe size is the smallest."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from validator.check.case import CaseReport
from validator.check.checks.accuracy import AGAINST_REFERENCE
from validator.check.checks.base import TOO_BUSY, CheckResult, not_run
from validator.check.evaluate import WITH_REFERENCE, WITHOUT_REFERENCE
from validator.errors import BucketError, BucketOutage, ReferenceUnusable
from validator.judge.weigh import Reading, gravest
from validator.probe.layout import Layout
from validator.results import Evidence, ModelResult, ReferenceInfo, Verdict
from validator.results.checks import CheckSummary, Gap, GapKind, Outcome
from validator.settings import ModelSettings
from validator.system.text import percent

_ALIKE_IN_NOISE = (
    "Every sample gave much the same answer, as when a detector finds nothing in noise; give real `samples`"
)
_ALIKE_ON_SAMPLES = (
    "The `samples` and their variations all gave much the same answer; "
    "add some, so that at least two of one shape get different answers"
)
_NOTHING = "There was nothing to compare: no batch above 1 ran, and there is no reference; set `reference`"


@dataclass
class Findings:
    """Everything that a verdict rests on."""

    layout: Layout
    cases: list[CaseReport] = field(default_factory=list)
    obstacles: list[CheckResult] = field(default_factory=list)
    """Of the cases that could not begin."""
    gaps: list[Gap] = field(default_factory=list)
    agreement: CheckResult = field(default_factory=lambda: not_run("these outputs are not the model's own"))
    disagreement: Evidence | None = None
    reference: ReferenceInfo | None = None
    reference_problem: ReferenceUnusable | None = None
    reference_refusal: str = ""

    def add(self, case: CaseReport) -> None:
        """Only the worst case keeps its evidence, which holds whole batches."""
        worst = max([*self.cases, case], key=lambda each: each.worst.rank)
        self.cases = [each if each is worst else replace(each, evidence=None) for each in (*self.cases, case)]

    def results(self, name: str | None = None) -> list[CheckResult]:
        own = [result for case in self.cases for each, result in case.results.items() if name in (None, each)]
        return own + [self.agreement] * (name in (None, "agreement")) + self.obstacles * (name is None)


def conclude(blank: ModelResult, found: Findings, settings: ModelSettings, requires_reference: bool) -> ModelResult:
    results = found.results()
    worst, cap = max(results, key=lambda each: each.rank), _cap(results)
    case = next((case for case in found.cases if case.worst is worst), None)
    gaps, lacks_reference = _reference_gaps(found, settings, requires_reference, worst.has_failed)
    if worst.is_troubled:
        verdict = (
            Verdict.SUSPECT if not worst.has_failed else Verdict.BATCH_DIVERGENT if worst.safe_size else Verdict.WRONG
        )
        summary, details = _describe(worst, case, found, cap)
    elif obstacle := worst.summary if worst.blocks_pass else _why_no_pass(found) or lacks_reference:
        verdict, summary, details = Verdict.INCONCLUSIVE, obstacle, []
    else:
        verdict, (summary, *details) = Verdict.HEALTHY, _how_close(found)
    evidence = case.evidence if case else found.disagreement if worst.has_failed else None
    failing_sample = evidence.failing_sample if evidence and worst.is_troubled else ""
    agreement = found.agreement.agreement
    details += [f"The failing sample is {failing_sample}"] * bool(failing_sample)
    details += [str(agreement).capitalize()[:1] + str(agreement)[1:] + "."] * bool(
        agreement and worst is not found.agreement
    )
    all_gaps = [
        *_gaps_of_cases(found),
        *(gap for each in (*found.obstacles, found.agreement) for gap in each.gaps),
        *found.gaps,
        *gaps,
    ]
    details += (f"{gap.why}." for gap in all_gaps if not gap.what)
    capping = [
        (case, each)
        for case in found.cases
        for each in case.results.values()
        if each.safe_size and each.safe_size == case.cap
    ]
    is_divergent, intermittent = verdict is Verdict.BATCH_DIVERGENT, sorted(_intermittent(found))
    batched = _telling(found, ("batch", "merged", "batch_precision"))
    alone = _telling(found, ("accuracy",))
    against = [case.worst_against_reference for case in found.cases if case.worst_against_reference is not None]
    return replace(
        blank,
        verdict=verdict,
        summary=summary,
        details=tuple(dict.fromkeys(details)),
        gaps=tuple(dict.fromkeys(gap for gap in all_gaps if gap.what)),
        checks=tuple(_summary(name, found, cap) for name in (*WITHOUT_REFERENCE, *WITH_REFERENCE, "agreement")),
        covered=tuple(case.covered for case in found.cases),
        safe_batch_size=blank.max_batch_size
        if not verdict.faulty
        else cap
        if is_divergent and found.layout.declared
        else None,
        unproven=is_divergent
        and found.layout.declared
        and all(each.unproven for _, each in capping if each.safe_size == cap)
        and any(each.safe_size == cap for _, each in capping),
        provisional=is_divergent and all(each.provisional or not case.is_right_alone for case, each in capping),
        needs_merge=any(each.needs_merge for each in results),
        blames_export=worst.blames_export,
        sizes_confirmed=tuple(sorted({size for case in found.cases for size in case.sizes_confirmed})),
        sizes_wrong=tuple(sorted({*intermittent, *(size for each in results for size in each.sizes_wrong)})),
        gross_errors=tuple(intermittent) if verdict is Verdict.SUSPECT else (),
        sizes_in_doubt=tuple(
            sorted({size for each in results for size in each.sizes_in_doubt if verdict is Verdict.SUSPECT})
        ),
        batch_divergence=batched.error if batched else None,
        batch_limit=batched.limit.fault if batched else None,
        reference=found.reference,
        reference_divergence=max(against + ([alone.error] if alone else []), default=None),
        reference_limit=alone.limit.fault if alone else None,
        errored=any(each.errored for each in results) or found.reference_problem is not None,
        measurements=tuple(each for case in found.cases for each in case.measurements),
        evidence=evidence,
        failing_sample=failing_sample or None,
        agreement=agreement,
    )


def _cap(results: Sequence[CheckResult]) -> int | None:
    """It stays below any size that is in doubt."""
    caps = [each.safe_size for each in results if each.safe_size]
    return min([*caps, *(size - 1 for each in results for size in each.sizes_in_doubt)]) if caps else None


def _intermittent(found: Findings) -> Iterator[int]:
    """Checks that differ only in their limits see the same requests."""
    for case in found.cases:
        yield from (
            size for name, each in case.results.items() if name != "batch_precision" for size in each.intermittent
        )


def _describe(worst: CheckResult, case: CaseReport | None, found: Findings, cap: int | None) -> tuple[str, list[str]]:
    summary, details, declared = f"{worst.summary}.", [], found.layout.declared
    if reading := worst.reading:
        inputs = f"With {case.label}, in" if case and case.label else "In"
        row = f", row {reading.row.position}" * (reading.row.size > 1)
        passed = reading.limit.fault if reading.error > reading.limit.fault else reading.limit.suspect
        limit = f"; the limit is {percent(passed)}" if math.isfinite(reading.error) else ""
        details.append(f"{inputs} output {reading.key.output}{row}{limit}.")
    details += (f"{each}." for each in worst.details)
    if worst.safe_size and declared:
        summary += f" Safe batch size: {cap}."
        details += [
            f"The safe size stays below {worst.safe_size + 1 if cap is None else cap + 1}, which is in doubt."
        ] * (cap != worst.safe_size)
    elif worst.safe_size:
        summary += f" Clients must send at most {cap} at a time."
        details.append("Its max_batch_size is 0, so no cap can contain it.")
    elif worst.has_failed:
        summary += " No cap cures that."
        capping = min(
            (each for each in found.results() if each.safe_size), key=lambda each: each.safe_size or 0, default=None
        )
        details += (
            [f"It has a second fault, which a cap of {cap} cures. {capping.summary}."] if capping and declared else []
        )
    return summary, details


def _why_no_pass(found: Findings) -> str:
    """A pass needs a case whose answers differ between samples, and were compared with something."""
    whys = [each.summary for each in found.obstacles]
    for case in found.cases:
        batch, accuracy = case.results["batch"], case.results["accuracy"]
        if not case.setup.outputs_vary:
            whys.append(_ALIKE_ON_SAMPLES if case.setup.is_real else _ALIKE_IN_NOISE)
        elif batch.blocks_case or (batch.has_passed and not (case.ran_alone or accuracy.has_passed)):
            whys.append(batch.summary if batch.blocks_case else TOO_BUSY)
        elif batch.has_passed or (accuracy.has_passed and not case.setup.is_mixed):
            return ""
        else:
            whys.append(accuracy.summary if accuracy.blocks_case else _NOTHING)
    return whys[0]


def _how_close(found: Findings) -> list[str]:
    batched, alone = _telling(found, ("batch", "batch_precision")), _telling(found, ("accuracy",))
    largest = max(size for case in found.cases for size in case.covered.batch_sizes)
    base = min(case.setup.base for case in found.cases)
    yardstick = "the same samples alone" if base == 1 else f"the same samples in row 0 of batch {base}"
    lines = [f"Batches up to {largest} are within {percent(batched.error)} of {yardstick}."] if batched else []
    return lines + ([f"Alone it is within {percent(alone.error)} of the reference."] if alone else []) or [
        "It passed every check that could run."
    ]


def _telling(found: Findings, names: Sequence[str]) -> Reading | None:
    """For a fault, at the smallest size."""
    results = [
        each
        for name in names
        for each in found.results(name)
        if each.reading and (each.is_troubled or name != "merged")
    ]
    worst = max(results, key=lambda each: each.rank, default=None)
    return worst.reading if worst and worst.has_failed else gravest(each.reading for each in results)


def _summary(name: str, found: Findings, cap: int | None) -> CheckSummary:
    worst = max(
        found.results(name), key=lambda each: (each.outcome.gravity, each.rank), default=not_run("no case could begin")
    )
    if worst.outcome is Outcome.NOT_RUN:
        return CheckSummary(name, worst.outcome, why=worst.summary)
    error, limit = (worst.reading.error, worst.reading.limit.fault) if worst.reading else (None, None)
    if name == "agreement" and worst.agreement:
        error, limit = 1 - worst.agreement.ratio, worst.allowed
    cures = found.layout.declared and any(each.safe_size for each in found.results(name))
    return CheckSummary(name, worst.outcome, error, limit, safe_batch_size=cap if cures else None)


def _gaps_of_cases(found: Findings) -> Iterator[Gap]:
    """What every case left out is said once. Beside a fault, only what is still open matters."""
    own = [[*(gap for each in case.results.values() for gap in each.gaps), *case.gaps] for case in found.cases]
    thorough = [
        gaps for gaps, case in zip(own, found.cases, strict=True) if case.setup.is_thorough and not case.setup.is_mixed
    ]
    for gaps, case in zip(own, found.cases, strict=True):
        for gap in gaps:
            is_general = not (case.label and gap.what) or all(gap in other for other in thorough)
            yield gap if is_general else replace(gap, what=f"{gap.what} of {case.label}")


def _reference_gaps(
    found: Findings, settings: ModelSettings, is_required: bool, is_faulty: bool
) -> tuple[list[Gap], str]:
    """Also why there can be no pass: a reference that was named, required or out of reach must have run."""
    if problem := found.reference_problem:
        why = f"the reference did not run: {problem}"
        if isinstance(problem, BucketOutage) and is_faulty:  # This reason outlasts the outage.
            why = "its bucket could not be read at the time"
        insisted = settings.reference or (is_required and not found.reference) or isinstance(problem, BucketError)
        return [Gap(AGAINST_REFERENCE, why, GapKind.REFERENCE)], f"The reference did not run: {problem}" * bool(
            insisted
        )
    if found.reference and any(each.outcome is not Outcome.NOT_RUN or each.gaps for each in found.results("accuracy")):
        return [], ""
    if found.reference:
        why = max(found.results("accuracy"), key=lambda each: each.blocks_case).summary
        return [Gap(AGAINST_REFERENCE, why, GapKind.REFERENCE)], why
    why = "there is no reference" + ", so an engine that is wrong at every size would pass" * (not is_faulty)
    return [
        Gap(AGAINST_REFERENCE, why, GapKind.REFERENCE)
    ], "A reference is required and none was found; set `reference`" * is_required
