"""What follows from a model's config: whether it can be traced, at what cost, and what sample a trace makes."""

import math

import numpy as np

from validator.capture.parsing import Trace, values_of
from validator.core.errors import SampleError, ValidatorError
from validator.core.settings import ModelSettings
from validator.core.tensors import TRITON_NAMES, VARIABLE, Array, Tensors, TensorSpec
from validator.inputs.layout import layout_of
from validator.inputs.samples.source import Target
from validator.repository.config.traits import backend_shape, signature_of, why_unprobeable
from validator.triton.served import ServedModel
from validator.triton.wire import OUR_ID

SECONDS_PER_VALUE = 0.25e-6
"""What Triton takes to print a float, with some room for a slower host."""
_UNPRINTED = ("FP16", "BF16")


class Subject:
    def __init__(self, model: ServedModel, settings: ModelSettings) -> None:
        self.name, self._model = model.name, model
        signature = signature_of(model.config)
        self._layout = layout_of(signature, settings.batch_axis)
        self._target = Target(signature.inputs, signature.outputs, settings)
        printed = [spec for each in (model, *model.members) for spec in _tensors(each) if _is_printed(spec)]
        self.least_delay = SECONDS_PER_VALUE * sum(abs(math.prod(spec.shape)) for spec in printed)
        """Of a traced request of one row, with each variable axis at 1."""
        self.has_variable_size = any(VARIABLE in spec.shape for spec in printed)

    def require_traceable(self) -> None:
        for each in (self._model, *self._model.members):
            if why := why_unprobeable(each.config):
                raise ValidatorError(f"{each.name} cannot be checked, so samples would not help: {why}")
            for spec in _tensors(each):
                # Triton prints as many values as the shape has, and these buffers need not hold as many.
                if spec.is_non_linear or (spec.is_shape_tensor and each.config.max_batch_size):
                    raise ValidatorError(
                        f"{spec.name} of {each.name} is a shape tensor or has a non-linear format. A trace could "
                        "read past its end and crash Triton; save `samples` in a client instead"
                    )
        for spec in self._target.needed if any(map(_is_printed, self._target.sent)) else self._target.sent:
            if not _is_printed(spec):
                raise ValidatorError(
                    f"Triton's traces leave out {TRITON_NAMES[spec.dtype]} values, and so input {spec.name}. Capture "
                    "an ensemble that feeds it, give it a `range` under `inputs`, or save `samples` in a client"
                )

    def request_in(self, trace: Trace) -> Tensors:
        """As the client sent it. Raises if `check` would refuse it, since one bad sample spoils a whole folder."""
        if trace.request_id.startswith(OUR_ID):
            raise SampleError("the validator's own probes")
        inputs = {
            declared.name: self._as_sent(values_of(traced), backend_shape(declared), list(declared.dims))
            for declared in self._model.config.input
            if (traced := trace.inputs.get(declared.name)) and traced.datatype not in _UNPRINTED
        }
        try:
            self._target.match(inputs, "")
            self._target.sample(inputs, {}, "")
        except SampleError:
            raise SampleError("an input is empty, or holds NaN or infinity") from None
        return inputs

    def refutes_batch_axis(self, request: Tensors) -> bool:
        """Under a limit of 0, `check` takes a leading -1 for the batch. It may count a file's bytes, or differ."""
        layout = self._layout
        rows = [spec for spec in layout.inputs if spec.name in request and not spec.is_per_request]
        is_file = any(spec.dtype == np.uint8 and not spec.shape for spec in rows)
        return layout.inputs_have_rows and (is_file or len({len(request[spec.name]) for spec in rows}) > 1)

    def _as_sent(self, values: Array, reshaped: list[int], dims: list[int]) -> Array:
        """A trace has the shape after the config's `reshape`, which keeps the variable axes in order."""
        batch = values.ndim - len(reshaped)
        lengths = (size for size, given in zip(values.shape[batch:], reshaped, strict=True) if given == VARIABLE)
        return values.reshape(*values.shape[:batch], *(next(lengths) if size == VARIABLE else size for size in dims))


def _tensors(model: ServedModel) -> tuple[TensorSpec, ...]:
    signature = signature_of(model.config)
    return *signature.inputs, *signature.outputs


def _is_printed(spec: TensorSpec) -> bool:
    return TRITON_NAMES[spec.dtype] not in _UNPRINTED
