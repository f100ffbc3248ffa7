"""In explicit mode, load and unload a model of ours without costing Triton its readiness."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from validator.core.errors import Rejected
from validator.quarantine.effects.configs import touch_versions
from validator.quarantine.effects.triton import TritonControl
from validator.quarantine.rules.diff import Diff
from validator.repository.config.placeholder import placeholder
from validator.repository.config.splitting import engine_behind
from validator.state.store import LockedState

_MASKS = ("co", "confi")
"""Triton sees no change in a folder while two names in it begin like the path of its config."""


def hold_place(
    locked: LockedState, triton: TritonControl, change: Diff, name: str, member: str, versions: Iterable[str]
) -> bool:
    """Load `name` as a placeholder. False where that cannot be done safely.

    Loading an ensemble also deploys whatever has changed in its member's folder, so that folder is masked meanwhile.
    """
    file, served = change.seen.files.get(member), triton.config(member)
    if not (file and served and file.touchable and change.settings.edit_files) or engine_behind(served) == name:
        return False
    masks = [file.folder / mask for mask in _MASKS]
    if any(map(os.path.lexists, masks)) or not os.access(file.folder, os.W_OK):
        return False
    locked.put(locked.saved(change.record).with_applied(masks=tuple(map(str, masks))))
    try:
        touch_versions(file)
        for mask in masks:
            mask.touch()
        triton.load(name, placeholder(served), dict.fromkeys((f"{version}/empty" for version in versions), b"\n"))
    except (Rejected, OSError):
        return False
    finally:
        unmask(locked, change)
    return True


def unmask(locked: LockedState, change: Diff) -> None:
    record = locked.saved(change.record)
    masks = list(map(Path, record.applied.masks))
    for mask in masks:
        with suppress(FileNotFoundError):
            mask.unlink()
    for file in change.seen.files.values():
        if file.folder in {mask.parent for mask in masks}:
            touch_versions(file)
    locked.put(record.with_applied(masks=()))


def unload_own(locked: LockedState, triton: TritonControl, change: Diff, name: str, member: str) -> None:
    if versions := triton.server.versions(name):
        hold_place(locked, triton, change, name, member, versions)
    triton.unload(name, change.settings.timeout)
