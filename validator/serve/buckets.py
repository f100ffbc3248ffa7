"""When `serve` lists its buckets. Each listing is billed, so one is made at every load but not at every look."""

import logging
import time
from contextlib import suppress

from validator.core.errors import BucketOutage
from validator.core.settings import Settings
from validator.repository.buckets.files import outage_of, recover, refresh

log = logging.getLogger(__name__)

_SECONDS = 30


class BucketWatch:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._due = 0.0
        self._problem = ""

    def follow(self, at_once: bool) -> None:
        """An outage ends only here, so never in the middle of a change that began without the bucket."""
        paths = [*self._settings.repository, *self._settings.reference_paths]
        recover()
        if at_once or time.monotonic() >= self._due:
            with suppress(BucketOutage):
                refresh(paths, self._settings.bucket_cache_size)
            self._due = time.monotonic() + _SECONDS
        problem = outage_of(paths)
        if problem and problem != self._problem:
            log.warning(
                "%s. Until it can be read, no check of its models is healthy, and none of their quarantines changes",
                problem,
            )
        elif self._problem and not problem:
            log.info("the bucket can be read again")
        self._problem = problem
