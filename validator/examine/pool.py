"""The samples of one shape, each with the engine's answer alone and the reference's."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial

from validator.errors import InferenceError, SampleError, Unsafe
from validator.examine.prober import Answer, OnlyCached, Prober, one_ran_as_sent
from validator.judge.distance import rough_distance
from validator.judge.recognise import has_nan
from validator.judge.weigh import WITNESSES
from validator.probe.layout import Layout
from validator.runners.adapter import ReferenceAdapter
from validator.runners.base import AsSent
from validator.samples.strings import byte_size
from validator.settings import ModelSettings
from validator.tensors import Sample, Tensors

_SAME = 2.5e-3
"""Were such an answer merged, its error still could not widen the limit for batches."""
_FAR = 0.1
_MOST_DRAWS_EACH = 4
_NEVER_ALONE = "Triton merged every single row of ours with clients' requests, or keeps no statistics"
_AGREEMENT = 6
"""In the weights of `AsSent`. With no reference to expose it, a merged answer would make right batches look wrong."""


class ReferenceNotFinite(SampleError):
    pass


@dataclass(frozen=True)
class Entry:
    inputs: Tensors
    reference: Tensors
    """Empty if there is none."""
    alone: Tensors
    request: int
    sure: bool
    passed_over: Sequence[Answer] = ()
    """Other answers to the same request, which may have been merged with clients'."""
    source: str = ""
    """As in `Sample`."""
    rounded: Callable[[], Tensors] | None = None
    """Asks the reference for its answer under simulated rounding, which is empty if it cannot give one."""


class Pool:
    def __init__(
        self,
        prober: Prober,
        layout: Layout,
        adapter: ReferenceAdapter | None,
        samples: Iterator[Sample],
        settings: ModelSettings,
        max_bytes: int,
    ) -> None:
        self.prober, self.layout, self.adapter, self.settings = prober, layout, adapter, settings
        self.entries: list[Entry] = []
        self._samples, self._max_bytes, self._row_bytes = samples, max_bytes, 1

    @property
    def largest(self) -> int:
        """The largest batch whose request and reply both keep within the memory limit."""
        return max(self.layout.smallest, min(self.layout.largest, self._max_bytes // self._row_bytes))

    def grow(self, count: int) -> range:
        """The positions of the new entries: fewer, or none, when the user's samples run out."""
        start, asked, lost = len(self.entries), [], 0
        with _in_background() as worker:
            for sample in itertools.islice(self._samples, _MOST_DRAWS_EACH * count):
                reference = cache(partial(worker.submit, self._reference_for, sample))
                with _naming(sample):
                    answers = self._ask_alone(sample.inputs, reference)
                # A response cache allows one try, so a sample that was merged then needs a reference or a successor.
                if answers[1:] or answers[0].weight or self.adapter or sample.expected:
                    asked.append((sample, answers, reference()))
                else:
                    lost += 1
                if len(asked) == count:
                    break
            if lost and len(asked) < count:
                raise Unsafe(_NEVER_ALONE)
            known = [(sample, future.result(), answers) for sample, answers, future in asked]
        self.entries += [self._with_rounding(_entry(*each)) for each in known if not has_nan(each[1], self.settings)]
        if not self.entries:
            advice = "use other `samples`" if self.settings.samples else "give `samples` or an input `range`"
            raise ReferenceNotFinite(f"the reference gives NaN for these inputs too, so nothing was compared; {advice}")
        return range(start, len(self.entries))

    def again(self, sample: int) -> Entry:
        entry, known = self.entries[sample], Future[Tensors]()
        known.set_result(entry.reference)
        answers = self._ask_alone(entry.inputs, lambda: known)
        return _entry(Sample(entry.inputs, source=entry.source), entry.reference, answers)

    def further_witnesses(self, sample: int) -> Iterator[Entry]:
        """For NaN or a wrong shape, which one sample proves in enough requests. Only those that ran alone."""
        return (entry for _ in range(WITNESSES - 1) if (entry := self.again(sample)).sure)

    def _with_rounding(self, entry: Entry) -> Entry:
        if self.adapter and self.adapter.has_graph:
            return replace(entry, rounded=partial(self.adapter.rounded, entry.inputs))
        return entry

    def _reference_for(self, sample: Sample) -> Tensors:
        return self.adapter.answer(sample.inputs) if self.adapter else sample.expected

    def _ask_alone(self, inputs: Tensors, reference: Callable[[], Future[Tensors]]) -> list[Answer]:
        """The engine goes before the reference, because its refusals say which shapes it takes."""
        answers: list[Answer] = []
        try:
            for answer in self.prober.tries(self.layout, [inputs] * self.layout.smallest):
                answers.append(answer)
                sizes = (sum(map(byte_size, side.values())) for side in (inputs, answer.rows[0]))
                self._row_bytes = max(self._row_bytes, *sizes)
                if self._is_settled(answers, reference):
                    break
        except OnlyCached:
            if not answers:
                raise
        return answers or [self._in_a_full_batch(inputs)]

    def _is_settled(self, answers: Sequence[Answer], reference: Callable[[], Future[Tensors]]) -> bool:
        """One right answer is enough, whatever it ran with. A wrong one proves nothing until it has run alone."""
        last = answers[-1]
        if not self.prober.clients and last.as_sent is AsSent.SURE:
            return True
        if expected := reference().result():
            off = rough_distance(last.rows[0], expected)
            if off > _FAR:
                self.prober.blame(last)
                return one_ran_as_sent(answers)
            self.prober.clear(last)
            if off < _SAME:
                return True
        needed = AsSent.SURE.value if expected else _AGREEMENT
        if last.as_sent is AsSent.SURE or _weight(_agreeing(last, answers)) >= needed:
            return True
        return _weight(answers) >= 3 * _AGREEMENT  # The engine does not repeat itself.

    def _in_a_full_batch(self, inputs: Tensors) -> Answer:
        """Single rows have spoilt enough of the clients' answers, and nothing can join this."""
        base, answer = self.layout.smallest, None
        with suppress(Unsafe):
            answer = self.prober.send(self.layout, [inputs] * self.largest)
        answer = answer or self.prober.send(self.layout, [inputs] * base)
        return Answer(answer.rows[:base], answer.request, AsSent.MERGED)


@contextmanager
def _naming(sample: Sample) -> Iterator[None]:
    """The user must find the file that was refused. The subclasses are about the load, not the sample."""
    try:
        yield
    except InferenceError as error:
        if type(error) is InferenceError and sample.source:
            raise InferenceError(f"{error}; the sample was {sample.source}") from error
        raise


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


def _weight(answers: Sequence[Answer]) -> int:
    return sum(answer.weight for answer in answers)


def _agreeing(answer: Answer, answers: Sequence[Answer]) -> list[Answer]:
    return [each for each in answers if each is answer or rough_distance(each.rows[0], answer.rows[0]) < _SAME]


def _entry(sample: Sample, reference: Tensors, answers: Sequence[Answer]) -> Entry:
    """Of several answers, take the one nearest the reference, or else the one that most likely ran alone."""
    best = answers[0]
    if reference and answers[1:]:
        best = min(answers, key=lambda answer: rough_distance(answer.rows[0], reference))
    elif not reference:
        candidates = [answer for answer in answers if answer.weight]
        if not candidates:
            raise Unsafe(_NEVER_ALONE)
        best = max(candidates, key=lambda answer: _weight(_agreeing(answer, answers)))
    others = [each for each in answers if each is not best]
    return Entry(sample.inputs, reference, best.rows[0], best.request, one_ran_as_sent(answers), others, sample.source)
