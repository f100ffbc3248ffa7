"""Everything that a verdict rests on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from validator.check.case import CaseReport
from validator.check.checks.base import CheckResult, not_run
from validator.errors import ReferenceUnusable
from validator.judge.weigh import Reading, gravest
from validator.probe.layout import Layout
from validator.results import Evidence, ReferenceInfo
from validator.results.checks import Gap


@dataclass
class Findings:
    layout: Layout
    cases: list[CaseReport] = field(default_factory=list)
    obstacles: list[CheckResult] = field(default_factory=list)
    """Of the cases that could not begin."""
    gaps: list[Gap] = field(default_factory=list)
    avoids_negatives: bool = False
    agreement: CheckResult = field(default_factory=lambda: not_run("these outputs are not the model's own"))
    disagreement: Evidence | None = None
    reference: ReferenceInfo | None = None
    reference_problem: ReferenceUnusable | None = None

    def add(self, case: CaseReport) -> None:
        """Only the worst case keeps its evidence, which holds whole batches."""
        worst = max([*self.cases, case], key=lambda each: each.worst.rank)
        self.cases = [each if each is worst else replace(each, evidence=None) for each in (*self.cases, case)]

    @property
    def results(self) -> list[CheckResult]:
        return [*(each for case in self.cases for each in case.results.values()), self.agreement, *self.obstacles]

    def results_of(self, check: str) -> list[CheckResult]:
        return [self.agreement] if check == "agreement" else [case.results[check] for case in self.cases]

    @property
    def worst(self) -> CheckResult:
        return max(self.results, key=lambda each: each.rank)

    @property
    def worst_case(self) -> CaseReport | None:
        worst = self.worst
        return next((case for case in self.cases if case.worst is worst), None)

    @property
    def cap(self) -> int | None:
        """The smallest that any failure calls for. It also stays below any size that is in doubt."""
        caps = [each.safe_size for each in self.results if each.safe_size]
        return min([*caps, *(size - 1 for each in self.results for size in each.sizes_in_doubt)]) if caps else None

    def reading_of(self, *checks: str) -> Reading | None:
        """The error that tells most. For a fault, that is the one at the smallest size."""
        results = [each for check in checks for each in self.results_of(check) if each.reading]
        worst = max(results, key=lambda each: each.rank, default=None)
        return worst.reading if worst and worst.has_failed else gravest(each.reading for each in results)

    def all_gaps(self) -> Iterator[Gap]:
        """What every case left out is said once, and anything else with the name of its case."""
        thorough = [_gaps_of(case) for case in self.cases if case.setup.is_thorough and not case.setup.is_mixed]
        for case in self.cases:
            for gap in _gaps_of(case):
                is_general = not case.label or all(gap in other for other in thorough)
                yield gap if is_general else replace(gap, what=f"{gap.what} of {case.label}")
        yield from (gap for each in (*self.obstacles, self.agreement) for gap in each.gaps)
        yield from self.gaps


def _gaps_of(case: CaseReport) -> Sequence[Gap]:
    return [*(gap for each in case.results.values() for gap in each.gaps), *case.gaps]
