"""Questions to ask of model configs, served or parsed from a file."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any

from tritonclient.grpc import model_config_pb2

from validator.core.errors import Refused
from validator.core.tensors import DTYPES, VARIABLE, Shape, Signature, TensorSpec
from validator.repository.config import ModelConfig

_BATCHES_IN_A_ROOMY_QUEUE = 3
"""A probe between its guards holds the engine for two full batches and a bit."""

Profile = Mapping[str, tuple[Shape, Shape]]
"""The smallest and the largest shape of each input, batch axis included."""

_SHAPE = re.compile(r"(.+):(\d{1,19}(?:x\d{1,19})*)")


def is_plan(config: ModelConfig) -> bool:
    return bool(config.platform == "tensorrt_plan" or config.backend == "tensorrt")


def is_onnx(config: ModelConfig) -> bool:
    return bool(config.platform == "onnxruntime_onnx" or config.backend == "onnxruntime")


def is_ensemble(config: ModelConfig) -> bool:
    return bool(config.HasField("ensemble_scheduling"))


def uses_tensorrt(config: ModelConfig) -> bool:
    """A plan, or an ONNX model that ONNX Runtime hands to TensorRT."""
    accelerators = config.optimization.execution_accelerators.gpu_execution_accelerator
    return is_plan(config) or (is_onnx(config) and any(entry.name == "tensorrt" for entry in accelerators))


def why_unprobeable(config: ModelConfig) -> str | None:
    if config.HasField("sequence_batching"):
        return "a sequence model keeps state between requests, and probes would take its clients' slots"
    if config.model_transaction_policy.decoupled:
        return "a decoupled model streams its replies, so there is no one answer to compare"
    return None


def model_file_name(config: ModelConfig) -> str:
    return str(config.default_model_filename or ("model.onnx" if is_onnx(config) else "model.plan"))


def instance_count(config: ModelConfig) -> int:
    return max(1, sum(max(1, group.count) * max(1, len(group.gpus)) for group in config.instance_group))


def signature_of(config: ModelConfig) -> Signature:
    profiles = len({profile for group in config.instance_group for profile in group.profile or ["0"]}) or 1
    inputs, outputs = (tuple(map(_spec, tensors)) for tensors in (config.input, config.output))
    kinds = {model_config_pb2.BatchInput.Kind.Name(entry.kind) for entry in config.batch_input}
    joins_rows = bool(kinds) and kinds.isdisjoint(("BATCH_ITEM_SHAPE", "BATCH_ITEM_SHAPE_FLATTEN"))
    return Signature(inputs, outputs, config.max_batch_size, profiles, joins_rows)


def request_shapes(config: ModelConfig, rows: int, length: int, max_bytes: int) -> dict[TensorSpec, Shape] | None:
    """Of the required inputs, with each variable axis at `length`. None if the request or its reply is too large."""
    signature, batch = signature_of(config), (rows,) if rows else ()
    inputs, outputs = (
        {spec: (*batch, *(length if size == VARIABLE else size for size in spec.shape)) for spec in specs}
        for specs in ([spec for spec in signature.inputs if not spec.optional], signature.outputs)
    )
    sizes = (sum(math.prod(shape) * spec.dtype.itemsize for spec, shape in side.items()) for side in (inputs, outputs))
    return inputs if max(sizes) <= max_bytes else None


def type_name(data_type: int) -> str:
    known = data_type in model_config_pb2.DataType.values()
    return str(model_config_pb2.DataType.Name(data_type) if known else data_type)


def backend_shape(tensor: Any) -> list[int]:
    """What the backend is given, without the batch axis."""
    return list(tensor.reshape.shape if tensor.HasField("reshape") else tensor.dims)


def _spec(tensor: Any) -> TensorSpec:
    name = model_config_pb2.DataType.Name(tensor.data_type).removeprefix("TYPE_")
    return TensorSpec(
        name=tensor.name,
        dtype=DTYPES.get(name, DTYPES["BYTES"]),
        shape=tuple(tensor.dims),
        optional=getattr(tensor, "optional", False),
        is_shape_tensor=tensor.is_shape_tensor,
        is_non_linear=tensor.is_non_linear_format_io,
        is_ragged=getattr(tensor, "allow_ragged_batch", False),
    )


@dataclass(frozen=True)
class QueuePolicy:
    """The strictest over all priority levels, since we cannot tell which of them clients use. 0 stands for none."""

    merges: bool
    delay: float
    timeout: float
    size: int
    is_tight: bool
    """Requests that arrive during one of our probes could fill the queue."""
    low_priority: int
    """The last level, if that is below the default."""


def queue_policy(config: ModelConfig) -> QueuePolicy:
    batcher = config.dynamic_batching
    policies = [batcher.default_queue_policy, *batcher.priority_queue_policy.values()]
    rejecting = (each for each in policies if each.timeout_action == model_config_pb2.ModelQueuePolicy.REJECT)
    size = min(filter(None, (each.max_queue_size for each in policies)), default=0)
    return QueuePolicy(
        merges=config.max_batch_size > 1 and config.HasField("dynamic_batching"),
        delay=batcher.max_queue_delay_microseconds / 1e6,
        timeout=min(filter(None, (each.default_timeout_microseconds for each in rejecting)), default=0) / 1e6,
        size=size,
        is_tight=0 < size < _BATCHES_IN_A_ROOMY_QUEUE * config.max_batch_size,
        low_priority=batcher.priority_levels if batcher.priority_levels > batcher.default_priority_level else 0,
    )


def builds_on_demand(config: ModelConfig) -> bool:
    return uses_tensorrt(config) and not is_plan(config)


def declared_profile(config: ModelConfig) -> Profile | None:
    """None if it leaves out an input whose shape can vary: ONNX Runtime then rebuilds at each new extreme."""
    accelerators = config.optimization.execution_accelerators.gpu_execution_accelerator
    parameters = next(dict(each.parameters) for each in accelerators if each.name == "tensorrt")
    lowest, highest = (_shapes(parameters.get(f"trt_profile_{end}_shapes", "")) for end in ("min", "max"))
    profile = {}
    for tensor in config.input:
        ends = lowest.get(tensor.name, ()), highest.get(tensor.name, ())
        batch_axes = int(config.max_batch_size > 0)
        if all(len(end) == batch_axes + len(tensor.dims) for end in ends):
            profile[tensor.name] = ends
        elif all(ends) and VARIABLE not in tensor.dims:  # A `reshape` lies between, and only the batch varies.
            profile[tensor.name] = (*ends[0][:batch_axes], *tensor.dims), (*ends[1][:batch_axes], *tensor.dims)
        elif config.max_batch_size > 1 or VARIABLE in tensor.dims:
            return None
    return profile


def profile_of_sizes(config: ModelConfig, sizes: Collection[int]) -> Profile:
    """For a model of fixed dimensions."""
    return {tensor.name: ((min(sizes), *tensor.dims), (max(sizes), *tensor.dims)) for tensor in config.input}


def _shapes(text: str) -> dict[str, Shape]:
    """From `ids:1x16,mask:1x16`. A name comes again for each further profile, and the first one counts."""
    matches = filter(None, (_SHAPE.fullmatch(part.strip()) for part in reversed(text.split(","))))
    return {match[1]: tuple(map(int, match[2].split("x"))) for match in matches}


def members_of(config: ModelConfig) -> list[str]:
    return sorted({step.model_name for step in config.ensemble_scheduling.step})


def with_members(names: Sequence[str], members: Mapping[str, Sequence[str]]) -> list[str]:
    """These models and all that they contain, each member before its ensemble. Tolerates cycles."""
    ordered: dict[str, None] = {}
    pending, opened = list(reversed(names)), set()
    while pending:
        name = pending[-1]
        if name in opened:
            ordered[pending.pop()] = None
        else:
            opened.add(name)
            pending.extend(reversed(members.get(name, ())))
    return list(ordered)


def ensembles_above(model: str, members: Mapping[str, Collection[str]]) -> list[str]:
    """Innermost first."""
    found = {model}
    while more := {name for name in members if name not in found and not found.isdisjoint(members[name])}:
        found |= more
    graph = {name: sorted(found.intersection(members.get(name, ()))) for name in sorted(found)}
    try:
        return [name for name in TopologicalSorter(graph).static_order() if name != model]
    except CycleError as error:
        raise Refused(f"the ensembles {', '.join(error.args[1])} contain each other; correct them") from None
