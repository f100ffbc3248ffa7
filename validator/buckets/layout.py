"""Which files and folders a bucket's keys make, and which of the files are downloaded at once."""

from collections.abc import Iterable
from itertools import islice
from pathlib import PurePosixPath
from typing import NamedTuple

from validator.buckets.client import Version
from validator.errors import BucketError

MOST_OBJECTS = 50_000
MOST_TEXT_BYTES = 2**28
_TEXT_BYTES = 2**20
_POINTER_BYTES = 2**10
"""A Git LFS pointer that was uploaded in a model's place is smaller."""


class Layout(NamedTuple):
    files: dict[str, Version]
    folders: set[str]


def layout_of(url: str, listed: Iterable[tuple[str, Version]]) -> Layout:
    objects = dict(islice(listed, MOST_OBJECTS + 1))
    if not objects:
        raise BucketError(f"{url} holds nothing; give the prefix that Triton's --model-repository has")
    if len(objects) > MOST_OBJECTS:
        raise BucketError(f"{url} holds over {MOST_OBJECTS:,} objects; give a prefix that holds only the models")
    folders = {str(parent) for key in objects for parent in PurePosixPath(key).parents[:-1]}
    # An ensemble's version folder is often only a marker.
    folders |= {key for key, version in objects.items() if not version.size and key.partition("/")[2].isdecimal()}
    files = {key: version for key, version in objects.items() if key not in folders}
    if sum(version.size for key, version in files.items() if is_text(key, version.size)) > MOST_TEXT_BYTES:
        raise BucketError(f"{url} holds over 256 MiB of configs and labels; give a prefix that holds only the models")
    return Layout(files, folders)


def is_text(key: str, size: int) -> bool:
    """Configs, labels and the like. Any other file is a placeholder of the right size until its bytes are needed."""
    depth = key.count("/")
    is_read = depth == 1 or (depth == 2 and key.endswith((".pbtxt", "/model.py")))
    return size <= (_TEXT_BYTES if is_read else _POINTER_BYTES if depth <= 2 else 0)
