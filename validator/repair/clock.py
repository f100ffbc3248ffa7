"""When to stop: the time limit, and Ctrl-C."""

import signal
import time
from contextlib import AbstractContextManager

from validator.core.processes import on_signals


class Clock:
    """The search ends first: at the first signal, or early enough to leave the reserve for what it has found."""

    def __init__(self, seconds: float) -> None:
        self._limit = seconds
        self._start = time.monotonic()
        self._reserved = 0.0
        self._signals = 0

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def interrupted(self) -> bool:
        return self._signals > 0

    @property
    def why_stopped(self) -> str:
        return "interrupted" if self.interrupted else "time limit"

    def reserve(self, seconds: float) -> None:
        self._reserved = min(seconds, self._limit / 2)

    def search_is_over(self) -> bool:
        return self.interrupted or self.elapsed > self._limit - self._reserved

    def timing_is_over(self) -> bool:
        """Verifying matters more, so most of the reserve is kept for it."""
        return self._signals > 1 or self.elapsed > self._limit - self._reserved * 2 / 3

    def all_is_over(self) -> bool:
        return self._signals > 1 or self.elapsed > self._limit

    def interrupt(self, *_: object) -> None:
        self._signals += 1

    def catching_signals(self) -> AbstractContextManager[None]:
        return on_signals(self.interrupt, (signal.SIGINT, signal.SIGTERM))
