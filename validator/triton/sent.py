"""The requests that this process has sent, since Triton's statistics do not tell them from clients'."""

import math
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple


class Sent(NamedTuple):
    version: str
    """Empty for the newest."""
    rows: int
    fate: Literal["answered", "failed", "passed on"]
    """A failed request may not have run, and an ensemble's step may pass on another number of rows."""


class _Flight(NamedTuple):
    thread_id: int
    began: float
    models: frozenset[str]


class SentLog:
    """It keeps count only for the models that someone has asked about. Times are monotonic."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._flights: list[_Flight] = []
        self._untaken: dict[str, Counter[Sent]] = {}
        self._changed_at: dict[str, float] = {}
        """When a request to the model last ended, or its requests were last taken."""

    @contextmanager
    def sending(self, requests: Sequence[Any], through: Sequence[tuple[str, str]] = ()) -> Iterator[None]:
        """`through` has the name and version of each step, if the requests go to an ensemble."""
        models = frozenset([*(each.model_name for each in requests), *(name for name, _ in through)])
        flight = _Flight(threading.get_ident(), time.monotonic(), models)
        with self._lock:
            self._flights.append(flight)
        answered = False
        try:
            yield
            answered = True
        finally:
            with self._lock:
                self._flights.remove(flight)
                for each in requests:
                    self._add(
                        each.model_name, Sent(each.model_version, _rows(each), "answered" if answered else "failed")
                    )
                    for name, version in through:
                        self._add(name, Sent(version, _rows(each), "passed on" if answered else "failed"))

    def take(self, model: str, asked_at: float) -> Counter[Sent] | None:
        """What it was sent since the last call, to go with the statistics that were asked for at that time.

        None if those are of no use: they may lack one of our requests, or be older than those of the last call.
        """
        with self._lock:
            if asked_at < self._changed_at.setdefault(model, -math.inf) or self._is_busy(model):
                return None
            self._changed_at[model] = time.monotonic()
            return self._untaken.pop(model, Counter())

    def addressees(self) -> list[str]:
        """The models that have requests to take, and none in flight."""
        with self._lock:
            return [name for name in self._untaken if not self._is_busy(name)]

    def waited(self, thread_id: int) -> float:
        """For how many seconds that thread's request has been in flight, or 0."""
        with self._lock:
            now = time.monotonic()
            return max((now - each.began for each in self._flights if each.thread_id == thread_id), default=0.0)

    def _is_busy(self, model: str) -> bool:
        return any(model in each.models for each in self._flights)

    def _add(self, name: str, sent: Sent) -> None:
        if name in self._changed_at:
            self._changed_at[name] = time.monotonic()
            self._untaken.setdefault(name, Counter())[sent] += 1


def _rows(request: Any) -> int:
    """A shape tensor has no batch axis, and so fewer dimensions than the others."""
    shape = max((tensor.shape for tensor in request.inputs), key=len, default=())
    return int(shape[0]) if shape else 1
