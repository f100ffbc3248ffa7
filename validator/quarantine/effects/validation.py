"""Refuse a mitigation that would break a model. Asked when a quarantine begins, and for each redeployed config."""

from dataclasses import replace

import numpy as np

from validator.core.errors import InferenceError, Refused, TritonError, TritonUnreachable, ValidatorError
from validator.core.memory import request_byte_limit
from validator.engines.inspection import describe_plan, why_no_tensorrt
from validator.quarantine.effects.fallback import fallback_for
from validator.quarantine.effects.rollback import rollback_for
from validator.quarantine.effects.split import split_for
from validator.quarantine.effects.triton import TritonControl
from validator.quarantine.rules.diff import Diff
from validator.quarantine.rules.mitigations import fingerprint, profiles_of, require_safe, static_batch, with_mitigation
from validator.repository.buckets.files import readable
from validator.repository.config import ModelConfig
from validator.repository.config.traits import is_onnx, request_shapes, why_unprobeable
from validator.repository.files import engine_files
from validator.state.record import LIMITING, Mitigation, Quarantine
from validator.triton.wire import encode


def validated(change: Diff, triton: TritonControl | None, was_probed: bool = False) -> Quarantine:
    """The record, with all that its mitigation needs to know of this model. Changes nothing.

    `was_probed` says that a check has just run within the cap. One more request could only spoil a client's answer.
    """
    record, own = change.record, change.on_disk.own or change.in_triton.own
    if own is None or record.mitigation is None:
        where = " and is not served" if triton else ""
        raise Refused(f"{record.model} is in no repository given with --repository{where}")
    config, mitigation = own.source.original, record.mitigation
    if config.HasField("ensemble_scheduling") and not record.is_only_cache:
        raise Refused(
            f"{record.model} is an ensemble; quarantine the faulty member, and the ensemble is lowered with it. "
            "If `check` blames the pipeline itself, mend its steps or its config"
        )
    served_limit = _limit_as_served(change)
    for step in filter(None, (change.on_disk.own, change.in_triton.own)):
        require_safe(step.source.original, mitigation, served_limit)
    limit = config.max_batch_size or served_limit or 0
    if mitigation.action == "fallback":
        mitigation = fallback_for(change, triton, config, limit)
    elif mitigation.action == "rollback":
        mitigation = rollback_for(change, limit)
    elif mitigation.action in LIMITING and not mitigation.allows(config.max_batch_size):
        mitigation = _with_profiles(change, triton, config, mitigation, was_probed)
    if mitigation.action == "split":
        mitigation = split_for(change, config, mitigation, limit)
    return record.with_applied(
        mitigation=mitigation,
        validated=fingerprint(config),
        original_limit=limit,
        limit_was_filled_in=not config.max_batch_size,
    )


def _limit_as_served(change: Diff) -> int | None:
    """What Triton makes of the config's limit, where that is known."""
    applied = change.record.applied
    if applied.validated and not applied.limit_was_filled_in and not change.by_override:
        return None  # Triton may not have read a new file yet, and had no limit to fill into the old one.
    if applied.limit_was_filled_in and applied.original_limit:
        return applied.original_limit
    if change.served is None:
        return None
    return int(change.origins[change.model].config.max_batch_size or change.served.config.max_batch_size)


def _with_profiles(
    change: Diff, triton: TritonControl | None, config: ModelConfig, mitigation: Mitigation, was_probed: bool
) -> Mitigation:
    """With the profiles that it must drop, where those can be known before a load."""
    several, limit = len(profiles_of(config)) > 1, mitigation.limit
    if triton and change.served:
        served = change.served.config
        if not (was_probed and (len(change.engines) <= 1 or change.settings.dry_run)):
            size, max_bytes = min(limit, served.max_batch_size or limit), change.settings.max_request_bytes
            _require_batch_runs(triton, served, size, request_byte_limit(max_bytes))
        if mitigation.action == "split":  # A first load that fails leaves Triton not ready, so it is no way to ask.
            in_force = change.record.applied.earlier
            if in_force and in_force.limit == limit:
                return replace(mitigation, dropped_profiles=in_force.dropped_profiles)
            is_tried = False
        elif change.model in change.lagging:
            same_profiles = profiles_of(change.origins[change.model].config) == profiles_of(config)
            is_tried = change.seen.mode == "explicit" and same_profiles
        else:
            is_tried = profiles_of(served) == profiles_of(with_mitigation(config, mitigation))
        if is_tried or not several:
            return mitigation
    unfit = _unfit_profiles(change, config, limit)
    if unfit is None and several:
        raise Refused(
            f"one of its profiles ({', '.join(profiles_of(config))}) may have a static batch above {limit}, which "
            "would stop Triton from starting, and only explicit mode or TensorRT can tell. Run this where TensorRT is "
            f"installed, or keep the profiles that admit {limit} and set max_batch_size by hand"
        )
    return replace(mitigation, dropped_profiles=unfit or ())


def _require_batch_runs(triton: TritonControl, served: ModelConfig, size: int, max_bytes: int) -> None:
    """A request is the only way to learn that an engine's smallest batch lies above the cap."""
    shapes = request_shapes(served, size, 1, max_bytes)
    unbatched = _without_batch_axis(served) or any(tensor.is_shape_tensor for tensor in served.input)
    if why_unprobeable(served) or is_onnx(served) or unbatched or not shapes:
        return
    try:
        zeros = {spec.name: np.zeros(shape, spec.dtype) for spec, shape in shapes.items()}
        triton.server.infer(encode(served.name, "", zeros))
    except TritonUnreachable:
        raise
    except (TritonError, InferenceError) as error:
        if "shape of dimension 0 to be between" in str(error):
            raise Refused(static_batch(size, str(error))) from None


def _unfit_profiles(change: Diff, config: ModelConfig, limit: int) -> tuple[str, ...] | None:
    """The listed profiles whose smallest batch is above `limit`, or None if the plans cannot be read here."""
    folder = change.file.folder if change.file and not is_onnx(config) else None
    plans = [engine_files(folder, config, version) for version in change.engines]
    if not plans or not all(plans) or why_no_tensorrt():
        return None
    listed, unfit, unbatched = profiles_of(config) or ["0"], set(), _without_batch_axis(config)
    try:
        for facts in (describe_plan(readable(plan)) for files in plans for plan in files):
            batched = [spec.name for spec in facts.inputs if not spec.is_shape_tensor and spec.name not in unbatched]
            for name in listed:
                profile = facts.profiles[int(name)]
                unfit |= {name} if any(profile[each].min[0] > limit for each in batched if each in profile) else set()
    except (ValidatorError, ValueError, IndexError):
        return None
    if unfit == set(listed):
        raise Refused(static_batch(limit, "as read from the plan"))
    return tuple(sorted(unfit))


def _without_batch_axis(config: ModelConfig) -> set[str]:
    """The engine sees these flattened, so their first dimension is no batch size."""
    ragged = {tensor.name for tensor in config.input if tensor.allow_ragged_batch}
    return ragged | {name for entry in config.batch_input for name in entry.target_name}
