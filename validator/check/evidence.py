"""Keep the batch that best shows a fault or a doubt, exactly as sent and answered."""

from collections.abc import Sequence

import numpy as np

from validator.check.arithmetic.grades import Assessment
from validator.check.pool import HELD_BYTES, Entry, Pool
from validator.check.table import Answer
from validator.core.results import Evidence
from validator.core.tensors import Tensors
from validator.inputs.layout import Layout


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
