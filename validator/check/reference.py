"""The reference as a check sees it. Whatever goes wrong with it is noted, and the check goes on without."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from validator.errors import ReferenceUnusable
from validator.probe.layout import Layout
from validator.results import ReferenceInfo
from validator.runners.adapter import ReferenceAdapter, ReferenceRefused
from validator.runners.base import Reference
from validator.tensors import Sample, Tensors


class CaseReference:
    def __init__(self, reference: Reference | None, layout: Layout) -> None:
        self._reference = reference
        self.adapter: ReferenceAdapter | None = None
        self.problem: ReferenceUnusable | None = None
        self.refusal = ""
        """The last one, until it is cleared."""
        self.info: ReferenceInfo | None = None
        """Set once it has answered."""
        with self._noting():
            self.adapter = ReferenceAdapter(reference, layout) if reference else None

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
