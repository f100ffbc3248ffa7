"""The verdicts that metrics and gates show: the engine's own, and what a quarantine has made of it."""

from collections.abc import Sequence
from dataclasses import replace

from validator.core.results import ModelResult, Verdict
from validator.core.text import versions_named
from validator.quarantine.rules import policy
from validator.state.evidence import record_for, standing
from validator.state.record import LIMITING, EngineRecord, Quarantine
from validator.state.status import status_of, with_known_cap


def published(
    record: Quarantine | None, engines: Sequence[EngineRecord], checked: Sequence[ModelResult]
) -> tuple[ModelResult, ...]:
    """`checked` has the last check of each served version of one model."""
    # Under a fallback, it was the ONNX file that answered.
    from_onnx = record is not None and record.action == "fallback" and status_of(record).in_effect
    verdicts = [
        standing(record_for(engines, replace(result, engine_sha256=None) if from_onnx else result), result)
        for result in (with_known_cap(result, record) for result in checked)
    ]
    if record and record.is_only_cache:
        return tuple(_beside_cache(record, result) for result in verdicts)
    if record is None or record.mitigation is None:
        return tuple(verdicts)
    # A sound engine may be capped by hand, for reasons of the operator's own.
    is_new = not record.desired.by_hand or policy.all_new(record, checked)
    succeeds_a_fault = is_new and bool(engines) and not any(result.verdict.faulty for result in verdicts)
    return tuple(_under(record, result, succeeds_a_fault) for result in verdicts)


def _beside_cache(record: Quarantine, result: ModelResult) -> ModelResult:
    """Our probes get past the cache, and clients' requests may not."""
    if result.verdict is not Verdict.HEALTHY or not (status := status_of(record)).pending:
        return result
    return replace(result, verdict=Verdict.INCONCLUSIVE, summary="The engine is right.", details=()).remarking(
        status.detail
    )


def _under(record: Quarantine, result: ModelResult, is_new_engine: bool) -> ModelResult:
    if result.verdict is Verdict.HEALTHY and is_new_engine and not policy.ran_at_full_size(record, [result]):
        canary = f"canary --max-batch-size {record.applied.original_limit or 'LIMIT'} --json REPORT"
        summary = (
            f"A new engine is right up to the cap of {result.max_batch_size}, "
            "which proves nothing about larger batches."
        )
        advice = f"Check it with `{canary}`, then `release --verified REPORT`."
        return replace(result, verdict=Verdict.INCONCLUSIVE, summary=summary, details=(advice,))
    if not (result.verdict.faulty and record.mitigation and status_of(record).in_effect):
        return result
    if record.action in LIMITING:
        larger = "Triton now refuses larger requests" if record.action == "cap" else "larger requests are split to fit"
        capped = f"Capped at {record.mitigation.limit}: {larger}"
        result = replace(result, capped_from=record.applied.original_limit or None)
        return result.remarking(capped) if result.cap else result
    if record.barred:
        instead = f"It is rolled back to {versions_named(record.mitigation.hashes)}"
        return result.remarking(instead) if policy.is_barred(record, result) else result
    return result.remarking(
        "Its ONNX source is served instead" if record.action == "fallback" else "It is out of service"
    )
