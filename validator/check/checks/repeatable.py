"""`repeatable`: the same request gets the same answer, also while others overlap it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from validator.check.arithmetic.grades import Assessment, Grade, assess, assess_unconfirmed, is_fault
from validator.check.arithmetic.limits import Limits, repeat_limit
from validator.check.arithmetic.outputs import Statistic
from validator.check.checks.base import Asking, CheckResult, Results, doubt, not_run, off_by
from validator.check.checks.intermittent import intermittent
from validator.check.table import MOST_ROUNDS, Answer, Kind, Need, Probe, Setup, Table, rows_of
from validator.core.results import Gap, GapKind, Outcome
from validator.inputs.batches import MOST_INSTANCES, POOL, rotations

_ANSWERS_OF_AN_INSTANCE = 2
"""One from its general kernels, and one from those that replace them."""
_LEAST_SHARE = 1 / 4
"""Of the requests, where chance or a rare fault in batches could also spoil a few."""
_OVERLAP_ROUNDS = 6


def limits_of(table: Table) -> Limits:
    return {key: repeat_limit(key, scale, table.setup.settings) for key, scale in table.setup.scales.items()}


def check(table: Table, earlier: Results) -> Asking[CheckResult]:
    limits = limits_of(table)
    results = [(yield from _one_at_a_time(table, limits))]
    for size in table.setup.overlaps:
        if not results[-1].has_failed:
            results.append((yield from _overlapping(table, limits, size)))
    worst = max(results, key=lambda each: each.outcome.gravity)
    return worst if worst.has_failed else replace(worst, gaps=tuple(gap for each in results for gap in each.gaps))


def is_unstable(result: CheckResult) -> bool:
    """Even one at a time, so that no answer alone can be compared with a batch."""
    return result.has_failed and bool(result.sizes_wrong)


def _one_at_a_time(table: Table, limits: Limits) -> Asking[CheckResult]:
    setup, first, instances = table.setup, table.of_kind(Kind.ALONE), min(table.setup.instances, MOST_INSTANCES)
    samples = [each.rows[0].sample for each in first if each.rows[0].sample < setup.pool]
    # Triton deals requests to idle instances in turn, and a stale reply shows when a request follows another.
    yield [
        table.alone(sample, "repeat", turn, Need.SPARE if turn or sample != samples[0] else Need.ALWAYS)
        for sample in samples[:2]
        for turn in range(max(2, instances))
    ]
    if not setup.is_obvious and any(each.size > setup.base for each in table.answers):  # It may come in bursts.
        yield [table.alone(sample, "after batches", need=Need.SPARE) for sample in samples[2:]]
    ran_alone = {each.rows[0].sample for each in first if each.is_sure and not each.looks_off(limits)}
    repeats = [
        replace(each, rows=each.rows[:1])
        for each in table.of_kind(Kind.BATCH)
        if table.is_alone(each) and each.as_sent.value
        if (each.is_sure and each.rows[0].sample in ran_alone) or not each.looks_off(limits)
    ]
    if not (assessment := assess(rows_of(repeats), limits, table.available)):
        return not_run("no repeat of a request was seen to run alone")
    if not assessment.grade:
        return CheckResult(Outcome.PASSED, assessment=assessment)
    few = _ANSWERS_OF_AN_INSTANCE * instances
    changing = _samples_that_keep_changing(few, repeats, limits, table.setup)
    if changing >= min(2, table.available) or _is_confirmed(assessment, repeats, limits):
        return _unstable(assessment, table)
    for number in range(MOST_ROUNDS if assessment.error > assessment.limit.fault else 1):
        yield [table.alone(sample, "repeat", turn) for sample in table.round(number) for turn in range(2)]
    turns = range((few + POOL) * (MOST_ROUNDS if changing else 1))  # A rare slip takes long to hit a second sample.
    yield [table.alone(sample, "again and again", turn, Need.SPARE) for turn in turns for sample in samples]
    result = doubt("when a request is sent again", assessment, "set `limits.batch`", setup)
    return replace(result, intermittent=(yield from intermittent(table, repeats, limits)))


def _is_confirmed(assessment: Assessment, repeats: Sequence[Answer], limits: Limits) -> bool:
    """Beside clients, lagging statistics now and then pass a merged probe as sure."""
    wrong = sum(each.is_wrong(limits) for each in repeats)
    return is_fault(assessment) and (wrong >= _LEAST_SHARE * len(repeats) or not any(each.clients for each in repeats))


def _samples_that_keep_changing(few: int, repeats: Sequence[Answer], limits: Limits, setup: Setup) -> int:
    """They have had more than a few answers, or the first has come back. Only whole rows count: a tie moves a part."""
    whole = {key: limit for key, limit in limits.items() if key.statistic is Statistic.WHOLE}
    # A swap of kernels is never undone, so only another instance or a merge explains a return.
    may_return = setup.instances > 1 or any(each.clients for each in repeats)
    variants, returned = defaultdict(set), set()
    for answer, row in zip(repeats, rows_of(repeats), strict=True):
        if answer.looks_off(whole):
            variants[row.sample].add(row.variant)
        elif row.sample in variants and not may_return and not any(row.difference.errors.values()):
            returned.add(row.sample)
    returned &= set(range(setup.pool))  # A later sample's first answer may have been let go, and asked for anew.
    return sum(sample in returned or len(seen - {0}) >= few for sample, seen in variants.items())


def _unstable(assessment: Assessment, table: Table) -> CheckResult:
    summary = f"Unstable: when the same request is sent again, {off_by(assessment)}"
    assessment = replace(assessment, grade=Grade.FAULT)
    return CheckResult(Outcome.FAILED, summary, assessment, sizes_wrong=frozenset([table.setup.base]))


def _overlapping(table: Table, limits: Limits, size: int) -> Asking[CheckResult]:
    """Only at a size that is right one request at a time, so that nothing but the overlap can be to blame."""
    is_batch_fault = table.setup.is_obvious or any(each.is_wrong(limits) for each in table.of_kind(Kind.BATCH))
    if any(each.looks_off(limits) for each in table.of_kind(Kind.BATCH) if each.size == size and each.is_sure):
        return not_run("it is off one request at a time")
    batches = [batch.samples for batch in rotations(size, table.round(0))]
    if size > 1:
        yield [Probe(batches[0], purpose="before overlap")]
    probes = [Probe(batches[turn % len(batches)], Kind.OVERLAPPING, "", turn) for turn in range(_OVERLAP_ROUNDS)]
    yield [replace(probe, need=Need.LATER if is_batch_fault else Need.SPARE) for probe in probes[:2]]
    answers = [each for each in table.of_kind(Kind.OVERLAPPING) if each.size == size and each.is_sure]
    if not (assessment := assess(rows_of(answers), limits, table.available)):
        what = f"overlapping requests of size {size}"
        if is_batch_fault:
            return not_run("", Gap(what, "a check under a cap can try them", GapKind.OPEN))
        return not_run("", Gap(what, "ours could not be sent at once and unmerged"))
    if assessment.grade:
        yield [*probes, *(Probe(batch, Kind.BATCH, "after overlap", turn) for turn in range(2) for batch in batches)]
        if is_fault(assessment) and sum(each.is_wrong(limits) for each in answers) >= _LEAST_SHARE * len(answers):
            summary = f"Wrong while requests overlap on its {table.setup.instances} instances: {off_by(assessment)}"
            return CheckResult(
                Outcome.FAILED, summary, assessment, details=("One instance may be right: try `count: 1`",)
            )
        assessment = assess_unconfirmed(rows_of(answers), limits, table.available) or assessment
    if assessment.grade:
        return doubt("while requests overlap", assessment, "set `limits.batch`", table.setup)
    return CheckResult(Outcome.PASSED, assessment=assessment)
