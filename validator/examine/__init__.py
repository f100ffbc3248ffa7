"""The probing loop: choose probes, run, measure, judge. It is handed its runners, so `repair` uses it too."""

import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from validator.errors import BucketError, BucketOutage, InferenceError, ReferenceUnusable, SampleError
from validator.examine.agreement import with_agreement
from validator.examine.opener import Scope
from validator.examine.outcome import with_sweeps
from validator.examine.predictions import Situation
from validator.examine.prober import ProbeEvent, Prober, ignore
from validator.examine.shape_search import ShapeSearch
from validator.modelconfig.accelerator import Profile
from validator.probe.batches import unswept_sizes
from validator.probe.layout import Layout, NotABatchAxis, layout_of
from validator.probe.warmup import Warmup, with_warmup_values
from validator.results import ModelResult, ReferenceInfo, Verdict
from validator.runners.adapter import ReferenceAdapter
from validator.runners.base import Reference, Runner
from validator.settings import ModelSettings, Settings
from validator.system.memory import request_byte_limit
from validator.tensors import Signature

__all__ = ["CheckOptions", "ProbeEvent", "examine", "new_seed", "unswept_sizes"]

_REFERENCE = "answers against a reference"


@dataclass(frozen=True)
class CheckOptions:
    on_step: Callable[[ProbeEvent], None] = ignore
    """Called after each probe. It may sleep, to pace the check, or raise, to end it."""
    extra_sizes: tuple[int, ...] = ()
    """They join the sweep."""
    instances: int = 1
    also_sizes: frozenset[int] = frozenset()
    """Sizes once seen wrong. Each is probed until it is known to have run as sent."""
    can_contain: bool = False
    """A cap follows the verdict at once, and a check under it settles whatever this one leaves open."""
    settles_cap: bool = False
    """The served cap is an experiment. If it is what fills the queue, our probes must get through to end it."""
    profile: Profile = field(default_factory=dict)
    """No probe goes beyond it."""
    passes: int = 1
    """Over the sizes of the sweep."""
    counts_predictions: bool = True
    """False where the outputs are not the model's own, so that `min_agreement` says nothing about them."""


USUAL = CheckOptions()


def new_seed() -> int:
    return secrets.randbits(31)


def examine(
    name: str,
    version: str,
    signature: Signature,
    runner: Runner,
    reference: Reference | None,
    settings: Settings,
    options: CheckOptions = USUAL,
    warmup: Sequence[Warmup] = (),
) -> ModelResult:
    model = settings.for_model(name)
    scope = Scope(
        seed=new_seed() if settings.seed is None else settings.seed,
        settings=with_warmup_values(model, warmup),
        all_sizes=settings.all_sizes,
        extra_sizes=options.extra_sizes,
        also_sizes=options.also_sizes,
        instances=options.instances,
        max_bytes=request_byte_limit(settings.max_request_bytes),
        warmup_shapes=[request.shapes for request in warmup],
        profile=options.profile,
        passes=options.passes,
    )
    prober = Prober(name, version, runner, options.on_step, options.can_contain, options.settles_cap)
    result = ModelResult(
        name,
        version,
        Verdict.INCONCLUSIVE,
        "",
        max_batch_size=signature.max_batch_size,
        seed=scope.seed,
        started_at=time.time(),
    )
    try:
        _require_known_tensors(settings.models.get(name), model, signature)
        layout = layout_of(signature, model.batch_axis)
        try:
            result = _search_shapes(result, prober, layout, reference, scope, options)
            problem = None
        except ReferenceUnusable as error:
            # Other inputs, since a response cache may hold those that were sent before the reference failed.
            result = _search_shapes(result, prober, layout, None, replace(scope, seed=scope.seed + 1), options)
            problem = error
        result = _mind_reference(result, problem, model, settings.require_reference)
    except InferenceError as error:
        gone = "unknown model" in str(error) or "not at ready state" in str(error)
        remedy = "correct the `samples`" if model.samples else "give `shapes`, `inputs` or `samples`"
        advice = "it was unloaded meanwhile" if gone else f"if our inputs are the cause, {remedy}"
        result = replace(result, reason=f"requests failed: {error}; {advice}", errored=True).leaving("all batch sizes")
    except SampleError as error:
        result = replace(result, reason=str(error), errored=True).leaving("all batch sizes")
    return replace(result, finished_at=time.time(), rows_sent=prober.rows_sent, busy_seconds=prober.busy_seconds)


def _search_shapes(
    result: ModelResult,
    prober: Prober,
    layout: Layout,
    reference: Reference | None,
    scope: Scope,
    options: CheckOptions,
) -> ModelResult:
    adapter = ReferenceAdapter(reference, layout) if reference else None
    search = ShapeSearch(prober, layout, adapter, scope)
    try:
        sweeps = search.run()
    except NotABatchAxis:
        assert layout.instead
        return _search_shapes(result, prober, layout.instead, reference, scope, options)
    result = with_sweeps(result, sweeps, layout)
    if reference and adapter:
        result = _without_outputs(replace(result, reference=reference.info), adapter.uncovered, "the reference lacks")
    elif any(sweep.referenced for sweep in sweeps):
        result = replace(result, reference=ReferenceInfo(", ".join(map(str, scope.settings.samples)), "recorded"))
        recorded = {name for sample in search.real_samples for name in sample.expected}
        judged = (spec.name for spec in layout.outputs if not scope.settings.output(spec.name).ignore)
        result = _without_outputs(result, [name for name in judged if name not in recorded], "the samples lack")
    if options.counts_predictions:
        gets_a_cap = options.can_contain and result.verdict is Verdict.BATCH_DIVERGENT
        is_awaited = gets_a_cap or (options.settles_cap and result.verdict.faulty)
        situation = Situation(scope.max_bytes, any(sweep.only_merged for sweep in sweeps), is_awaited)
        result = with_agreement(result, search, situation, scope.settings.min_agreement)
    return _naming_the_sample(result)


def _naming_the_sample(result: ModelResult) -> ModelResult:
    if result.verdict is not Verdict.HEALTHY and result.evidence and (source := result.evidence.failing_sample):
        return replace(result, failing_sample=source, reason=f"{result.reason}; the failing sample is {source}")
    return result


def _without_outputs(result: ModelResult, outputs: Sequence[str], who_lacks: str) -> ModelResult:
    if not outputs:
        return result
    named = f"output {outputs[0]}" + (f" and {len(outputs) - 1} more" if outputs[1:] else "")
    return result.leaving(f"{named} against the reference", f"{who_lacks} the {named}")


def _mind_reference(
    result: ModelResult, problem: ReferenceUnusable | None, model: ModelSettings, required: bool
) -> ModelResult:
    """Say when there was no reference. One that was named, required or out of reach is never a pass."""
    is_healthy = result.verdict is Verdict.HEALTHY
    if problem:
        note = f"the reference did not run: {problem}"
        if isinstance(problem, BucketOutage) and result.verdict.faulty:  # This reason outlasts the outage.
            note = "no reference ran, since its bucket could not be read at the time"
        insisted = model.reference is not None or (required and result.reference is None)
        insisted |= isinstance(problem, BucketError)
    elif result.reference is None:
        note = "there is no reference" + ", so an engine that is wrong at every size would pass" * is_healthy
        insisted = required
    else:
        return result
    result = replace(result, errored=result.errored or bool(problem))
    if insisted and is_healthy:
        lead = note if problem else "a reference is required and none was found; set `reference`"
        return replace(result, verdict=Verdict.INCONCLUSIVE, reason=f"{lead}; {result.reason}").leaving(_REFERENCE)
    return result.leaving(_REFERENCE, "" if note in result.reason else note)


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
            raise SampleError(f"the setting `{key}` names {unknown[0]}, but the model has only {known}; correct it")
    if all(merged.input(name).omit for name in inputs):
        raise SampleError("there is no input to send: the config lists none, or the settings omit them all")
