"""The verdict is the worst result of any check in any case, and the safe size is the smallest."""

from collections.abc import Iterable
from dataclasses import replace

from validator.check import wording
from validator.check.checks.accuracy import AGAINST_REFERENCE
from validator.check.checks.base import TOO_BUSY, not_run
from validator.check.evaluate import WITH_REFERENCE, WITHOUT_REFERENCE
from validator.check.findings import Findings
from validator.errors import BucketError, BucketOutage
from validator.results import ModelResult, Verdict
from validator.results.checks import CheckSummary, Gap, GapKind, Outcome
from validator.settings import ModelSettings

_ALIKE_IN_NOISE = (
    "Every sample gave much the same answer, as when a detector finds nothing in noise; give real `samples`"
)
_ALIKE_ON_SAMPLES = (
    "The `samples` and their variations all gave much the same answer; "
    "add some, so that at least two of one shape get different answers"
)
_NOTHING = "There was nothing to compare: no batch above 1 ran, and there is no reference; set `reference`"


def conclude(blank: ModelResult, found: Findings, settings: ModelSettings, requires_reference: bool) -> ModelResult:
    worst, case = found.worst, found.worst_case
    gaps, lacks_reference = _reference_gaps(found, settings, requires_reference)
    if worst.has_failed:
        verdict, lines = Verdict.BATCH_DIVERGENT if worst.safe_size else Verdict.WRONG, [*wording.trouble(found)]
    elif worst.is_troubled:
        verdict, lines = Verdict.SUSPECT, [*wording.trouble(found)]
    elif obstacle := worst.summary if worst.blocks_pass else _why_no_pass(found) or lacks_reference:
        verdict, lines = Verdict.INCONCLUSIVE, [obstacle]
    else:
        verdict, lines = Verdict.HEALTHY, [*wording.closeness(found)]
    evidence = case.evidence if case else found.disagreement if worst.has_failed else None
    failing_sample = (evidence.failing_sample or None) if evidence else None
    summary, *details = dict.fromkeys(
        f"{line.removesuffix('.')}." for line in (*lines, *wording.remarks(found, failing_sample))
    )
    result = replace(
        blank,
        verdict=verdict,
        summary=summary,
        details=tuple(details),
        gaps=tuple(dict.fromkeys((*found.all_gaps(), *gaps))),
        checks=tuple(_summary(name, found) for name in (*WITHOUT_REFERENCE, *WITH_REFERENCE, "agreement")),
        covered=tuple(each.covered for each in found.cases),
        needs_merge=any(each.needs_merge for each in found.results),
        blames_export=worst.blames_export,
        errored=any(each.errored for each in found.results) or found.reference_problem is not None,
        evidence=evidence,
        failing_sample=failing_sample,
        agreement=found.agreement.agreement,
    )
    return _with_errors(_with_cap(_with_sizes(result, found), found), found)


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
    batched, alone = found.reading_of("batch", *merging, "batch_precision"), found.reading_of("accuracy")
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
    error, limit = (worst.reading.error, worst.reading.limit.fault) if worst.reading else (None, None)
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
        obstacle = "A reference is required and none was found; set `reference`" if is_required else ""
    elif any(each.outcome is not Outcome.NOT_RUN or each.gaps for each in accuracy) or not accuracy:
        return [], ""
    else:
        why = obstacle = max(accuracy, key=lambda each: each.blocks_case).summary
    return [Gap(AGAINST_REFERENCE, why, GapKind.REFERENCE)], obstacle
