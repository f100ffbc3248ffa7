"""The checks under way, each on a thread of its own, so that a model that does not answer holds up no other."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from validator.core.results import ModelResult
from validator.serve.model_check import Interrupted, ModelCheck
from validator.serve.stopping import Stop
from validator.triton.statistics import SentLog

_PATIENCE_SECONDS = 1.0
"""Once a probe has waited this long for its answer, the next check begins."""
_MOST_AT_ONCE = 8
"""Each may hold a reference and its memory."""
_POLL_SECONDS = 0.05


@dataclass(eq=False)
class _Running:
    check: ModelCheck
    thread: threading.Thread
    outcome: Future[list[ModelResult]]
    stepped_at: float = field(default_factory=time.monotonic)
    must_give_way: bool = False


class RunningChecks:
    """Only one sends probes at a time. The others wait for an answer, or for that one to end."""

    def __init__(self, sent: SentLog, stop: Stop) -> None:
        self._sent, self._stop = sent, stop
        self._running: tuple[_Running, ...] = ()
        self._ended = threading.Event()

    @property
    def names(self) -> set[str]:
        """Of their models, and of the pipelines above those: a faulty member is capped before a pipeline is probed."""
        checks = (each.check for each in self._running if each.check.is_current)
        return {name for check in checks for name in (check.job.name, *check.ensembles)}

    @property
    def is_idle(self) -> bool:
        return not self._running

    @property
    def has_room(self) -> bool:
        return len(self._running) < _MOST_AT_ONCE and all(map(self._is_stalled, self._running))

    @property
    def longest_silence(self) -> float:
        """Of the latest check, which waits for no other."""
        return time.monotonic() - self._running[-1].stepped_at if self._running else 0.0

    def start(self, check: ModelCheck) -> None:
        outcome: Future[list[ModelResult]] = Future()

        def run() -> None:
            try:
                outcome.set_result(check.probe())
            except BaseException as error:
                outcome.set_exception(error)
            self._ended.set()

        # A daemon, since a reference that hangs must not keep the process from ending.
        thread = threading.Thread(target=run, name=f"check {check.job.name}", daemon=True)
        self._running += (_Running(check, thread, outcome),)
        thread.start()

    def pause(self, seconds: float) -> None:
        """Between two probes, on the thread that sends them."""
        until = time.monotonic() + seconds
        own = next((each for each in self._running if each.thread is threading.current_thread()), None)
        if own is None:  # The worker itself checks a private copy.
            self._stop.sleep(seconds)
            return
        while True:
            own.stepped_at = time.monotonic()
            if own.must_give_way:
                raise Interrupted
            running = self._running
            is_next = all(map(self._is_stalled, running[running.index(own) + 1 :]))
            left = max(0.0, until - time.monotonic())
            self._stop.sleep(min(left, _POLL_SECONDS) if is_next else _POLL_SECONDS)
            if is_next and left <= _POLL_SECONDS:
                return

    def interrupt_repeats(self) -> None:
        for each in self._running:
            each.must_give_way |= each.check.job.routine

    def take_ended(self) -> tuple[ModelCheck, Callable[[], list[ModelResult]]] | None:
        """A check, and what gives its results or raises its error."""
        ended = next((each for each in self._running if each.outcome.done()), None)
        self._running = tuple(each for each in self._running if each is not ended)
        return (ended.check, ended.outcome.result) if ended else None

    def wait(self, seconds: float) -> None:
        """Or less, if a check ends."""
        self._ended.clear()
        if not any(each.outcome.done() for each in self._running):
            self._ended.wait(seconds)

    def join(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for each in self._running:
            each.thread.join(max(0.0, deadline - time.monotonic()))

    def _is_stalled(self, running: _Running) -> bool:
        return self._sent.waited(running.thread.ident or 0) > _PATIENCE_SECONDS
