"""How a quarantine stands, for people, metrics and scripts."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from validator.core.paths import identity_of
from validator.core.results import ModelResult
from validator.core.text import naming, versions_named
from validator.state.record import EngineRecord, Quarantine

_AWAITING_CHECK = (
    "It may be a new engine, deployed with its full limit: a check will clear the quarantine or put it back."
)
_MASKED = "Triton ignores changes to the model's files until this change ends. If it was cut short, run it again."

_Keyed = TypeVar("_Keyed", Quarantine, EngineRecord)


@dataclass(frozen=True)
class QuarantineStatus:
    model: str
    action: str
    in_effect: bool
    pending: bool
    """A change is wanted and not in effect."""
    reverts: int
    detail: str
    """What the operator should do, when pending."""
    ensembles: tuple[str, ...] = ()


def status_of(record: Quarantine) -> QuarantineStatus:
    applied, status = record.applied, record.status
    releasing = "The release is not in effect yet." * (not record.held and status.effect == "pending")
    masked = _MASKED * bool(applied.masks)
    detail = _AWAITING_CHECK if status.awaiting_check else status.detail
    return QuarantineStatus(
        model=record.model,
        action=record.action or record.desired.wanted.action,
        in_effect=record.action not in (None, "uncache") and status.effect == "served",
        pending=status.effect == "pending" or bool(applied.obstacle),
        reverts=applied.reverts,
        detail=" ".join(filter(None, (_cache_note(record), masked, applied.obstacle, releasing, detail))),
        ensembles=status.ensembles,
    )


def _cache_note(record: Quarantine) -> str:
    if not record.is_only_cache:
        return ""
    state = "is off" if record.mitigation and record.status.effect != "pending" else "must go off"
    return (
        f"The response cache of {' and '.join(record.desired.wanted.stale_models)} {state}, since it may hold the "
        "faulty engine's answers. A new version of each ends that. Or empty the cache, by restarting Triton or "
        f"flushing Redis, and run `{naming(record.model, 'release')}`."
    )


def how_to_end_reverts(record: Quarantine) -> str:
    """A patch changes only configs, so it can neither take a model away nor add its files."""
    if record.action == "unload":
        return f"stop deploying and loading {record.model} and its ensembles to end the reverts"
    if record.barred:
        return f"take {versions_named(record.barred)} of {record.model} out of what you deploy to end the reverts"
    if record.mitigation and record.mitigation.needs_files:
        return f"have your deploy tool leave {record.model} and the files that we added alone to end the reverts"
    return "commit `status --patch` upstream to end the reverts"


def belonging_to(entries: Iterable[_Keyed], repositories: Sequence[Path | str], triton: str | None) -> list[_Keyed]:
    roots = set(map(identity_of, repositories))
    return [entry for entry in entries if entry.key.belongs_to(roots, triton)]


def with_known_cap(result: ModelResult, record: Quarantine | None) -> ModelResult:
    """For a cap that left no mark where the check could see it."""
    if record is None or not (record.mitigation or record.status.effect == "pending"):
        return result
    cap = (record.mitigation or record.desired.wanted).limit
    return result.under_cap(record.applied.original_limit) if result.max_batch_size == cap else result
