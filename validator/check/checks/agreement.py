"""`agreement`: on the user's samples, or else on a baseline's probes, the engine predicts what the reference does."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from validator.check.arithmetic.agreement import Votes
from validator.check.checks.base import Asking, CheckResult, Results, need_after
from validator.check.table import Need, Prediction, Predictions, Probe, Table
from validator.core.results import Agreement, Evidence, Gap, Outcome
from validator.inputs.batches import covering

NAMED = 5
AGAIN = "agreement"
"""The purpose of a probe that asks for a prediction alone once more."""
_REPEATS_IF_UNSURE = 4


def ask(table: Table, predictions: Predictions, earlier: Results) -> Asking[None]:
    """What `check` needs of one case."""
    if not (predictions.terms and predictions.numbers):
        return
    # A single row may have been merged into a batch that rounds otherwise, so a difference must hold each time.
    alone, sure = _alone(predictions, False), {row.source for row in predictions.rows if row.is_alone and row.is_sure}
    unsure = [number for source, number in predictions.numbers.items() if alone.differs(source) and source not in sure]
    for turn in range(_REPEATS_IF_UNSURE):
        yield [table.alone(number, AGAIN, turn, need_after(earlier)) for number in unsure]
    size, numbers = _size_to_count(earlier.values()), list(predictions.numbers.values())
    for start in range(0, len(numbers), table.setup.pool) if size and not table.setup.is_mixed else ():
        batches = covering(size, numbers[start : start + table.setup.pool], at_least=1)
        yield [Probe(batch.samples, need=Need.LATER) for batch in batches]


def check(predictions: Predictions, others: Sequence[CheckResult]) -> CheckResult:
    """Once, over all cases. Beside a fault in batches, it shows the agreement in those."""
    minimum, total = predictions.minimum, len(predictions.expected)
    if not predictions.terms or (minimum is not None and not predictions.are_real):
        return _unapplied(_why_none(predictions), minimum)
    shown = _alone(predictions, only_sure=any(each.safe_size or each.sizes_in_doubt for each in others))
    if (result := _held_to(minimum, shown, total)).has_failed:
        return result
    size = _size_to_count(others)
    if in_batches := [row for row in predictions.rows if row.size == size]:
        shown = _votes(predictions, in_batches, size)
    if shown.answered < total:
        left = Gap(f"predictions on {total - shown.answered} of {total} samples", "they were not sent, or not answered")
        result = replace(result, gaps=(*result.gaps, left))
    lowest = min(shown.agreements().values(), key=lambda each: each.ratio, default=None)
    return replace(result, agreement=lowest and _named(lowest))


def _held_to(minimum: float | None, alone: Votes, total: int) -> CheckResult:
    """It fails only if no missing answer could lift it, and passes only if none could sink it."""
    if not (agreements := alone.agreements()):
        return _unapplied("no sample was answered alone with a prediction to count", minimum)
    if minimum is None:
        return CheckResult(Outcome.PASSED)
    result = CheckResult(Outcome.PASSED, allowed=1 - minimum)
    for term, agreement in agreements.items():
        covered = (alone.answered / total) ** (2 if term.ranks_samples else 1)
        if _is_below(1 - (1 - agreement.ratio) * covered, minimum):
            summary = f"Too few predictions are right: {agreement}, below the `min_agreement` of {100 * minimum:g}%"
            failure = CheckResult(Outcome.FAILED, summary, sizes_wrong=frozenset([alone.size]), allowed=1 - minimum)
            return replace(failure, agreement=_named(agreement))
        if _is_below(agreement.ratio * covered, minimum):
            result = _unapplied("too few samples were answered alone", minimum)
    return result


def evidence(predictions: Predictions, result: CheckResult) -> Evidence | None:
    """A sample whose prediction differs, and if possible one that the result names."""
    sources = (*(result.agreement.differing if result.agreement else ()), *predictions.shown)
    return next((predictions.shown[source] for source in sources if source in predictions.shown), None)


def _size_to_count(results: Iterable[CheckResult]) -> int:
    """The largest at which a cap would help; 0 if there is none."""
    return max((size for each in results if each.safe_size for size in each.sizes_wrong), default=0)


def _alone(predictions: Predictions, only_sure: bool) -> Votes:
    rows = [row for row in predictions.rows if row.is_alone and (row.is_sure or not only_sure)]
    votes, later = _votes(predictions, reversed(rows), min((row.size for row in rows), default=1)), defaultdict(list)
    for row in rows:
        later[row.source].append(row)
    for source, repeats in later.items():
        for row in repeats[1:]:
            if votes.differs(source) and not repeats[0].is_sure:
                votes.add(source, row.marks)
    return votes


def _votes(predictions: Predictions, rows: Iterable[Prediction], size: int) -> Votes:
    """The last row of each sample counts."""
    votes, order = Votes(predictions.terms or (), size), {source: at for at, source in enumerate(predictions.sources)}
    for row in sorted(rows, key=lambda row: order[row.source]):
        votes.add(row.source, row.marks)
    return votes


def _named(agreement: Agreement) -> Agreement:
    return replace(agreement, differing=agreement.differing[:NAMED])


def _is_below(share: float, minimum: float) -> bool:
    """19 of 20 is not below 0.95, whatever floating point makes of it."""
    return round(share, 12) < minimum


def _why_none(predictions: Predictions) -> str:
    if not (predictions.sources and predictions.are_real):
        return "it needs real `samples`"
    if predictions.terms is None:
        return "it needs a `reference` that answers them, or samples with recorded outputs"
    return "no output has predictions to count on these samples; set `agreement` for one, or give other samples"


def _unapplied(why: str, minimum: float | None) -> CheckResult:
    if minimum is None:
        return CheckResult(Outcome.NOT_RUN, why)
    summary = f"`min_agreement` could not be applied: {why}"
    return CheckResult(Outcome.NOT_RUN, summary, gaps=(Gap("min_agreement", why),), blocks_pass=True)
