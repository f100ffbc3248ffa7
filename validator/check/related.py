"""What related models add to a verdict: the members of a pipeline, and the other versions of a model."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from validator.check.arithmetic.distance import row_error
from validator.core.errors import InferenceError, TritonError
from validator.core.results import MERGED_REQUESTS, Evidence, GapKind, ModelResult, Verdict
from validator.core.settings import ModelSettings
from validator.core.tensors import Array, Tensors, one_row
from validator.runners.pipeline import PipelineRunner
from validator.triton.server import TritonServer
from validator.triton.wire import decode, encode

_SETTLE = "use other `samples`, or `canary`, whose cache is empty"
_ALIKE = 0.03
"""As near as rounding leaves two sound engines of one network. A retrained one is near to neither side."""


def with_coverage(result: ModelResult, runner: PipelineRunner, own: ModelSettings | None) -> ModelResult:
    """`own` has the settings under the pipeline's name."""
    result, is_healthy = replace(result, is_pipeline=True, provisional=False), result.verdict is Verdict.HEALTHY
    for name in sorted(runner.cached):
        result = result.leaving(f"{name} behind its response cache", f"the response cache of {name} answered probes")
    for what, why in sorted(runner.uncompared.items()):
        result = result.leaving(what, why)
    if is_healthy and runner.most_together and max(result.sizes_confirmed, default=1) == 1:
        result = result.leaving(MERGED_REQUESTS, "no batch ran", GapKind.MERGES)
    if is_healthy and not runner.has_run:
        result = result.overruled(Verdict.INCONCLUSIVE, f"No probe got past the cache; {_SETTLE}")
    elif result.verdict.faulty and runner.may_be_stale:
        doubt = f"A cache outlives a reload, so some answers may be an earlier model's; to settle it, {_SETTLE}"
        result = replace(
            result.overruled(Verdict.SUSPECT, doubt), safe_batch_size=result.max_batch_size, unproven=False
        )
    for key in ("on_batch_divergent", "on_wrong"):
        if own and key in own.model_fields_set and getattr(own, key) != "alert":
            result = result.remarking(f"`{key}` has no effect, since a pipeline only ever alerts")
    return result


def with_blame(result: ModelResult, engines: Mapping[str, ModelResult | None]) -> ModelResult:
    """`engines` has the pipeline's TensorRT members by name, each with its own verdict if it has one."""
    if not (result.is_pipeline and result.verdict.faulty):
        return result
    known = {name: own for name, own in engines.items() if own}
    if culprits := [own for own in known.values() if _explains(own, result)]:
        said = " and ".join(f"its member {own.name}, which is {own.verdict} by itself" for own in culprits)
        return replace(result.remarking(f"The fault is in {said}"), at_fault=tuple(own.name for own in culprits))
    if doubts := [f"{name} {why}" for name, own in engines.items() if (why := _why_not_cleared(own, result))]:
        return result.remarking(f"The fault may be in a member or in the pipeline: {'; '.join(doubts)}")
    cleared = f", as no check of {', '.join(engines)} shows it" * bool(engines)
    sentence = f"The fault is in the pipeline{cleared}: look at its wiring and at the steps that are no engines"
    return replace(result.remarking(sentence), at_fault=(result.name,))


def _explains(own: ModelResult, result: ModelResult) -> bool:
    return own.verdict is Verdict.WRONG or (own.verdict is result.verdict and not _is_capped(own))


def _is_capped(own: ModelResult) -> bool:
    return own.verdict is Verdict.BATCH_DIVERGENT and 0 < (own.max_batch_size or 0) <= (own.safe_batch_size or 0)


def _why_not_cleared(own: ModelResult | None, result: ModelResult) -> str | None:
    if own is None or own.verdict is Verdict.SKIPPED:
        return "has not been checked"
    if own.verdict is not Verdict.HEALTHY and not _is_capped(own):
        return f"is {own.verdict}"
    if result.verdict is Verdict.WRONG and result.reference and not own.reference:
        return "has no reference"
    return None


def settled_by_other_versions(server: TritonServer, served_as: str, result: ModelResult) -> ModelResult:
    if not (result.unproven and (evidence := result.evidence) and evidence.has_batch_axis):
        return result
    row = evidence.row
    one = one_row(evidence.inputs, row)
    for version in (version for version in server.versions(served_as) if version != result.version):
        with suppress(TritonError, InferenceError, KeyError):
            alone = _answer(server, served_as, version, one, evidence)[0]
            if _is_alike(alone, evidence.outputs[evidence.output][row]):
                summary = f"Wrong alone: only its batches agree with version {version}. A cap would make that worse."
                wrong = replace(result, verdict=Verdict.WRONG, summary=summary, provisional=False, unproven=False)
                checks = tuple(replace(each, safe_batch_size=None) for each in result.checks)
                return replace(wrong, safe_batch_size=None, sizes_wrong=(1,), checks=checks)
            # Unless it has the same fault.
            if _is_alike(alone, evidence.expected[evidence.output][row]) and _is_alike(
                alone, _answer(server, served_as, version, evidence.inputs, evidence)[row]
            ):
                return replace(result, unproven=False)
    return result


def _answer(server: TritonServer, name: str, version: str, inputs: Tensors, evidence: Evidence) -> Array:
    return decode(server.infer(encode(name, version, inputs)))[evidence.output]


def _is_alike(one: Array, other: Array) -> bool:
    error = row_error(other, one)
    return error.whole <= _ALIKE and error.part <= 4 * _ALIKE
