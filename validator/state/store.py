"""The state folder: one state file, a lock that every writer takes, and the audit log."""

from __future__ import annotations

import fcntl
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path
from stat import S_ISDIR
from typing import Any

from validator.core import files as disk
from validator.core.errors import StateBusy, StorageError
from validator.state import codec
from validator.state.record import Edit, Quarantine, State

FORGET = "forget its findings"
"""In the audit log, which alone shows that they were forgotten: `check` finds faults without storing a finding."""
_AUDIT_BYTES = 2**24
_PRIVATE = 0o660
"""The state holds copies of configs, and some of those hold secrets."""


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path = folder / "state.json"
        self._content, self._state = b"", State()

    def read(self) -> State:
        """Needs no lock, since the file is only ever replaced whole."""
        try:
            content = self.path.read_bytes()
            if not content or content != self._content:
                self._content, self._state = content, codec.decode(content)
        except FileNotFoundError:
            return State()
        except OSError as error:
            raise StorageError(f"cannot read {self.path}: {error.strerror}; correct --state-dir") from None
        except codec.NewerFormat as error:
            raise StorageError(f"{self.path} is in {error}, from a newer triton-validator; upgrade this one") from None
        except ValueError as error:
            raise StorageError(
                f"{self.path} is corrupt ({error}), so nothing is changed. Restore it, or move it away and undo our "
                f"edits by hand: each has a `# triton-validator:` comment, and its diff is in {self.folder}/audit.jsonl"
            ) from None
        return self._state

    @contextmanager
    def locked(self, wait: float) -> Iterator[LockedState]:
        """The kernel frees the lock however its holder dies."""
        with self._writing():
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = self._open_lock()
            self._hand_over(self.folder / "lock")
        try:
            deadline = time.monotonic() + wait
            while not self._try_lock(lock):
                if time.monotonic() >= deadline:
                    raise StateBusy(f"another triton-validator is making a change under {self.folder}; try again")
                time.sleep(0.05)
            yield LockedState(self, self.read())
        finally:
            os.close(lock)

    def is_locked(self) -> bool:
        with suppress(OSError), (self.folder / "lock").open("rb") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def write(self, state: State) -> None:
        self.replace_file(self.path, codec.encode(state), self.folder / "state.tmp")

    def replace_file(self, path: Path, content: bytes, temporary: Path) -> None:
        with self._writing():
            # A command run by root beside the sidecar must leave the sidecar its file.
            like = path if path.exists() and disk.can_keep_owner(path) else None
            disk.replace_file(path, content, temporary, like, _PRIVATE)
            self._hand_over(path)

    def subfolder(self, name: str) -> Path:
        """Whoever may write the state folder may write this one."""
        if not (path := self.folder / name).is_dir():
            with self._writing():
                path.mkdir(parents=True, exist_ok=True)
                path.chmod(self.folder.stat().st_mode)
                self._hand_over(path)
        return path

    def audit(self, entry: dict[str, Any]) -> None:
        path = self.folder / "audit.jsonl"
        with self._writing():
            if path.exists() and path.stat().st_size > _AUDIT_BYTES:
                path.replace(self.folder / "audit.jsonl.1")
            with open(path, "a+b", opener=lambda name, flags: os.open(name, flags, _PRIVATE)) as log:
                torn = log.tell() and os.pread(log.fileno(), 1, log.tell() - 1) != b"\n"
                log.write(b"\n" * torn + json.dumps(entry).encode() + b"\n")
                log.flush()
                os.fsync(log.fileno())
            self._hand_over(path)

    def audited(self, model: str) -> Iterator[dict[str, Any]]:
        """Oldest first. A line that a crash has torn is left out."""
        name = json.dumps(model).encode()
        for path in (self.folder / "audit.jsonl.1", self.folder / "audit.jsonl"):
            with suppress(OSError), path.open("rb") as log:
                for line in (line for line in log if name in line):
                    with suppress(ValueError, KeyError, TypeError):
                        if (entry := json.loads(line))["model"] == model:
                            yield entry | {key: str(entry[key]) for key in ("when", "what", "why", "diff")}

    def _hand_over(self, path: Path) -> None:
        """Root may run the first command in the sidecar's folder, and the sidecar must still read and append."""
        if os.geteuid() == 0:
            with suppress(OSError):
                folder, file = self.folder.stat(), path.lstat()
                if folder.st_uid and not file.st_uid and (file.st_nlink == 1 or S_ISDIR(file.st_mode)):
                    os.chown(path, folder.st_uid, folder.st_gid, follow_symlinks=False)

    def _open_lock(self) -> int:
        try:
            return os.open(self.folder / "lock", os.O_RDWR | os.O_CREAT, 0o666)
        except PermissionError:  # Another user made it. Only NFS needs it open for writing.
            if not (self.folder / "lock").exists():
                raise
            return os.open(self.folder / "lock", os.O_RDONLY)

    def _try_lock(self, lock: int) -> bool:
        with self._writing():
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
        return True

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(
                f"cannot write to the state folder {self.folder}: {error.strerror}. No config is changed without a "
                "record there; make room, or correct --state-dir or its permissions"
            ) from None


class LockedState:
    """The state while we hold the lock. Each update is on disk before it returns."""

    def __init__(self, store: Store, state: State) -> None:
        self.store, self.state = store, state

    def update(self, **parts: Any) -> None:
        if (state := replace(self.state, **parts)) != self.state:
            self.store.write(state)
            self.state = state

    def put(self, record: Quarantine) -> Quarantine:
        records = (*self._others(record), record)
        self.update(quarantines=tuple(sorted(records, key=lambda each: each.key.identity)))
        return record

    def saved(self, record: Quarantine) -> Quarantine:
        """The latest of it, also after a step that failed halfway."""
        return next(each for each in self.state.quarantines if each.key.identity == record.key.identity)

    def drop(self, record: Quarantine) -> None:
        self.update(quarantines=self._others(record))

    def keep_edit(self, edit: Edit) -> None:
        """Also closes the journal. An edit that changes nothing is forgotten."""
        others = [other for other in self.state.edits if other.identity != edit.identity]
        edits = others if edit.original == edit.written else [*others, edit]
        self.update(edits=tuple(sorted(edits, key=lambda each: each.path)), journal=None)

    def audit(self, model: str, what: str, why: str, diff: str = "", **more: object) -> None:
        when = timestamp(time.time())
        self.store.audit({"schema": 1, "when": when, "model": model, "what": what, "why": why, "diff": diff, **more})

    def _others(self, record: Quarantine) -> tuple[Quarantine, ...]:
        return tuple(other for other in self.state.quarantines if other.key.identity != record.key.identity)


class UnsavedState(LockedState):
    """For a dry run whose state folder cannot be written."""

    def update(self, **parts: Any) -> None:
        self.state = replace(self.state, **parts)

    def audit(self, model: str, what: str, why: str, diff: str = "", **more: object) -> None:
        pass
