"""What each mitigation does to a config, and when none is safe. Pure: configs in, new configs out."""

import copy
import hashlib
import itertools

from google.protobuf import text_format

from validator.core.errors import Refused
from validator.repository.config import ModelConfig, parse_config
from validator.repository.config.limits import drop_where, with_limit, without_cache
from validator.repository.config.splitting import behind_splitter, splitter_config
from validator.repository.config.traits import is_onnx, is_plan
from validator.state.record import LIMITING, Mitigation

_MOST_TRIALS = 32


def with_mitigation(config: ModelConfig, mitigation: Mitigation) -> ModelConfig:
    if mitigation.action == "fallback":
        return without_cache(_from_onnx(_completed(config, mitigation.filled_in), mitigation.onnx_name))
    if mitigation.action == "split":
        completed = _completed(config, mitigation.filled_in)
        return splitter_config(
            completed, mitigation.second_name, mitigation.limit, [*mitigation.hashes], mitigation.pinned
        )
    if mitigation.action in ("rollback", "uncache"):
        return without_cache(config)
    return _capped(config, mitigation) if mitigation.limit else config


def capped_engine(config: ModelConfig, split: Mitigation) -> ModelConfig:
    return behind_splitter(_capped(config, split))


def _capped(config: ModelConfig, mitigation: Mitigation) -> ModelConfig:
    capped = with_limit(config, min(mitigation.limit, config.max_batch_size or mitigation.limit))
    _drop_profiles(capped, mitigation.dropped_profiles)
    return without_cache(capped)


def profiles_of(config: ModelConfig) -> list[str]:
    if not any(group.profile for group in config.instance_group):
        return []
    return sorted({profile for group in config.instance_group for profile in group.profile or ["0"]})


def profiles_to_drop(config: ModelConfig) -> list[tuple[str, ...]]:
    """Guesses for Triton to judge, fewest first: the first one that loads keeps every profile that admits the cap."""
    listed = profiles_of(config)
    guesses = (guess for count in range(len(listed) or 1) for guess in itertools.combinations(listed, count))
    return list(itertools.islice(guesses, _MOST_TRIALS))


def fingerprint(config: ModelConfig) -> str:
    return hashlib.sha256(config.SerializeToString(deterministic=True)).hexdigest()[:16]


def require_safe(config: ModelConfig, mitigation: Mitigation, served_limit: int | None) -> None:
    """`served_limit` is what Triton made of the config, where that is known."""
    if mitigation.action == "fallback" and (feature := _tensorrt_only(config)):
        raise Refused(f"ONNX Runtime cannot serve it: {feature}. Cap or unload it instead")
    if mitigation.action not in LIMITING:
        return
    if (
        mitigation.action == "cap"
        and config.HasField("sequence_batching")
        and not config.sequence_batching.HasField("oldest")
    ):
        raise Refused(
            "it uses direct sequence batching, where a cap takes away the slots of live sequences and new ones hang. "
            "Lower max_batch_size and add instances by hand, or rebuild the engine"
        )
    if config.max_batch_size or served_limit:
        return
    if served_limit == 0 or any(tensor.dims for tensor in (*config.input, *config.output)):
        hint = "If Triton fills the limit in, run this while it serves the model. " if served_limit is None else ""
        raise Refused(
            "it has a static batch: with max_batch_size 0, `dims` is the whole shape, and a limit would add an axis "
            f"and fail every request. {hint}Otherwise rebuild the engine, or use `fallback` or `unload`"
        )


def static_batch(size: int, evidence: str) -> str:
    return (
        f"its engine has a static batch, or none as small as {size}, so Triton could not load it capped ({evidence}). "
        "Rebuild it with a profile that starts at 1, or use `fallback` or `unload`"
    )


def filled_in(config: ModelConfig, served: ModelConfig | None, limit: int) -> str:
    """For another backend's config to spell out: ONNX Runtime's would fill in a limit of 4, or add no batcher."""
    part = type(config)(max_batch_size=limit)
    if served:
        part.input.extend(served.input)
        part.output.extend(served.output)
    elif not (config.input and config.output and all(map(_is_complete, (*config.input, *config.output)))):
        raise Refused("its config leaves tensors for Triton to fill in; run this while Triton serves the model")
    if served.HasField("dynamic_batching") if served else limit > 1 and not is_onnx(config):
        part.dynamic_batching.SetInParent()
    return text_format.MessageToString(part, as_one_line=True)


def _completed(config: ModelConfig, filled_in: str) -> ModelConfig:
    config, part = copy.deepcopy(config), parse_config(filled_in.encode())
    config.max_batch_size = config.max_batch_size or part.max_batch_size
    for listed, served in ((config.input, part.input), (config.output, part.output)):
        by_name = {tensor.name: tensor for tensor in listed}
        for tensor in served:
            if tensor.name not in by_name:
                listed.append(tensor)
            elif not _is_complete(by_name[tensor.name]):
                by_name[tensor.name].CopyFrom(tensor)
    if part.HasField("dynamic_batching") and not config.WhichOneof("scheduling_choice"):
        config.dynamic_batching.SetInParent()
    return config


def _is_complete(tensor: ModelConfig) -> bool:
    return bool(tensor.data_type and tensor.dims)


def _from_onnx(config: ModelConfig, file_name: str) -> ModelConfig:
    config = copy.deepcopy(config)
    drop_where(
        config.optimization.execution_accelerators.gpu_execution_accelerator, lambda each: each.name == "tensorrt"
    )
    if is_onnx(config):
        return config
    if config.backend or not is_plan(config):
        config.backend = "onnxruntime"
    if config.platform:
        config.platform = "onnxruntime_onnx"
    if config.default_model_filename or file_name != "model.onnx":
        config.default_model_filename = file_name
    config.ClearField("cc_model_filenames")
    config.ClearField("parameters")
    if config.optimization.HasField("cuda"):
        config.optimization.ClearField("cuda")
    for group in config.instance_group:
        group.ClearField("profile")
    return config


def _tensorrt_only(config: ModelConfig) -> str | None:
    for tensor in (*config.input, *config.output):
        if tensor.is_shape_tensor:
            return f"{tensor.name} is a shape tensor"
        if tensor.is_non_linear_format_io:
            return f"{tensor.name} has a non-linear format"
    optional = [tensor.name for tensor in config.input if tensor.optional]
    return f"{optional[0]} is optional in a model that batches" if optional and config.max_batch_size else None


def _drop_profiles(config: ModelConfig, dropped: tuple[str, ...]) -> None:
    kept = [profile for profile in profiles_of(config) if profile not in dropped]
    for group in config.instance_group if kept else ():
        listed = group.profile or ["0"]
        if any(profile in dropped for profile in listed):
            group.profile[:] = [profile for profile in listed if profile not in dropped] or kept
