"""Keep one failure from stopping the sidecar, and a lasting one from flooding its log."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from validator.core.errors import TritonUnreachable, ValidatorError

log = logging.getLogger(__name__)


class ErrorLog:
    def __init__(self) -> None:
        self._last: dict[str, str] = {}

    @contextmanager
    def shield(self, task: str) -> Iterator[None]:
        """Log whatever the block raises and carry on. Only an absent Triton, which concerns every task, gets out."""
        try:
            yield
        except TritonUnreachable:
            raise
        except Exception as error:
            if self._last.get(task) != (cause := _describe(error)):
                log.error("cannot %s: %s", task, cause, exc_info=not isinstance(error, ValidatorError | OSError))
            self._last[task] = cause
        else:
            self._last.pop(task, None)

    def cause(self, task: str) -> str:
        return self._last[task]


def _describe(error: Exception) -> str:
    if isinstance(error, ValidatorError | OSError):
        return str(error)
    return f"a bug in triton-validator ({type(error).__name__}: {error}); please report it with the log"
