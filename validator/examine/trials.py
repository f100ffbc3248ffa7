"""Send batches of one shape, and file each answer under the size that it ran at."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from validator.errors import InferenceError, SampleError, Unsafe
from validator.examine.measurements import Measured, Measurements
from validator.examine.pool import Pool
from validator.examine.prober import Answer, OnlyCached, one_ran_as_sent
from validator.judge.weigh import Row
from validator.probe.batches import POOL, Batch, covering
from validator.probe.constraints import is_outside_profiles
from validator.runners.base import AsSent
from validator.tensors import Tensors

CERTAIN = 16
_LARGEST_POOL = 4 * POOL
ALWAYS_MERGED = "Triton merged our probes with clients' requests"


class Trials:
    def __init__(self, pool: Pool) -> None:
        self.pool, self.base = pool, pool.layout.smallest
        self.measurements = Measurements(pool.entries, self.base, pool.settings)
        self.failures: dict[int, str] = {}
        self.refused: set[int] = set()
        self.unchecked: dict[int, str] = {}
        """Why the load left a size without an answer."""
        self.confidence: Counter[int] = Counter()
        """That a size has run as sent: one point for each batch that possibly did, or else `CERTAIN`."""
        self.last_failed: dict[int, tuple[Measured, Answer]] = {}
        self.failed_when_merged: dict[int, Tensors] = {}
        """By sample, its row of the last wrong answer that may have been merged."""
        self.fresh: Sequence[int] = ()
        if not self.measurements.keys:
            raise SampleError("there was nothing to compare: every output is ignored")
        self._admit(self.samples)

    @property
    def samples(self) -> range:
        return range(len(self.pool.entries))

    @property
    def is_shared(self) -> bool:
        return self.pool.prober.clients > 0

    @property
    def ran_alone(self) -> bool:
        return self.confidence[self.base] >= CERTAIN or any(entry.sure for entry in self.pool.entries)

    @property
    def always_merged(self) -> list[int]:
        """The sizes that were sent, but never seen to run as sent."""
        return [size for size, why in self.unchecked.items() if why == ALWAYS_MERGED]

    def grow(self, count: int = POOL) -> bool:
        try:
            added = self.pool.grow(count) if len(self.samples) < _LARGEST_POOL else range(0)
        except Unsafe:
            added = range(0)
        self._admit(added)
        self.fresh = self.samples[-POOL:]
        return bool(added)

    def send(self, batch: Batch, patience: int = 1) -> Sequence[Row]:
        """No rows if it cannot be said to have run as sent. It gives up after `patience` right but merged answers."""
        if batch.size in self.failures or batch.size in self.refused:
            return ()
        for _ in range(2):
            try:
                return self._settle(batch, patience)
            except Unsafe as error:
                self._leave_unchecked(batch.size, str(error))
                return ()
            except OnlyCached as error:
                if batch.size == self.base or self.measurements.by_size[batch.size] or batch.kind == "twin":
                    return ()
                if self.is_shared:  # The one answer that the engine gave was merged.
                    self._leave_unchecked(batch.size, ALWAYS_MERGED)
                    return ()
                failure = str(error)
            except InferenceError as error:
                # The shape ran alone, so it is the size, though the refusal may name the first profile's lengths.
                if is_outside_profiles(str(error)):
                    self.refused.add(batch.size)
                    return ()
                failure = f"batch {batch.size} failed: {error}"
        self.failures[batch.size] = failure
        return ()

    def insist(self, size: int, at_least: int, confidence: int, turn: int = 0) -> None:
        """Send every sample, and go on until the size can be trusted to have run as sent, or until it is wrong."""
        batches = covering(size, [*self.samples[turn:], *self.samples[:turn]], at_least)
        for number in range(len(batches) + confidence):
            if number >= len(batches) and self.confidence[size] >= confidence:
                return
            rows = self.send(batches[number % len(batches)], patience=CERTAIN)
            if not rows or (self.is_shared and self.measurements.is_over_limit(self.measurements.batches[-1])):
                return

    def inputs(self, batch: Batch) -> list[Tensors]:
        return [self.pool.entries[sample].inputs for sample in batch.samples]

    def _settle(self, batch: Batch, patience: int) -> Sequence[Row]:
        """A right answer counts if it may have run as sent, and a wrong one only once it has."""
        measurements, prober, wrong = self.measurements, self.pool.prober, []
        for answer in prober.tries(self.pool.layout, self.inputs(batch)):
            measured = measurements.measure(batch, answer)
            if measurements.is_over_limit(measured):
                prober.blame(answer)
                wrong.append(answer)
                if one_ran_as_sent(wrong):
                    return self._file(replace(measured, sure=True, may_be_padded=False), answer)
            elif answer.weight:
                (prober.blame if measurements.calls_for_a_look(measured.rows) else prober.clear)(answer)
                return self._file(measured, answer)
            else:
                patience -= 1
                if measurements.calls_for_a_look(measured.rows):
                    prober.blame(answer)
            self._file_merged(measured, answer)
            if not patience:
                break
        self._leave_unchecked(batch.size, ALWAYS_MERGED)
        return ()

    def _file(self, measured: Measured, answer: Answer) -> Sequence[Row]:
        measurements, size = self.measurements, measured.batch.size
        used = [self.pool.entries[sample] for sample in measured.batch.samples]
        looks_wrong = measurements.calls_for_a_look(measured.rows)
        if size == self.base and looks_wrong and not (measured.sure and all(e.sure or e.reference for e in used)):
            # A merged probe must not make a batch fault look like one that no cap cures.
            self._file_merged(measured, answer)
            return ()
        measurements.add(measured)
        self.unchecked.pop(size, None)
        self.confidence[size] += CERTAIN if answer.weight >= AsSent.LIKELY.value else 1
        if looks_wrong:
            smallest = min(self.last_failed, default=size)
            self.last_failed = {smallest: self.last_failed[smallest]} if smallest < size else {}
            self.last_failed[size] = measured, answer
        return measured.rows

    def _file_merged(self, measured: Measured, answer: Answer) -> None:
        self.measurements.merged.append(replace(measured, sure=False))
        if self.measurements.is_wrong_when_merged(measured):
            self.failed_when_merged.update(zip(measured.batch.samples, answer.rows, strict=True))

    def _leave_unchecked(self, size: int, why: str) -> None:
        if size > self.base and not self.measurements.by_size[size]:
            self.unchecked[size] = why

    def _admit(self, samples: range) -> None:
        """A wrong answer that never surely ran alone counts as merged, and the reference stands in for it."""
        measurements, entries = self.measurements, self.pool.entries
        for sample in samples:
            entry, alone = entries[sample], Batch((sample,) * self.base)
            corrected = replace(entry, alone={**entry.alone, **entry.reference})
            is_wrong = (self.is_shared or not entry.sure) and measurements.is_wrong_alone(sample, entry)
            merged = list(entry.passed_over)
            if is_wrong and not entry.sure and not measurements.is_wrong_alone(sample, corrected):
                merged.append(Answer([entry.alone] * self.base, entry.request, AsSent.MERGED))
                entry = corrected
            entries[sample] = replace(entry, passed_over=())  # Outputs can be large.
            measurements.add_alone(sample, entries[sample], counts=entry is not corrected, calibrates=not is_wrong)
            for answer in merged:
                self._file_merged(measurements.measure(alone, answer), answer)
