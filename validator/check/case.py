"""Take one case from its first pool to the results of the checks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from validator.check.arithmetic.grades import assess, level
from validator.check.arithmetic.limits import Limits
from validator.check.arithmetic.outputs import Statistic
from validator.check.arithmetic.terms import choose_terms
from validator.check.checks import accuracy, batch_precision
from validator.check.checks.base import CheckResult, Results
from validator.check.evaluate import evaluate
from validator.check.measure import Measure
from validator.check.opening import Case, Opened, over_limit
from validator.check.pool import Pool
from validator.check.prober import NOT_RUN_YET
from validator.check.run import ALWAYS_MERGED, Run
from validator.check.setup import Rules, rules_of, setup_of
from validator.check.table import Cause, Comparison, Kind, Predictions, Setup, rows_of
from validator.core.results import Covered, Evidence, Gap, GapKind, Measurement, Outcome

_NEGATIVES = CheckResult(
    Outcome.DOUBTFUL,
    "In doubt: some inputs with negative values gave NaN",
    details=("If it gets none, set the input's `range`",),
)


@dataclass(frozen=True)
class CaseReport:
    label: str
    setup: Setup
    rules: Rules
    results: Results
    covered: Covered
    sizes_confirmed: frozenset[int]
    sizes_outside_profiles: frozenset[int]
    all_ran_alone: bool
    gaps: tuple[Gap, ...]
    measurements: tuple[Measurement, ...]
    worst_against_reference: float | None
    evidence: Evidence | None

    @property
    def worst(self) -> CheckResult:
        return max(self.results.values(), key=lambda each: each.rank)

    @property
    def cap(self) -> int | None:
        return min((each.safe_size for each in self.results.values() if each.safe_size), default=None)

    @property
    def is_right_alone(self) -> bool:
        """Against the reference or, with none, against itself."""
        name = "repeatable" if self.worst_against_reference is None else "accuracy"
        return self.ran_alone and (self.results[name].outcome is not Outcome.NOT_RUN or self.all_ran_alone)

    @property
    def ran_alone(self) -> bool:
        return self.setup.base in self.sizes_confirmed


def check_case(
    case: Case, label: str, opened: Opened, like: Rules | None, predictions: Predictions, all_sizes: bool
) -> CaseReport:
    """A case of mixed shapes is read by the rules of one that it is `like`."""
    pool = opened.pool
    rules = like if like and case.is_mixed else rules_of(pool)
    _choose_terms(predictions, pool, case.is_mixed)
    run = Run(pool, Measure(pool, *rules), setup_of(case, opened, rules.alone, all_sizes), predictions)
    table = run.table
    run.start(_limits(run)[0])
    while isinstance(step := evaluate(table, run.comparison, predictions), Sequence):
        run.send_all(step, *_limits(run))
    results = dict(step)
    if opened.dislikes_negatives and not results["finite"].is_troubled:
        results["finite"] = _NEGATIVES
    predictions.expected.difference_update(pool.not_finite)
    sent = [each for each in table.answers if each.probe.kind in (Kind.ALONE, Kind.BATCH)]
    inputs = "samples" if case.choice.samples else ", ".join(filter(None, ["generated", case.variation]))
    return CaseReport(
        label,
        table.setup,
        rules,
        results,
        covered=Covered(opened.shapes, inputs, tuple(sorted({each.size for each in sent if each.as_sent.value}))),
        sizes_confirmed=frozenset(each.size for each in sent if each.is_sure),
        sizes_outside_profiles=frozenset(table.refused(Cause.PROFILE)),
        all_ran_alone=all(each.is_sure for each in sent if each.probe.kind is Kind.ALONE),
        gaps=tuple(_gaps(run)),
        measurements=tuple(_measurements(run, label)),
        worst_against_reference=_worst_against(run.comparison),
        evidence=_evidence(run, results),
    )


def _limits(run: Run) -> tuple[Limits, Limits]:
    """The tightest that any check has, against a sample alone and against the reference."""
    return batch_precision.limits_of(run.table, run.comparison)[0], accuracy.limits_of(run.table, run.comparison)


def _choose_terms(predictions: Predictions, pool: Pool, is_mixed: bool) -> None:
    """The first of the user's samples that have a right answer show what a prediction is."""
    references = [entry.reference for entry in pool.entries if entry.reference and entry.sample.source]
    if predictions.terms is None and references:
        alike = [each for each in references if each.keys() == references[0].keys()]
        predictions.terms = choose_terms(alike[:1] if is_mixed else alike, pool.settings)


def _worst_against(comparison: Comparison) -> float | None:
    rows = rows_of(
        [*comparison.of_kind(Kind.ALONE), *(each for each in comparison.of_kind(Kind.BATCH) if each.is_sure)]
    )
    levels = (level(rows, key) for key in comparison.scales if key.statistic is not Statistic.PART)
    return max((each for each in levels if each is not None), default=None)


def _evidence(run: Run, results: Results) -> Evidence | None:
    name, worst = max(results.items(), key=lambda each: each[1].rank)
    if not (worst.is_troubled and worst.assessment):
        return None
    is_alone = name == "accuracy" or (name == "finite" and not worst.safe_size)
    return run.exhibits.showing(worst.assessment, is_alone and not worst.provisional)


def _gaps(run: Run) -> Iterator[Gap]:
    pool, table, base = run.pool, run.table, run.table.setup.base
    if not any(each.is_sure and each.size == base for each in table.answers):
        yield Gap(f"batches of {base}", ALWAYS_MERGED, GapKind.BATCHES)
    if pool.largest < pool.prober.limit(pool.layout):
        why = NOT_RUN_YET if pool.prober.options.only_sizes else "they are outside the config's `trt_profile_*_shapes`"
        if pool.largest < pool.layout.largest:
            why = f"they are {over_limit(pool.prober.max_bytes)}"
        yield Gap(f"batches above {pool.largest}", why, GapKind.BATCHES)
    elif base < pool.largest and not pool.layout.declared and not table.refused(Cause.PROFILE):
        yield Gap(f"batches above {pool.largest}", "its max_batch_size is 0, so its limit is unknown")
    if pool.refusals:
        yield Gap(f"{len(pool.refusals)} of the samples", pool.refusals[0])
    if own := [source for source in pool.not_finite if source]:
        yield Gap(f"{len(own)} of the samples", f"the reference gives NaN for them too, as for {own[0]}")


def _measurements(run: Run, label: str) -> Iterator[Measurement]:
    """Each request, through the output and statistic that came nearest to its limit."""
    alone, (against_alone, against_reference) = run.comparison.of_kind(Kind.ALONE), _limits(run)
    batches = [each for each in run.table.of_kind(Kind.BATCH) if each.as_sent.value]
    for answers, limits in ((alone, against_reference), (batches, against_alone)):
        for answer in (each for each in answers if each.is_sure or not each.is_wrong(limits)):
            if assessment := assess(answer.rows, limits, run.table.available):
                kind = "alone" if answers is alone else "twin" if len(set(answer.probe.samples)) == 1 else "mixed"
                errors = tuple(row.difference.errors.get(assessment.key, 0.0) for row in answer.rows)
                yield Measurement(answer.size, kind, label, assessment.key.output, errors, assessment.limit.fault)
