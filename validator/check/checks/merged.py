"""`merged`: a request gets the same answer when Triton's batcher joins it to others."""

from dataclasses import replace

from validator.check.arithmetic.grades import Assessment, assess_unconfirmed, is_fault
from validator.check.checks import batch
from validator.check.checks.base import Asking, CheckResult, Results, doubt, not_run, off_by
from validator.check.checks.intermittent import intermittent
from validator.check.checks.sizes import Sizes
from validator.check.table import Cause, Kind, Need, Probe, Table, rows_of
from validator.core.results import MERGED_REQUESTS, Gap, GapKind, Outcome
from validator.inputs.batches import MOST_INSTANCES, POOL, rotations, shuffles
from validator.runners.base import AsSent

_MOST_TRIES = 32
_MOST_ROUNDS = 8
_ROUNDS_IF_RIGHT = 6


def check(table: Table, earlier: Results) -> Asking[CheckResult]:
    if not can_tell(earlier):
        return not_run("an earlier check left nothing to compare with")
    sizes = Sizes(table, table.answers, batch.limits_of(table))
    yield [replace(probe, need=Need.SPARE) for probe in batch.nudges_for(sizes.merged, table)]
    return (yield from search(sizes))


def can_tell(earlier: Results) -> bool:
    """Requests that are sent together make batches, and overlap, so both must be right first."""
    has_failed = earlier["batch"].has_failed or earlier["repeatable"].has_failed
    return not has_failed and earlier["batch"] is not batch.NOTHING_ALONE


def search(sizes: Sizes) -> Asking[CheckResult]:
    """It follows a sweep that found no fault, so what goes wrong now is down to the merging."""
    table, setup = sizes.table, sizes.table.setup
    with_clients = [each for each in sizes.merged if each.probe.kind is not Kind.TOGETHER]
    together = [each for each in sizes.merged if each.probe.kind is Kind.TOGETHER and not each.probe.purpose]
    wrong = [each.size for each in sizes.wrong_when_merged if each in with_clients and each.probe.purpose != "merge"]
    if wrong and (fault := (yield from _confirm(sizes, Kind.BARE, min(wrong)))):
        return _failure(fault, sizes)
    clients_did_it = sum(each.as_sent is AsSent.MERGED for each in with_clients) >= POOL and not setup.is_mixed
    # A merge into a size that fails would fail for any client in it too.
    if setup.merge_size and (wrong or not clients_did_it) and not table.refused(Cause.PROFILE, Cause.ERROR):
        # Triton deals executions to its instances in turn, so it takes a merge for each.
        for turn, rows in enumerate(shuffles(setup.merge_size, table.round(0), min(setup.instances, MOST_INSTANCES))):
            yield [probe := Probe(rows.samples, Kind.TOGETHER, "", turn, patience=_MOST_TRIES)]
            if not any(each.probe.turn == probe.turn and each.as_sent is AsSent.MERGED for each in together):
                break
        # Perhaps only two rows were merged, too few for a vote on labels. But ties would show in the sweep too.
        has_ties = any(sizes.look_off(answers) for answers in sizes.counted.values())
        is_odd = sizes.look_off([each for each in together if not each.clients]) and not has_ties
        is_wrong = any(each in sizes.wrong_when_merged for each in together)
        if (is_odd or is_wrong) and (fault := (yield from _confirm(sizes, Kind.TOGETHER, setup.merge_size))):
            return _failure(fault, sizes)
    assessment = assess_unconfirmed(rows_of(sizes.merged), sizes.limits, table.available)
    has_clients = any(each.clients for each in sizes.merged)
    # Clients may have made a size that rounds worse than any of ours.
    if assessment and assessment.grade and (assessment.error > assessment.limit.fault or not has_clients):
        result = doubt("among other requests", assessment, "set `limits.batch`", setup)
        details = ("To settle it, run `canary`, which has no clients",) if has_clients else result.details
        struck = yield from intermittent(table, sizes.merged, sizes.limits)
        return replace(result, details=details, intermittent=struck)
    if crash := table.crash_when_together:
        return replace(not_run(f"Requests that were sent together failed: {crash}"), blocks_pass=True, errored=True)
    if clients_did_it or any(each.as_sent is AsSent.MERGED for each in together):
        return CheckResult(Outcome.PASSED, assessment=assessment)
    if not setup.merge_size:
        return not_run("no batcher merges its requests")
    why = "Triton was not seen to merge ours"
    return not_run(why, Gap(MERGED_REQUESTS, why, GapKind.MERGES))


def _confirm(sizes: Sizes, kind: Kind, size: int) -> Asking[Assessment | None]:
    """On fresh samples."""
    answers = [each for each in sizes.merged if (each.probe.kind, each.probe.purpose) == (kind, "merge")]
    answers = [each for each in answers if not each.may_be_padded]
    if is_fault(assessment := sizes.assess(answers)):
        return assessment
    samples = yield from sizes.fresh(1)
    rounds = _MOST_ROUNDS if assessment and assessment.grade else _ROUNDS_IF_RIGHT
    batches = rotations(size, samples) * rounds if kind is Kind.BARE else shuffles(size, samples, POOL * rounds)
    yield [Probe(each.samples, kind, "merge", turn) for turn, each in enumerate(batches)]
    return None


def _failure(fault: Assessment, sizes: Sizes) -> CheckResult:
    base = sizes.table.setup.base
    return CheckResult(
        Outcome.FAILED,
        f"Wrong when Triton merges requests: {off_by(fault)}",
        fault,
        base,
        details=(f"No request showed it by itself, so only a cap of {base}, which ends merging, is known to be safe",),
        sizes_wrong=frozenset([max(fault.row.size, base + 1)]),
        # The cause may be the load itself, which a check under the cap will show.
        provisional=any(each.clients for each in sizes.merged),
        needs_merge=True,
    )
