"""Rules for batch sizes, the dynamic batcher and instance groups."""

import re
from collections.abc import Iterator
from typing import Any

from tritonclient.grpc import model_config_pb2 as pb

from validator.lint.findings import Caution, Error, Problems
from validator.repository.folder import ModelFolder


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
