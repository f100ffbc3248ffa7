"""One prefix of a bucket as a local tree, with a bounded cache. A file changes only when its object does."""

import fcntl
import hashlib
import json
import os
import shutil
import threading
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from validator.core.errors import BucketError, BucketOutage
from validator.core.files import stamp, write_whole
from validator.core.paths import shown
from validator.repository.buckets.client import Bucket, Version

MOST_OBJECTS = 50_000
MOST_TEXT_BYTES = 2**28
_TEXT_BYTES = 2**20
_POINTER_BYTES = 2**10
"""A Git LFS pointer that was uploaded in a model's place is smaller."""

_SPARE_BYTES = 2**26
"""Left free, since the state shares this disk and no quarantine is made without it."""

_RETRY_SECONDS = 5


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


class _Entry(NamedTuple):
    version: Version
    sha256: str | None = None


class Mirror:
    """Threads and processes may share its folders."""

    def __init__(self, tree: Path) -> None:
        self._tree, self._url, self._home = tree, shown(tree), tree.parents[1]
        self._listing, self._cache = self._home / "listings" / tree.name, self._home / "cache"
        self.cache_size = 0
        self.outage = ""
        """Why the last refresh failed. Every call then fails at once, since each could hang for many seconds."""
        self._refreshing = threading.Lock()
        self._asking: threading.Thread | None = None
        self._has_answered = False

    @cached_property
    def _bucket(self) -> Bucket:
        return Bucket(self._url)

    def refresh(self, retry: bool = False) -> None:
        """Only `retry` ends an outage."""
        with self._refreshing:
            if not retry:
                self._require_no_outage()
            try:
                bucket = self._bucket
                with self._locked("trees") as scratch:
                    self._follow(layout_of(self._url, bucket.objects()), scratch)
            except BucketError as error:
                self.outage = str(error)
                raise BucketOutage(self.outage) from None
            self.outage = ""

    def recover(self) -> None:
        """Call it often during an outage. It tries again only once the bucket has answered another thread."""
        if self._has_answered:
            self._has_answered = False
            with suppress(BucketOutage):
                self.refresh(retry=True)
        elif not (self._asking and self._asking.is_alive()):
            self._asking = threading.Thread(target=self._ask, daemon=True)
            self._asking.start()

    def _ask(self) -> None:
        time.sleep(_RETRY_SECONDS)
        with suppress(BucketError):
            self._has_answered = any(self._bucket.objects())

    def _require_no_outage(self) -> None:
        if self.outage:
            raise BucketOutage(self.outage)

    def uploaded_at(self, path: Path) -> float:
        """At the latest, since S3 counts in whole seconds."""
        return self._entry(path).version.modified + 1

    def sha256(self, path: Path) -> str:
        """The object is read once, and not kept."""
        key, entry = self._key(path), self._entry(path)
        if entry.sha256:
            return entry.sha256
        self._require_no_outage()
        digest = hashlib.sha256()
        for block in self._bucket.read(key, entry.version):
            digest.update(block)
        with self._locked("trees"):
            if (entries := self._entries()).get(key) == entry:
                self._save(entries | {key: _Entry(entry.version, digest.hexdigest())})
        return digest.hexdigest()

    def first_bytes(self, path: Path, count: int) -> bytes:
        self._require_no_outage()
        return b"".join(self._bucket.read(self._key(path), self._entry(path).version, count))

    def fetch(self, paths: Sequence[Path]) -> list[Path]:
        """Real copies, which lie to each other as `paths` do. Each has its placeholder's mtime, to show its version."""
        self._require_no_outage()
        with self._locked("trees"):
            wanted = [(self._key(path), self._entry(path).version, path.stat().st_mtime_ns) for path in paths]
        copies = [self._cache / self._tree.name / key for key, _, _ in wanted]
        sizes = {copy: version.size for copy, (_, version, _) in zip(copies, wanted, strict=True)}
        with self._locked("cache") as scratch:
            make_room(self._cache, self.cache_size, sizes, shown(paths[0]))
            for copy, (key, version, mtime) in zip(copies, wanted, strict=True):
                if not ((found := stamp(copy)) and (found.size, found.modified_ns) == (version.size, mtime)):
                    _clear_the_way(copy, self._cache)
                    _put(copy, self._bucket.read(key, version), version.size, scratch)
                os.utime(copy, ns=(mtime, mtime))
        return copies

    def _follow(self, layout: Layout, scratch: Path) -> None:
        def is_kept(key: str, version: Version) -> bool:
            found = stamp(self._tree / key)
            return bool(key in known and known[key].version == version and found and found.size == version.size)

        def bring(key: str) -> None:
            version = layout.files[key]
            blocks = self._bucket.read(key, version) if version.size and is_text(key, version.size) else ()
            _put(self._tree / key, blocks, version.size, scratch)

        known = self._entries()
        for path in list(self._tree.rglob("*")):
            if self._key(path) not in (layout.folders if path.is_dir() else layout.files):
                _remove(path)
        for folder in ("", *layout.folders):
            (self._tree / folder).mkdir(parents=True, exist_ok=True)
        kept = {key: known[key] for key, version in layout.files.items() if is_kept(key, version)}
        if kept != known:  # Or after a failure below, new bytes could pass for the old version.
            self._save(kept)
        if new := layout.files.keys() - kept.keys():
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(bring, new))
            self._save(kept | {key: _Entry(layout.files[key]) for key in new})

    def _key(self, path: Path) -> str:
        return os.path.relpath(path, self._tree)

    def _entry(self, path: Path) -> _Entry:
        if (entry := self._entries().get(self._key(path))) is None:
            raise BucketError(f"{shown(path)} is not in the bucket")
        return entry

    def _entries(self) -> dict[str, _Entry]:
        """It is only a cache, so one that cannot be read is made again."""
        try:
            return {key: _Entry(Version(*v), sha256) for key, (v, sha256) in json.loads(self._listing.read_bytes())}
        except (OSError, ValueError, TypeError):
            return {}

    def _save(self, entries: dict[str, _Entry]) -> None:
        self._listing.parent.mkdir(exist_ok=True)
        write_whole(self._listing, json.dumps(list(entries.items())).encode())

    @contextmanager
    def _locked(self, part: str) -> Iterator[Path]:
        """Yields a folder for unfinished files, and clears away what a crash left in it."""
        try:
            self._home.mkdir(mode=0o700, parents=True, exist_ok=True)
            with (self._home / f"{part}.lock").open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                (scratch := self._home / f"{part}.unfinished").mkdir(exist_ok=True)
                try:
                    yield scratch
                finally:
                    shutil.rmtree(scratch)
                    self._hand_over()
        except OSError as error:
            raise BucketError(
                f"cannot keep the files of {self._url} in {self._home}: {error.strerror}; "
                "set `state_dir` to a writable folder with room"
            ) from None

    def _hand_over(self) -> None:
        """What root makes in the sidecar's state folder, the sidecar must still be able to replace."""
        owner = self._home.parent.stat()
        if os.geteuid() == 0 != owner.st_uid:
            for path in (self._home, *self._home.rglob("*")):
                if path.exists() and path.lstat().st_uid == 0:
                    os.lchown(path, owner.st_uid, owner.st_gid)


def _put(path: Path, blocks: Iterable[bytes], size: int, scratch: Path) -> None:
    """With no blocks the file is sparse, and takes no room."""
    with (unfinished := scratch / uuid.uuid4().hex).open("wb") as file:
        file.writelines(blocks)
        file.truncate(size)
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished.replace(path)


def _clear_the_way(copy: Path, cache: Path) -> None:
    """Of the old version, and of a model.onnx that has since become a folder."""
    for path in (copy, *(parent for parent in copy.parents if parent.is_relative_to(cache) and parent.is_file())):
        _remove(path)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    elif path.exists():
        path.unlink()
