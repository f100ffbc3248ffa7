"""Follow a model's statistics through a check. An engine is one stage, and a pipeline has several."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property

from validator.core.errors import InferenceError, NotServed, TritonError, TritonUnreachable, Unloaded
from validator.repository.config import ModelConfig
from validator.repository.config.traits import QueuePolicy, queue_policy
from validator.runners.clients import ClientMemory, Clients
from validator.triton.server import TritonServer
from validator.triton.statistics import Statistics, Window

LONGEST_LAG_SECONDS = 1.0
USUAL_LAG_SECONDS = 0.01
"""A backend counts an execution only after it has responded."""
_MOST_TOGETHER = 64


class Stage:
    def __init__(self, server: TritonServer, config: ModelConfig, version: str, memory: ClientMemory) -> None:
        self._server, self._key, self._memory = server, (config.name, version), memory
        self._last: Statistics | None = None
        self.policy, self.was_reset = queue_policy(config), False

    @cached_property
    def clients(self) -> Clients:
        return Clients(self.policy, self._memory, self.read(), time.monotonic())

    def read(self) -> Statistics:
        """Each reading is compared with the last, which gives clients the least time to make up for a reset."""
        before, self._last = self._last, self._server.statistics(*self._key)[0]
        self.was_reset |= before is not None and self._last.is_reset_since(before)
        return self._last

    def observe(self) -> Statistics:
        """While nothing of ours is under way."""
        self.clients.observe(counted := self.read(), time.monotonic())
        return counted

    def await_count(
        self, before: Statistics, is_counted: Callable[[Window], object], patience: Callable[[Window], float]
    ) -> Window:
        started = time.monotonic()
        while not is_counted(window := Window(before, self.read())) and time.monotonic() - started <= patience(window):
            time.sleep(0.001)
        return window

    @contextmanager
    def counting_failures(self, rows: int, requests: int) -> Iterator[None]:
        try:
            yield
        except TritonError:
            self.clients.count_own(rows, failures=requests)
            raise

    def was_reloaded(self) -> bool:
        """Since the first reading."""
        with suppress(InferenceError), as_inference_errors():
            self.observe()
        return self.was_reset


def most_together(policy: QueuePolicy) -> int:
    """A bounded queue keeps a place for a client that we have not seen yet."""
    return max(1, min(policy.size or _MOST_TOGETHER, _MOST_TOGETHER) - 1) * policy.merges


@contextmanager
def as_inference_errors() -> Iterator[None]:
    """A refusal concerns one model. Only a Triton that does not answer concerns them all."""
    try:
        yield
    except TritonUnreachable:
        raise
    except NotServed as error:
        raise Unloaded(str(error)) from None
    except TritonError as error:
        raise InferenceError(str(error)) from None
