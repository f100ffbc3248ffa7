"""What a release needs: proof that the engines are right at full size, and no stale response cache.

A cache's key has the model's name and version, and its entries outlive any reload or unload.
"""

from collections.abc import Collection, Mapping, Sequence

from validator.core.errors import Refused
from validator.core.results import ModelResult, Verdict
from validator.quarantine.rules.diff import Diff
from validator.quarantine.rules.policy import misses_merge_fault
from validator.state.evidence import had_reference
from validator.state.failures import sizes_seen_wrong
from validator.state.record import Quarantine, Stale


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
    """`spoilt` has the versions that a faulty engine was served as, where known."""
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
