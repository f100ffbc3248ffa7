"""`batch`: a row in a batch gets the answer that its sample gets alone."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from validator.check.arithmetic.grades import LEAST_FAILING, Assessment, level
from validator.check.arithmetic.limits import Limit, Limits, batch_limit
from validator.check.arithmetic.outputs import OutputKey, Statistic
from validator.check.checks import repeatable
from validator.check.checks.base import Asking, CheckResult, Results, not_run
from validator.check.checks.sizes import Sizes
from validator.check.table import Answer, Kind, Probe, Table, rows_of
from validator.inputs.batches import covering

_NUDGES = 4
NOTHING_ALONE = not_run("Triton merged too many of our single rows with clients' requests")


def limits_of(table: Table) -> Limits:
    """They follow how far a nudge of the input moves the answer."""
    answers, setup, limits = table.of_kind(Kind.NUDGED), table.setup, {}
    for key, scale in setup.scales.items():
        suspect, fault = batch_limit(key, _nudge(answers, key), scale, setup.settings)
        # One that was merged into a wrong batch is inflated. It may withhold a cap, up to a ceiling, but give no pass.
        if answers and key.statistic is Statistic.WHOLE:
            usual = statistics.median_low(row.difference.errors.get(key, 0) for row in rows_of(answers))
            fault = batch_limit(key, max(usual, _nudge(answers, key)), scale, setup.settings).fault
        limits[key] = Limit(suspect, fault)
    return limits


def _nudge(answers: Sequence[Answer], key: OutputKey) -> float:
    """Beside clients the largest is left out, as lagging statistics now and then pass a merged probe as sure."""
    sure = sorted((each for each in answers if each.is_sure), key=lambda each: level(each.rows, key) or 0.0)
    return level(rows_of(sure[:-1] if any(each.clients for each in sure) else sure), key) or 0.0


def nudges_for(answers: Iterable[Answer], table: Table) -> list[Probe]:
    """Of the samples whose answers may or may not be rounding. The first gets several, in case it is the only one."""
    limits = repeatable.limits_of(table)
    whole = {key: limit for key, limit in limits.items() if key.statistic is not Statistic.PART}
    rows = rows_of(each for each in answers if each.looks_off(limits) and not each.is_wrong(whole))
    off = (
        row.sample for row in rows if any(error > limits[key].suspect for key, error in row.difference.errors.items())
    )
    samples = [*dict.fromkeys(off)][:_NUDGES]
    again = [Probe((sample,), Kind.NUDGED, turn=turn) for sample in samples[:1] for turn in range(1, _NUDGES)]
    return [Probe((sample,), Kind.NUDGED) for sample in samples] + again


def check(table: Table, earlier: Results) -> Asking[CheckResult]:
    if repeatable.is_unstable(earlier["repeatable"]):
        return not_run("its answers alone are unstable")
    sizes = Sizes(table, table.answers, limits_of(table))
    if len(sizes.samples) < min(LEAST_FAILING, table.available):
        return NOTHING_ALONE
    yield nudges_for((each for at in sizes.counted.values() for each in at), table)
    result = yield from sizes.search("set `limits.batch`")
    if result.has_failed and result.assessment and result.safe_size == 1:
        return (yield from _with_side(result, result.assessment, sizes))
    return result


def _with_side(result: CheckResult, fault: Assessment, sizes: Sizes) -> Asking[CheckResult]:
    """A difference does not say which side is wrong. One is if it contradicts itself, or ignores its inputs."""
    table, key, limit = sizes.table, fault.key, fault.limit.fault
    if _batches_disagree(fault, sizes):
        return result
    # The samples that failed at the smallest size, in other rows of a batch that no client can join.
    failed = rows_of([*sizes.at(fault.row.size)[:1], *sizes.wrong_when_merged])
    (batch, *_) = covering(table.setup.largest, [*dict.fromkeys(row.sample for row in failed)][::-1], at_least=1)
    yield [Probe(batch.samples, purpose="side")]
    rows = [row for at in sizes.counted.values() for row in rows_of(at) if key in row.difference.errors]
    struck = [row for row in rows if row.difference.errors[key] > limit]
    samples = {row.sample for row in struck}
    alone = {row.digests[key.output] for row in rows_of(table.of_kind(Kind.ALONE)) if row.sample in samples}
    batches_ignore_inputs = len({row.digests.get(key.output) for row in struck}) == 1
    if len(samples) > 1 and batches_ignore_inputs and len(alone) > 1:
        return result
    # Labels and lists may rightly be empty for every probe.
    is_floats = key.statistic is not Statistic.SHARE or key.output in table.setup.floats
    is_most = len(samples) > max(1, len({row.sample for row in rows}) / 2)
    if len(alone) == 1 and is_most and is_floats and not batches_ignore_inputs:
        summary = f"Wrong alone: output {key.output} is the same for every sample, and in a batch it is not"
        return CheckResult(result.outcome, summary, fault, sizes_wrong=frozenset([1]))
    return replace(result, unproven=True)


def _batches_disagree(fault: Assessment, sizes: Sizes) -> bool:
    """Or give NaN. A merged probe may have run alone after all, but of three answers, two came from batches."""
    key, limit, errors, novel = fault.key, fault.limit.fault, defaultdict(list), defaultdict(set)
    rows = [row for at in sizes.counted.values() for row in rows_of(at) if key in row.difference.errors]
    for row in rows:
        errors[row.sample].append(row.difference.errors[key])
    for row in (*rows, *rows_of(sizes.wrong_when_merged)):
        if row.novelty.get(key, 0) > limit:
            novel[row.sample].add(row.variant)
    errors_differ = any(not max(each) - min(each) <= limit * max(1, min(each)) for each in errors.values())
    return errors_differ or any(len(variants) > 1 for variants in novel.values())
