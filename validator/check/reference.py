"""Where a check's right answers come from: a reference that runs, and else a baseline or the samples' own."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from validator.check.arithmetic.outputs import usual_signals
from validator.check.arithmetic.recognise import choose_rules
from validator.core.errors import BaselineUnusable, ReferenceUnusable
from validator.core.paths import shown
from validator.core.results import ReferenceInfo
from validator.core.settings import ModelSettings
from validator.core.tensors import Sample, Tensors
from validator.inputs.baseline import Baseline, RecordedCase, read_baseline
from validator.inputs.batches import POOL
from validator.inputs.layout import Layout, NotABatchAxis
from validator.runners.adapter import ReferenceAdapter, ReferenceRefused
from validator.runners.base import Reference


class CaseReference:
    def __init__(self, reference: Reference | None, layout: Layout) -> None:
        self._reference, self._layout = reference, layout
        self.baseline: Baseline | None = None
        self.baseline_info: ReferenceInfo | None = None
        self.baseline_problem = ""
        self.recorded: list[tuple[RecordedCase, list[Sample]]] = []
        self.signals: Mapping[str, float] = {}
        """Of each output, in the baseline's median case."""
        self.adapter: ReferenceAdapter | None = None
        self.problem: ReferenceUnusable | None = None
        self.refusal = ""
        """The last one, until it is cleared."""
        self.info: ReferenceInfo | None = None
        """Set once it has answered."""
        with self._noting():
            self.adapter = ReferenceAdapter(reference, layout) if reference else None

    def open_baseline(self, path: Path, settings: ModelSettings) -> None:
        """It was recorded with the guess at the rows that held, so one that fits only a later guess leads there."""
        try:
            baseline = read_baseline(path)
        except BaselineUnusable as error:
            self.baseline_problem = str(error)
            return
        if why := baseline.why_unfit(layout := self._layout, settings):
            while layout.instead:
                if not baseline.why_unfit(layout := layout.instead, settings):
                    raise NotABatchAxis
            self.baseline_problem = (
                f"The baseline {shown(path)} is for other tensors: {why}. If that is meant, record anew"
            )
        else:
            self.baseline, self.baseline_info = baseline, baseline.info(path)
            self.recorded = list(baseline.fitted(layout, settings).samples())
            answers = ([row.outputs for row in case.rows[:POOL]] for case in baseline.cases)
            self.signals = usual_signals(rule for each in answers for rule in choose_rules(each, each, settings))

    def answer(self, sample: Sample) -> Tensors:
        """Or else the one on record, which may be empty."""
        if self._reference and self.adapter:
            with self._noting():
                answer = self.adapter.answer(sample.inputs)
                self.info = self._reference.info
                return answer
        return sample.expected

    def answers(self, rows: Sequence[Tensors]) -> list[Tensors]:
        """To one request. Empty if it gives none, which is no gap."""
        refusal, answers = self.refusal, []
        if self.adapter:
            with self._noting():
                answers = self.adapter.answers(rows) if rows[1:] else [self.adapter.answer(rows[0])]
        self.refusal = refusal
        return answers

    @contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except ReferenceRefused as error:
            self.refusal = str(error)
        except ReferenceUnusable as error:
            self.adapter, self.problem = None, error
