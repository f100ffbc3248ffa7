"""Tell when files change, and write them so that a crash or a full disk leaves each write done or not begun."""

import contextlib
import functools
import hashlib
import os
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from validator.core.errors import UsageError


class Stamp(NamedTuple):
    """Differs after any change to a file."""

    inode: int
    size: int
    modified_ns: int
    changed_ns: int


def stamp(path: Path | str) -> Stamp | None:
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return None
    return Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def newest_date(folder: Path) -> int:
    """The latest time on anything in it, in nanoseconds."""
    stamps = filter(None, map(stamp, (folder, *folder.rglob("*"))))
    return max((max(each.modified_ns, each.changed_ns) for each in stamps), default=0)


def date_after(path: Path, moment_ns: int) -> None:
    """Touches it, and dates it later if that is not enough: by as little as its file system can store."""
    os.utime(path)
    for step in (10**3, 10**9):
        if path.stat().st_mtime_ns <= moment_ns:
            os.utime(path, ns=(moment_ns + step, moment_ns + step))


def file_sha256(path: Path) -> str | None:
    """None if the file cannot be read. A file is hashed again only after it changes."""
    try:
        return _hash(path, stamp(path))
    except OSError:
        return None


@functools.lru_cache(maxsize=1024)
def _hash(path: Path, _stamp: Stamp | None) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def repository_holding(path: Path, repositories: Iterable[Path]) -> Path | None:
    return next((root for root in repositories if path.resolve().is_relative_to(root.resolve())), None)


def require_outside(flag: str, folder: Path, repositories: Iterable[Path]) -> None:
    if repository := repository_holding(folder, repositories):
        raise UsageError(
            f"{flag}: {folder} lies inside the repository {repository}, where Triton would take it for a model "
            "and fail to start; choose a folder outside"
        )


def default_state_dir() -> Path:
    # Unlike Path.home, expanduser does not fail for a container's user who has no home.
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111
    return Path(home) / "triton-validator"


def replace_file(path: Path, content: bytes, temporary: Path, like: Path | None = None, mode: int = 0o666) -> None:
    """The new file takes the mode, owner and attributes of `like`, if given."""
    temporary.unlink(missing_ok=True)
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if like:
                _copy_access(like, file.fileno())
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise
    sync_folder(path.parent)


def write_whole(path: Path, content: bytes) -> None:
    """For processes that work side by side: none of them reads half a file."""
    replace_file(path, content, path.with_name(f".{path.name}.{os.getpid()}"))


def remove_file(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        path.unlink()
        sync_folder(path.parent)


def move_folder(source: Path, destination: Path) -> None:
    source.rename(destination)
    sync_folder(source.parent)
    sync_folder(destination.parent)


def sync_tree(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        sync_folder(path)


def sync_folder(folder: Path) -> None:
    # Some network file systems cannot sync a folder. The change itself has been made by now.
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def can_keep_owner(path: Path) -> bool:
    status, user = path.stat(), os.geteuid()
    groups = {os.getegid(), *os.getgroups()}
    return user == 0 or (status.st_uid == user and status.st_gid in groups)


def _copy_access(source: Path, descriptor: int) -> None:
    wanted, made = source.stat(), os.fstat(descriptor)
    if (made.st_uid, made.st_gid) != (wanted.st_uid, wanted.st_gid):
        os.fchown(descriptor, wanted.st_uid, wanted.st_gid)
    os.fchmod(descriptor, stat.S_IMODE(wanted.st_mode))
    # Access lists and security labels, where the file system has them and lets us set them.
    with contextlib.suppress(OSError):
        for name in os.listxattr(source):
            with contextlib.suppress(OSError):
                os.setxattr(descriptor, name, os.getxattr(source, name))
