"""The only ways in which a reference overrules a check that did not see it.

It may show that the model is random by design, that its rows affect each other by design, or that only single rows
are wrong. The middle one also has a rule for when there is no reference.
"""

import math
import statistics
from dataclasses import replace

from validator.check.arithmetic.grades import LEAST_FAILING, Assessment, Row, level
from validator.check.arithmetic.limits import is_worse_alone
from validator.check.arithmetic.outputs import Statistic
from validator.check.checks.base import Asking, CheckResult, Results, not_run, off_by
from validator.check.table import Comparison, Kind, Need, Probe, Table, rows_of
from validator.core.results import Gap, GapKind, Outcome
from validator.inputs.layout import NotABatchAxis

_SAME_ANSWER = 1e-3
_FAR_LESS = 1 / 20
_ALONE, _IN_BATCHES = ("repeatable", "accuracy"), ("batch", "batch_precision")
_MAY_BE_TOKENS = "Its rows affect each other, which is right for tokens and wrong for a batch; give it a `reference`"
_UNLESS_NO_BATCH = "If its leading dimension is not a batch, set `batch_axis: false` or give it a `reference`"
_EXPORT = "Its ONNX file does the same, so the export is at fault, and a rebuild will not help"


def apply(table: Table, comparison: Comparison, results: Results) -> Asking[Results]:
    """Raises `NotABatchAxis` if the reference shows that the leading dimension is none."""
    # Only ONNX Runtime can show a design. Another engine may have the same fault.
    if comparison.is_onnx_runtime and comparison.samples and any(results[name].is_troubled for name in _ALONE):
        again = yield from _on_reference(comparison, (min(comparison.samples),), Need.ALWAYS)
        for key in (key for key in comparison.scales if key.statistic is not Statistic.PART):
            if (level(again, key) or 0) > _SAME_ANSWER:
                why = f"Output {key.output} is random by design, in the reference too; `ignore` it"
                moot = replace(not_run(why), blocks_pass=True)
                return {name: moot for name in results if name != "finite"}
    changed = dict(results)
    for name in _IN_BATCHES:
        if (result := results[name]).is_troubled and (assessment := result.assessment) and not result.needs_merge:
            changed[name] = yield from _mind_the_axis(result, assessment, table, comparison)
            changed |= _mind_the_side(name, changed, assessment, comparison)
    return changed


def _on_reference(comparison: Comparison, samples: tuple[int, ...], need: Need) -> Asking[list[Row]]:
    yield [probe := Probe(samples, Kind.ON_REFERENCE, need=need)]
    return rows_of(answer for answer in comparison.own if answer.probe == probe)


def _mind_the_axis(
    result: CheckResult, assessment: Assessment, table: Table, comparison: Comparison
) -> Asking[CheckResult]:
    """With `max_batch_size: 0`, the leading dimension may hold tokens, which rightly affect each other."""
    setup, layout = table.setup, table.setup.layout
    samples = tuple(row % setup.pool for row in range(assessment.row.size))
    rows: list[Row] = []
    if comparison.is_onnx_runtime:
        rows = yield from _on_reference(comparison, samples, Need.LATER if layout.declared else Need.ALWAYS)
    is_surely_batch = (
        layout.declared or _ignores_inputs(assessment, table) or (layout.lists_entries and setup.lists_vary)
    )
    if rows:
        moved = max(row.difference.errors.get(assessment.key, 0) for row in rows)
        if moved >= max(_SAME_ANSWER, _FAR_LESS * assessment.error) and not is_surely_batch:
            raise NotABatchAxis("the reference's rows depend on each other")
        if moved > assessment.limit.fault:
            return replace(result, details=(*result.details, _EXPORT), blames_export=True)
    if rows or is_surely_batch:
        return result
    if layout.smallest < layout.largest and not (yield from _is_unlike_tokens(assessment, table)):
        gap = Gap("all batch sizes", "its rows may be tokens", GapKind.BATCHES)
        return replace(not_run(_MAY_BE_TOKENS, gap), blocks_case=not comparison.samples)
    result = replace(result, details=(*result.details, _UNLESS_NO_BATCH))
    # A fixed leading dimension could as well be channels, and a lone variable one is more often time.
    if result.has_failed and (layout.smallest > 1 or not any(spec.shape for spec in layout.inputs)):
        summary = f"In doubt in batches of {assessment.row.size}: {off_by(assessment)}"
        return CheckResult(Outcome.DOUBTFUL, summary, assessment, details=result.details)
    return result


def _ignores_inputs(assessment: Assessment, table: Table) -> bool:
    """Samples that differ alone get the very same wrong answer in a batch, such as an empty one."""
    key, samples = assessment.key, dict[int, set[int]]()
    alone = {row.sample: row.digests.get(key.output) for row in rows_of(table.of_kind(Kind.ALONE))}
    for row in rows_of(table.of_kind(Kind.BATCH)):
        if key.output in row.digests and row.difference.errors.get(key, 0) > assessment.limit.fault:
            samples.setdefault(row.digests[key.output], set()).add(row.sample)
    return any(len({alone.get(sample) for sample in alike}) >= LEAST_FAILING for alike in samples.values())


def _is_unlike_tokens(assessment: Assessment, table: Table) -> Asking[bool]:
    key, size, answers = assessment.key, assessment.row.size, table.of_kind(Kind.BATCH)
    smaller = level(rows_of(each for each in answers if table.setup.base < each.size < size), key)
    if any(each.is_reshaped for each in answers):  # As a table of scores for all pairs of rows is.
        return False
    # Tokens affect each other from the second on.
    starts_late = smaller is not None and smaller < _FAR_LESS * assessment.error
    if starts_late or table.setup.has_pictures or math.isinf(assessment.error):
        return True
    # A token's answer would follow its place or its neighbours, so the last row would differ in a longer batch.
    pool, longer = table.round(0), min(size + 2, table.setup.largest)
    for turn in range(LEAST_FAILING if longer > size else 0):
        last, *others = (pool[(turn + row) % len(pool)] for row in range(longer))
        yield (probes := [Probe((*others[: length - 1], last), purpose="company") for length in (size, longer)])
        variants = [each.rows[-1].variant for each in answers if each.probe in probes]
        if not (len(variants) == len(probes) and variants[0] and variants[0] == variants[1]):
            return False
    return longer > size


def _mind_the_side(name: str, results: Results, assessment: Assessment, comparison: Comparison) -> Results:
    """The reference says which of a single row and a batch is nearer to the truth."""
    key, size = assessment.key, assessment.row.size
    batches = (each for each in comparison.of_kind(Kind.BATCH) if each.size == size and each.as_sent.value)
    alone, batched = (
        [row.difference.errors[key] for row in rows_of(answers) if key in row.difference.errors]
        for answers in (comparison.of_kind(Kind.ALONE), batches)
    )
    if not (alone and batched and results[name].is_troubled and comparison.knows_side):
        return {}
    own = statistics.median(alone)
    if not is_worse_alone(own, statistics.median(batched)):
        return {name: replace(results[name], unproven=False)}
    has_failed = results[name].has_failed
    words = f"alone: against the reference, {off_by(replace(assessment, error=own))}, and far less in a batch"
    accuracy = CheckResult(
        results[name].outcome,
        f"Wrong {words}" if has_failed else f"In doubt {words}",
        replace(assessment, error=own, row=rows_of(comparison.of_kind(Kind.ALONE))[0]),
        details=("A cap would make it worse, so rebuild the engine",),
        sizes_wrong=frozenset([1] * has_failed),
    )
    worst = max(accuracy, results["accuracy"], key=lambda each: each.outcome.gravity)
    return {name: not_run("the reference shows that single rows are the wrong side"), "accuracy": worst}
