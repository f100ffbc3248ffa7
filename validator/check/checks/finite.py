"""`finite`: no answer holds NaN, and every row keeps its shape."""

import math

from validator.check.arithmetic.grades import LEAST_FAILING, assess, is_fault
from validator.check.arithmetic.limits import Limit
from validator.check.checks.base import Asking, CheckResult, Results, doubt, off_by
from validator.check.table import Answer, Kind, Table, rows_of
from validator.core.results import Outcome

_ONLY_INFINITY = Limit(1e300, 1e300)


def check(table: Table, earlier: Results) -> Asking[CheckResult]:
    """In a batch, NaN is an error like any other, so `batch` finds where it starts. See `in_batches`."""
    alone = (each for each in table.of_kind(Kind.ALONE, Kind.BATCH) if table.is_alone(each))
    limits = dict.fromkeys(table.setup.scales, _ONLY_INFINITY)
    broken = [each for each in alone if each.is_sure and each.looks_off(limits)]
    if not (assessment := assess(rows_of(broken), limits, table.available)):
        return CheckResult(Outcome.PASSED)
    if not (is_fault(assessment) and _is_beyond_chance(broken)):
        yield [table.alone(broken[0].rows[0].sample, "finite", turn) for turn in range(LEAST_FAILING - 1)]
        return doubt("alone", assessment, "", table.setup)
    sizes = frozenset([table.setup.base])
    return CheckResult(Outcome.FAILED, f"Wrong even alone: {off_by(assessment)}", assessment, sizes_wrong=sizes)


def in_batches(own: CheckResult, batch: CheckResult) -> CheckResult:
    """What `batch` found is this check's failure too, if it is NaN or a wrong shape."""
    is_broken = batch.has_failed and batch.assessment and math.isinf(batch.assessment.error)
    return batch if is_broken and not own.has_failed else own


def _is_beyond_chance(broken: list[Answer]) -> bool:
    """Beside clients, lagging statistics now and then pass a merged repeat as sure. `repeatable` weighs those."""
    return any(each.probe.kind is Kind.ALONE or not each.clients for each in broken)
