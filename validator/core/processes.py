"""Start and kill child processes, wait up to a deadline, and say what a signal does meanwhile."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

PACKAGE_PARENT = Path(__file__).parents[2]

_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def start_python(
    *arguments: str, variables: Mapping[str, str] | None = None, **options: Any
) -> "subprocess.Popen[bytes]":
    """`options` are Popen's. The child has no standard streams but those they give it."""
    silent: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    return subprocess.Popen(
        [sys.executable, *arguments],
        # From here Python finds this very package, installed or not, and nothing in the user's folder.
        cwd=PACKAGE_PARENT,
        env={**os.environ, "OPENBLAS_NUM_THREADS": "1"} if variables is None else variables,
        **(silent | options),
    )


def kill_group(process: "subprocess.Popen[bytes]") -> None:
    """Ends a child that was started in a new session, and its own children."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def wait_for(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.1)
    return True


@contextmanager
def exit_on_signals() -> Iterator[None]:
    """Makes every polite stop run the clean-up. Exits with 128 plus the signal's number, as a shell reports it."""

    def leave(number: int) -> None:
        # Whatever follows the first signal would only interrupt the clean-up.
        for stop in _STOPS:
            signal.signal(stop, lambda *_: None)
        raise SystemExit(128 + number)

    with on_signals(leave):
        yield


@contextmanager
def signals_held() -> Iterator[None]:
    """For a step that must not be left half done. A signal takes effect when it ends."""
    held: list[int] = []
    try:
        with on_signals(held.append):
            yield
    finally:
        if held:
            signal.raise_signal(held[0])


@contextmanager
def on_signals(handler: Callable[[int], None], numbers: Iterable[int] = _STOPS) -> Iterator[None]:
    """Does nothing off the main thread, where Python runs no handler."""
    is_main = threading.current_thread() is threading.main_thread()
    # Under nohup, a hang-up is meant to be ignored.
    stops = [stop for stop in numbers if is_main and (stop, signal.getsignal(stop)) != (signal.SIGHUP, signal.SIG_IGN)]
    previous = {stop: signal.signal(stop, lambda number, _: handler(number)) for stop in stops}
    try:
        yield
    finally:
        for stop, old in previous.items():
            signal.signal(stop, old)
