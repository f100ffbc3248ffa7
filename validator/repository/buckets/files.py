"""What the rest of the program asks of buckets. Each function also takes ordinary paths."""

import functools
import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from validator.core.errors import BucketError, BucketOutage
from validator.core.files import Stamp, file_sha256, stamp
from validator.core.paths import tree_of
from validator.repository.buckets.mirror import Mirror, is_text

log = logging.getLogger(__name__)

_opened: dict[Path, Mirror] = {}


def _mirror(tree: Path) -> Mirror:
    return _opened.get(tree) or _opened.setdefault(tree, Mirror(tree))


def _mirrors(paths: Iterable[Path | str]) -> list[Mirror]:
    return list(map(_mirror, dict.fromkeys(filter(None, (tree_of(Path(path)) for path in paths)))))


def refresh(paths: Iterable[Path | str], cache_size: int, retry: bool = False) -> None:
    """Catch up with the buckets that hold `paths`. Due before any other call here. Raises the first outage."""
    paths = list(paths)
    for mirror in _mirrors(paths):
        mirror.cache_size = cache_size
        with suppress(BucketOutage):
            mirror.refresh(retry)
    if outage := outage_of(paths):
        raise BucketOutage(outage)


def outage_of(paths: Iterable[Path | str]) -> str:
    return next((mirror.outage for mirror in _mirrors(paths) if mirror.outage), "")


def recover() -> None:
    for mirror in [mirror for mirror in list(_opened.values()) if mirror.outage]:
        mirror.recover()


def changed_at(path: Path) -> float:
    """0 for a missing file. A placeholder is only as old as our first sight of its object."""
    tree, found = tree_of(path), stamp(path)
    seconds = found.changed_ns / 1e9 if found else 0.0
    with suppress(BucketError):
        return min(seconds, _mirror(tree).uploaded_at(path)) if tree else seconds
    return seconds


def was_uploaded_after(paths: Iterable[Path], moment: float) -> bool:
    """Whether any is sure to have been, though S3 counts in whole seconds. False for ordinary files."""
    return any(tree_of(path) and changed_at(path) > moment + 1 for path in paths)


def is_placeholder(path: Path) -> bool:
    tree, found = tree_of(path), stamp(path)
    return bool(tree and found and not is_text(str(path.relative_to(tree)), found.size))


def readable(path: Path, beside: Sequence[Path] = ()) -> Path:
    """A file with the real bytes, from which `beside` can be reached as from `path`. Use it at once."""
    if (tree := tree_of(path)) is None or not (beside or is_placeholder(path)):
        return path
    return _mirror(tree).fetch([path, *beside])[0]


def first_bytes(path: Path, count: int) -> bytes:
    """The rest of an object is not downloaded."""
    if (tree := tree_of(path)) is not None and is_placeholder(path):
        return _mirror(tree).first_bytes(path, count)
    with path.open("rb") as file:
        return file.read(count)


def sha256_of(path: Path) -> str | None:
    """None if the file cannot be read."""
    if (tree := tree_of(path)) is None or not is_placeholder(path):
        return file_sha256(path)
    try:
        return _object_sha256(tree, path, stamp(path))
    except BucketError as error:
        log.log(logging.DEBUG if isinstance(error, BucketOutage) else logging.WARNING, "%s", error)
        return None


@functools.lru_cache(maxsize=1024)
def _object_sha256(tree: Path, path: Path, _stamp: Stamp | None) -> str:
    return _mirror(tree).sha256(path)
