"""Which response caches may still hold a faulty engine's answers, once another engine is served.

A cache's key has the model's name and version, and its entries outlive any reload or unload.
"""

from collections.abc import Collection

from validator.quarantine.rules.change import Change
from validator.quarantine.state.record import Stale


def stale_caches(change: Change, spoilt: Collection[str]) -> Stale:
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


def _versions(change: Change, name: str) -> tuple[str, ...]:
    """Those that are served, unless a load is to come."""
    is_deployed = name == change.model and change.record.desired.proven and not change.record.is_only_cache
    return change.coming(name) if is_deployed or name not in change.seen.served else change.seen.served[name].versions


def _caches(change: Change, name: str) -> bool:
    file, origin = change.seen.files.get(name), change.origins.get(name)
    return any(
        each and each.response_cache.enable for each in (file and file.source.original, origin and origin.config)
    )
