"""The samples of one case, each with the engine's answer alone and the reference's."""

from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial

from validator.check.arithmetic.distance import rough_distance
from validator.check.arithmetic.grades import LEAST_FAILING
from validator.check.arithmetic.recognise import has_nan
from validator.check.prober import OnlyCached, Prober, Response, one_ran_as_sent
from validator.check.reference import CaseReference
from validator.core.errors import InferenceError, Unsafe
from validator.core.settings import ModelSettings
from validator.core.strings import byte_size
from validator.core.tensors import Sample, Tensors
from validator.inputs.layout import Layout
from validator.runners.base import AsSent

HELD_BYTES = 2**28
"""Of the first pool's inputs and answers alone, and again of each kind of answer that is kept beside them."""
_SAME = 2.5e-3
"""Were such an answer merged, its error still could not widen the limit for batches."""
_FAR = 0.1
_MOST_DRAWS_EACH = 4
_AGREEMENT = 6
"""In the weights of `AsSent`. With no reference to expose it, a merged answer would make right batches look wrong."""


@dataclass(frozen=True)
class Entry:
    sample: Sample
    reference: Tensors = field(default_factory=dict)
    """Empty if there is none."""
    alone: Response | None = None
    """None once it has been let go."""
    ran_alone: bool = False
    is_comparable: bool = False
    """Rows of batches can be compared with that answer."""
    others: Sequence[Response] = ()
    """Further answers to the same request, which may have been merged with clients'."""

    @property
    def outputs(self) -> Tensors:
        return self.alone.rows[0] if self.alone else {}

    @property
    def is_from_baseline(self) -> bool:
        return self.sample.noise is not None and self.reference is self.sample.expected


class Pool:
    def __init__(
        self,
        prober: Prober,
        layout: Layout,
        reference: CaseReference,
        samples: Iterator[Sample],
        settings: ModelSettings,
    ) -> None:
        self.prober, self.layout, self.reference, self.settings = prober, layout, reference, settings
        self.entries: list[Entry] = []
        self.row_bytes, self._samples = 1, samples
        self.refusals: list[str] | None = None
        """Once this is a list, a sample that is refused is noted here and passed over."""
        self.not_finite: list[str] = []
        """The sources of the samples for which the reference gives NaN."""

    @property
    def largest(self) -> int:
        """The largest batch whose request and reply both keep within the memory limit."""
        return max(self.layout.smallest, min(self.layout.largest, self.prober.max_bytes // self.row_bytes))

    @property
    def largest_request(self) -> int:
        return self.layout.smallest if self.layout.joins_rows else self.largest

    @property
    def is_from_baseline(self) -> bool:
        return any(entry.is_from_baseline for entry in self.entries)

    def grow_to(self, count: int) -> None:
        """To fewer, if the samples run out or cannot be made to run alone."""
        lost, draws = 0, _MOST_DRAWS_EACH * (count - len(self.entries))
        while draws > 0 and (
            samples := [each for _, each in zip(range(count - len(self.entries)), self._samples, strict=False)]
        ):
            for entry in self._ask(samples):
                if has_nan(entry.reference, self.settings):
                    self.not_finite.append(entry.sample.source)
                elif entry.is_comparable or entry.reference:
                    self.entries.append(entry)
                else:
                    lost += 1
            draws -= len(samples)
        if lost and len(self.entries) < LEAST_FAILING:
            raise Unsafe("Triton merged every single row of ours with clients' requests, or keeps no statistics")

    def recall(self, numbers: Collection[int], first_pool: int) -> None:
        """Have the answers to these at hand, and let go of others that take too much room."""
        for number in (number for number in numbers if not self.entries[number].alone):
            self.entries[number] = next(iter(self._ask([self.entries[number].sample])), self.entries[number])
        spare = [at for at, entry in enumerate(self.entries) if at >= first_pool and at not in numbers and entry.alone]
        while spare and 2 * len(spare) * self.row_bytes > HELD_BYTES:
            self.entries[spare[0]] = Entry(self.entries[spare.pop(0)].sample)

    def _ask(self, samples: Sequence[Sample]) -> list[Entry]:
        asked = []
        with _in_background() as worker:
            for sample in samples:
                reference = cache(partial(worker.submit, self.reference.answer, sample))
                with self._naming(sample):
                    asked.append((sample, self.ask_alone(sample.inputs, partial(_result, reference)), reference()))
            return [self._entry(sample, future.result(), responses) for sample, responses, future in asked]

    def ask_alone(self, inputs: Tensors, expected: Callable[[], Tensors]) -> list[Response]:
        """The engine goes before the reference, because its refusals say which shapes it takes."""
        responses: list[Response] = []
        try:
            for response in self.prober.tries(self.layout, [inputs] * self.layout.smallest):
                responses.append(response)
                sizes = (sum(map(byte_size, side.values())) for side in (inputs, response.rows[0]))
                self.row_bytes = max(self.row_bytes, *sizes)
                is_plain = response.as_sent is AsSent.SURE and not self.prober.clients
                if is_plain or self._is_settled(responses, expected()):
                    break
        except OnlyCached:
            if not responses:
                raise
        return responses or [self._in_a_full_batch(inputs)]

    def ask_nudged(self, entry: Entry, inputs: Tensors) -> Response:
        """`inputs` are all but the entry's own. It is `SURE` if both ran alone."""
        responses = self.ask_alone(inputs, lambda: entry.outputs)
        best = min(responses, key=lambda each: rough_distance(each.rows[0], entry.outputs))
        is_sure = entry.ran_alone and one_ran_as_sent(each.as_sent for each in responses)
        return replace(best, rows=best.rows[:1], as_sent=AsSent.SURE if is_sure else AsSent.POSSIBLY)

    def _is_settled(self, responses: Sequence[Response], expected: Tensors) -> bool:
        """One right answer is enough, whatever it ran with. A wrong one proves nothing until it has run alone."""
        last = responses[-1]
        if self._is_far_off(last, expected):
            if expected:  # Then a cap can settle what further tries would.
                self.prober.blame(last)
            return one_ran_as_sent(each.as_sent for each in responses)
        if expected:
            self.prober.clear(last)
            if rough_distance(last.rows[0], expected) < _SAME:
                return True
        if last.as_sent is AsSent.SURE or _agreeing(last, responses) >= (AsSent.SURE.value if expected else _AGREEMENT):
            return True
        return sum(each.weight for each in responses) >= 3 * _AGREEMENT  # The engine does not repeat itself.

    def _is_far_off(self, response: Response, expected: Tensors) -> bool:
        return (
            rough_distance(response.rows[0], expected) > _FAR if expected else has_nan(response.rows[0], self.settings)
        )

    def _in_a_full_batch(self, inputs: Tensors) -> Response:
        """Single rows have spoilt enough of the clients' answers, and nothing can join this."""
        base, response = self.layout.smallest, None
        with suppress(Unsafe):
            response = self.prober.send(self.layout, [inputs] * self.largest_request)
        response = response or self.prober.send(self.layout, [inputs] * base)
        return replace(response, rows=response.rows[:base], as_sent=AsSent.MERGED)

    def _entry(self, sample: Sample, reference: Tensors, responses: Sequence[Response]) -> Entry:
        """Of several answers, take the one nearest the reference, or else the one that most likely ran alone."""
        best, ran_alone = responses[0], one_ran_as_sent(each.as_sent for each in responses)
        if responses[1:] and reference:
            best = min(responses, key=lambda each: rough_distance(each.rows[0], reference))
        elif responses[1:]:
            best = max(responses, key=lambda each: (each.as_sent is AsSent.SURE, _agreeing(each, responses)))
        is_comparable = ran_alone or (bool(reference or best.weight) and not self._is_far_off(best, reference))
        return Entry(
            sample, reference, best, ran_alone, is_comparable, [each for each in responses if each is not best]
        )

    @contextmanager
    def _naming(self, sample: Sample) -> Iterator[None]:
        """The user must find the file that was refused. The subclasses are about the load, not the sample."""
        try:
            yield
        except InferenceError as error:
            if type(error) is not InferenceError or not sample.source:
                raise
            if self.refusals is None:
                raise InferenceError(f"{error}; the sample was {sample.source}") from error
            self.refusals.append(f"{error}; the sample was {sample.source}")


@contextmanager
def _in_background() -> Iterator[ThreadPoolExecutor]:
    """The reference works while probes are sent. An error waits for it, as it may be asked again; a stop does not."""
    worker = ThreadPoolExecutor(1)
    try:
        yield worker
    except Exception:
        worker.shutdown(cancel_futures=True)
        raise
    finally:
        worker.shutdown(wait=False, cancel_futures=True)


def _result(submit: Callable[[], Future[Tensors]]) -> Tensors:
    return submit().result()


def _agreeing(response: Response, responses: Sequence[Response]) -> int:
    alike = (each for each in responses if each is response or rough_distance(each.rows[0], response.rows[0]) < _SAME)
    return sum(each.weight for each in alike)
