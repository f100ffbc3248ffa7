"""What verdicts call for, how a quarantine begins, and what proof ends it."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Literal

from validator.core.errors import Refused
from validator.core.results import GapKind, ModelResult, Verdict
from validator.core.settings import ModelSettings
from validator.quarantine.rules.diff import Diff
from validator.state.evidence import had_reference
from validator.state.failures import sizes_seen_wrong
from validator.state.record import LIMITING, Desired, Key, Kind, Mitigation, Quarantine, Stale

RETRY_SECONDS = 600
BECAME_ENSEMBLE = "an ensemble has taken the engine's place"
_STRENGTH: tuple[Kind, ...] = ("uncache", "cap", "split", "fallback", "rollback", "unload")
_HOUR = 3600


def desired(
    record: Quarantine | None,
    standing: Sequence[ModelResult],
    settings: ModelSettings,
    faults: Sequence[ModelResult],
) -> Mitigation | Literal["keep", "release", "undo", "drop"]:
    """`standing` has a verdict for every served version."""
    if record and record.is_only_cache:
        return mitigation_for(standing, settings) or "release"
    proven = all(is_proof(record, result, faults) for result in standing) and ran_at_full_size(record, standing)
    if record and record.desired.phase == "forced":
        unexcused = [result for result in standing if not _is_excused(record, result)]
        if wanted := mitigation_for(unexcused, settings):
            return wanted
        # Without hashes, an engine that is now right at full size is taken for a new one.
        mended = proven and record.desired.had_fault and record.status.effect != "pending"
        is_returning = record.applied.earlier and record.applied.earlier.barred
        return "drop" if (mended or len(unexcused) == len(standing)) and not is_returning else "keep"
    if record and record.barred:
        unbarred = [result for result in standing if not is_barred(record, result)]
        return mitigation_for(unbarred, settings) or ("release" if proven else "keep")
    if record and record.held and proven:
        is_new = all_new(record, standing) if record.desired.engines else record.desired.had_fault
        if is_new or not record.desired.by_hand:
            return "release"
    wanted, current = mitigation_for(standing, settings), record.mitigation if record else None
    if record and record.held and record.desired.provisional and not (record.desired.by_hand or wanted):
        return "undo" if any(result.verdict is Verdict.WRONG for result in standing) else "keep"
    if wanted and current and wanted.action in LIMITING and current.action in LIMITING:
        wanted = Mitigation(max(wanted.action, current.action, key=_STRENGTH.index), min(wanted.limit, current.limit))
    return wanted if wanted and goes_further(wanted, current) else "keep"


def mitigation_for(results: Sequence[ModelResult], settings: ModelSettings) -> Mitigation | None:
    """The strongest that any version calls for. A cap of 0 stands for one that cannot be had."""
    # An engine that is `wrong` can have a fault in batches as well, and then calls for both.
    divergent = [result for result in results if result.verdict is Verdict.BATCH_DIVERGENT or result.cap]
    actions: set[str] = {settings.on_wrong for result in results if result.verdict is Verdict.WRONG}
    actions |= {settings.on_batch_divergent for _ in divergent}
    action = next((action for action in reversed(_STRENGTH) if action in actions), None)
    if action not in LIMITING:
        return Mitigation(action) if action else None
    return Mitigation(action, min((result.max_batch_size != 0 and result.cap) or 0 for result in divergent))


def is_barred(record: Quarantine, result: ModelResult) -> bool:
    return result.version in record.barred and result.engine_sha256 in (None, record.barred[result.version])


def ends_rollback(record: Quarantine | None, wanted: Mitigation) -> bool:
    """A model has one mitigation, so a weaker one brings back what a rollback has barred."""
    return bool(record and record.barred) and _STRENGTH.index(wanted.action) < _STRENGTH.index("rollback")


def goes_further(wanted: Mitigation, current: Mitigation | None) -> bool:
    """Verdicts only ever tighten a quarantine, so it cannot flap."""
    if current is None:
        return True
    if wanted.action == current.action and wanted.action in LIMITING:
        return wanted.limit < current.limit
    return _STRENGTH.index(wanted.action) > _STRENGTH.index(current.action)


def require_curable(wanted: Mitigation) -> None:
    if wanted.action in LIMITING and not wanted.limit:
        raise Refused(
            "no cap can cure this: the model has no batch limit to lower, or no size is safe. "
            "Use `fallback` or `unload`"
        )


def with_one_more(started: Iterable[float], most: int, now: float) -> tuple[float, ...]:
    """The rate limit: when each quarantine of the last hour began, this one included."""
    recent = tuple(time for time in started if now - time < _HOUR)
    if len(recent) >= most:
        raise Refused(
            f"the rate limit is reached, with {len(recent)} quarantines within an hour. If the verdicts are right, "
            "use `triton-validator quarantine`, or raise `max_quarantines_per_hour`"
        )
    return (*recent, now)


def wanting(record: Quarantine | None, key: Key, wanted: Mitigation, reason: str, now: float) -> Quarantine:
    if record is None:
        return Quarantine(key, Desired(wanted, reason, now))
    # What a release or a rollback has left must still be undone.
    if not record.held or record.is_only_cache or ends_rollback(record, wanted):
        record = replace(record, desired=Desired(wanted, reason, now)).with_applied(reverts=0, original_limit=0)
    if wanted.action == "unload" and record.mitigation:
        wanted = Mitigation(
            "unload", record.mitigation.limit, record.mitigation.dropped_profiles
        )  # Loaded again, it is capped.
    return record.with_desired(wanted=wanted, reason=reason)


def wanting_for(
    record: Quarantine | None, key: Key, wanted: Mitigation, standing: Sequence[ModelResult], now: float
) -> Quarantine:
    worst = min((result for result in standing if result.verdict.faulty), key=lambda each: each.safe_batch_size or 0)
    asked = wanting(record, key, wanted, f"version {worst.version} is {worst.verdict}: {worst.summary}", now)
    is_first = not (record and record.holds_engine) or record.barred or record.desired.provisional
    is_experiment = wanted.action in LIMITING and bool(is_first)
    return blaming(asked.with_desired(provisional=is_experiment, had_fault=True), standing)


def blaming(
    record: Quarantine, standing: Sequence[ModelResult], is_final: bool = False, faults: Sequence[ModelResult] = ()
) -> Quarantine:
    """Extend it to the faulty engines and, after their last chance, to new ones that were not proved right."""
    was_awaited = is_final and record.status.awaiting_check and ran_at_full_size(record, standing)
    blamed = [each for each in standing if each.verdict.faulty or (was_awaited and not is_proof(record, each, faults))]
    if record.desired.provisional and not any(result.provisional or result.unproven for result in standing):
        record = record.with_desired(provisional=False)
    return about(record, (result.engine_sha256 for result in blamed))


def about(record: Quarantine, engines: Iterable[str | None]) -> Quarantine:
    return record.with_desired(engines=tuple(sorted({*record.desired.engines, *filter(None, engines)})))


def attempting(record: Quarantine, mitigation: Mitigation | None) -> Quarantine:
    earlier = record.mitigation or record.applied.earlier
    record = record.with_applied(mitigation=mitigation, earlier=earlier, trying=True, obstacle="")
    return record.with_status(effect="pending", awaiting_check=False)


def released(record: Quarantine, forced: bool = False) -> Quarantine:
    return attempting(record, None).with_desired(phase="forced" if forced else "released")


def without_caches(record: Quarantine, stale: Stale, engines: Iterable[str], why: str, now: float) -> Quarantine:
    """A release that leaves those caches off."""
    if not record.is_only_cache:
        desired = Desired(record.desired.wanted, why, now, proven=record.desired.proven)
        record = replace(record, desired=desired).with_applied(reverts=0)
    return record.with_desired(wanted=Mitigation("uncache", stale=stale), engines=tuple(sorted(engines)))


def undone(record: Quarantine, why: str, now: float) -> Quarantine:
    obstacle = f"{why}; so it was undone." if record.held else ""
    # After a check of the served engine, going back would quarantine a sound one.
    earlier = None if record.is_only_cache and not record.desired.proven else record.applied.earlier
    back = record.with_applied(mitigation=earlier, earlier=None, trying=False)
    back = back.with_applied(obstacle=obstacle, retry_at=now + RETRY_SECONDS)
    return back.with_desired(phase="held", proven=()).with_status(effect="pending")


def is_proof(record: Quarantine | None, result: ModelResult, faults: Sequence[ModelResult]) -> bool:
    """Healthy, and seen to run as sent at its limit. Where that may not be sent, above the cap will do.

    `faults` are all that are known of the model's engines.
    """
    if record and record.held and misses_merge_fault(result, faults):
        return False
    needed = result.max_batch_size or 0
    if result.has_gap(GapKind.BATCHES) and record and record.mitigation and record.mitigation.limit:
        needed = min(needed, record.mitigation.limit + 1)
    return result.verdict is Verdict.HEALTHY and max(result.sizes_confirmed, default=0) >= needed


def misses_merge_fault(result: ModelResult, faults: Iterable[ModelResult]) -> bool:
    """Whether one of these faults needs a merge, which this check did not bring about."""
    return result.has_gap(GapKind.MERGES) and any(fault.needs_merge for fault in faults)


def ran_at_full_size(record: Quarantine | None, results: Sequence[ModelResult]) -> bool:
    cap = record.mitigation.limit if record and record.mitigation else 0
    return not cap or all((result.max_batch_size or 0) > cap or result.max_batch_size == 0 for result in results)


def all_new(record: Quarantine, results: Sequence[ModelResult]) -> bool:
    """Whether the hashes show that none of the quarantined engines is served any more."""
    hashes = {result.engine_sha256 for result in results}
    return bool(record.desired.engines) and None not in hashes and hashes.isdisjoint(record.desired.engines)


def _is_excused(record: Quarantine, result: ModelResult) -> bool:
    """An engine that joins a force-released one is not released with it."""
    if record.desired.engines and result.engine_sha256:
        return result.engine_sha256 in record.desired.engines
    return result.version in (record.desired.versions or [result.version])


def require_one_plan(plans: Mapping[str, Sequence[str]]) -> None:
    """`plans` has the files of each version that differ from each other. A report covers them all with one hash."""
    for version, names in plans.items():
        if len(names) > 1:
            raise Refused(
                f"version {version} has a plan for each type of GPU ({', '.join(names)}), and the report ran only one. "
                "Deploy it with its full limit, so that `serve` checks the plan that runs here, or use --force"
            )


def require_proof(
    record: Quarantine,
    faults: Sequence[ModelResult],
    engines: Mapping[str, str | None],
    limit: int,
    report: Sequence[ModelResult],
) -> None:
    """`engines` holds the hash of each version that Triton will serve, and `limit` the size that it will allow."""
    if not engines or None in engines.values():
        raise Refused("its engine cannot be read, so no report can be matched to it; pass --repository, or use --force")
    faulty = {fault.engine_sha256 for fault in faults}
    needs_reference = any(fault.verdict is Verdict.WRONG and had_reference(fault) for fault in faults)
    cap = record.mitigation.limit if record.mitigation else 0
    for version, sha256 in engines.items():
        which = f"version {version} (sha256 {sha256!s:.12})"
        if sha256 in faulty:
            raise Refused(f"{which} is the engine that was found faulty; deploy another, or use --force")
        results = [result for result in report if result.engine_sha256 == sha256]
        if not results:
            raise Refused(f"the report says nothing of {which}; run `canary` on this very file")
        if failed := next((result for result in results if result.verdict is not Verdict.HEALTHY), None):
            raise Refused(f"the report finds {which} {failed.verdict}: {failed.one_line}")
        if needs_reference and not any(map(had_reference, results)):
            raise Refused(f"the old engine was wrong against its reference, and the report has none for {which}")
        if all(misses_merge_fault(result, faults) for result in results):
            raise Refused(
                f"the old engine was wrong only in merged requests, and the report merged none for {which}; "
                "run `canary` with its `dynamic_batching` and room in its queue, or use --force"
            )
        # Where nobody wrote the limit down, it is the one that Triton chose for the report.
        needed = limit or (cap and max(cap + 1, *(result.max_batch_size or 0 for result in results)))
        confirmed = {size for result in results for size in result.sizes_confirmed}
        if (largest := max(confirmed, default=0)) < needed:
            raise Refused(
                f"the report confirms {which} only up to batch {largest}, and the release allows {needed}; "
                f"check it with `canary --max-batch-size {needed}`"
            )
        if missed := sorted(size for size in sizes_seen_wrong(faults) - confirmed if size <= needed):
            raise Refused(
                f"the report never tried {which} at batch {', '.join(map(str, missed))}, where the model was wrong "
                "before; check it again with --all-sizes"
            )


def stale_caches(change: Diff, spoilt: Collection[str]) -> Stale:
    """A cache's key has the model's name and version, and its entries outlive any reload or unload.

    `spoilt` has the versions that a faulty engine was served as, where known.
    """
    model, known = change.model, change.record.desired.wanted.stale
    own = [version for version in _versions(change, model) if version in spoilt or not (spoilt or known)]
    entries = {(version, model) for version in own if _caches(change, model)}
    if known:
        entries |= {(version, name) for version, name in known if version in (_versions(change, name) or [version])}
    else:  # An ensemble caches under its own version, whatever its member's is.
        above = (name for name in {*change.on_disk.ensembles, *change.in_triton.ensembles} if _caches(change, name))
        entries |= {(version, name) for name in above for version in _versions(change, name)}
    return tuple(sorted(entries))


def _versions(change: Diff, name: str) -> tuple[str, ...]:
    """Those that are served, unless a load is to come."""
    is_deployed = name == change.model and change.record.desired.proven and not change.record.is_only_cache
    return change.coming(name) if is_deployed or name not in change.seen.served else change.seen.served[name].versions


def _caches(change: Diff, name: str) -> bool:
    file, origin = change.seen.files.get(name), change.origins.get(name)
    return any(
        each and each.response_cache.enable for each in (file and file.source.original, origin and origin.config)
    )
