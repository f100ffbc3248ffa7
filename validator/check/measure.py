"""What is kept of tensors: the rows of the table, and the batch that best shows a fault. Nothing here sends."""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from validator.check.arithmetic.grades import Assessment, Row
from validator.check.arithmetic.limits import Limits, is_same_answer
from validator.check.arithmetic.outputs import Difference, Labels, OutputKey, Rule, Values, compare
from validator.check.pool import HELD_BYTES, Entry, Pool
from validator.check.table import Answer
from validator.core.results import Evidence
from validator.core.tensors import Tensors, is_float
from validator.inputs.layout import Layout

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


class Exhibits:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._by_size: dict[int, tuple[bool, Answer, Sequence[Entry], Sequence[Tensors]]] = {}

    def keep(self, answer: Answer, entries: Sequence[Entry], rows: Sequence[Tensors], is_wrong: bool) -> None:
        """The last at each size, unless it is milder. Where room is short, the smallest sizes matter most."""
        if is_wrong or not self._by_size.get(answer.size, (False,))[0]:
            self._by_size[answer.size] = is_wrong, answer, entries, rows
        while len(self._by_size) > 1 and sum(self._by_size) * self._pool.row_bytes > HELD_BYTES:
            del self._by_size[max(self._by_size)]

    def showing(self, assessment: Assessment, is_alone: bool) -> Evidence | None:
        key, layout = assessment.key, self._pool.layout
        if is_alone:
            entry = self._pool.entries[assessment.row.sample]
            return evidence_alone(layout, entry, key.output) if entry.alone else None
        if assessment.row.size not in self._by_size:
            return None
        _, answer, entries, rows = self._by_size[assessment.row.size]
        worst = max(answer.rows, key=lambda row: row.difference.errors.get(key, 0))
        return _evidence(layout, entries, rows, key.output, worst.position)


def evidence_alone(layout: Layout, entry: Entry, output: str) -> Evidence:
    return _evidence(layout, [entry] * layout.smallest, [entry.outputs] * layout.smallest, output, 0)


def _evidence(layout: Layout, used: Sequence[Entry], outputs: Sequence[Tensors], output: str, row: int) -> Evidence:
    referenced = all(output in entry.reference for entry in used)
    expected = [entry.reference if referenced else entry.outputs for entry in used]
    return Evidence(
        inputs=layout.join([entry.sample.inputs for entry in used]),
        outputs=_stacked(layout, outputs),
        expected=layout.listed(expected, outputs[0]) if layout.lists_entries else _stacked(layout, expected),
        expected_from="reference" if referenced else "alone",
        output=output,
        row=row,
        size=len(used),
        has_batch_axis=layout.outputs_have_rows and not layout.batch_axis(output),
        sources=tuple(entry.sample.source for entry in used),
    )


def _stacked(layout: Layout, rows: Sequence[Tensors]) -> Tensors:
    if not layout.outputs_have_rows:
        return rows[0]
    alike = (name for name in rows[0] if all(name in row and row[name].shape == rows[0][name].shape for row in rows))
    return {name: np.stack([row[name] for row in rows], layout.batch_axis(name)) for name in alike}
