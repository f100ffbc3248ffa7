"""The two configs of a split: the splitter under the model's own name, and the capped engine behind it."""

import copy
import hashlib
import re
from collections.abc import Iterable, Sequence

from google.protobuf import text_format
from google.protobuf.field_mask_pb2 import FieldMask

from validator.repository.config.limits import without_cache
from validator.repository.config.reading import ModelConfig, parse_config
from validator.repository.config.syntax import ConfigError
from validator.repository.config.traits import instance_count

SPLITTER_FOLDER, SPLITTER_FILE = "triton_validator", "splitter.py"
"""Beside the config, with the file in a subfolder for each version. A deployment may replace a version's own folder,
and a Python model that lacks its file does not fail to load, but hangs Triton."""
_OWN_VERSIONS = "triton_validator_version_policy"
_ENGINE, _LIMIT, _COPIED = "triton_validator_engine", "triton_validator_limit", "triton_validator_versions"
"""The parameters that the splitter reads."""
_SECOND_NAME = re.compile(r"(.+)__capped_[0-9a-f]{8}", re.DOTALL)
_QUEUE_POLICY = ("default_queue_policy", "priority_queue_policy", "priority_levels", "default_priority_level")
_FORESEEN, _LEAST_DATE = 100, 100_000
_FEWEST_INSTANCES, _MOST_INSTANCES = 3, 8
"""Each is a process that handles one batch at a time, and copies tensors while the engine works for another."""


def second_name(model: str, capped: ModelConfig, engines: Iterable[str]) -> str:
    """Another for each config and engine, so that a model behind a splitter is replaced and never reloaded."""
    content = capped.SerializeToString(deterministic=True) + " ".join(engines).encode()
    return f"{model}__capped_{hashlib.sha256(content).hexdigest()[:8]}"


def own_name(name: str) -> str:
    """The name that clients know: that of the splitter, if this is the engine behind one."""
    found = _SECOND_NAME.fullmatch(name)
    return found[1] if found else name


def engine_behind(config: ModelConfig) -> str:
    """Empty unless this is a splitter. Its parameters may outlive it, in a config that was edited back by hand."""
    is_splitter = config.backend == "python" and _ENGINE in config.parameters
    return str(config.parameters[_ENGINE].string_value) if is_splitter else ""


def piece_size(splitter: ModelConfig) -> int:
    """The most rows that it passes on at once."""
    text = splitter.parameters[_LIMIT].string_value if _LIMIT in splitter.parameters else ""
    return int(text) if re.fullmatch(r"[1-9][0-9]{0,9}", text) else max(1, int(splitter.max_batch_size))


def foreseen_versions(versions: Sequence[str]) -> range:
    """Those that may come to replace these. The backend imports the splitter from a folder named after the version.

    Empty for numbers as large as dates, whose next one cannot be told.
    """
    newest = max(map(int, versions), default=1)
    return range(max(0, newest - _FORESEEN), newest + _FORESEEN + 1) if newest < _LEAST_DATE else range(0)


def copied_versions(splitter: ModelConfig) -> list[str] | None:
    """None if it serves no others."""
    return splitter.parameters[_COPIED].string_value.split() if _COPIED in splitter.parameters else None


def splitter_config(config: ModelConfig, engine: str, limit: int, versions: Sequence[str], pinned: bool) -> ModelConfig:
    """What clients see stays: the tensors, their labels, the limit and the queue policy."""
    splitter = without_cache(config)
    for field in ("platform", "runtime", "cc_model_filenames", "parameters", "optimization", "instance_group"):
        splitter.ClearField(field)
    for field in ("model_warmup", "batch_input", "model_repository_agents"):
        splitter.ClearField(field)
    for tensor in (*splitter.input, *splitter.output):
        tensor.ClearField("reshape")  # It is the engine's client, and clients deal in `dims`.
    # The backend imports VERSION.FILE from two folders above the file that is named.
    splitter.backend = "python"
    splitter.default_model_filename = f"../{SPLITTER_FOLDER}/{versions[0] if versions else 1}/{SPLITTER_FILE}"
    if pinned:
        splitter.version_policy.specific.versions[:] = map(int, versions)
    else:
        splitter.parameters[_COPIED].string_value = " ".join(versions)
    if config.HasField("version_policy"):
        policy = text_format.MessageToString(config.version_policy, as_one_line=True)
        splitter.parameters[_OWN_VERSIONS].string_value = policy
    splitter.parameters[_ENGINE].string_value, splitter.parameters[_LIMIT].string_value = engine, str(limit)
    group = splitter.instance_group.add(count=min(max(2 * instance_count(config), _FEWEST_INSTANCES), _MOST_INSTANCES))
    group.kind = group.KIND_CPU
    # Waiting requests go to an instance together. Only the engine's batcher should hold any back.
    splitter.dynamic_batching.SetInParent()
    splitter.dynamic_batching.ClearField("preferred_batch_size")
    splitter.dynamic_batching.ClearField("max_queue_delay_microseconds")
    return splitter


def untuned(edited: ModelConfig, splitter: ModelConfig) -> ModelConfig:
    """`edited` less what concerns only the splitter's processes, and would keep the engine from loading."""
    config = copy.deepcopy(edited)
    config.default_model_filename = splitter.default_model_filename
    if all(group.kind == group.KIND_CPU for group in config.instance_group):
        config.ClearField("instance_group")
        config.instance_group.extend(splitter.instance_group)
    return config


def behind_splitter(capped: ModelConfig) -> ModelConfig:
    """One request becomes several here, and no queue policy may refuse some of them."""
    engine = copy.deepcopy(capped)
    engine.ClearField("name")
    engine.version_policy.all.SetInParent()
    for tensor in engine.output:
        tensor.ClearField("label_filename")
    if engine.HasField("dynamic_batching"):
        for field in _QUEUE_POLICY:
            engine.dynamic_batching.ClearField(field)
    return engine


def own_version_policy(splitter: ModelConfig) -> ModelConfig:
    """A config with only the policy that the model had, if any."""
    if _OWN_VERSIONS not in splitter.parameters:
        return parse_config(b"")
    try:
        return parse_config(f"version_policy {{ {splitter.parameters[_OWN_VERSIONS].string_value} }}".encode())
    except ConfigError:
        problem = f"its `{_OWN_VERSIONS}` parameter is damaged; undo that edit, or release the quarantine"
        raise ConfigError(problem) from None


def rejoined(splitter: ModelConfig, engine: ModelConfig) -> ModelConfig:
    """The model's own config as a cap would have left it, from its two parts."""
    config = copy.deepcopy(engine)
    config.ClearField("version_policy")
    config.name = splitter.name
    config.MergeFrom(own_version_policy(splitter))
    if config.HasField("dynamic_batching"):
        FieldMask(paths=_QUEUE_POLICY).MergeMessage(splitter.dynamic_batching, config.dynamic_batching)
    labels = {tensor.name: tensor.label_filename for tensor in splitter.output}
    for tensor in config.output:
        tensor.label_filename = labels.get(tensor.name, "")
    return config
