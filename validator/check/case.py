"""Take one case from its first pool, which says how to probe and compare, to the results of the checks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from validator.check.arithmetic.agreement import choose_terms
from validator.check.arithmetic.grades import assess, level
from validator.check.arithmetic.limits import Limits
from validator.check.arithmetic.outputs import (
    Items,
    Rule,
    Statistic,
    Values,
    against_usual,
    compare,
    scales_of,
    tensors_of,
)
from validator.check.arithmetic.recognise import choose_rules
from validator.check.checks import accuracy, batch_precision
from validator.check.checks.base import CheckResult, Results
from validator.check.evaluate import evaluate
from validator.check.measure import Measure
from validator.check.opening import Case, Opened, over_limit
from validator.check.pool import Pool
from validator.check.prober import NOT_RUN_YET
from validator.check.run import ALWAYS_MERGED, Run
from validator.check.table import Cause, Comparison, Kind, Predictions, Probe, Setup, rows_of
from validator.core.errors import SampleError
from validator.core.results import Covered, Evidence, Gap, GapKind, Measurement, Outcome
from validator.core.settings import ModelSettings
from validator.core.settings.schema import OutputSettings
from validator.core.tensors import is_float
from validator.inputs.batches import EVERY_SIZE_UP_TO, plan_sweep, swept_sizes
from validator.inputs.padding import lengths_of
from validator.inputs.source import has_vocabulary, image_axes

_LEAST_VARIATION = 1e-3
"""Samples whose answers are closer than TF32's rounding could be swapped without a trace."""
_NEGATIVES = CheckResult(
    Outcome.DOUBTFUL,
    "In doubt: some inputs with negative values gave NaN",
    details=("If it gets none, set the input's `range`",),
)


class Rules(NamedTuple):
    """How each output is compared."""

    alone: Sequence[Rule]
    """With the sample's answer alone. The reference only says where infinity is right."""
    reference: Sequence[Rule]


def rules_of(pool: Pool) -> Rules:
    entries, settings = pool.entries, _settings_for(pool)
    alone, references = [each.outputs for each in entries], [each.reference for each in entries]
    lengths = [lengths_of(each.sample.inputs) for each in entries]
    trusted = [at for at, each in enumerate(entries) if each.is_comparable] or range(len(entries))
    blind = choose_rules([alone[at] for at in trusted], [{}] * len(trusted), settings, [lengths[at] for at in trusted])
    if not blind:
        raise SampleError("There was nothing to compare: every output is ignored")
    floats = ((name, values) for each in references for name, values in each.items() if is_float(values.dtype))
    infinite = {name for name, values in floats if (values == np.inf).any()}
    blind = tuple(
        replace(rule, may_be_infinite=True) if isinstance(rule, Values) and rule.name in infinite else rule
        for rule in blind
    )
    informed = choose_rules(alone, references, settings, lengths) if any(references) else blind
    return Rules(blind, against_usual(informed, pool.reference.signals) if pool.is_from_baseline else informed)


def _settings_for(pool: Pool) -> ModelSettings:
    """Where a reply lists the entries of all its rows, they may come in any order."""
    if not pool.layout.lists_entries:
        return pool.settings
    listed = {name for each in pool.entries for name, values in each.outputs.items() if len(values) != 1}
    unordered = dict.fromkeys(listed, OutputSettings(unordered=True))
    return pool.settings.model_copy(update={"outputs": {**unordered, **pool.settings.outputs}})


def setup_of(case: Case, opened: Opened, rules: Sequence[Rule], all_sizes: bool) -> Setup:
    pool, prober, options = opened.pool, opened.pool.prober, opened.pool.prober.options
    layout, first, base = pool.layout, pool.entries[0], pool.layout.smallest
    largest = base if case.is_mixed else pool.largest_request
    # The sweep sends every size that these rows can merge into.
    merge_size = min(pool.largest, max(EVERY_SIZE_UP_TO, 2 * base))
    can_merge = prober.has_batcher and merge_size >= 2 * base and not (case.is_mixed and case.choice.samples)
    can_overlap = options.instances > 1 and not case.is_mixed
    listed = {name for rule in rules if isinstance(rule, Items) for name in tensors_of(rule)}
    return Setup(
        layout,
        pool.settings,
        scales_of(rules),
        pool=len(pool.entries),
        largest=largest,
        sweep=_sweep(case, opened, largest, all_sizes),
        is_thorough=not case.is_unlikely,
        required=[size for size in options.also_sizes if base <= size <= largest],
        instances=options.instances,
        merge_size=merge_size if can_merge and not case.is_unlikely else 0,
        overlaps=prober.overlap_sizes(layout, largest) if can_overlap and not case.is_unlikely else (),
        is_obvious=opened.is_obvious,
        real_samples=len(case.choice.samples),
        is_mixed=case.is_mixed,
        are_tokens_rare=has_vocabulary(layout.inputs) and not (case.any_token or case.choice.samples),
        has_pictures=any(image_axes(values.shape) for values in first.sample.inputs.values()),
        floats={name for name, values in first.outputs.items() if is_float(values.dtype)} - listed,
        lists_vary=any(len({each.outputs[name].shape for each in pool.entries}) > 1 for name in first.outputs),
        outputs_vary=_outputs_vary(pool, rules),
    )


def _sweep(case: Case, opened: Opened, largest: int, all_sizes: bool) -> list[Probe]:
    pool, options, base = opened.pool, opened.pool.prober.options, opened.pool.layout.smallest
    if all_sizes or options.only_sizes:  # Those that may not be sent cost nothing, and become a gap.
        wanted: Sequence[int] = range(base, largest + 1)
    else:
        wanted = [base + 1, largest] if case.is_unlikely else [*swept_sizes(base, largest), *options.extra_sizes]
    sizes, rng = [size for size in wanted if max(base, 2) <= size <= largest], np.random.default_rng(opened.seed)
    passes = (plan_sweep(sizes, base, len(pool.entries), options.instances, rng) for _ in range(options.passes))
    batches = (batch for each in passes for batch in each)
    return [Probe(batch.samples, Kind.BATCH, "sweep", turn) for turn, batch in enumerate(batches)]


def _outputs_vary(pool: Pool, rules: Sequence[Rule]) -> bool:
    first, *others = (entry.outputs for entry in pool.entries)
    lists = [rule for rule in rules if isinstance(rule, Items)]
    if lists and all(len(compare(lists, outputs, outputs).empty) == len(lists) for outputs in (first, *others)):
        return False
    errors = (error for outputs in others for error in compare(rules, outputs, first).errors.values())
    return any(error > _LEAST_VARIATION for error in errors)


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
    is_against_earlier: bool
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
        is_against_earlier=run.comparison.is_earlier and bool(run.comparison.samples),
        evidence=_evidence(run, results),
    )


def _limits(run: Run) -> tuple[Limits, Limits]:
    """The tightest that any check has, against a sample alone and against the reference."""
    return batch_precision.limits_of(run.table, run.comparison)[0], accuracy.limits_of(run.table, run.comparison)


def _choose_terms(predictions: Predictions, pool: Pool, is_mixed: bool) -> None:
    """The first samples that count and have a right answer show what a prediction is."""
    counted = (each for each in pool.entries if each.sample.source or each.sample.name in predictions.expected)
    references = [entry.reference for entry in counted if entry.reference]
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
