"""Questions to ask of a model config, served or parsed from a file."""

import math
from typing import Any

from tritonclient.grpc import model_config_pb2

from validator.modelconfig import ModelConfig
from validator.tensors import DTYPES, VARIABLE, Shape, Signature, TensorSpec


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
