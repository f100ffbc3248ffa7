"""What the verdict on a pipeline does not cover."""

from dataclasses import replace

from validator.results import ModelResult, Verdict
from validator.results.checks import MERGED_REQUESTS, GapKind
from validator.runners.pipeline import PipelineRunner
from validator.settings import ModelSettings

_SETTLE = "use other `samples`, or `canary`, whose cache is empty"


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
