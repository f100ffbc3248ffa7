"""Compare a new version that has no reference with the version that it replaces.

Agreement shows that a rebuilt engine still computes the same function. A difference proves nothing, since a retrained
model differs too, so it is `suspect` and never `wrong`.
"""

import copy
from collections.abc import Callable
from dataclasses import replace

from validator.check.options import CheckOptions, ProbeEvent
from validator.check.server import check_model
from validator.core.errors import TritonError, TritonUnreachable
from validator.core.results import GapKind, ModelResult, ReferenceInfo, Verdict
from validator.core.settings import Settings
from validator.core.text import percent
from validator.repository.config import ModelConfig
from validator.repository.folder import ModelFolder
from validator.runners.references import ShadowReference
from validator.triton.served import served_model
from validator.triton.server import TritonServer

PROVIDER = "previous_version"


def replaced_version(model: ModelFolder, result: ModelResult) -> int | None:
    """None unless this is the newest version served, and a comparison could add to its verdict."""
    only_ran_alone = result.verdict is Verdict.INCONCLUSIVE and result.sizes_confirmed == (1,)
    if result.reference or result.errored or not (result.verdict is Verdict.HEALTHY or only_ran_alone):
        return None
    if [result.version] != [str(version) for version in model.versions[-1:]]:
        return None
    older = [version for version in model.versions_present if version < model.versions[-1]]
    return max((version for version in older if model.file(version).exists()), default=None)


def compare_versions(
    server: TritonServer,
    settings: Settings,
    config: ModelConfig,
    result: ModelResult,
    previous: int,
    on_step: Callable[[ProbeEvent], None],
) -> ModelResult:
    """`config` is the one that the model was loaded with."""
    both = copy.deepcopy(config)
    both.version_policy.specific.versions[:] = [previous, int(result.version)]
    try:
        server.load(result.name, both)
        old, new = (served_model(server, result.name, version) for version in (str(previous), result.version))
        compared = check_model(server, settings, new, CheckOptions(on_step), reference=ShadowReference(server, old))
    except TritonUnreachable as error:
        # If the old engine took Triton down, the models after it would pass with no comparison.
        return replace(_not_compared(result, previous, str(error)), verdict=Verdict.INCONCLUSIVE, errored=True)
    except TritonError as error:
        return _not_compared(result, previous, str(error))
    return _combine(result, compared, previous)


def _combine(result: ModelResult, compared: ModelResult, previous: int) -> ModelResult:
    if compared.reference is None or compared.reference_divergence is None:
        whys = (gap.why for gap in compared.gaps if gap.kind is GapKind.REFERENCE)
        return _not_compared(result, previous, next(whys, compared.summary))
    if compared.verdict in (Verdict.INCONCLUSIVE, Verdict.BATCH_DIVERGENT):
        return replace(compared, reference=None)
    apart = percent(compared.reference_divergence)
    if compared.verdict is Verdict.HEALTHY:
        compared = compared.remarking(f"The reference is version {previous}, so a fault that both share would pass")
    else:
        details = (
            "If the weights are the same, one of the two engines is wrong.",
            "To settle it, put its model.onnx beside the plan.",
            "If it was retrained, --retrained leaves this comparison out.",
        )
        summary = f"It differs from version {previous}, which it replaces, by {apart}."
        compared = replace(compared, verdict=Verdict.SUSPECT, summary=summary, details=details)
    own = ("verdict", "summary", "details", "gaps", "checks", "reference_divergence", "reference_limit", "finished_at")
    return replace(
        result,
        **{key: getattr(compared, key) for key in own},
        reference=ReferenceInfo(f"version {previous} of {result.name}", PROVIDER),
        rows_sent=result.rows_sent + compared.rows_sent,
        busy_seconds=result.busy_seconds + compared.busy_seconds,
    )


def _not_compared(result: ModelResult, previous: int, why: str) -> ModelResult:
    return result.remarking(f"It could not be compared with version {previous}: {why.strip()}")
