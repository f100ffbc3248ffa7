"""Call a function in a child process, so that a crash, a hang or a ruined CUDA context costs only that call."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

from validator.core.errors import ValidatorError
from validator.core.processes import kill_group, start_python

T = TypeVar("T")
_POLL_SECONDS = 0.05


class ChildFailed(ValidatorError):
    """The message continues a sentence: "crashed with SIGSEGV"."""


class Stopped(Exception):
    """The caller no longer wants the answer."""


def call_isolated(
    function: Callable[..., T], *arguments: Any, seconds: float, stop: Callable[[], bool] = lambda: False
) -> T:
    """Raises the function's own `ValidatorError`. Paths among the arguments must be absolute."""
    with tempfile.TemporaryDirectory(prefix="triton-validator-") as scratch:
        folder = Path(scratch)
        (folder / "call").write_bytes(pickle.dumps((function, arguments)))
        status = _run(folder, seconds, stop)
        if not (folder / "answer").exists():
            last_line = "".join((folder / "log").read_text(errors="replace").strip().splitlines()[-1:])[:400]
            cause = signal.strsignal(-status) if status < 0 else f"status {status}"
            raise ChildFailed(f"crashed ({cause}{': ' if last_line else ''}{last_line})")
        answer = pickle.loads((folder / "answer").read_bytes())
    if isinstance(answer, ValidatorError):
        raise answer
    return cast(T, answer)


def _run(folder: Path, seconds: float, stop: Callable[[], bool]) -> int:
    deadline = time.monotonic() + seconds
    with (folder / "log").open("wb") as log:
        child = start_python(
            "-c",
            f"import {__name__} as module; module.answer_call()",
            str(folder),
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            # Ctrl-C is then ours alone to handle, and one signal ends the child's own children too.
            start_new_session=True,
        )
    with child:
        try:
            while not stop():
                with contextlib.suppress(subprocess.TimeoutExpired):
                    return child.wait(_POLL_SECONDS)
                if time.monotonic() > deadline:
                    raise ChildFailed(f"took over {seconds:.0f} s")
            raise Stopped
        finally:
            kill_group(child)


def answer_call() -> None:
    """The child's side."""
    threading.Thread(target=_die_with_parent, daemon=True).start()
    folder = Path(sys.argv[1])
    function, arguments = pickle.loads((folder / "call").read_bytes())
    try:
        answer = function(*arguments)
    except ValidatorError as error:
        answer = error
    (folder / "partial").write_bytes(pickle.dumps(answer))
    (folder / "partial").rename(folder / "answer")
    # TensorRT's objects must be destroyed in an order that Python's own shutdown does not keep.
    os._exit(0)


def _die_with_parent() -> None:
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)
