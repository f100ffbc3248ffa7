"""The output of `status`."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from validator.core.paths import shown
from validator.core.results_json import result_json
from validator.core.text import printable
from validator.state.patch import upstream_patch
from validator.state.record import EngineRecord, Quarantine, State
from validator.state.status import belonging_to, how_to_end_reverts, status_of
from validator.state.store import timestamp


class Listing:
    def __init__(self, state: State, repositories: Sequence[Path]) -> None:
        self._records = belonging_to(state.quarantines, repositories, None)
        self._engines = [engine for engine in belonging_to(state.engines, repositories, None) if engine.current]
        roots = {Path(root).resolve() for record in self._records for root in record.key.repositories}
        self._edits = [edit for edit in state.edits if Path(edit.repository).resolve() in roots]

    def as_json(self) -> dict[str, Any]:
        return {
            "schema": 1,
            "quarantines": [_entry(record) for record in self._records if record.holds_engine],
            "released": [_entry(record) for record in self._records if not record.holds_engine],
            "findings": list(map(_finding_entry, self._engines)),
            "edited_files": [edit.path for edit in self._edits],
        }

    def as_text(self) -> str:
        is_clear = not (self._engines or any(record.holds_engine for record in self._records))
        heading = ["Nothing is quarantined."] * is_clear
        return "\n\n".join([*heading, *map(_paragraph, self._records), *map(_finding_paragraph, self._engines)])

    def as_patch(self) -> str:
        """Also the edits that we did not write. Of two proposals for one ensemble, the lower cap's wins."""
        proposals = [(record.desired.wanted.limit, record.status.proposal) for record in self._records]
        proposals += [(engine.result.safe_batch_size or 0, engine.inaction.patches) for engine in self._engines]
        proposed: dict[str, str] = {}
        for _, proposal in sorted(proposals, key=lambda each: -each[0]):
            proposed |= proposal
        keys = [record.key for record in self._records if record.mitigation and record.mitigation.needs_files]
        folders = [Path(key.repository, key.model) for key in keys]
        patches = {edit.path: upstream_patch(edit) for edit in self._edits if edit.path not in proposed} | proposed
        return "".join(patch for path, patch in patches.items() if not any(map(Path(path).is_relative_to, folders)))


def _entry(record: Quarantine) -> dict[str, Any]:
    desired = record.desired
    return {
        **asdict(status_of(record)),
        "max_batch_size": (record.mitigation and record.mitigation.limit) or None,
        "original_max_batch_size": record.applied.original_limit or None,
        "reason": desired.reason,
        "since": timestamp(desired.since),
        "by_hand": desired.by_hand,
        "forced": desired.phase == "forced",
        "repository": shown(record.key.repository) or None,
        "triton": record.key.triton,
        "ensembles": list(record.status.ensembles),
        "engines_sha256": list(desired.engines),
    }


def _finding_entry(engine: EngineRecord) -> dict[str, Any]:
    return {
        **result_json(engine.result),
        "model": engine.key.model,
        "since": timestamp(engine.since),
        "pending": engine.inaction.action,
        "detail": engine.inaction.why,
        "repository": shown(engine.key.repository) or None,
        "triton": engine.key.triton,
    }


def _paragraph(record: Quarantine) -> str:
    status, desired, applied = status_of(record), record.desired, record.applied
    held = "release with the response cache off" if record.is_only_cache else str(record.mitigation or desired.wanted)
    what = {"held": held, "released": "release", "forced": "forced release"}
    standing = "PENDING" if status.pending else "in effect" if record.status.effect == "served" else "not loaded"
    rows = {
        "why": desired.reason,
        "since": timestamp(desired.since),
        "was": not record.is_only_cache and applied.original_limit and f"max_batch_size {applied.original_limit}",
        "where": record.key.place,
        "ensembles": ", ".join(record.status.ensembles),
        "reverts": applied.reverts and f"{applied.reverts}; {how_to_end_reverts(record)}",
        "next" if status.pending else "note": status.detail,
    }
    return _lines(f"{record.model}: {what[desired.phase]}, {standing}", rows)


def _finding_paragraph(engine: EngineRecord) -> str:
    result = engine.result
    rows = {
        "why": result.one_line,
        "since": timestamp(engine.since),
        "engine": result.engine_sha256 and f"sha256 {result.engine_sha256:.12}",
        "wrong at": ", ".join(map(str, result.sizes_wrong)),
        "where": engine.key.place,
        "next" if engine.inaction.action else "note": engine.inaction.why,
    }
    pending = f"; {engine.inaction.action} PENDING" if engine.inaction.action else ""
    return _lines(f"{engine.key.model} version {result.version} is {result.verdict}{pending}", rows)


def _lines(heading: str, rows: Mapping[str, object]) -> str:
    return "\n".join(map(printable, [heading, *(f"  {label:<10}{value}" for label, value in rows.items() if value)]))
