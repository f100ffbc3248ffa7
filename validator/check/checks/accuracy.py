"""`accuracy`: a sample alone gets the reference's answer, to within the network's own rounding."""

import math
from collections.abc import Sequence
from dataclasses import replace

from validator.check.arithmetic.grades import LEAST_FAILING, Assessment, Row, assess, is_fault
from validator.check.arithmetic.limits import (
    Limits,
    Rounding,
    baseline_limit,
    is_beyond_rounding,
    is_garbage,
    may_be_int8,
    reference_limit,
)
from validator.check.arithmetic.outputs import OutputKey, Statistic, noise_at
from validator.check.checks import batch
from validator.check.checks.base import Asking, CheckResult, Results, doubt, need_after, not_run, off_by
from validator.check.checks.intermittent import intermittent
from validator.check.checks.sizes import Sizes
from validator.check.table import MOST_ROUNDS, Answer, Comparison, Kind, Need, Probe, Table, rows_of
from validator.core.results import Gap, GapKind, Outcome
from validator.core.text import percent
from validator.inputs.batches import POOL

AGAINST_REFERENCE = "answers against a reference"
_HOPELESS = 100
"""An error this many times one sample's simulated rounding is not explained by another's."""
_UNMEASURED = 1e-9
"""The noise until an error above the least limit calls for a measurement."""
_ACCEPT = "If it was retrained, `record` a new baseline. If it is an INT8 engine, set `precision: int8`"


def limits_of(table: Table, comparison: Comparison) -> Limits:
    alone, rounded = (rows_of(comparison.of_kind(kind)) for kind in (Kind.ALONE, Kind.ROUNDED))
    limits, setup = {}, table.setup
    for key, scale in comparison.scales.items():
        simulated, seen = _errors(rounded, key), sorted(_errors(alone, key))
        finite = list(filter(math.isfinite, simulated))
        if comparison.is_earlier:
            noise = max([*finite, *(noise_at(each, key) for each in comparison.noise)], default=0)
            noise = noise or _UNMEASURED * (comparison.can_simulate and not simulated)
            limits[key] = baseline_limit(key, noise, scale, setup.settings, setup.are_tokens_rare)
            continue
        rounding = Rounding(max(finite, default=0), seen[1] if seen[1:] and scale.averages else math.inf)
        is_known = comparison.can_simulate and (finite or not simulated)
        limits[key] = reference_limit(key, rounding if is_known else None, scale, setup.settings, setup.are_tokens_rare)
    return limits


def check(table: Table, comparison: Comparison, earlier: Results) -> Asking[CheckResult]:
    if not comparison.samples:
        return not_run("there is no reference")
    setup, limits, first = table.setup, limits_of(table, comparison), comparison.of_kind(Kind.ALONE)
    rounds = [number for number in range(MOST_ROUNDS) if not number or _fresh(table, number) in table.asked]
    drawn = set() if setup.is_mixed else {sample for number in rounds for sample in table.round(number)}
    # Among dozens of samples, one that is merely high is to be expected.
    alone = [each for each in first if each.rows[0].sample in drawn or each.is_wrong(_without_ties(limits, each))]
    simulations = _simulations(alone, comparison, limits, need_after(earlier))
    yield simulations
    if not table.skipped.isdisjoint(simulations):
        return not_run("the cap could not wait", Gap(AGAINST_REFERENCE, "the cap could not wait", GapKind.OPEN))
    # A wrong answer counts only if it surely ran alone.
    merged = [each for each in alone if not each.is_sure and each.is_wrong(limits)]
    alone = [each for each in alone if each not in merged]
    broken = {row.sample for row in rows_of(alone) if math.inf in row.difference.errors.values()}
    repeats = [each for each in comparison.of_kind(Kind.BATCH) if each.probe.purpose in ("finite", "again")]
    again = [each for each in repeats if each.is_sure and each.size == setup.base and each.rows[0].sample in broken]
    available = min(table.available, len(comparison.samples)) if not setup.is_mixed else POOL
    assessment = assess(rows_of([*alone, *again]), limits, available)
    if assessment and assessment.grade and assessment.error > assessment.limit.fault:
        if not is_fault(assessment):
            yield [table.alone(min(broken), "finite", turn) for turn in range(LEAST_FAILING - 1) if broken]
            yield [_fresh(table, number) for number in range(1, MOST_ROUNDS)]
        elif not is_garbage(assessment.key, assessment.error, assessment.limit):
            yield [_fresh(table, 1)]
    if assessment and is_fault(assessment):
        return _wrong(assessment, table, comparison, limits)
    if not earlier["batch"].has_failed and (earlier["batch"] is batch.NOTHING_ALONE or len(merged) >= LEAST_FAILING):
        # Clients hide what it answers alone, so batches are held to the reference. A check under the cap will tell.
        result = yield from Sizes(table, comparison.answers, limits).search("set `precision`")
        if result.is_troubled:
            return replace(result, provisional=result.has_failed)
    gap = Gap(f"{len(merged)} of the samples alone", "they were wrong, but Triton merged them with clients'")
    gaps = (gap,) if merged and not earlier["batch"].has_failed else ()
    if assessment and assessment.grade:
        result = doubt("against the reference", assessment, "set `precision` or `limits`", setup)
        return replace(result, gaps=gaps, intermittent=(yield from intermittent(table, [*alone, *repeats], limits)))
    if assessment and _says_nothing(assessment, table):
        advice = "use other `samples`" if setup.settings.samples else "give real `samples`"
        why = f"Rounding alone moves its answers to these inputs by {percent(assessment.error)}; {advice}"
        return replace(not_run(why), blocks_case=True)
    if assessment or (first and not merged):
        return CheckResult(Outcome.PASSED, assessment=assessment, gaps=gaps)
    return not_run("no single row was seen to run alone", *gaps)


def _fresh(table: Table, number: int) -> Probe:
    return Probe(table.round(number), Kind.ALONE, "accuracy")


def _errors(rows: Sequence[Row], key: OutputKey) -> list[float]:
    return [row.difference.errors[key] for row in rows if key in row.difference.errors]


def _without_ties(limits: Limits, answer: Answer) -> Limits:
    errors = answer.rows[0].difference.errors
    return {
        key: limit for key, limit in limits.items() if key.statistic is Statistic.WHOLE or errors.get(key) == math.inf
    }


def _simulations(alone: Sequence[Answer], comparison: Comparison, limits: Limits, need: Need) -> list[Probe]:
    """One more, until the limits cover the errors: of the samples that are furthest off, then of the others."""
    done = rows_of(comparison.of_kind(Kind.ROUNDED))

    def excess(row: Row) -> float:
        ratios = (
            error / limits[key].suspect
            for key, error in row.difference.errors.items()
            if key.statistic is not Statistic.SHARE and error < _HOPELESS * max(_errors(done, key), default=math.inf)
        )
        return max(ratios, default=0)

    rows, simulated = sorted(rows_of(alone), key=excess, reverse=True), {row.sample for row in done}
    if not (comparison.can_simulate and rows and excess(rows[0]) > 1) or len(done) >= 2 * POOL:
        return []
    wanted = [row.sample for row in rows if row.sample not in simulated and (excess(row) > 1 or len(done) < POOL)]
    return [Probe((sample,), Kind.ROUNDED, need=need) for sample in wanted[:1]]


def _says_nothing(assessment: Assessment, table: Table) -> bool:
    """However sensitive a network is, a pass must still mean something."""
    settings = table.setup.settings
    is_declared = settings.precision == "int8" or settings.limits.reference
    return is_beyond_rounding(assessment.key, assessment.error) and not (
        is_declared or settings.output(assessment.key.output).limits.reference
    )


def _wrong(assessment: Assessment, table: Table, comparison: Comparison, limits: Limits) -> CheckResult:
    sizes = {each.size for each in comparison.of_kind(Kind.BATCH) if each.is_sure and each.is_wrong(limits)}
    hint = ("If it is an INT8 engine, set `precision: int8`",) * may_be_int8(
        assessment.key, assessment.error, assessment.limit
    )
    summary = f"Wrong even alone: against the reference, {off_by(assessment)}"
    if comparison.is_earlier:
        summary, hint = f"Changed: against its earlier answers, {off_by(assessment)}", (_ACCEPT,)
    return CheckResult(
        Outcome.FAILED, summary, assessment, details=hint, sizes_wrong=frozenset({table.setup.base, *sizes})
    )
