"""Check one engine: plan cases, run each until its checks want no more, and take the worst result.

It is handed its runners, so `repair` uses it too.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import replace

from validator.check.case import check_case
from validator.check.checks import agreement
from validator.check.checks.base import TOO_BUSY, not_run
from validator.check.opening import Case, Opener
from validator.check.options import USUAL, CheckOptions, new_seed
from validator.check.plan import Plan
from validator.check.prober import OnlyCached, Prober
from validator.check.reference import CaseReference
from validator.check.table import Predictions
from validator.check.verdict import Findings, conclude
from validator.errors import InferenceError, ReferenceUnusable, SampleError, Unsafe
from validator.probe.constraints import is_crash
from validator.probe.layout import Layout, NotABatchAxis, layout_of
from validator.probe.warmup import Warmup, with_warmup_values
from validator.results import ModelResult, ReferenceInfo, Verdict
from validator.results.checks import Gap, GapKind
from validator.runners.base import Reference, Runner
from validator.settings import ModelSettings, Settings
from validator.system.memory import request_byte_limit
from validator.tensors import Signature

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
    prober = Prober(
        name, version, runner, options, request_byte_limit(settings.max_request_bytes), signature.max_batch_size
    )
    result = ModelResult(name, version, Verdict.INCONCLUSIVE, "", max_batch_size=signature.max_batch_size)
    result = replace(result, seed=seed, started_at=time.time())
    try:
        _require_known_tensors(settings.models.get(name), model, signature)
        layout, findings = layout_of(signature, model.batch_axis), None
        while findings is None:
            try:
                findings = _Check(prober, layout, reference, with_warmup_values(model, warmup), seed).run(
                    warmup, settings.all_sizes
                )
            except NotABatchAxis:
                assert layout.instead
                layout = layout.instead
        result = conclude(result, findings, model, settings.require_reference)
    except InferenceError as error:
        gone = "unknown model" in str(error) or "not at ready state" in str(error)
        remedy = "correct the `samples`" if model.samples else "give `shapes`, `inputs` or `samples`"
        advice = "It was unloaded meanwhile." if gone else f"If our inputs are the cause, {remedy}."
        result = replace(result, summary=f"Requests failed: {error}", errored=True).remarking(advice)
        result = result.leaving(ALL_SIZES, kind=GapKind.BATCHES)
    except SampleError as error:
        result = replace(result, summary=str(error), errored=True).leaving(ALL_SIZES, kind=GapKind.BATCHES)
    return replace(result, finished_at=time.time(), rows_sent=prober.rows_sent, busy_seconds=prober.busy_seconds)


class _Check:
    """With one guess at how its requests divide into rows."""

    def __init__(
        self, prober: Prober, layout: Layout, reference: Reference | None, settings: ModelSettings, seed: int
    ) -> None:
        self._prober, self._options, self._layout, self._settings = prober, prober.options, layout, settings
        self._reference = CaseReference(reference, layout)
        self._opener = Opener(prober, layout, self._reference, settings, seed)
        self._found = Findings(layout)
        self._refusals: list[InferenceError | SampleError] = []
        self._unlikely_since, self._new_cases = math.inf, 0

    def run(self, warmup: Sequence[Warmup], all_sizes: bool) -> Findings:
        found, opener = self._found, self._opener
        plan = Plan(opener, [request.shapes for request in warmup], self._may_try)
        predictions = Predictions(self._settings.min_agreement, sources=sorted(each.source for each in plan.samples))
        predictions.expected = {each.source for each in plan.samples if each.expected or self._reference.adapter}
        predictions.terms = None if self._options.counts_predictions else ()
        for case in plan.cases():
            if self._prober.is_in_a_hurry and any(each.cap == each.setup.base for each in found.cases):
                found.gaps += [Gap("other inputs", "the cap could not wait", GapKind.OPEN)] * opener.is_new(case)
                if opener.is_new(case):
                    break
            self._try(case, predictions, all_sizes)
        if not (found.cases or found.obstacles):
            raise (
                NotABatchAxis
                if self._layout.may_be_whole and isinstance(self._refusals[0], InferenceError)
                else self._refusals[0]
            )
        if self._options.counts_predictions:
            found.agreement = agreement.check(
                predictions, (each for case in found.cases for each in case.results.values())
            )
            differing = found.agreement.agreement.differing if found.agreement.agreement else ()
            found.disagreement = next(
                (predictions.shown[each] for each in (*differing, *predictions.shown) if each in predictions.shown),
                None,
            )
        found.gaps += plan.gaps
        if opener.constraints.non_negative:
            found.gaps.append(Gap("", "Negative inputs gave NaN, so only positive ones were used"))
        if opener.padding_gave_nan:
            found.gaps.append(Gap("padded inputs", "the reference gave NaN for them"))
        if self._layout.hides_batches:
            found.gaps.append(Gap("batches above 1", "not every output has a batch axis", GapKind.BATCHES))
        self._note_reference(plan)
        return found

    def _may_try(self, what: str) -> bool:
        """An unlikely case, unless a cap is waiting or the time is up."""
        options, now = self._options, time.monotonic()
        self._unlikely_since, is_new = min(self._unlikely_since, now), what not in options.tried
        is_late = now - self._unlikely_since > options.seconds and (self._new_cases or not is_new)
        if is_late or (self._prober.is_in_a_hurry and any(each.cap for each in self._found.cases)):
            self._found.gaps += [Gap(what, "it is left for a later check", GapKind.OPEN)] * is_new
            return False
        self._new_cases += is_new
        options.tried.update([what] * math.isfinite(options.seconds))
        return True

    def _try(self, case: Case, predictions: Predictions, all_sizes: bool) -> None:
        found, reference = self._found, self._reference
        reference.refusal = ""
        like = next((each.rules for each in found.cases if each.setup.is_real == bool(case.choice.samples)), None)
        try:
            if not (opened := self._opener.open(case)):
                return
            label = self._opener.label(case)
            report = check_case(case, label, opened, like, predictions, all_sizes)
        except (InferenceError, SampleError) as error:
            self._give_up(case, error)
            return
        if reference.refusal and case.choice.from_user:
            reference.problem = ReferenceUnusable(reference.refusal)
        if reference.refusal:
            found.reference_refusal = found.reference_refusal or reference.refusal
            found.gaps.append(Gap(f"{label or 'some inputs'} against the reference", "the reference refused that"))
        found.add(report)

    def _give_up(self, case: Case, error: InferenceError | SampleError) -> None:
        """A guess may simply not suit the model, but it is never dropped without a word."""
        found, label = self._found, self._opener.label(case)
        self._refusals.append(error)
        if isinstance(error, Unsafe):
            found.obstacles.append(
                not_run(
                    TOO_BUSY,
                    Gap(ALL_SIZES if not found.cases else label or "other inputs", str(error), GapKind.BATCHES),
                )
            )
        elif (
            (case.choice.from_user and not case.is_mixed)
            or (not case.is_unlikely and is_crash(str(error)))
            or isinstance(error, OnlyCached)
        ):
            summary = (
                f"With {label}, requests failed: {error}" if label and isinstance(error, InferenceError) else str(error)
            )
            found.obstacles.append(
                replace(not_run(summary, *[Gap(label, "")] * bool(label)), blocks_pass=True, errored=True)
            )
        elif isinstance(error, InferenceError):
            found.gaps.append(Gap(label or "generated inputs", "the model refused that"))
        elif label and self._opener.generated:
            found.gaps.append(Gap(label, str(error)))

    def _note_reference(self, plan: Plan) -> None:
        found, reference = self._found, self._reference
        found.reference, found.reference_problem = reference.info, reference.problem
        if not reference.info and found.reference_refusal:
            found.reference_problem = ReferenceUnusable(found.reference_refusal)
            found.gaps = [gap for gap in found.gaps if gap.why != "the reference refused that"]
        lacking, who = (
            reference.adapter.uncovered if reference.adapter and reference.info else [],
            "the reference lacks",
        )
        if not reference.info and any(case.worst_against_reference is not None for case in found.cases):
            found.reference = ReferenceInfo(", ".join(map(str, self._settings.samples)), "recorded")
            recorded, who = {name for sample in plan.samples for name in sample.expected}, "the samples lack"
            lacking = [
                spec.name
                for spec in self._layout.outputs
                if not (spec.name in recorded or self._settings.output(spec.name).ignore)
            ]
        if lacking:
            named = f"output {lacking[0]}" + f" and {len(lacking) - 1} more" * bool(lacking[1:])
            found.gaps.append(Gap(f"{named} against the reference", f"{who} that"))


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
