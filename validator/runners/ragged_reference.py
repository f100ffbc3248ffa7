"""The ONNX source of a model with ragged batching takes what Triton's backend would hand it, not what clients send."""

from collections.abc import Callable
from dataclasses import replace

from google.protobuf import json_format

from validator.modelconfig import ModelConfig
from validator.modelconfig.traits import backend_shape
from validator.results import ReferenceInfo
from validator.runners.base import Reply
from validator.runners.cached import CachedReference
from validator.runners.joining import Joining
from validator.tensors import VARIABLE, Signature, Tensors, TensorSpec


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
