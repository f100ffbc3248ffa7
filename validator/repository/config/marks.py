"""How a quarantine marks its own: a comment in a file, parameters in an override, and the models that it adds."""

import base64
import copy
import re
import uuid

from google.protobuf.message import DecodeError

from validator.core.errors import Refused
from validator.repository.config.reading import ModelConfig, parse_config
from validator.repository.config.splitting import own_name

COMMENT_START = b"# triton-validator: "
_COMMENT = re.compile(rb"^[ \t]*# triton-validator: [^\n]*(?:\n|\Z)", re.MULTILINE)
_FORMER_LIMIT = re.compile(rb"# triton-validator: max_batch_size was (?:not set \()?(\d{1,10})")
_ORIGINAL = "triton_validator_original"
_NONCE = "triton_validator_load"
COPY_PREFIX = "triton-validator-copy-"


def has_our_comment(content: bytes | None) -> bool:
    return bool(_COMMENT.search(content or b""))


def uncommented(content: bytes) -> bytes:
    return _COMMENT.sub(b"", content)


def former_limit(served: ModelConfig, content: bytes | None) -> int:
    """The limit that an override or the file's comment says that we lowered, or 0."""
    if is_marked(served):
        return int(under_mark(served).max_batch_size)
    found = _FORMER_LIMIT.search(content or b"")
    return int(found[1]) if found else 0


def is_marked(config: ModelConfig) -> bool:
    return _ORIGINAL in config.parameters


def marked(target: ModelConfig, original: ModelConfig) -> ModelConfig:
    """An override carries the config that it replaces, so no crash and no other replica can separate the two."""
    override = copy.deepcopy(target)
    packed = original.SerializeToString(deterministic=True)
    override.parameters[_ORIGINAL].string_value = base64.b64encode(packed).decode()
    return override


def with_nonce(override: ModelConfig) -> ModelConfig:
    """Equal to no other config, whether served now or loaded next."""
    unique = copy.deepcopy(override)
    unique.parameters[_NONCE].string_value = uuid.uuid4().hex
    return unique


def under_mark(served: ModelConfig) -> ModelConfig:
    """What Triton served before our override, or `served` itself if it is not ours."""
    if not is_marked(served):
        return served
    try:
        return type(served).FromString(base64.b64decode(served.parameters[_ORIGINAL].string_value))
    except (ValueError, DecodeError):
        raise Refused(f"its `{_ORIGINAL}` parameter is damaged; unload and load the model") from None


def unmarked(served: ModelConfig) -> ModelConfig:
    """The override as it would stand in a file: without our parameters, and with no versions pinned."""
    if not is_marked(served):
        return served
    config, original = copy.deepcopy(served), under_mark(served)
    for key in {_ORIGINAL, _NONCE}.intersection(config.parameters):
        del config.parameters[key]
    config.ClearField("version_policy")
    if original.HasField("version_policy"):
        config.version_policy.CopyFrom(original.version_policy)
    return config


def is_ours(name: str) -> bool:
    """A private copy, or the engine behind a splitter."""
    return name.startswith(COPY_PREFIX) or own_name(name) != name


def placeholder(member: ModelConfig) -> ModelConfig:
    """An ensemble that nobody calls, which holds the place of an engine of ours while that comes or goes.

    A first load and an unload turn Triton's readiness off while they last, and a reload does not. An ensemble loads and
    unloads at once. It needs a step, so this one passes its tensors through a model that is served.
    """
    config = parse_config(b'platform: "ensemble" version_policy { all {} }')
    config.max_batch_size = min(1, member.max_batch_size)
    step = config.ensemble_scheduling.step.add(model_name=member.name, model_version=-1)
    for side in ("input", "output"):
        for tensor in getattr(member, side):
            name = getattr(step, f"{side}_map")[tensor.name] = f"{side}_{tensor.name}"
            getattr(config, side).add(name=name, data_type=tensor.data_type, dims=tensor.dims)
    return config
