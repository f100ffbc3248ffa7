"""Which response caches may still hold a faulty engine's answers, once another engine is served.

A cache's key has the model's name and version, and its entries outlive any reload.
"""

from collections.abc import Collection

from validator.quarantine.rules.change import Change


def stale_caches(change: Change, spoilt: Collection[str]) -> tuple[str, ...]:
    """As in `Measure.stale`. `spoilt` has the versions that the faulty engine was served as, where known."""
    served, wanted = change.seen.served, change.record.desired.wanted
    if wanted.stale:
        entries = (entry.partition(":") for entry in wanted.stale)
        return tuple(f"{v}:{name}" for v, _, name in entries if name not in served or v in served[name].versions)
    cached = [name for name in (change.model, *change.in_triton.ensembles) if name in served]
    return tuple(
        f"{version}:{name}"
        for name in cached
        for version in served[name].versions
        if change.origins[name].config.response_cache.enable
        # An ensemble caches under its own version, whatever its member's is.
        and (name != change.model or version in (spoilt or [version]))
    )
