"""Find the user's own config behind one that Triton serves."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

from validator.quarantine.rules.mitigations import with_mitigation
from validator.quarantine.rules.observed import ConfigFile
from validator.quarantine.rules.text import parse_plain
from validator.repository.config import ModelConfig
from validator.repository.config.completion import could_come_from
from validator.repository.config.limits import with_limit, without_cache
from validator.repository.config.marks import is_marked, under_mark
from validator.repository.config.splitting import engine_behind
from validator.repository.config.traits import is_onnx, uses_tensorrt
from validator.state.record import Mitigation, Quarantine, as_bytes


@dataclass(frozen=True)
class Origin:
    config: ModelConfig
    """What is served, without our change."""
    is_foreign: bool = False
    """No file and no override of ours explains it: it came through the API, or the file has been edited since."""


def origin_of(
    served: ModelConfig, file: ConfigFile | None, mitigations: Sequence[Mitigation], record: Quarantine
) -> Origin:
    """`mitigations` are all that we may have applied, to this model or to a member."""
    if is_marked(served) or file is None:
        return Origin(under_mark(served))
    original = file.source.original
    is_ensemble = served.HasField("ensemble_scheduling")
    capped = any(0 < mitigation.limit == served.max_batch_size for mitigation in mitigations)
    if is_ensemble:
        lowered = [with_limit(original, served.max_batch_size)] * capped
        edited = [without_cache(config) for config in (original, *lowered)] if mitigations else []
    else:
        edited = [with_mitigation(original, mitigation) for mitigation in mitigations]
    if any(could_come_from(served, config) for config in (file.source.current, original, *edited)):
        return Origin(original)
    if file.recorded:
        before, written = (parse_plain(as_bytes(text)) for text in (file.recorded.original, file.recorded.written))
        if could_come_from(served, written) or could_come_from(served, before):
            return Origin(before)
    if not (is_ensemble or served.name == record.model) or (record.applied.trying and not record.applied.earlier):
        return Origin(served, is_foreign=True)
    # It was loaded from a file with our edit, and that file has been replaced since.
    if engine_behind(served):
        return Origin(original)
    if (
        is_onnx(served)
        and not uses_tensorrt(served)
        and any(mitigation.action == "fallback" for mitigation in mitigations)
    ):
        return Origin(original)
    if capped:
        lifted = copy.deepcopy(served)
        lifted.max_batch_size = original.max_batch_size or record.applied.original_limit
        if original.response_cache.enable:
            lifted.response_cache.enable = True
        return Origin(lifted)
    return Origin(served, is_foreign=True)
