"""When `serve` lists its buckets. Each listing is billed, so one is made at every load but not at every look."""

import logging
import time

from validator.buckets.files import refresh
from validator.errors import BucketError
from validator.settings import Settings

log = logging.getLogger(__name__)

_SECONDS = 30


class BucketWatch:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._due = 0.0
        self._problem = ""

    def follow(self, at_once: bool) -> None:
        if not at_once and time.monotonic() < self._due:
            return
        settings, problem = self._settings, ""
        try:
            refresh([*settings.repository, *settings.reference_paths], settings.bucket_cache_size)
        except BucketError as error:
            problem = str(error)
        if problem and problem != self._problem:
            log.warning(
                "%s. Until it can be read, no check of its models is healthy, and no quarantine changes", problem
            )
        elif self._problem and not problem:
            log.info("the bucket can be read again")
        self._due, self._problem = time.monotonic() + _SECONDS, problem
