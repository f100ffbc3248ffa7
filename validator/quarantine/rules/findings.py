"""What is known to be wrong with an engine. Evidence belongs to the engine, so no cap or reload removes it."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from validator.quarantine.state.record import Finding
from validator.results import ModelResult, Verdict
from validator.results.checks import CheckSummary, GapKind, Outcome

_ACQUITTALS = 3
"""Right answers in a row to the probes that failed, after which a mended reference or setting is believed."""
_GROSS_ERRORS = 3
"""At this many, the engine is faulty."""
_MOST_RETIRED = 256


def is_trouble(result: ModelResult) -> bool:
    return result.verdict.faulty or bool(result.gross_errors)


def finding_about(findings: Iterable[Finding], result: ModelResult) -> Finding | None:
    """By hash, and by version where either has none."""

    def is_about(finding: Finding) -> bool:
        known = finding.result
        if known.engine_sha256 and result.engine_sha256:
            return known.engine_sha256 == result.engine_sha256
        return known.version == result.version and (finding.current or not known.engine_sha256)

    return next(filter(is_about, findings), None)


def faults_in(findings: Iterable[Finding]) -> list[ModelResult]:
    return [fault for finding in findings for fault in (finding.result, finding.beneath) if fault]


def sizes_seen_wrong(results: Iterable[ModelResult]) -> set[int]:
    sizes: set[int] = set()
    for result in results:
        sizes.update(result.sizes_wrong)
        if result.verdict is Verdict.BATCH_DIVERGENT and result.safe_batch_size and not result.sizes_wrong:
            sizes.add(result.safe_batch_size + 1)
    return sizes


def untried(result: ModelResult, sizes: Iterable[int]) -> list[int]:
    """Those of `sizes` that the result's limit allows, and that it does not confirm."""
    return sorted(size for size in sizes if size <= (result.max_batch_size or 0) and size not in result.sizes_confirmed)


def had_reference(result: ModelResult) -> bool:
    """The version that an engine replaces may share its fault."""
    return result.reference is not None and result.reference.provider != "previous_version"


def may_be_acquitted(known: Finding, judged_by: str) -> bool:
    """Only where the fault may have been the reference's or the settings'. An engine does not mend itself."""
    result = known.result
    if result.gross_errors:
        return False
    return (result.verdict is Verdict.WRONG and result.reference is not None) or known.judged_by not in ("", judged_by)


def weighed(known: Finding | None, sighting: Finding, reloaded: bool) -> Finding | None:
    """What stands after one more check. `reloaded` says that Triton has loaded the model since `known` was seen."""
    fresh = sighting.result
    if known is None:
        return replace(sighting, result=_added_up(fresh)) if is_trouble(fresh) else None
    known = replace(known, key=sighting.key, current=True, result=replace(known.result, version=fresh.version))
    known = replace(known, result=_after_check_under_cap(known.result, fresh))
    if is_trouble(fresh):
        result, beneath = _layered(known, fresh, known.judged_by == sighting.judged_by)
        unchanged = (_substance(result), _substance(beneath)) == (_substance(known.result), _substance(known.beneath))
        if unchanged and known.judged_by == sighting.judged_by and not reloaded:
            return replace(known, acquittals=0)
        sighting = replace(sighting, spoilt_cache=sighting.spoilt_cache or known.spoilt_cache)
        return replace(sighting, result=result, beneath=beneath, since=known.since, note=known.note)
    if not _answers(fresh, known.result):
        return replace(known, acquittals=0)
    beneath = _batch_fault(known)
    overturned = replace(known, result=beneath, beneath=None, acquittals=0) if beneath else None
    if reloaded and (known.hash_in_doubt or not (known.result.engine_sha256 and fresh.engine_sha256)):
        return None if beneath and _answers(fresh, beneath) else overturned
    repeated = fresh.seed == known.result.seed and not untried(fresh, sizes_seen_wrong([known.result]))
    if not (repeated and may_be_acquitted(known, sighting.judged_by)):
        return known
    return replace(known, acquittals=known.acquittals + 1) if known.acquittals + 1 < _ACQUITTALS else overturned


def standing(known: Finding | None, fresh: ModelResult) -> ModelResult:
    """The verdict on the engine that gave `fresh`."""
    if known is None:
        return fresh
    stored, in_batches = known.result, _batch_fault(known)
    if (fresh.verdict, fresh.safe_batch_size) == (stored.verdict, stored.safe_batch_size) and not stored.gross_errors:
        fresh = replace(fresh, unproven=fresh.unproven and stored.unproven)
        return _over(replace(fresh, sizes_wrong=stored.sizes_wrong, provisional=stored.provisional), in_batches)
    if stored.reference is None and fresh.verdict is Verdict.HEALTHY:  # One may have come since the fault was found.
        stored = replace(stored, reference=fresh.reference)
    own = ("version", "started_at", "finished_at", "rows_sent", "busy_seconds", "errored", "capped_from")
    return _over(replace(stored, **{key: getattr(fresh, key) for key in own}), in_batches)


def retired(finding: Finding) -> Finding:
    return replace(finding, current=False, pending=None, note="", proposal={})


def bounded(findings: Sequence[Finding]) -> tuple[Finding, ...]:
    """Engines that are no longer deployed are remembered in case they come back, the latest first."""
    former = sorted((finding for finding in findings if not finding.current), key=lambda finding: -finding.since)
    kept = [*(finding for finding in findings if finding.current), *former[:_MOST_RETIRED]]
    return tuple(sorted(kept, key=lambda finding: (finding.key.model, finding.since)))


def _batch_fault(known: Finding) -> ModelResult | None:
    """Of an engine that is `wrong` as well, whether one check found both or each found one."""
    result, beneath = known.result, known.beneath
    if result.verdict is not Verdict.WRONG or not (cap := result.cap) or (beneath and (beneath.cap or 0) <= cap):
        return beneath
    return replace(
        result,
        verdict=Verdict.BATCH_DIVERGENT,
        summary=f"Wrong in batches above {cap}. Safe batch size: {cap}.",
        details=(),
        safe_batch_size=cap,
        sizes_wrong=tuple(size for size in result.sizes_wrong if size > cap),
        checks=tuple(check for check in result.checks if check.safe_batch_size),
    )


def _over(result: ModelResult, in_batches: ModelResult | None) -> ModelResult:
    """A check under a cap cannot see the fault that the cap is for."""
    if not (in_batches and (cap := in_batches.cap)) or cap >= (result.cap or math.inf):
        return result
    failed = [check for check in in_batches.checks if check.safe_batch_size] or [CheckSummary("batch", Outcome.FAILED)]
    checks = {check.name: check for check in (*result.checks, *(replace(each, safe_batch_size=cap) for each in failed))}
    return replace(result, checks=tuple(checks.values())).remarking(
        f"It has a second fault, which a cap of {cap} cures"
    )


def _answers(fresh: ModelResult, known: ModelResult) -> bool:
    """Whether it is healthy, and could have shown the fault of `known`."""
    sizes, limit = sizes_seen_wrong([known]), fresh.max_batch_size or 0
    reached = not (sizes and limit) or min(sizes) <= limit
    compared = known.verdict is not Verdict.WRONG or known.reference is None or fresh.reference is not None
    return fresh.verdict is Verdict.HEALTHY and reached and compared


def _after_check_under_cap(known: ModelResult, fresh: ModelResult) -> ModelResult:
    """A size in doubt lowers the cap, and any answer short of `wrong` settles what the cap left open."""
    safe = known.safe_batch_size
    if known.verdict is not Verdict.BATCH_DIVERGENT or not safe or fresh.verdict is Verdict.WRONG:
        return known
    if (doubted := min(fresh.sizes_in_doubt, default=safe + 1)) <= safe:
        known = replace(known.remarking(f"Batch {doubted} has since come into doubt"), safe_batch_size=doubted - 1)
    if fresh.sizes_confirmed and not fresh.errored and (fresh.max_batch_size or 0) <= safe:
        known = replace(known, provisional=False)
        if known.has_gap(GapKind.OPEN):  # What that check could not try either is still said.
            settled = (gap for gap in known.gaps if gap.kind is not GapKind.OPEN)
            left = (gap for gap in fresh.gaps if gap.kind in (GapKind.OPEN, GapKind.OTHER))
            known = replace(known, gaps=tuple(dict.fromkeys((*settled, *left))))
    return replace(known, unproven=False) if fresh.verdict is Verdict.HEALTHY and had_reference(fresh) else known


def _layered(known: Finding, fresh: ModelResult, same_settings: bool) -> tuple[ModelResult, ModelResult | None]:
    """The verdict that stands, and the one beneath it."""
    was_wrong = known.result.verdict is Verdict.WRONG
    if fresh.verdict is Verdict.WRONG:
        if was_wrong:
            return _merged(known.result, fresh), known.beneath
        return fresh, None if known.result.provisional or known.result.unproven else known.result
    if not was_wrong:
        return _merged(known.result, fresh), None
    if fresh.unproven or (fresh.provisional and same_settings):  # The verdict `wrong` has answered that question.
        return known.result, known.beneath
    in_batches = _merged(_batch_fault(known) or replace(fresh, gross_errors=()), fresh)
    right_alone = fresh.verdict.faulty and (fresh.reference or not known.result.reference)
    return (in_batches, None) if right_alone and not known.result.gross_errors else (known.result, in_batches)


def _merged(known: ModelResult, fresh: ModelResult) -> ModelResult:
    both_divergent = known.verdict is fresh.verdict is Verdict.BATCH_DIVERGENT
    keeps_verdict = known.verdict is fresh.verdict and 0 < (known.cap or 0) < (fresh.cap or math.inf)
    worst = known if keeps_verdict or (known.verdict.faulty and not fresh.verdict.faulty) else fresh
    counts = Counter((*known.gross_errors, *fresh.gross_errors))
    gross = sorted(size for size, count in counts.items() for _ in range(min(count, _GROSS_ERRORS)))
    sizes = sorted(sizes_seen_wrong([known, fresh]))
    provisional = worst.provisional and not (both_divergent and known.provisional != fresh.provisional)
    worst = replace(worst, unproven=known.unproven and fresh.unproven) if both_divergent else worst
    worst = replace(worst, needs_merge=known.needs_merge or fresh.needs_merge)
    return _added_up(replace(worst, sizes_wrong=tuple(sizes), gross_errors=tuple(gross), provisional=provisional))


def _added_up(result: ModelResult) -> ModelResult:
    alone, batched = result.gross_errors.count(1), [size for size in result.gross_errors if size > 1]
    if result.verdict is Verdict.WRONG:
        return result
    if alone >= _GROSS_ERRORS:
        summary = f"Wrong now and then: {alone} single rows came back as garbage. No cap cures that."
        return replace(
            result,
            verdict=Verdict.WRONG,
            safe_batch_size=None,
            summary=summary,
            details=(),
            provisional=False,
            unproven=False,
        )
    if result.verdict is Verdict.BATCH_DIVERGENT:
        # An engine that is known faulty gets no benefit of the doubt at the sizes that were thought safe.
        is_unsafe = any(size <= (result.safe_batch_size or 0) for size in batched)
    else:
        is_unsafe = len(batched) >= _GROSS_ERRORS
    if not is_unsafe:
        return result
    sizes = ", ".join(map(str, sorted({*batched, *result.sizes_wrong} - {1})))
    summary = f"Wrong now and then: batches came back as garbage (seen at size {sizes}). Safe batch size: 1."
    return replace(result, verdict=Verdict.BATCH_DIVERGENT, safe_batch_size=1, summary=summary, details=())


def _substance(result: ModelResult | None) -> object:
    if result is None:
        return None
    sizes = sizes_seen_wrong([result])
    doubts = result.provisional, result.unproven, result.needs_merge, result.cap
    return result.verdict, result.safe_batch_size, sizes, result.gross_errors, result.engine_sha256, doubts
