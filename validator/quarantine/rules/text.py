"""Our edit to a config: making it, and finding the user's own config behind it. Pure."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

from validator.quarantine.rules.mitigations import with_mitigation
from validator.quarantine.rules.observed import ConfigFile
from validator.repository.config import ModelConfig, parse_config
from validator.repository.config.completion import could_come_from
from validator.repository.config.limits import with_limit, without_cache
from validator.repository.config.marks import COMMENT_START, has_our_comment, is_marked, uncommented, under_mark
from validator.repository.config.rewrite import line_end, rewrite, undo
from validator.repository.config.splitting import engine_behind, untuned
from validator.repository.config.syntax import ConfigError, parse_fields
from validator.repository.config.traits import is_onnx, uses_tensorrt
from validator.state.patch import EDIT_KEY, EDIT_LINE, without_edit_line
from validator.state.record import Edit, Mitigation, Quarantine, as_bytes, as_text

_COMMENT_LENGTH = 240


def parse_plain(content: bytes | None) -> ModelConfig:
    return plain(parse_config(content or b""))


def plain(config: ModelConfig) -> ModelConfig:
    """Takes out the parameter of our edit, which only Triton's comparison of configs needs to see."""
    if EDIT_KEY in config.parameters:
        del config.parameters[EDIT_KEY]
    return config


def with_our_edit(original: bytes | None, target: ModelConfig, comment: str | None) -> bytes | None:
    """`original` is None for a model with no config file."""
    if parse_plain(original) == target:
        return original
    content = rewrite(original or b"", target)
    if comment is None:
        return content
    text = " ".join(comment.split()).encode("unicode_escape")[:_COMMENT_LENGTH]
    limit_at = next((field.start for field in reversed(parse_fields(content)) if field.name == "max_batch_size"), 0)
    line_start = content.rfind(b"\n", 0, limit_at) + 1
    content = content[:line_start] + COMMENT_START + text + line_end(content) + content[line_start:]
    if not engine_behind(target):
        content = EDIT_LINE.encode() + line_end(content) + content
    if parse_plain(content) != target:
        raise ConfigError("this spelling cannot be edited safely; make the change by hand")
    return content


def without_our_edit(current: bytes | None, edit: Edit | None) -> bytes | None:
    if edit is None or current is None:
        return current
    original, written = as_bytes(edit.original), as_bytes(edit.written) or b""
    if _stripped(current) == _stripped(written):
        return original
    now, ours = parse_plain(current), parse_plain(written)
    if not (_derives_from(now, ours) or has_our_comment(current)):
        return current
    if engine_behind(now) and engine_behind(ours):
        current = rewrite(current, untuned(now, ours))
    content = undo(_stripped(current), original or b"", _stripped(written))
    # Someone may have chosen a limit of their own, too low for the sizes that we have just put back.
    config = parse_plain(content)
    return rewrite(content, with_limit(config, config.max_batch_size) if config.max_batch_size else config)


def _stripped(content: bytes) -> bytes:
    return as_bytes(without_edit_line(as_text(uncommented(content)) or "")) or b""


def _derives_from(now: ModelConfig, ours: ModelConfig) -> bool:
    """A newly deployed file is wholly the user's. One that a formatter stripped of comments is still partly ours."""
    is_alike = all(getattr(now, name) == getattr(ours, name) for name in ("max_batch_size", "platform", "backend"))
    return is_alike or bool(engine_behind(now))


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
        uncapped = copy.deepcopy(served)
        uncapped.max_batch_size = original.max_batch_size or record.applied.original_limit
        if original.response_cache.enable:
            uncapped.response_cache.enable = True
        return Origin(uncapped)
    return Origin(served, is_foreign=True)
