"""Write a config so that a crash at any point leaves a state that says what happened."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from validator.core import files as disk
from validator.core.errors import StorageError
from validator.repository.config import read_content
from validator.repository.config.marks import has_our_comment
from validator.state.patch import unified_diff
from validator.state.record import Intent, as_bytes, as_text
from validator.state.store import LockedState


@contextmanager
def journalled(locked: LockedState, intent: Intent) -> Iterator[None]:
    """The block makes the write. `recover` completes the record if it does not end."""
    locked.update(journal=intent)
    if as_text(read_content(Path(intent.edit.path))) != intent.before:
        locked.update(journal=None)
        raise StorageError(f"{intent.edit.path} was changed by someone else just now; try again")
    yield
    _record(locked, intent)


def recover(locked: LockedState, dry_run: bool) -> None:
    if (intent := locked.state.journal) is None:
        return
    path, root = Path(intent.edit.path), Path(intent.edit.repository)
    if dry_run and _temporaries(locked, path, root):
        return  # The write did not happen, and the journal must stay until a run may remove them.
    remove_temporaries(locked, path, root)
    content = read_content(path)
    if as_text(content) in (intent.before, intent.edit.written):
        happened = as_text(content) == intent.edit.written
    else:  # It has been edited since.
        happened = has_our_comment(content) == has_our_comment(as_bytes(intent.edit.written))
    if happened:
        _record(locked, intent)
    else:
        locked.update(journal=None)


def put_file(locked: LockedState, path: Path, content: bytes | None, root: Path) -> None:
    """None removes it. Triton ignores a plain file at the root, so the temporary one goes there if a rename reaches."""
    like = path if path.exists() else None
    with explained(path):
        if content is None:
            disk.remove_file(path)
            return
        try:
            disk.replace_file(path, content, _temporary(locked, root), like)
        except OSError:
            disk.replace_file(path, content, _temporary(locked, path.parent), like)


def remove_temporaries(locked: LockedState, path: Path, root: Path) -> None:
    for temporary in _temporaries(locked, path, root):
        with explained(temporary):
            disk.remove_file(temporary)


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}. It is as it was; put that right") from None


def _record(locked: LockedState, intent: Intent) -> None:
    name = os.path.relpath(intent.edit.path, intent.edit.repository)
    diff = unified_diff(name, intent.before, intent.edit.written)
    locked.audit(intent.model, f"write {intent.edit.path}", intent.why, diff)
    locked.keep_edit(intent.edit)


def _temporaries(locked: LockedState, path: Path, root: Path) -> list[Path]:
    folders = root, Path(os.path.realpath(path)).parent
    return [each for folder in folders if (each := _temporary(locked, folder)).exists()]


def _temporary(locked: LockedState, folder: Path) -> Path:
    """One name for each state folder, whose lock makes it ours alone."""
    owner = hashlib.sha256(os.fsencode(locked.store.folder.resolve())).hexdigest()[:8]
    return folder / f".triton-validator-{owner}.tmp"
