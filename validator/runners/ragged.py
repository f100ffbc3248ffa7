"""How Triton joins the requests of one execution, and the ONNX source of a model with ragged batching."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from google.protobuf import json_format

from validator.core.errors import InferenceError
from validator.core.results import ReferenceInfo
from validator.core.tensors import DTYPES, VARIABLE, Array, Signature, Tensors, TensorSpec
from validator.repository.config import ModelConfig
from validator.repository.config.traits import backend_shape
from validator.runners.base import Reply
from validator.runners.cached import CachedReference


def _counts(parts: Sequence[Array]) -> list[int]:
    """One for each request, however many rows it has."""
    return [part.size for part in parts]


def _row_shapes(parts: Sequence[Array]) -> Array:
    return np.array([part.shape[1:] for part in parts for _ in range(len(part))])


_BATCH_INPUTS: Mapping[str, Callable[[Sequence[Array]], Any]] = {
    "BATCH_ELEMENT_COUNT": _counts,
    "BATCH_ACCUMULATED_ELEMENT_COUNT": lambda parts: np.cumsum(_counts(parts)),
    "BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO": lambda parts: np.cumsum([0, *_counts(parts)]),
    # Triton leaves its values unset.
    "BATCH_MAX_ELEMENT_COUNT_AS_SHAPE": lambda parts: np.zeros(max(_counts(parts))),
    "BATCH_ITEM_SHAPE": _row_shapes,
    "BATCH_ITEM_SHAPE_FLATTEN": lambda parts: _row_shapes(parts).ravel(),
}


class Joining:
    def __init__(self, config: Mapping[str, Any]) -> None:
        """`config` is a model config as JSON, which may leave out fields that have their default."""
        self._batches = config.get("max_batch_size", 0) > 0
        self.ragged = {entry["name"] for entry in config.get("input", ()) if entry.get("allow_ragged_batch")}
        self.supplied, self.scattered = (
            {name: entry for entry in config.get(key, ()) for name in entry["target_name"]}
            for key in ("batch_input", "batch_output")
        )
        self._output_shapes = {
            entry["name"]: [VARIABLE] * self._batches
            + list(map(int, entry["reshape"].get("shape", ()) if "reshape" in entry else entry.get("dims", ())))
            for entry in config.get("output", ())
        }

    def join(self, requests: Sequence[Tensors]) -> Tensors:
        joined = {}
        for name in requests[0]:
            parts = [each[name].ravel() if name in self.ragged else each[name] for each in requests]
            joined[name] = np.concatenate(parts) if parts[1:] else parts[0]
        for name, entry in self.supplied.items():
            compute = _BATCH_INPUTS[entry.get("kind", "BATCH_ELEMENT_COUNT")]
            values = compute([each[entry["source_input"][0]] for each in requests])
            joined[name] = np.asarray(values, DTYPES[entry["data_type"].removeprefix("TYPE_")])
        return joined

    def split(self, outputs: Tensors, requests: Sequence[Tensors]) -> list[Tensors]:
        columns = {name: self._divide(name, values, requests) for name, values in outputs.items()}
        return [{name: parts[number] for name, parts in columns.items()} for number in range(len(requests))]

    def scatter(self, name: str, values: Array, requests: Sequence[Tensors]) -> list[Array]:
        """Each variable axis of a `batch_output` is as long as the same axis of the request's source input."""
        declared, source = self._output_shapes[name], self.scattered[name]["source_input"][0]
        try:
            shapes = [
                [each[source].shape[axis] if size == VARIABLE else size for axis, size in enumerate(declared)]
                for each in requests
            ]
            parts = np.split(values.ravel(), np.cumsum([math.prod(shape) for shape in shapes]))
            return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=False)]
        except (IndexError, ValueError):
            raise InferenceError(f"its {values.size} values of {name} do not fill the shape of {source}") from None

    def _divide(self, name: str, values: Array, requests: Sequence[Tensors]) -> list[Array]:
        if name in self.scattered:
            return self.scatter(name, values, requests)
        if not self._batches:
            return [values]
        return np.split(values, np.cumsum([len(next(iter(each.values()))) for each in requests]))[:-1]


class RaggedReference:
    """Takes the config's inputs, and runs them as one request. A file that takes them as they are gets them so."""

    def __init__(self, file: CachedReference, config: ModelConfig) -> None:
        self._file = file
        self._joining = Joining(json_format.MessageToDict(config, preserving_proto_field_name=True))
        batch_axis = (VARIABLE,) if config.max_batch_size else ()
        self._shapes = {each.name: (*batch_axis, *backend_shape(each)) for each in (*config.output, *config.input)}

    @property
    def info(self) -> ReferenceInfo:
        return self._file.info

    @property
    def signature(self) -> Signature:
        own, joining = self._file.signature, self._joining
        inputs = (spec for spec in own.inputs if spec.name not in joining.supplied)
        return Signature(
            tuple(self._unflattened(spec) if self._is_flat(spec) else spec for spec in inputs),
            tuple(self._unflattened(spec) if spec.name in joining.scattered else spec for spec in own.outputs),
        )

    def infer(self, inputs: Tensors) -> Reply:
        return self._ask(self._file.infer, inputs)

    def infer_rounded(self, inputs: Tensors) -> Reply:
        return self._ask(self._file.infer_rounded, inputs)

    def _ask(self, infer: Callable[[Tensors], Reply], inputs: Tensors) -> Reply:
        joining, joined = self._joining, self._joining.join([inputs])
        fed = dict(inputs)
        for spec in self._file.signature.inputs:
            if spec.name in joining.supplied or (spec.name in inputs and self._is_flat(spec)):
                fed[spec.name] = joined[spec.name].astype(spec.dtype, copy=False)
        outputs = dict(infer(fed).outputs)
        for name in outputs.keys() & joining.scattered.keys():
            (outputs[name],) = joining.scatter(name, outputs[name], [inputs])
        return Reply(outputs)

    def _is_flat(self, spec: TensorSpec) -> bool:
        return spec.name in self._joining.ragged and len(spec.shape) <= 1

    def _unflattened(self, spec: TensorSpec) -> TensorSpec:
        """Inputs that share the name of their flat axis, as ids and their mask do, stay equally long."""
        shape, flat = self._shapes[spec.name], next(iter(spec.dim_names), None)
        names = (f"{flat}[{axis}]" if flat and size == VARIABLE else None for axis, size in enumerate(shape))
        return replace(spec, shape=shape, dim_names=tuple(names))


def as_served(file: CachedReference, config: ModelConfig) -> CachedReference | RaggedReference:
    is_ragged = config.batch_input or config.batch_output or any(each.allow_ragged_batch for each in config.input)
    return RaggedReference(file, config) if is_ragged else file
