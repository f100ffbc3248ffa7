"""Check one engine: plan cases, run each until its checks want no more, and take the worst result.

It is handed its runners, so `repair` uses it too.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import replace

from validator.check.arithmetic.outputs import usual_signals
from validator.check.case import check_case
from validator.check.checks import agreement
from validator.check.checks.base import TOO_BUSY, not_run
from validator.check.opening import Case, PoolStarter
from validator.check.options import USUAL, CheckOptions, new_seed
from validator.check.plan import Plan
from validator.check.prober import OnlyCached, Prober
from validator.check.recording import CaseRecorder
from validator.check.reference import CaseReference
from validator.check.table import Predictions
from validator.check.unchanged import TROUBLED, Unchanged, probes_from
from validator.check.verdict import Findings, conclude
from validator.core.errors import InferenceError, ReferenceUnusable, SampleError, Unloaded, Unsafe
from validator.core.memory import request_byte_limit, return_freed_memory
from validator.core.results import Gap, GapKind, ModelResult, ReferenceInfo, Verdict
from validator.core.settings import ModelSettings, Settings
from validator.core.tensors import Signature
from validator.inputs.constraints import is_crash
from validator.inputs.layout import Layout, NotABatchAxis, layout_of
from validator.inputs.remembered import Recall, Thinned
from validator.inputs.warmup import Warmup, with_warmup_values
from validator.runners.base import Reference, Runner

ALL_SIZES = "all batch sizes"


def check_engine(
    name: str,
    version: str,
    signature: Signature,
    runner: Runner,
    reference: Reference | None,
    settings: Settings,
    options: CheckOptions = USUAL,
    warmup: Sequence[Warmup] = (),
) -> ModelResult:
    model, seed = settings.for_model(name), new_seed() if settings.seed is None else settings.seed
    max_bytes, limit = request_byte_limit(settings.max_request_bytes), signature.max_batch_size
    prober = Prober(name, version, runner, options, max_bytes, limit)
    result = ModelResult(name, version, Verdict.INCONCLUSIVE, "", None, limit, seed=seed, started_at=time.time())
    try:
        _require_known_tensors(settings.models.get(name), model, signature)
        layout, model = layout_of(signature, model.batch_axis), with_warmup_values(model, warmup)
        while True:
            try:
                findings = _Check(prober, layout, reference, model, seed).run(warmup, settings.all_sizes)
                break
            except NotABatchAxis:
                assert layout.instead
                layout = layout.instead
        result = conclude(result, findings, model, settings.require_reference)
        if options.on_recorded and findings.recording:
            options.on_recorded((name, version), findings.recording)
    except InferenceError as error:
        remedy = "correct the `samples`" if model.samples else "give `shapes`, `inputs` or `samples`"
        advice = (
            "It was unloaded meanwhile." if isinstance(error, Unloaded) else f"If our inputs are the cause, {remedy}."
        )
        result = replace(result, summary=f"Requests failed: {error}", errored=True).remarking(advice)
        result = result.leaving(ALL_SIZES, kind=GapKind.BATCHES)
    except SampleError as error:
        result = replace(result, summary=str(error), errored=True).leaving(ALL_SIZES, kind=GapKind.BATCHES)
    return_freed_memory()
    return replace(result, finished_at=time.time(), rows_sent=prober.rows_sent, busy_seconds=prober.busy_seconds)


class _Check:
    """With one guess at how its requests divide into rows."""

    def __init__(
        self, prober: Prober, layout: Layout, reference: Reference | None, settings: ModelSettings, seed: int
    ) -> None:
        self._prober, self._options, self._layout, self._settings = prober, prober.options, layout, settings
        self._reference = CaseReference(reference, layout)
        if self._options.baseline:
            self._reference.open_baseline(self._options.baseline, settings)
        self._starter = PoolStarter(prober, layout, self._reference, settings, seed)
        self._found = Findings(layout)
        self._recorder = CaseRecorder() if self._options.on_recorded else None
        self._probes: tuple[Thinned, ...] = ()
        self._refusals: list[InferenceError | SampleError] = []
        self._lacking_reference: list[Gap] = []
        self._reference_refusal = ""
        self._unlikely_since, self._new_cases = math.inf, 0

    def run(self, warmup: Sequence[Warmup], all_sizes: bool) -> Findings:
        found, starter = self._found, self._starter
        plan = Plan(starter, [request.shapes for request in warmup], self._may_try)
        probes = [sample for case, samples in starter.recorded if not case.is_unlikely for sample in samples]
        counted = plan.samples or probes
        predictions = Predictions(self._settings.min_agreement, are_real=bool(plan.samples))
        predictions.sources = sorted(each.name for each in counted)
        predictions.expected = {each.name for each in counted if each.expected or self._reference.adapter}
        predictions.terms = None if self._options.counts_predictions else ()
        for case in filter(starter.is_new, plan.cases()):
            if self._prober.is_in_a_hurry and any(each.cap == each.setup.base for each in found.cases):
                found.gaps.append(Gap("other inputs", "the cap could not wait", GapKind.OPEN))
                break
            self._try(case, predictions, all_sizes)
        if not (found.cases or found.obstacles):
            is_bad_guess = self._layout.may_be_whole and isinstance(self._refusals[0], InferenceError)
            raise NotABatchAxis if is_bad_guess else self._refusals[0]
        if self._options.counts_predictions:
            others = [each for case in found.cases for each in case.results.values()]
            found.agreement = agreement.check(predictions, others)
            found.disagreement = agreement.evidence(predictions, found.agreement)
        found.gaps += plan.gaps
        found.avoids_negatives = starter.negatives_gave_nan
        if starter.padding_gave_nan:
            found.gaps.append(Gap("padded inputs", "the reference gave NaN for them"))
        if self._layout.hides_batches:
            found.gaps.append(Gap("batches above 1", "not every output has a batch axis", GapKind.BATCHES))
        self._note_reference(plan)
        if self._options.recall:
            self._recall(self._options.recall)
        if self._recorder:
            found.recording = self._recorder.recording(self._layout, bool(self._reference.info))
        return found

    def _recall(self, recall: Recall) -> None:
        found = self._found
        if any(each.is_troubled or each.errored for each in found.results) or not found.cases:
            found.unchanged = TROUBLED
        else:
            signals = usual_signals(rule for case in found.cases for rule in case.rules.alone)
            unchanged = Unchanged(self._prober, found.cases[0].setup.layout, self._settings, self._probes, signals)
            found.unchanged, found.previous = unchanged.check(recall)

    def _may_try(self, what: str) -> bool:
        """An unlikely case, unless a cap is waiting or the time is up. A new one always gets its turn."""
        options, now = self._options, time.monotonic()
        self._unlikely_since, is_new = min(self._unlikely_since, now), what not in options.tried
        is_late = now - self._unlikely_since > options.seconds and (self._new_cases or not is_new)
        if is_late or (self._prober.is_in_a_hurry and any(each.cap for each in self._found.cases)):
            if is_new:
                self._found.gaps.append(Gap(what, "it is left for a later check", GapKind.OPEN))
            return False
        self._new_cases += is_new
        if math.isfinite(options.seconds):
            options.tried.add(what)
        return True

    def _try(self, case: Case, predictions: Predictions, all_sizes: bool) -> None:
        found, reference = self._found, self._reference
        reference.refusal = ""
        like = next((each.rules for each in found.cases if each.setup.is_real == bool(case.choice.samples)), None)
        try:
            if not (opened := self._starter.open(case)):
                return
            label = self._starter.label(case)
            found.add(report := check_case(case, label, opened, like, predictions, all_sizes))
        except (InferenceError, SampleError) as error:
            self._give_up(case, error)
            return
        if self._recorder:
            self._recorder.add(case, opened, report)
        if self._options.recall and not (self._probes or case.choice.samples or case.is_mixed):
            self._probes = probes_from(opened.pool)
        if reference.baseline and report.worst_against_reference is None and not reference.adapter:
            found.gaps.append(Gap(f"{label or 'generated inputs'} against the baseline", self._why_unrecorded))
        if reference.refusal:
            self._reference_refusal = self._reference_refusal or reference.refusal
            what = f"{label or 'some inputs'} against the reference"
            self._lacking_reference.append(Gap(what, "the reference refused that"))
            if case.choice.from_user:
                reference.problem = ReferenceUnusable(reference.refusal)

    @property
    def _why_unrecorded(self) -> str:
        if self._starter.cached_baseline:
            return "the response cache answers its inputs; turn that off, or use `canary`"
        return "it was recorded with other inputs"

    def _give_up(self, case: Case, error: InferenceError | SampleError) -> None:
        """A guess may simply not suit the model, but it is never dropped without a word."""
        found, label, why = self._found, self._starter.label(case), str(error)
        self._refusals.append(error)
        is_users, has_crashed = case.choice.from_user and not case.is_mixed, not case.is_unlikely and is_crash(why)
        if isinstance(error, Unsafe):
            what = (label or "other inputs") if found.cases else ALL_SIZES
            found.obstacles.append(not_run(TOO_BUSY, Gap(what, why, GapKind.BATCHES)))
        elif is_users or has_crashed or isinstance(error, OnlyCached):
            summary = f"With {label}, requests failed: {why}" if label and isinstance(error, InferenceError) else why
            failure = not_run(summary, Gap(label, "")) if label else not_run(summary)
            found.obstacles.append(replace(failure, blocks_pass=True, errored=True))
        elif isinstance(error, InferenceError):
            found.gaps.append(
                Gap(label or "generated inputs", "the model refused that; `shapes` or `samples` can give others")
            )
        elif label and self._starter.generated:
            found.gaps.append(Gap(label, why))

    def _note_reference(self, plan: Plan) -> None:
        """Which reference there was, and what it did not cover."""
        found, reference, lacking, why = self._found, self._reference, list[str](), ""
        found.reference, found.reference_problem = reference.info, reference.problem
        judged = (spec.name for spec in self._layout.outputs if not self._settings.output(spec.name).ignore)
        if reference.info:
            found.gaps += self._lacking_reference
            lacking, why = reference.adapter.uncovered if reference.adapter else [], "the reference lacks that"
        elif self._reference_refusal:
            found.reference_problem = ReferenceUnusable(self._reference_refusal)
        if reference.baseline and any(case.is_against_earlier for case in found.cases) and not reference.info:
            found.reference, why = reference.baseline_info, "the baseline lacks that"
            lacking = [name for name in judged if name not in reference.baseline.outputs]
        elif reference.baseline_problem or (reference.baseline and not reference.info):
            summary = reference.baseline_problem or f"Nothing was compared with its baseline: {self._why_unrecorded}"
            found.obstacles.append(replace(not_run(summary), blocks_pass=True, errored=True))
        elif not reference.info and any(case.worst_against_reference is not None for case in found.cases):
            found.reference = ReferenceInfo(", ".join(map(str, self._settings.samples)), "recorded")
            recorded = {name for sample in plan.samples for name in sample.expected}
            lacking, why = [name for name in judged if name not in recorded], "the samples lack that"
        if lacking:
            others = f" and {len(lacking) - 1} more" if lacking[1:] else ""
            found.gaps.append(Gap(f"output {lacking[0]}{others} against the reference", why))


def _require_known_tensors(own: ModelSettings | None, merged: ModelSettings, signature: Signature) -> None:
    """A misspelt name would silently do nothing. `defaults` may name tensors that only some models have."""
    inputs, outputs = ([spec.name for spec in specs] for specs in (signature.inputs, signature.outputs))
    counts = [count for name in outputs if (count := merged.output(name).valid_count)]
    own = own or ModelSettings()
    for key, named, known in (
        ("inputs", own.inputs, inputs),
        ("shapes", own.shapes, inputs),
        ("outputs", own.outputs, outputs),
        ("valid_count", counts, outputs),
    ):
        if unknown := [name for name in named if name not in known]:
            raise SampleError(f"The setting `{key}` names {unknown[0]}, but the model has only {known}; correct it")
    if all(merged.input(name).omit for name in inputs):
        raise SampleError("There is no input to send: the config lists none, or the settings omit them all")
