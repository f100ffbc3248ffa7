"""Follow a model's statistics through a check. An engine is one stage, and a pipeline has several."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from validator.errors import InferenceError, NotServed, TritonError, TritonUnreachable, Unloaded
from validator.triton.server import Statistics, TritonServer


class Stage:
    def __init__(self, server: TritonServer, key: tuple[str, str]) -> None:
        self._server, self._key = server, key
        self.last: Statistics | None = None
        self.was_reset = False

    def read(self) -> Statistics:
        """Each reading is compared with the last, which gives clients the least time to make up for a reset."""
        before, self.last = self.last, self._server.statistics(*self._key)[0]
        self.was_reset |= before is not None and self.last.is_reset_since(before)
        return self.last

    def was_reloaded(self) -> bool:
        """Since the first reading."""
        with suppress(InferenceError), as_inference_errors():
            self.read()
        return self.was_reset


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
