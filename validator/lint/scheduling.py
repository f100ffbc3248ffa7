"""Rules for batch sizes, the dynamic and sequence batchers, and instance groups."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from tritonclient.grpc import model_config_pb2 as pb

from validator.core.tensors import VARIABLE, fits
from validator.lint.findings import Caution, Error, Problems
from validator.lint.warmup import data_file_complaints
from validator.repository.folder import ModelFolder

_Control = pb.ModelSequenceBatching.Control
_ID_TYPES = (pb.TYPE_UINT64, pb.TYPE_INT64, pb.TYPE_UINT32, pb.TYPE_INT32, pb.TYPE_STRING)


def check_batch_sizes(model: ModelFolder) -> Problems:
    config, limit = model.config, model.config.max_batch_size
    if limit < 0:
        yield Error.BATCH_SIZE, f"max_batch_size is {limit}; it must be 0 or more"
        return
    for batcher in (config.dynamic_batching, config.sequence_batching.oldest):
        if outside := [size for size in batcher.preferred_batch_size if not 0 < size <= limit]:
            yield Error.BATCH_SIZE, f"preferred_batch_size {outside} must lie between 1 and max_batch_size, {limit}"
    cuda = config.optimization.cuda
    if config.backend == "tensorrt" and cuda.graphs and limit:
        for spec in cuda.graph_spec:
            lowest = spec.graph_lower_bound.batch_size if spec.HasField("graph_lower_bound") else spec.batch_size
            if not 1 <= lowest <= spec.batch_size <= limit:
                sizes = f"batch_size {spec.batch_size} and lower bound {lowest}"
                yield Error.BATCH_SIZE, f"a graph_spec has {sizes}; keep 1 <= lower bound <= batch_size <= {limit}"


def check_scheduler(model: ModelFolder) -> Problems:
    config = model.config
    for complaint in _queues(config.dynamic_batching):
        yield Error.SCHEDULER, complaint
    if config.response_cache.enable:
        if config.HasField("sequence_batching"):
            yield Error.SCHEDULER, "a sequence model cannot use the response_cache; turn it off"
        if config.model_transaction_policy.decoupled:
            yield Error.SCHEDULER, "a decoupled model cannot use the response_cache; turn it off"


def _queues(batcher: Any) -> Iterator[str]:
    levels = batcher.priority_levels
    if levels and not 1 <= batcher.default_priority_level <= levels:
        yield f"default_priority_level must lie between 1 and priority_levels, {levels}"
    if levels and any(not 1 <= level <= levels for level in batcher.priority_queue_policy):
        yield f"each key of priority_queue_policy must lie between 1 and priority_levels, {levels}"
    if batcher.preserve_ordering:
        if levels > 1:
            yield "preserve_ordering allows only one priority level"
        for policy in (batcher.default_queue_policy, *batcher.priority_queue_policy.values()):
            if policy.default_timeout_microseconds and policy.timeout_action == pb.ModelQueuePolicy.DELAY:
                yield "preserve_ordering does not go with the timeout_action DELAY"


def check_instance_groups(model: ModelFolder) -> Problems:
    kinds = pb.ModelInstanceGroup
    for group in model.config.instance_group:
        if group.gpus and group.kind in (kinds.KIND_CPU, kinds.KIND_MODEL):
            yield Error.INSTANCE_GROUP, f"a {kinds.Kind.Name(group.kind)} group lists `gpus`; remove them"
        if group.profile and model.config.platform != "tensorrt_plan":
            yield Error.INSTANCE_GROUP, "only a TensorRT model may list a `profile`; remove it"
        elif bad := [name for name in group.profile if profile_number(name) is None]:
            yield Error.INSTANCE_GROUP, f'profile {bad} is not a profile\'s number, such as "0"'
        if group.kind == kinds.KIND_CPU and model.config.backend == "tensorrt":
            yield Caution.ENGINE_ON_CPU, "NVIDIA's TensorRT backend refuses KIND_CPU; use KIND_GPU"


def profile_number(name: str) -> int | None:
    digits = re.match(r"\s*\+?([0-9]{1,9})", name)
    return int(digits[1]) if digits else None


def check_sequences(model: ModelFolder) -> Problems:
    batcher = model.config.sequence_batching
    if not 0 <= batcher.direct.minimum_slot_utilization <= 1:
        yield Error.SCHEDULER, "minimum_slot_utilization must lie between 0 and 1"
    for complaint in _controls(batcher.control_input):
        yield Error.SCHEDULER, complaint
    for state in batcher.state:
        for complaint in _initial_state(model, state):
            yield Error.SCHEDULER, f"the initial_state of {state.input_name!r} {complaint}"
    yield from _check_state_order(batcher.state)


def _check_state_order(states: Any) -> Problems:
    """Triton pairs the n-th output name with the n-th input name, each in sorted order, whatever the config pairs."""
    by_input = sorted(states, key=lambda state: state.input_name)
    for own, fed in zip(sorted(by_input, key=lambda state: state.output_name), by_input, strict=True):
        if own.input_name != fed.input_name and not own.use_same_buffer_for_input_output:
            yield (
                Error.STATE_ORDER,
                (
                    f"Triton would feed the state {own.output_name!r} into {fed.input_name!r}, not {own.input_name!r}; "
                    "rename the states so that their input names and their output names sort in the same order"
                ),
            )
            return


def _controls(inputs: Any) -> Iterator[str]:
    names = [entry.name for entry in inputs]
    if "" in names or len(set(names)) < len(names):
        yield "each control_input needs a name of its own"
    controls = [control for entry in inputs for control in entry.control]
    kind_names = {number: name for name, number in _Control.Kind.items()}
    for kind, count in Counter(control.kind for control in controls).items():
        if count > 1:
            yield f"{kind_names.get(kind, kind)} is given {count} times; keep one"
    for control in controls:
        pairs = [pair for pair in (control.int32_false_true, control.fp32_false_true, control.bool_false_true) if pair]
        if control.kind == _Control.CONTROL_SEQUENCE_CORRID:
            if pairs or control.data_type not in _ID_TYPES:
                yield "CONTROL_SEQUENCE_CORRID takes only a data_type: a 32- or 64-bit integer, or TYPE_STRING"
        elif [len(pair) for pair in pairs] != [2]:
            kind_name = kind_names.get(control.kind, control.kind)
            yield f"{kind_name} needs two values in one of int32_false_true, fp32_false_true and bool_false_true"


def _initial_state(model: ModelFolder, state: Any) -> Iterator[str]:
    if len(state.initial_state) > 1:
        yield "is given more than once"
    for initial in state.initial_state[:1]:
        if not initial.name:
            yield "needs a `name`"
        if initial.data_type != state.data_type:
            yield "must have the state's data_type"
        if VARIABLE in initial.dims or not fits(initial.dims, state.dims):
            yield f"needs fixed dims that fit the state's, {list(state.dims)}"
        elif initial.WhichOneof("state_data") is None:
            yield "needs zero_data or a data_file"
        elif initial.HasField("data_file"):
            yield from data_file_complaints(model, f"initial_state/{initial.data_file}", initial)
