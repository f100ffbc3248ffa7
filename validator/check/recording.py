"""Keep, from each case of a check, what a baseline holds."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from validator.check.arithmetic.grades import LEAST_FAILING
from validator.check.arithmetic.outputs import Difference, compare, noise_of
from validator.check.case import CaseReport
from validator.check.opening import Case, Opened
from validator.check.pool import Entry, Pool
from validator.core.errors import InferenceError
from validator.core.strings import byte_size
from validator.core.tensors import Tensors
from validator.inputs.baseline import MOST_BYTES, RecordedCase, Recording, Row
from validator.inputs.layout import Layout
from validator.inputs.source import BF16_NUDGE, nudged
from validator.runners.base import AsSent


class CaseRecorder:
    def __init__(self) -> None:
        self._cases: list[tuple[str, bool, RecordedCase | None]] = []
        """Each with its label, and whether the reference answered it."""
        self._room = MOST_BYTES

    def add(self, case: Case, opened: Opened, report: CaseReport) -> None:
        if case.is_mixed and not case.choice.samples:
            return
        pool, batches_pass = opened.pool, report.results["batch"].has_passed
        is_referenced = bool(pool.reference.info) and any(entry.reference for entry in pool.entries)
        own = {sample.source for sample in case.choice.samples}
        wanted = [at for at, entry in enumerate(pool.entries) if entry.sample.source in own] or range(report.setup.pool)
        rows, moves = [], []
        for entry in _recalled(pool, wanted, report.setup.pool):
            answer = entry.reference if is_referenced else entry.outputs
            size = sum(map(byte_size, (*entry.sample.inputs.values(), *answer.values())))
            if answer and (is_referenced or entry.ran_alone or batches_pass) and size <= self._room:
                self._room -= size
                rows.append(Row(entry.sample.inputs, answer, entry.sample.source))
                moves += _moves(pool, entry, report, is_referenced)
        is_enough = len(rows) >= (1 if own else min(LEAST_FAILING, len(wanted)))
        recorded = RecordedCase(opened.shapes, case.variation, case.is_unlikely, tuple(rows), noise_of(moves))
        self._cases.append((report.label or "generated inputs", is_referenced, recorded if is_enough else None))
        if own and 0 < len(rows) < len(own):
            self._cases.append((f"{len(own) - len(rows)} of the samples", is_referenced, None))

    def recording(self, layout: Layout, is_referenced: bool) -> Recording:
        """All its answers are the reference's, or all the engine's."""
        cases = [(label, case if referenced == is_referenced else None) for label, referenced, case in self._cases]
        kept = tuple(case for _, case in cases if case)
        answered = {name for case in kept for row in case.rows for name in row.outputs}
        outputs = {spec.name: spec.shape for spec in layout.outputs if spec.name in answered}
        return Recording(outputs, kept, tuple(label for label, case in cases if not case))


def _recalled(pool: Pool, numbers: Sequence[int], first_pool: int) -> Iterator[Entry]:
    for number in numbers:
        with suppress(InferenceError):
            pool.recall([number], first_pool)
        yield pool.entries[number]


def _moves(pool: Pool, entry: Entry, report: CaseReport, is_referenced: bool) -> list[Difference]:
    """How far rounding moves the answer. An engine that passed against the reference has shown that too."""
    rules, adapter = report.rules, pool.reference.adapter
    if not entry.alone:
        return []
    is_trusted = entry.ran_alone and is_referenced and report.results["accuracy"].has_passed
    moves = [compare(rules.reference, entry.outputs, entry.reference)] if is_trusted else []
    if is_referenced and adapter and (rounded := adapter.rounded(entry.sample.inputs)):
        return [*moves, compare(rules.reference, {**entry.reference, **rounded}, entry.reference)]
    if outputs := nudged_answer(pool, entry, report.results["batch"].has_passed):
        moves.append(compare(rules.alone, outputs, entry.outputs))
    return moves


def nudged_answer(pool: Pool, entry: Entry, may_merge: bool) -> Tensors | None:
    """With no graph to round, the input is moved by a step of bf16."""
    with suppress(InferenceError):
        if inputs := nudged(entry.sample.inputs, np.random.default_rng(0), BF16_NUDGE):
            response = pool.ask_nudged(entry, inputs)
            return response.rows[0] if may_merge or response.as_sent is AsSent.SURE else None
    return None
