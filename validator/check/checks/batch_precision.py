"""`batch_precision`: a batch moves an answer by no more than a few times the engine's own error.

Only ONNX Runtime can show that error. Two engines round alike, so one would make the other look exact.
"""

import math
from collections.abc import Collection
from dataclasses import replace

from validator.check.arithmetic.grades import level
from validator.check.arithmetic.limits import Limit, Limits, precision_limit
from validator.check.arithmetic.outputs import OutputKey, Statistic
from validator.check.checks import batch, merged
from validator.check.checks.base import Asking, CheckResult, Results, not_run
from validator.check.checks.sizes import Sizes
from validator.check.table import Comparison, Kind, Probe, Table, rows_of
from validator.inputs.batches import POOL


def limits_of(table: Table, comparison: Comparison) -> tuple[Limits, Collection[OutputKey]]:
    """Never wider than those of `batch`. Also the keys whose limits the engine's own error set."""
    limits, calibrated, alone = dict(batch.limits_of(table)), set(), rows_of(comparison.of_kind(Kind.ALONE))
    judged = {row.sample for row in rows_of(table.of_kind(Kind.ALONE))}
    for key, scale in table.setup.scales.items() if comparison.is_onnx_runtime else ():
        rows = [
            row for row in alone if row.sample in judged and math.isfinite(row.difference.errors.get(key, math.inf))
        ]
        # Fewer samples cannot stand for the rest, and ties make a share no measure of rounding.
        if len(rows) >= POOL and key.statistic is not Statistic.SHARE:
            own = precision_limit(key, level(rows, key) or 0.0, scale, table.setup.settings)
            calibrated |= {key} if own.fault <= limits[key].fault else set()
            limits[key] = Limit(*map(min, own, limits[key]))
    return limits, calibrated


def check(table: Table, comparison: Comparison, earlier: Results) -> Asking[CheckResult]:
    blind, setup = earlier["batch"], table.setup
    if not comparison.is_onnx_runtime:
        return not_run("only ONNX Runtime can show the engine's own error")
    if not blind.assessment or (blind.has_failed and blind.safe_size in (None, setup.base)):
        return not_run("no batch size was left for it to judge")
    least = {key: precision_limit(key, 0, scale, setup.settings) for key, scale in setup.scales.items()}
    if any(each.looks_off(least) for each in table.of_kind(Kind.BATCH) if each.size <= (blind.safe_size or math.inf)):
        yield [Probe(tuple(range(POOL)), Kind.ALONE)]
    sizes = Sizes(table, table.answers, *limits_of(table, comparison))
    result = yield from sizes.search("set `limits.batch`")
    if merged.can_tell(earlier) and not (result.has_failed or earlier["merged"].has_failed):
        together = yield from merged.search(sizes)
        result = together if together.outcome.gravity > max(result.outcome.gravity, 1) else result
    return replace(result, gaps=())
