"""Move the folders of the versions that a rollback bars, and move them back."""

import filecmp
import os
import shutil
import uuid
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from validator.core import files as disk
from validator.core.errors import Rejected
from validator.quarantine.effects.files import as_a_new_version
from validator.quarantine.rules.diff import Diff
from validator.quarantine.rules.observed import ConfigFile, Observed
from validator.repository.files import HIDDEN_PREFIX, engine_files, engine_sha256, hidden_versions
from validator.state.journal import explained
from validator.state.record import Mitigation
from validator.state.store import LockedState


def with_versions(seen: Observed, file: ConfigFile, mitigation: Mitigation | None) -> Observed:
    """Adds what the disk holds of the versions that a rollback names."""
    if not (mitigation and mitigation.barred):
        return seen
    named, host = {*mitigation.hashes, *mitigation.barred_hashes}, _host(file, mitigation)
    links = [link for version in mitigation.barred_hashes for link in _links_out_of(file.folder / version)]
    links += [host] * host.is_symlink()
    return replace(
        seen,
        on_disk={version: hash_of(file, version) for version in file.versions if version in named},
        unmovable=f"{links[0]} is a link, which moving a version's folder would break or follow" if links else "",
    )


def _host(file: ConfigFile, mitigation: Mitigation) -> Path:
    return file.folder / [*mitigation.hashes][-1]


def _links_out_of(folder: Path) -> Iterator[Path]:
    """Only relative ones, which lead elsewhere after a move."""
    for link in filter(Path.is_symlink, (folder, *folder.rglob("*"))):
        target = link.readlink()
        if not (target.is_absolute() or Path(os.path.normpath(link.parent / target)).is_relative_to(folder)):
            yield link


def hash_of(file: ConfigFile, version: str) -> str:
    return engine_sha256(engine_files(file.folder, file.source.original, version)) or ""


def hide(locked: LockedState, change: Diff, mitigation: Mitigation, why: str) -> None:
    """Oldest first, so that no crash leaves Triton with a version that it has never served."""
    file = change.seen.files[change.model]
    host = _host(file, mitigation)
    with as_a_new_version(file):
        for version in change.versions.to_hide:
            home = file.folder / version
            if earlier := hidden_versions(file.folder).get(version):
                _make_way(locked, change.model, earlier, home)
            try:
                for guest in list(home.glob(f"{HIDDEN_PREFIX}*")):
                    disk.move_folder(guest, host / guest.name)
                disk.move_folder(home, hidden := host / f"{HIDDEN_PREFIX}{version}")
            except OSError as error:
                raise Rejected(f"{home} cannot be moved into {host}: {error.strerror}") from None
            locked.audit(change.model, f"move {home} to {hidden}", why)


def restore(locked: LockedState, change: Diff, why: str) -> None:
    """Newest first, for the same reason."""
    file = change.seen.files[change.model]
    with as_a_new_version(file):
        for version in sorted(change.versions.to_restore, key=int, reverse=True):
            home, hidden = file.folder / version, file.hidden[version]
            if os.path.lexists(home):
                _make_way(locked, change.model, hidden, home)
            else:
                with explained(home):
                    disk.move_folder(hidden, home)
                locked.audit(change.model, f"move {hidden} to {home}", why)


def _make_way(locked: LockedState, model: str, hidden: Path, home: Path) -> None:
    """The version was deployed again. A tool that does so every minute must not fill the disk with copies."""
    with explained(hidden):
        if not _is_contained_in(hidden, home):
            disk.move_folder(hidden, aside := hidden.with_name(f"{hidden.name}-{uuid.uuid4().hex[:8]}"))
            locked.audit(model, f"leave {aside}", f"{home} was deployed again, with other files")
        elif hidden.is_symlink():
            hidden.unlink()
        else:
            shutil.rmtree(hidden)


def _is_contained_in(old: Path, new: Path) -> bool:
    names = [str(path.relative_to(old)) for path in old.rglob("*") if not path.is_dir()]
    _, different, missing = filecmp.cmpfiles(old, new, names, shallow=False)
    is_linked = not old.is_symlink() and any((new / name).resolve().is_relative_to(old.resolve()) for name in names)
    return not (different or missing or is_linked)
