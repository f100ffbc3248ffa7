"""What the rest of the program asks of buckets. Each function also takes ordinary paths."""

import functools
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

from validator.buckets.layout import is_text
from validator.buckets.mirror import Mirror
from validator.buckets.paths import tree_of
from validator.errors import BucketError
from validator.system.files import Stamp, file_sha256, stamp

log = logging.getLogger(__name__)

_mirror = functools.cache(Mirror)


def _mirrors(paths: Iterable[Path | str]) -> list[Mirror]:
    return list(map(_mirror, dict.fromkeys(filter(None, (tree_of(Path(path)) for path in paths)))))


def refresh(paths: Iterable[Path | str], cache_size: int) -> None:
    """Catch up with the buckets that hold `paths`. Due before any other call here. Raises the first failure."""
    failures = []
    for mirror in _mirrors(paths):
        mirror.cache_size = cache_size
        try:
            mirror.refresh()
        except BucketError as error:
            failures.append(error)
    if failures:
        raise failures[0]


def behind(paths: Iterable[Path]) -> list[Path]:
    """Those whose last refresh failed."""
    return [path for path in paths if any(mirror.is_behind for mirror in _mirrors([path]))]


def is_placeholder(path: Path) -> bool:
    tree, found = tree_of(path), stamp(path)
    return bool(tree and found and not is_text(str(path.relative_to(tree)), found.size))


def readable(path: Path, beside: Sequence[Path] = ()) -> Path:
    """A file with the real bytes, from which `beside` can be reached as from `path`. Use it at once."""
    if (tree := tree_of(path)) is None or not (beside or is_placeholder(path)):
        return path
    return _mirror(tree).fetch([path, *beside])[0]


def sha256_of(path: Path) -> str | None:
    """None if the file cannot be read."""
    if (tree := tree_of(path)) is None or not is_placeholder(path):
        return file_sha256(path)
    try:
        return _object_sha256(tree, path, stamp(path))
    except BucketError as error:
        log.warning("%s", error)
        return None


@functools.lru_cache(maxsize=1024)
def _object_sha256(tree: Path, path: Path, _stamp: Stamp | None) -> str:
    return _mirror(tree).sha256(path)
