"""Tell what Triton filled into a config from what someone else put there."""

from typing import Any

from google.protobuf.json_format import MessageToDict

from validator.repository.config.reading import ModelConfig

_FILLED_IN = frozenset({
    "name", "platform", "backend", "runtime", "max_batch_size",
    "input", "output", "data_type", "dims", "reshape", "is_shape_tensor", "is_non_linear_format_io",
    "kind", "input_pinned_memory", "output_pinned_memory", "max_sequence_idle_microseconds",
})  # fmt: skip
_FILE_ENDINGS = ("plan", "onnx", "py", "pt", "savedmodel", "graphdef", "xml", "dali")


def could_come_from(served: ModelConfig, given: ModelConfig) -> bool:
    """Whether Triton may have made `served` by loading `given`."""
    defaults: dict[str, list[Any]] = {
        "version_policy": [{"latest": {"num_versions": 1}}],
        "default_model_filename": [f"model.{ending}" for ending in _FILE_ENDINGS],
        "gpus": [list(range(len(group.gpus))) for group in served.instance_group],
        "preferred_batch_size": [[served.max_batch_size]],
        # Some backends get two instances on a CPU.
        "count": [1, 2] if all(group.kind == group.KIND_CPU for group in served.instance_group) else [1],
    }

    def completes(key: str, full: Any, part: Any) -> bool:
        if part is None and (key in _FILLED_IN or full in defaults.get(key, ())):
            return True
        if isinstance(full, dict) and key != "parameters":
            return all(completes(name, full.get(name), (part or {}).get(name)) for name in {*full, *(part or ())})
        if key in ("input", "output") and isinstance(full, list):
            by_name = {tensor.get("name"): tensor for tensor in full}
            return all(completes("", by_name.get(tensor.get("name")), tensor) for tensor in part)
        if key == "instance_group" and isinstance(full, list):
            groups = part or [{}]
            return len(full) == len(groups) and all(map(completes, [""] * len(full), full, groups))
        return bool(full == part)

    return completes("", *(MessageToDict(config, preserving_proto_field_name=True) for config in (served, given)))
