"""Stop on SIGTERM or Ctrl-C: at a safe point if one comes soon, and otherwise by force."""

import queue
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_GRACE_SECONDS = 1.0


class Stopped(BaseException):
    """Not an `Exception`, so that nothing which shields one model from another's failure swallows it."""


class Stop:
    def __init__(self) -> None:
        self.cancel_calls: Callable[[], None] = lambda: None
        self._asked = threading.Event()
        self._ended = threading.Event()

    def ask(self) -> None:
        self._asked.set()

    def sleep(self, seconds: float = 0.0) -> None:
        """A safe point: raises `Stopped` as soon as a stop is asked for."""
        if self._asked.wait(seconds):
            raise Stopped

    @contextmanager
    def on_signals(self) -> Iterator[None]:
        """The block must run on the main thread. It ends quietly once stopped."""
        # A handler may run while its own thread holds any lock, and only this queue is safe against that.
        signals: queue.SimpleQueue[bool] = queue.SimpleQueue()

        def handle(*_: object) -> None:
            if self._asked.is_set() and not self._ended.is_set():
                self._ended.set()
                raise Stopped
            signals.put(True)

        previous = {number: signal.signal(number, handle) for number in _SIGNALS}
        escalation = threading.Thread(target=self._escalate, args=(signals,), name="stop", daemon=True)
        escalation.start()
        with suppress(Stopped):
            try:
                yield
            finally:
                self._ended.set()
                signals.put(False)
                escalation.join()
                for number, handler in previous.items():
                    signal.signal(number, signal.SIG_IGN if self._asked.is_set() else handler)

    def _escalate(self, signals: "queue.SimpleQueue[bool]") -> None:
        if not signals.get():
            return
        self.ask()
        if self._ended.wait(_GRACE_SECONDS):
            return
        self.cancel_calls()
        if not self._ended.wait(_GRACE_SECONDS):
            # The worker waits on something other than Triton, such as the reference. A quarantine survives this
            # as it survives a crash.
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
