"""The TensorRT backend's rules."""

from collections.abc import Sequence
from dataclasses import dataclass

from validator.core.tensors import TRITON_NAMES, VARIABLE, fits
from validator.demo.load_rules.tensors import (
    KINDS,
    Config,
    Refused,
    Tensor,
    Tensors,
    add_batcher,
    dims_of,
    entry_for,
    has_its_own_shape,
    listed,
    shape_refusal,
    supplied_by_triton,
    whole_shape,
)
from validator.engines.facts import PlanFacts

COMPUTE_CAPABILITY = "9.0"
"""A CPU has none, so the stand-in answers to this key of `cc_model_filenames`."""
USUAL_LIMIT = 8
"""Filled in for a stand-in with no profiles, which takes any limit."""


@dataclass(frozen=True)
class Engine:
    profiles: Sequence[tuple[int, int]]
    """The smallest and largest batch of each. With none, any batch runs."""
    tensors: Tensors | None
    """None to take the config's word for them."""


def real_engine(facts: PlanFacts) -> Engine:
    data = [spec.name for spec in facts.inputs if spec.shape and not spec.is_shape_tensor]
    profiles = [
        (min(profile[name].min[0] for name in data), min(profile[name].max[0] for name in data))
        for profile in (facts.profiles if data else ())
    ]
    tensors = {
        kind: {spec.name: Tensor(f"TYPE_{TRITON_NAMES[spec.dtype]}", list(spec.shape)) for spec in specs}
        for kind, specs in zip(KINDS, (facts.inputs, facts.outputs), strict=True)
    }
    return Engine(profiles, tensors)


def file_name(config: Config) -> str:
    return str(config["cc_model_filenames"].get(COMPUTE_CAPABILITY) or config["default_model_filename"] or "model.plan")


def leaves_gaps(config: Config) -> bool:
    """Whether `complete` needs the engine's tensors."""
    entries = [entry for kind in KINDS for entry in config[kind]]
    described = all(entry["dims"] and entry["data_type"] != "TYPE_INVALID" for entry in entries)
    return not (config["max_batch_size"] and config["input"] and config["output"] and described)


def complete(config: Config, engine: Engine) -> None:
    limit = _engine_limit(config, engine) if _dims_allow_batching(config, engine.tensors) else 0
    _refuse_above(config, limit)
    config["max_batch_size"] = config["max_batch_size"] or limit
    # The engine's limit decides, so a cap of 1 gets a batcher too.
    if limit > 1:
        add_batcher(config)
    if engine.tensors is None:
        return
    for _, entry, tensor in listed(config, engine.tensors):
        if entry["data_type"] == "TYPE_INVALID":
            entry["data_type"] = tensor.data_type
        if not entry["dims"]:
            entry.update(entry_for(config, entry["name"], tensor), data_type=entry["data_type"])
    for kind in KINDS:
        config[kind] = config[kind] or [entry_for(config, *named) for named in engine.tensors[kind].items()]


def check(config: Config, engine: Engine) -> None:
    for entry in config["input"]:
        if entry["optional"]:
            raise Refused(
                f"'optional' is set to true for input '{entry['name']}' "
                "while the backend model doesn't support optional input"
            )
    if engine.tensors is not None:
        _check_tensors(config, engine.tensors)
    if not (cap := config["max_batch_size"]):
        return
    cuda = config.get("optimization", {}).get("cuda", {})
    for spec in cuda.get("graph_spec", []) if cuda.get("graphs") else []:
        if max(spec["batch_size"], spec.get("graph_lower_bound", {}).get("batch_size", 0)) > cap:
            raise Refused(f"graph spec expects 'batch_size' to be >= 1 and <= {cap}")
    # The real backend checks this only while it auto-completes, which most tests turn off to save time.
    _refuse_above(config, _engine_limit(config, engine))
    # A ragged input is set to its profile's own largest shape, whatever the cap.
    batched = not all(entry["allow_ragged_batch"] for entry in config["input"])
    if batched and any(low > cap for low, _ in _profiles_in_use(config, engine)):
        raise Refused(f"trt failed to set binding dimension to [{cap},...]")


def _check_tensors(config: Config, tensors: Tensors) -> None:
    for kind, entry, tensor in listed(config, tensors):
        if entry["data_type"] != tensor.data_type:
            raise Refused(
                f"unexpected datatype {tensor.data_type} for inference {kind} '{entry['name']}', "
                f"expecting {entry['data_type']} for {config['name']}"
            )
        if tensor.shape and not has_its_own_shape(config, entry) and not fits(whole_shape(config, entry), tensor.shape):
            raise shape_refusal(config, entry, tensor)
    for kind in KINDS:
        known = supplied_by_triton(config) | {entry["name"] for entry in config[kind]}
        if missing := [name for name in tensors[kind] if name not in known]:
            raise Refused(f"expected configuration for {kind} '{missing[0]}' for {config['name']}")


def _dims_allow_batching(config: Config, tensors: Tensors | None) -> bool:
    """`dims` of the engine's full rank leave no room for a batch axis."""
    if tensors is None:
        return bool(config["max_batch_size"])
    if any(entry["allow_ragged_batch"] for entry in config["input"]):
        return True
    hints = [
        len(dims_of(entry)) + 1 == len(tensor.shape)
        for _, entry, tensor in listed(config, tensors)
        if dims_of(entry) and tensor.shape and not entry["is_shape_tensor"]
    ]
    return not hints or any(hints)


def _engine_limit(config: Config, engine: Engine) -> int:
    if engine.profiles:
        return max(high for _, high in _profiles_in_use(config, engine))
    inputs = engine.tensors["input"].values() if engine.tensors else ()
    fixed = [tensor.shape[0] for tensor in inputs if tensor.shape and tensor.shape[0] != VARIABLE]
    return min(fixed, default=max(config["max_batch_size"], USUAL_LIMIT))


def _profiles_in_use(config: Config, engine: Engine) -> list[tuple[int, int]]:
    if not engine.profiles:
        return []
    chosen = [int(index) for group in config["instance_group"] for index in group["profile"]] or [0]
    if (last := max(chosen)) >= len(engine.profiles):
        raise Refused(f"unable to autofill for '{config['name']}', configuration specified invalid profile {last}")
    return [engine.profiles[index] for index in chosen]


def _refuse_above(config: Config, limit: int) -> None:
    if config["max_batch_size"] > limit:
        raise Refused(
            f"autofill failed for model '{config['name']}': configuration specified max-batch "
            f"{config['max_batch_size']} but TensorRT engine only supports max-batch {limit}"
        )
