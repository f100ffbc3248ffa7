"""Take one case from its first pool to the results of the checks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from validator.check.checks import accuracy, batch_precision
from validator.check.checks.base import CheckResult, Results
from validator.check.evaluate import evaluate
from validator.check.measure import Measure
from validator.check.opening import Case, Opened, over_limit
from validator.check.pool import Pool
from validator.check.run import Run
from validator.check.table import Cause, Kind, Predictions, Probe, Setup, rows_of
from validator.errors import SampleError
from validator.judge.outputs import Items, Rule, Statistic, Values, compare, grains_of, tensors_of
from validator.judge.recognise import choose_rules
from validator.judge.terms import choose_terms
from validator.judge.weigh import level, weigh
from validator.probe.batches import EVERY_SIZE_UP_TO, plan_sweep, swept_sizes
from validator.probe.padding import lengths_of
from validator.probe.values import image_axes
from validator.results import Evidence, Measurement
from validator.results.checks import Covered, Gap, GapKind, Outcome
from validator.settings.model import OutputSettings
from validator.system.text import spans
from validator.tensors import is_float

Rules = tuple[Sequence[Rule], Sequence[Rule]]
"""Chosen without the reference, and with it."""
_LEAST_VARIATION = 1e-3
"""Samples whose answers are closer than TF32's rounding could be swapped without a trace."""
_NEGATIVES = "In doubt: some inputs with negative values gave NaN"


@dataclass(frozen=True)
class CaseReport:
    label: str
    setup: Setup
    results: Results
    covered: Covered
    sizes_confirmed: frozenset[int]
    gaps: tuple[Gap, ...]
    measurements: tuple[Measurement, ...]
    worst_against_reference: float | None
    evidence: Evidence | None
    rules: Rules
    all_ran_alone: bool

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
    rules = like if like and case.is_mixed else _rules(pool)
    if not rules[0]:
        raise SampleError("There was nothing to compare: every output is ignored")
    references = [entry.reference for entry in pool.entries if entry.reference and entry.sample.source]
    if predictions.terms is None and references:
        alike = [each for each in references if each.keys() == references[0].keys()]
        predictions.terms = choose_terms(alike[:1] if case.is_mixed else alike, pool.settings)
    run = Run(pool, Measure(pool, *rules), _setup(case, opened, rules[0], all_sizes), predictions)
    table, comparison = run.table, run.comparison
    run.start(batch_precision.limits_of(table, comparison)[0])
    while isinstance(step := evaluate(table, comparison, predictions), Sequence):
        run.send_all(step, batch_precision.limits_of(table, comparison)[0], accuracy.limits_of(table, comparison))
    results = dict(step)
    if opened.dislikes_negatives and not results["finite"].is_troubled:
        results["finite"] = CheckResult(
            Outcome.DOUBTFUL, _NEGATIVES, details=("If it gets none, set the input's `range`",)
        )
    predictions.expected.difference_update(pool.not_finite)
    sent = [each for each in table.answers if each.probe.kind in (Kind.ALONE, Kind.BATCH)]
    name, worst = max(results.items(), key=lambda each: each[1].rank)
    is_alone = name == "accuracy" or (name == "finite" and not worst.safe_size)
    against = rows_of(
        [*comparison.of_kind(Kind.ALONE), *(each for each in comparison.of_kind(Kind.BATCH) if each.is_sure)]
    )
    levels = (level(against, key) for key in comparison.grains if key.statistic is not Statistic.PART)
    inputs = "samples" if case.choice.samples else "generated" + f", {case.variation}" * bool(case.variation)
    return CaseReport(
        label,
        table.setup,
        results,
        Covered(opened.shapes, inputs, tuple(sorted({each.size for each in sent if each.as_sent.value}))),
        frozenset(each.size for each in sent if each.is_sure),
        tuple(_gaps(run, label)),
        tuple(_measurements(run, label)),
        max((each for each in levels if each is not None), default=None),
        run.exhibits.showing(worst.reading, is_alone and not worst.provisional)
        if worst.is_troubled and worst.reading
        else None,
        rules,
        all(each.is_sure for each in sent if each.probe.kind is Kind.ALONE),
    )


def _rules(pool: Pool) -> Rules:
    entries, settings = pool.entries, pool.settings
    if pool.layout.lists_entries:  # The entries of all rows come as one list, in any order.
        listed = {
            name for name, values in entries[0].outputs.items() if any(len(each.outputs[name]) != 1 for each in entries)
        }
        unordered = {name: OutputSettings(unordered=True) for name in listed}
        settings = settings.model_copy(update={"outputs": {**unordered, **settings.outputs}})
    alone, references = [each.outputs for each in entries], [each.reference for each in entries]
    lengths = [lengths_of(each.sample.inputs) for each in entries]
    trusted = [at for at, each in enumerate(entries) if each.is_yardstick] or range(len(entries))
    blind = choose_rules([alone[at] for at in trusted], [{}] * len(trusted), settings, [lengths[at] for at in trusted])
    infinite = {
        name
        for each in references
        for name, values in each.items()
        if is_float(values.dtype) and (values == np.inf).any()
    }
    blind = tuple(
        replace(rule, may_be_infinite=True) if isinstance(rule, Values) and rule.name in infinite else rule
        for rule in blind
    )
    return blind, choose_rules(alone, references, settings, lengths) if any(references) else blind


def _setup(case: Case, opened: Opened, rules: Sequence[Rule], all_sizes: bool) -> Setup:
    pool, options = opened.pool, opened.pool.prober.options
    layout, entries, prober = pool.layout, pool.entries, pool.prober
    base, largest = layout.smallest, pool.largest
    possible = range(base, base + 1 if case.is_mixed else largest + 1)
    usual = [base + 1, largest] if case.is_unlikely else [*swept_sizes(base, largest), *options.extra_sizes]
    sizes = [size for size in (possible if all_sizes else usual) if size in possible and size > 1]
    rng = np.random.default_rng(opened.seed)
    batches = [
        each for _ in range(options.passes) for each in plan_sweep(sizes, base, len(entries), options.instances, rng)
    ]
    # The sweep sends every size that these rows can merge into.
    merge_size = min(largest, max(EVERY_SIZE_UP_TO, 2 * base))
    merges = (
        prober.has_batcher
        and merge_size >= 2 * base
        and not (case.is_unlikely or (case.is_mixed and case.choice.samples))
    )
    overlaps = (
        prober.overlap_sizes(layout, largest)
        if options.instances > 1 and not (case.is_unlikely or case.is_mixed)
        else ()
    )
    listed = {name for rule in rules if isinstance(rule, Items) for name in tensors_of(rule)}
    return Setup(
        layout,
        pool.settings,
        grains_of(rules),
        len(entries),
        possible[-1],
        [Probe(batch.samples, Kind.BATCH, "sweep", turn) for turn, batch in enumerate(batches)],
        is_thorough=not case.is_unlikely,
        required=[size for size in options.also_sizes if size in possible],
        instances=options.instances,
        merge_size=merge_size * merges,
        overlaps=overlaps,
        is_obvious=opened.is_obvious,
        real_samples=len(case.choice.samples),
        is_mixed=case.is_mixed,
        has_pictures=any(image_axes(values.shape) for values in entries[0].sample.inputs.values()),
        floats={name for name, values in entries[0].outputs.items() if is_float(values.dtype)} - listed,
        lists_vary=any(len({each.outputs[name].shape for each in entries}) > 1 for name in entries[0].outputs),
        outputs_vary=_outputs_vary(pool, rules),
    )


def _outputs_vary(pool: Pool, rules: Sequence[Rule]) -> bool:
    first, *others = (entry.outputs for entry in pool.entries)
    lists = [rule for rule in rules if isinstance(rule, Items)]
    if lists and all(len(compare(lists, outputs, outputs).empty) == len(lists) for outputs in (first, *others)):
        return False
    return any(
        error > _LEAST_VARIATION for outputs in others for error in compare(rules, outputs, first).errors.values()
    )


def _gaps(run: Run, label: str) -> Iterator[Gap]:
    pool, table = run.pool, run.table
    if not any(each.is_sure and each.size == table.setup.base for each in table.answers):
        yield Gap(f"batches of {table.setup.base}", "Triton merged our probes with clients' requests", GapKind.BATCHES)
    if refused := table.refused(Cause.PROFILE):
        yield Gap("", f"The engine's profiles refuse batches of {spans(refused)}")
    if pool.largest < pool.prober.limit(pool.layout):
        outside = "outside the config's `trt_profile_*_shapes`"
        why = over_limit(pool.prober.max_bytes) if pool.largest < pool.layout.largest else outside
        yield Gap(f"batches above {pool.largest}", f"they are {why}", GapKind.BATCHES)
    if pool.refusals:
        yield Gap(f"{len(pool.refusals)} of the samples", pool.refusals[0])


def _measurements(run: Run, label: str) -> Iterator[Measurement]:
    """Each request, through the output and statistic that came nearest to its limit."""
    table, comparison = run.table, run.comparison
    alone = comparison.of_kind(Kind.ALONE), accuracy.limits_of(table, comparison)
    batches = [each for each in table.of_kind(Kind.BATCH) if each.as_sent.value]
    for answers, limits in (alone, (batches, batch_precision.limits_of(table, comparison)[0])):
        for answer in (each for each in answers if each.is_sure or not each.is_wrong(limits)):
            if reading := weigh(answer.rows, limits, table.available):
                kind = (
                    "alone"
                    if answer.probe.kind is Kind.ALONE
                    else "twin"
                    if len(set(answer.probe.samples)) == 1
                    else "mixed"
                )
                errors = tuple(row.difference.errors.get(reading.key, 0.0) for row in answer.rows)
                yield Measurement(answer.size, kind, label, reading.key.output, errors, reading.limit.fault)
