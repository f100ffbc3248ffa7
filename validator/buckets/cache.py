"""Keep the downloaded files of all buckets within a size, by dropping those that were used longest ago."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from validator.errors import BucketError
from validator.system.files import stamp

_SPARE_BYTES = 2**26
"""Left free, since the state shares this disk and no quarantine is made without it."""


def make_room(cache: Path, limit: int, wanted: Mapping[Path, int], what: str) -> None:
    """For `wanted`, each with its size. Using a file renews its ctime."""
    needed = sum(wanted.values())
    if needed > limit:
        raise BucketError(f"{what} takes {needed:,} bytes, and `bucket_cache_size` is {limit:,}; raise that")
    cache.mkdir(exist_ok=True)
    held = {path: found for path in cache.rglob("*") if path.is_file() and (found := stamp(path))}
    others = sorted(held.keys() - wanted.keys(), key=lambda path: held[path].changed_ns)
    room = min(limit, shutil.disk_usage(cache).free + sum(each.size for each in held.values()) - _SPARE_BYTES)
    if needed > room:
        raise BucketError(f"{what} takes {needed:,} bytes, which the disk of {cache} lacks; give --state-dir more room")
    excess = needed + sum(held[path].size for path in others) - room
    for path in others:
        if excess <= 0:
            break
        path.unlink()
        excess -= held[path].size
    for folder, _, _ in os.walk(cache, topdown=False):
        if Path(folder) != cache and not any(Path(folder).iterdir()):
            Path(folder).rmdir()
