"""Probe one input shape: sweep the sizes, follow up each doubt, and for a fault find the cap."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from validator.errors import SampleError
from validator.examine.evidence import evidence_of
from validator.examine.follow_up import follow_up_alone, follow_up_batches, repeat
from validator.examine.gross import gross_errors
from validator.examine.merging import Merging
from validator.examine.pool import Pool
from validator.examine.safe_size import Climb, off_by
from validator.examine.sides import wrong_side
from validator.examine.trials import ALWAYS_MERGED, CERTAIN, Trials
from validator.judge.distance import rough_distance
from validator.judge.verdict import Side, Sweep, ask_for_samples
from validator.judge.weigh import Reading, gravest, is_fault
from validator.probe.batches import EVERY_SIZE_UP_TO, POOL, Batch, plan_sweep
from validator.results.gaps import MERGED_REQUESTS, UNSWEPT
from validator.system.text import spans

_PATIENCE_FOR_SMALL_SIZES = 3
_CONFIDENCE_FOR_SMALL_SIZES = 3
_RANDOM_BY_DESIGN = 1e-3
_MOST_SPANS = 2


class ShapeSweep:
    def __init__(self, pool: Pool, instances: int, is_glaring: bool, passes: int = 1) -> None:
        self._pool, self._instances, self._is_glaring, self._passes = pool, instances, is_glaring, passes
        self._trials = Trials(pool)
        self.measurements, self._base = self._trials.measurements, self._trials.base
        self._merging = Merging(self._trials, instances)

    def run(self, shape: str, sizes: Sequence[int], required: Collection[int], rng: np.random.Generator) -> Sweep:
        """`required` sizes were wrong once, so they get more than the single batch of a sweep."""
        trials, measurements, entries = self._trials, self.measurements, self._pool.entries
        batched = None
        if not (self._is_glaring and measurements.referenced and is_fault(measurements.weigh_alone())):
            follow_up_alone(trials)
            batched = self._search(sizes, required, rng)
        safe_size, only_merged, notes = None, False, []
        side: Side = "batches"
        if batched and is_fault(batched):
            climb = Climb(trials, self._instances, batched)
            safe_size = climb.safe_size()
            batched, notes = climb.fault, [climb.caveat]
            side = wrong_side(trials, batched) if safe_size == self._base else side
        elif not is_fault(measurements.weigh_alone()) and (merged := self._merging.find_fault()):
            batched, safe_size, only_merged = merged, self._base, True
        else:
            rows = [row for measured in measurements.batches for row in measured.rows]
            batched = gravest([batched, measurements.weigh_unconfirmed(rows)])
        alone = measurements.weigh_alone()
        if any(reading and reading.grade for reading in (alone, batched)):
            self._require_deterministic_reference()
        faults = [reading for reading in (alone, batched) if reading and is_fault(reading)]
        compared = frozenset({self._base, *(m.batch.size for m in measurements.batches)})
        unchecked = () if faults else self._unchecked()
        untried = () if faults else self._untried(sizes, compared)
        return Sweep(
            shape=shape,
            base=self._base,
            referenced=measurements.referenced,
            alone=alone,
            batched=batched,
            safe_size=safe_size,
            only_merged=only_merged,
            wrong_side=side,
            # Beside clients the cause may be the load itself, which a check under the cap will show.
            right_alone=measurements.was_surely_right_alone() and not (only_merged and trials.is_shared),
            worse_alone=measurements.is_worse_alone(),
            outputs_vary=measurements.outputs_vary(),
            worst_against_reference=measurements.worst_against_reference(),
            sizes_compared=compared,
            sizes_sure=frozenset(m.batch.size for m in measurements.batches if m.sure)
            | {self._base for entry in entries if entry.sure},
            sizes_wrong=self._sizes_wrong(faults, only_merged),
            sizes_in_doubt=measurements.sizes_in_doubt(),
            gross_errors=() if faults else gross_errors(self._pool, measurements),
            failures=(*(reason for _, reason in sorted(trials.failures.items())), *self._merging.failures),
            unchecked=(*unchecked, *untried),
            too_busy=bool(unchecked) and self._left_too_much(compared),
            doubts=self._doubts_when_merged(),
            notes=tuple(filter(None, [*notes, self._refusals()])),
            measurements=measurements.for_report(shape),
            evidence=evidence_of(trials, alone, batched),
            on_samples=bool(self._pool.settings.samples),
        )

    def _search(self, sizes: Sequence[int], required: Collection[int], rng: np.random.Generator) -> Reading | None:
        """The gravest reading in batches. None if the engine is wrong alone, since no size then matters."""
        trials, batched = self._trials, None
        is_wrong_alone = is_fault(self.measurements.weigh_alone())
        if self._is_glaring and not is_wrong_alone:
            self._pool.prober.hurry()
            if fault := repeat(trials, self._pool.largest, trials.samples, []):
                return fault
            trials.grow(max(0, POOL - len(trials.samples)))
        samples = len(trials.samples)
        plan = [batch for _ in range(self._passes) for batch in plan_sweep(sizes, samples, self._instances, rng)]
        # Beside clients a doubt is settled before the sweep goes on, and the small sizes show what large ones cost.
        for is_first_pass in (True, False):
            seen = len(self.measurements.batches)
            plan = [batch for batch in plan if not self._send(batch, is_first_pass)]
            for size in sorted(set(sizes) | set(required)):
                if not (is_first_pass and self._must_wait(size)):
                    self._make_sure_of(size, size in required)
            self._get_one_batch_through()
            if not is_wrong_alone and len(self.measurements.batches) > seen:
                batched = follow_up_batches(trials)
            if is_fault(batched) or not (trials.is_shared and plan):
                break
        return batched

    def _send(self, batch: Batch, may_wait: bool) -> bool:
        """False if it is worth another try later."""
        trials = self._trials
        if may_wait and self._must_wait(batch.size):
            return False
        # Fences cost two full batches, which a size that may simply never run is not worth.
        is_needed = batch.size <= EVERY_SIZE_UP_TO and not self.measurements.by_size[batch.size]
        merged = len(self.measurements.merged)
        trials.send(batch, _PATIENCE_FOR_SMALL_SIZES if is_needed else 1)
        return batch.size not in trials.unchecked or len(self.measurements.merged) > merged

    def _must_wait(self, size: int) -> bool:
        return self._trials.is_shared and bool(self._trials.last_failed) and size < self._pool.largest

    def _make_sure_of(self, size: int, was_wrong_once: bool) -> None:
        trials, confidence = self._trials, self._trials.confidence[size]
        if was_wrong_once:
            trials.insist(size, max(2, self._instances), CERTAIN)
        elif self._base < size <= EVERY_SIZE_UP_TO and confidence < CERTAIN and self.measurements.wrong_when_merged():
            trials.insist(size, 1, CERTAIN)  # The merged batch may have had a size that our own only seemed to run at.
        elif self._base < size <= EVERY_SIZE_UP_TO and 0 < confidence < _CONFIDENCE_FOR_SMALL_SIZES:
            trials.insist(size, 1, _CONFIDENCE_FOR_SMALL_SIZES)

    def _get_one_batch_through(self) -> None:
        """With none there is no verdict, so the smallest that clients can bear is worth many more tries."""
        merged = self._trials.always_merged
        if merged and all(each.batch.size == self._base for each in self.measurements.batches):
            self._trials.insist(min(merged), 1, 1)

    def _sizes_wrong(self, faults: Sequence[Reading], only_merged: bool) -> frozenset[int]:
        if not faults:
            return frozenset()
        sizes = {m.batch.size for m in self.measurements.batches_over_limit() if m.batch.size > self._base}
        return frozenset(sizes | {max(fault.row.size, self._base + only_merged) for fault in faults})

    def _require_deterministic_reference(self) -> None:
        entry, adapter = self._pool.entries[0], self._pool.adapter
        if adapter:
            again = adapter.answer(entry.inputs)
            for name in sorted({key.output for key in self.measurements.keys} & set(again)):
                if rough_distance({name: again[name]}, {name: entry.reference[name]}) > _RANDOM_BY_DESIGN:
                    raise SampleError(f"output {name} is random by design, in the reference too; `ignore` it")

    def _unchecked(self) -> tuple[tuple[str, str], ...]:
        left, largest = dict(self._trials.unchecked), self._pool.largest
        if largest in left:  # With the sizes between those of the sweep.
            checked = max([self._base, *(each.batch.size for each in self.measurements.batches)])
            left |= {size: left[largest] for size in range(checked + 1, largest) if size not in left}
        if not self._trials.ran_alone:
            left[self._base] = ALWAYS_MERGED
        return tuple(
            (f"batches of {spans(size for size in left if left[size] == why)}", f"under this load {why}")
            for why in dict.fromkeys(left.values())
        )

    def _untried(self, swept: Collection[int], compared: Collection[int]) -> Iterator[tuple[str, str]]:
        """What the load is not to blame for."""
        trials, largest = self._trials, self._pool.largest
        top = max(compared) if largest in trials.unchecked else largest
        if sizes := [size for size in range(self._base, top) if size not in swept and size not in compared]:
            is_short = spans(sizes).count(",") < _MOST_SPANS
            many = f"{len(sizes)} batch sizes from {sizes[0]} to {sizes[-1]}"
            yield f"batches of {spans(sizes)}" if is_short else many, UNSWEPT
        if self._merging.is_unchecked:
            yield MERGED_REQUESTS, "Triton was not seen to merge ours"

    def _left_too_much(self, compared: Collection[int]) -> bool:
        """No batch, or nothing to compare batches with, or sizes that clients run and that we dared not send."""
        trials = self._trials
        sent = [*compared, *trials.always_merged]
        misses_clients = max(sent) < min(self._pool.prober.clients, max(trials.unchecked, default=0))
        return len(compared) == 1 or misses_clients or not (trials.ran_alone or self.measurements.referenced)

    def _refusals(self) -> str:
        refused = sorted(self._trials.refused)
        return f"the engine's profiles refuse batch sizes {refused}" if refused else ""

    def _doubts_when_merged(self) -> tuple[str, ...]:
        trials, measurements = self._trials, self.measurements
        reading = measurements.weigh_unconfirmed([row for each in measurements.merged for row in each.rows])
        if not (reading and reading.grade):
            return ()
        seen = f"among other requests, output {reading.key.output} {off_by(reading)}"
        if reading.error > reading.limit.fault:
            samples = ask_for_samples(bool(self._pool.settings.samples))
            advice = "run `canary`, which has no clients" if trials.is_shared else samples
            return (f"{seen}, but not on enough fresh inputs to be sure. To settle it, {advice}",)
        if trials.is_shared:  # Clients may have made a size that rounds worse than any of ours.
            return ()
        advice = "set `limits.batch`" if measurements.referenced else "give it a `reference`"
        return (f"{seen}: more than rounding usually gives, less than proves a fault. To settle it, {advice}",)
