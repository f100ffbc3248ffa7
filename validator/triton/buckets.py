"""A Triton whose repository is in a bucket, as `serve` follows it.

For each index it makes two requests a model to the bucket, on the one thread that also answers gRPC health and metadata
calls. Once the bucket is lost, that holds the thread for some 25 s. Statistics name the ready models without a request.
"""

import logging
import time
from collections.abc import Mapping, Sequence, Set

from validator.core.errors import BucketOutage, TritonError
from validator.core.settings import Settings
from validator.repository.buckets.files import refresh
from validator.repository.config import ModelConfig
from validator.triton.server import IndexEntry, Look, TritonServer

log = logging.getLogger(__name__)

_SECONDS = 30
_SECONDS_WHILE_LOADING = 5
_SECONDS_AFTER_FAILURE = 300

Ready = Set[tuple[str, str]]


class BucketTriton(TritonServer):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._repositories, self._cache_size = settings.repository, settings.bucket_cache_size
        self._index: list[IndexEntry] = []
        self._ready_then: Ready = set()
        self._ready: Ready = set()
        self._due = self._left_alone_until = 0.0

    def look(self) -> Look:
        """What is ready is current. A load that has only begun, or has failed, shows late."""
        statistics, now = self.statistics(), time.monotonic()
        self._ready = {(each.name, each.version) for each in statistics}
        if now >= self._left_alone_until and (now >= self._due or self._ready != self._ready_then):
            self._ask()
        return Look(brought_up_to_date(self._index, self._ready_then, self._ready), statistics)

    def is_loading_now(self) -> bool:
        self._due = 0.0
        return any(entry.loading for entry in self.index())

    def load(self, name: str, config: ModelConfig | None = None, files: Mapping[str, bytes] | None = None) -> None:
        self._due = 0.0
        super().load(name, config, files)

    def _ask(self) -> None:
        try:
            refresh(self._repositories, self._cache_size)  # If we have lost the bucket, Triton probably has too.
            self._index, self._ready_then = super().look().entries, self._ready
        except BucketOutage:
            return
        except TritonError as error:
            if error.code not in ("INTERNAL", "DEADLINE_EXCEEDED"):
                raise
            self._left_alone_until = time.monotonic() + _SECONDS_AFTER_FAILURE
            log.warning("Triton cannot list its bucket, so only the models that it serves are followed: %s", error)
            return
        is_loading = any(entry.state in ("LOADING", "UNLOADING") for entry in self._index)
        self._due = time.monotonic() + (_SECONDS_WHILE_LOADING if is_loading else _SECONDS)


def brought_up_to_date(index: Sequence[IndexEntry], then: Ready, now: Ready) -> list[IndexEntry]:
    """`index` was read when `then` was ready."""
    came, went = now - then, then - now
    outdated = {*came, *went, *((name, "") for name, _ in came)}
    listed = {(entry.name, entry.version) for entry in index}
    return [
        *(entry for entry in index if (entry.name, entry.version) not in outdated),
        *(IndexEntry(*key, "READY", "") for key in sorted(came)),
        # Not "unloaded", which `--load` would remember as an operator's wish. Triton may have restarted.
        *(IndexEntry(*key, "UNLOADING", "") for key in sorted(went) if key in listed),
    ]
