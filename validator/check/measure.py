"""Turn tensors into the rows of the table. Nothing here sends a request."""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from validator.check.arithmetic.grades import Row
from validator.check.arithmetic.limits import Limits, is_same_answer
from validator.check.arithmetic.outputs import Difference, Labels, OutputKey, Rule, Values, compare
from validator.check.pool import HELD_BYTES, Pool
from validator.core.tensors import Tensors, is_float

_MOST_VARIANTS = 20


class Measure:
    def __init__(self, pool: Pool, rules: Sequence[Rule], reference_rules: Sequence[Rule]) -> None:
        """`rules` were chosen without the reference."""
        self._pool, self.rules, self.reference_rules = pool, rules, reference_rules
        self._itself: dict[int, Difference] = {}
        self._variants: dict[int, list[Tensors]] = defaultdict(list)
        """By sample, its distinct answers that looked off."""

    def alone(self, sample: int, request: int) -> list[Row]:
        """Against itself, which can only show NaN."""
        entry, base = self._pool.entries[sample], self._pool.layout.smallest
        self._itself[sample] = compare(self.rules, entry.outputs, entry.outputs)
        return [Row(sample, request, base, 0, self._itself[sample], _digests(entry.outputs))] * entry.is_comparable

    def against_alone(self, samples: Sequence[int], rows: Sequence[Tensors], request: int, limits: Limits) -> list[Row]:
        entries = self._pool.entries
        if self._pool.layout.lists_entries and samples[1:]:
            return self._as_one_list(self.rules, samples, rows[0], [entries[each].outputs for each in samples], request)

        def measure(sample: int, position: int, outputs: Tensors) -> Row | None:
            if not entries[sample].is_comparable:
                return None
            row = Row(sample, request, len(samples), position, self._moved(sample, outputs, len(samples)))
            is_off = any(error > limits[key].suspect for key, error in row.difference.errors.items())
            return self._with_variant(row, outputs) if is_off else row

        return _each_row(samples, rows, measure)

    def against_reference(self, samples: Sequence[int], rows: Sequence[Tensors], request: int) -> list[Row]:
        entries, rules = self._pool.entries, self.reference_rules
        if self._pool.layout.lists_entries and samples[1:]:
            return self._as_one_list(rules, samples, rows[0], [entries[each].reference for each in samples], request)

        def measure(sample: int, position: int, outputs: Tensors) -> Row | None:
            expected = entries[sample].reference
            difference = compare(rules, outputs, expected) if expected else None
            return (
                Row(sample, request, len(samples), position, difference) if difference and difference.errors else None
            )

        return _each_row(samples, rows, measure)

    def is_reshaped(self, samples: Sequence[int], rows: Sequence[Tensors]) -> bool:
        names = [rule.name for rule in self.rules if isinstance(rule, Values | Labels)]
        alone = (self._pool.entries[sample].outputs for sample in samples)
        return any(row[name].shape != own[name].shape for row, own in zip(rows, alone, strict=True) for name in names)

    def _moved(self, sample: int, outputs: Tensors, size: int) -> Difference:
        alone, itself = self._pool.entries[sample].outputs, self._itself[sample]
        if math.inf not in itself.errors.values():
            return itself if _identical(outputs, alone) else compare(self.rules, outputs, alone)
        # Nothing can be compared with NaN. All that a repeat can show is whether it comes again.
        return compare(self.rules, outputs, outputs) if size == self._pool.layout.smallest else Difference({})

    def _with_variant(self, row: Row, outputs: Tensors) -> Row:
        """Whether the sample has had this answer before."""
        kept, errors = self._variants[row.sample], row.difference.errors
        row, novelty = replace(row, digests=_digests(outputs)), dict[OutputKey, float](errors)
        for variant, earlier in enumerate(kept, 1):
            apart = compare(self.rules, outputs, earlier).errors
            if all(is_same_answer(key, apart[key], error) for key, error in errors.items()):
                return replace(row, variant=variant)
            novelty = {key: min(error, apart[key]) for key, error in novelty.items()}
        held = sum(map(len, self._variants.values())) * self._pool.row_bytes
        if len(kept) >= _MOST_VARIANTS or held > HELD_BYTES or math.inf in errors.values():
            return row
        kept.append({name: values.copy() for name, values in outputs.items()})  # A view would hold its whole reply.
        return replace(row, variant=len(kept), novelty=novelty)

    def _as_one_list(
        self, rules: Sequence[Rule], samples: Sequence[int], reply: Tensors, parts: Sequence[Tensors], request: int
    ) -> list[Row]:
        """A reply that cannot be divided among its rows has one error, which each of them gets."""
        difference = compare(rules, reply, self._pool.layout.listed(parts, reply)) if all(parts) else None
        return [Row(sample, request, len(samples), at, difference) for at, sample in enumerate(samples) if difference]


def _each_row(
    samples: Sequence[int], rows: Sequence[Tensors], measure: Callable[[int, int, Tensors], Row | None]
) -> list[Row]:
    """A sample that comes again with the very same answer is measured once."""
    measured: list[Row] = []
    last: dict[int, tuple[Tensors, Row]] = {}
    for position, (sample, outputs) in enumerate(zip(samples, rows, strict=True)):
        if sample in last and _identical(outputs, last[sample][0]):
            measured.append(last[sample][1].at(position))
        elif row := measure(sample, position, outputs):
            last[sample] = outputs, row
            measured.append(row)
    return measured


def _identical(one: Tensors, other: Tensors) -> bool:
    return all(name in other and np.array_equal(values, other[name]) for name, values in one.items())


def _digests(outputs: Tensors) -> dict[str, int]:
    """Adding 0 turns -0.0 into 0.0."""
    return {name: zlib.crc32((each + 0 if is_float(each.dtype) else each).tobytes()) for name, each in outputs.items()}
