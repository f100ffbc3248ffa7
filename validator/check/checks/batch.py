"""`batch`: a row in a batch gets the answer that its sample gets alone."""

import statistics
from collections import defaultdict
from dataclasses import replace

from validator.check.checks.base import Asking, CheckResult, Results, not_run
from validator.check.checks.repeatable import is_unstable
from validator.check.checks.sizes import Sizes
from validator.check.table import Kind, Probe, Table, rows_of
from validator.judge.limits import Limits, batch_limit
from validator.judge.outputs import Statistic
from validator.judge.weigh import WITNESSES, Reading, level
from validator.probe.batches import covering

_NUDGES = 4
NO_YARDSTICK = not_run("Triton merged too many of our single rows with clients' requests")


def limits_of(table: Table) -> Limits:
    """They follow how far a nudge of the input moves the answer."""
    answers, setup = table.of_kind(Kind.NUDGED), table.setup
    # A merge into a wrong batch would inflate a nudge. Only a whole row's limit has a ceiling against that.
    sure = rows_of(each for each in answers if each.is_sure)
    limits = {}
    for key, grain in setup.grains.items():
        errors = [row.difference.errors.get(key, 0) for row in rows_of(answers)]
        nudge = statistics.median_low(errors) if errors and key.statistic is Statistic.WHOLE else level(sure, key)
        limits[key] = batch_limit(key, nudge, grain, setup.settings)
    return limits


def check(table: Table, earlier: Results) -> Asking[CheckResult]:
    if is_unstable(earlier["repeatable"]):
        return not_run("its answers alone are unstable")
    sizes = Sizes(table, table.answers, limits := limits_of(table))
    if len(sizes.samples) < min(WITNESSES, table.available):
        return NO_YARDSTICK
    whole = {key: limit for key, limit in limits.items() if key.statistic is not Statistic.PART}
    if any(each.looks_off(limits) and not each.is_wrong(whole) for at in sizes.counted.values() for each in at):
        yield [Probe((sample,), Kind.NUDGED) for sample in sizes.samples[:_NUDGES]]
    result = yield from sizes.search("set `limits.batch`")
    if result.has_failed and result.reading and result.safe_size == 1:
        return (yield from _with_side(result, result.reading, sizes))
    return result


def _with_side(result: CheckResult, fault: Reading, sizes: Sizes) -> Asking[CheckResult]:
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


def _batches_disagree(fault: Reading, sizes: Sizes) -> bool:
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
