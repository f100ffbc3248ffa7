"""Our edit as text in a config file: making it, and telling it from the user's own. Pure."""

from validator.repository.config import ModelConfig, parse_config
from validator.repository.config.limits import with_limit
from validator.repository.config.marks import COMMENT_START, has_our_comment, uncommented
from validator.repository.config.rewrite import line_end, rewrite, undo
from validator.repository.config.splitting import engine_behind, untuned
from validator.repository.config.syntax import ConfigError, parse_fields
from validator.state.patch import EDIT_KEY, EDIT_LINE, without_edit_line
from validator.state.record import Edit, as_bytes, as_text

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
