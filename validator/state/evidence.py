"""What one more check does to an engine's record. Evidence belongs to the engine, so no cap or reload removes it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from validator.core.results import GapKind, ModelResult, Verdict
from validator.state.failures import Failure, failures_in, of_kind, sizes_seen_wrong, with_more
from validator.state.record import EngineRecord, Inaction

_PASSES = 3
"""After this many, a mended reference or setting is believed."""
_MOST_RETIRED = 256


def record_for(records: Iterable[EngineRecord], result: ModelResult) -> EngineRecord | None:
    """By hash, or else by version where either has none."""

    def is_about(record: EngineRecord) -> bool:
        if record.sha256 and result.engine_sha256:
            return record.sha256 == result.engine_sha256
        return record.version == result.version and (record.current or not record.sha256)

    return min(filter(is_about, records), key=lambda record: record.sha256 != result.engine_sha256, default=None)


def after_check(
    known: EngineRecord | None, seen: EngineRecord, fresh: ModelResult, judged_by: str, reloaded: bool
) -> EngineRecord | None:
    """None if no failure stands.

    `seen` is the engine as it is served now. `reloaded` says that Triton has loaded it since `known` was seen.
    """
    failed = failures_in(fresh, judged_by)
    if known is None:
        return replace(seen, failures=tuple(failed)) if failed else None
    known = replace(known, key=seen.key, version=seen.version, current=True, failures=_under_cap(known, fresh))
    if not failed:
        may_be_other = reloaded and (known.hash_in_doubt or not (known.sha256 and seen.sha256))
        left = tuple(filter(None, (_after_pass(each, fresh, judged_by, may_be_other) for each in known.failures)))
        return replace(known, failures=left) if left else None
    before = tuple(replace(each, passes=0) for each in known.failures)
    failures, sha256 = _on_the_right_side(before, failed), seen.sha256 if reloaded else seen.sha256 or known.sha256
    if _substance(failures) == _substance(before) and sha256 == known.sha256 and not reloaded:
        return replace(known, failures=before)  # Or every check would rewrite the state.
    in_doubt = seen.hash_in_doubt and (known.hash_in_doubt or sha256 != known.sha256)
    spoilt_cache = seen.spoilt_cache or known.spoilt_cache
    seen = replace(seen, spoilt_cache=spoilt_cache, hash_in_doubt=in_doubt, rollback_to=known.rollback_to)
    return replace(seen, sha256=sha256, failures=failures, since=known.since, inaction=known.inaction)


def standing(known: EngineRecord | None, fresh: ModelResult) -> ModelResult:
    """The verdict on the engine that gave `fresh`. A failure that it shows again is told in its words."""
    if known is None:
        return fresh
    keys = {each.key for each in known.failures if each.kind != "intermittent"}
    again = (each for each in failures_in(fresh) if each.key in keys)
    result = replace(known, failures=with_more(known.failures, again)).result
    if result.reference is None and fresh.verdict is Verdict.HEALTHY:  # One may have come since the fault was found.
        result = replace(result, reference=fresh.reference)
    own = ("version", "started_at", "finished_at", "rows_sent", "busy_seconds", "errored", "capped_from")
    return replace(result, **{key: getattr(fresh, key) for key in own})


def seed_to_repeat(known: EngineRecord, judged_by: str) -> int | None:
    """The seed of the probes that failed worst, where a right answer to them would count."""
    failure = min(known.failures, key=lambda each: (each.kind == "intermittent", each.kind != "alone", each.size))
    return failure.result.seed if may_pass(failure, judged_by) else None


def may_pass(failure: Failure, judged_by: str) -> bool:
    """Only where the fault may have been the reference's or the settings'. An engine does not mend itself."""
    by_reference = failure.kind == "alone" and failure.result.reference is not None
    return not failure.result.gross_errors and (by_reference or failure.judged_by not in ("", judged_by))


def untried(result: ModelResult, sizes: Iterable[int]) -> list[int]:
    """Those of `sizes` that the result's limit allows, and that it does not confirm."""
    return sorted(size for size in sizes if size <= (result.max_batch_size or 0) and size not in result.sizes_confirmed)


def had_reference(result: ModelResult) -> bool:
    """The version that an engine replaces may share its fault, and so may a baseline from under a cap."""
    reference = result.reference
    return reference is not None and reference.provider != "previous_version" and reference.knows_side


def retired(record: EngineRecord) -> EngineRecord:
    return replace(record, current=False, inaction=Inaction(), rollback_to="")


def bounded(records: Sequence[EngineRecord]) -> tuple[EngineRecord, ...]:
    """Engines that are no longer deployed are remembered in case they come back, the latest first."""
    former = sorted((record for record in records if not record.current), key=lambda record: -record.since)
    kept = [*(record for record in records if record.current), *former[:_MOST_RETIRED]]
    return tuple(sorted(kept, key=lambda record: (record.key.model, record.since)))


def _under_cap(known: EngineRecord, fresh: ModelResult) -> tuple[Failure, ...]:
    """A size in doubt lowers the cap, and any answer short of `wrong` settles what the cap left open."""
    failures, cap = known.failures, known.result.cap
    if not cap or fresh.verdict is Verdict.WRONG:
        return failures
    if (doubted := min(fresh.sizes_in_doubt, default=cap + 1)) <= cap:
        for failure in sorted((each for each in failures if each.kind == "batch"), key=lambda each: each.size)[:1]:
            lowered = failure.result.remarking(f"Batch {doubted} has since come into doubt")
            failures += (replace(failure, size=doubted, result=replace(lowered, safe_batch_size=doubted - 1)),)
    is_whole = bool(fresh.sizes_confirmed) and not fresh.errored and (fresh.max_batch_size or 0) <= cap
    return tuple(replace(each, result=_settled(each.result, fresh, is_whole)) for each in failures)


def _settled(known: ModelResult, fresh: ModelResult, is_whole: bool) -> ModelResult:
    if is_whole and known.has_gap(GapKind.OPEN):  # What that check could not try either is still said.
        settled = (gap for gap in known.gaps if gap.kind is not GapKind.OPEN)
        left = (gap for gap in fresh.gaps if gap.kind in (GapKind.OPEN, GapKind.OTHER))
        known = replace(known, gaps=tuple(dict.fromkeys((*settled, *left))))
    is_right_alone = fresh.verdict is Verdict.HEALTHY and had_reference(fresh)
    return replace(
        known, provisional=known.provisional and not is_whole, unproven=known.unproven and not is_right_alone
    )


def _on_the_right_side(known: Sequence[Failure], fresh: Sequence[Failure]) -> tuple[Failure, ...]:
    """Both together. Where single rows and batches differ, a later check may show which side was wrong."""
    in_batches, kinds = of_kind(known, "batch"), {each.kind: each for each in fresh}
    alone, batch = next((each for each in known if each.kind == "alone"), None), kinds.get("batch")
    if "alone" in kinds:
        if in_batches and (in_batches.provisional or in_batches.unproven):
            known = [each for each in known if each.kind != "batch"]
    elif alone and batch:
        if batch.result.unproven or (batch.result.provisional and batch.judged_by == alone.judged_by):
            fresh = [each for each in fresh if each is not batch]
        elif _compares_alike(batch.result, alone) and not alone.result.gross_errors:
            known = [each for each in known if each is not alone]
    return with_more(known, fresh)


def _after_pass(failure: Failure, fresh: ModelResult, judged_by: str, may_be_other: bool) -> Failure | None:
    """`fresh` has no failure. `may_be_other` says that nothing shows it to be about the same engine."""
    sizes, limit = sizes_seen_wrong([failure.result]), fresh.max_batch_size or 0
    is_reached = not (sizes and limit) or min(sizes) <= limit
    if not (fresh.verdict is Verdict.HEALTHY and is_reached and _compares_alike(fresh, failure)):
        return replace(failure, passes=0)
    if may_be_other:
        return None
    if fresh.seed != failure.result.seed or untried(fresh, sizes) or not may_pass(failure, judged_by):
        return failure
    return replace(failure, passes=failure.passes + 1) if failure.passes + 1 < _PASSES else None


def _compares_alike(fresh: ModelResult, failure: Failure) -> bool:
    """What a reference showed, only a check with one can answer."""
    return failure.kind != "alone" or failure.result.reference is None or fresh.reference is not None


def _substance(failures: Iterable[Failure]) -> object:
    def of(result: ModelResult) -> object:
        return sizes_seen_wrong([result]), result.provisional, result.unproven, result.needs_merge

    return {each.key: (each.count, each.judged_by, of(each.result)) for each in failures}
