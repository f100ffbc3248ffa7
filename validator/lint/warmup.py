"""Rules for warm-up samples. One that fails keeps the model from loading."""

import math
from collections.abc import Iterator
from typing import Any

from validator.core.tensors import DTYPES, VARIABLE, fits
from validator.lint.findings import Error, Problems
from validator.repository.config.traits import type_name
from validator.repository.folder import ModelFolder


def check_warmup(model: ModelFolder) -> Problems:
    for sample in model.config.model_warmup:
        # Triton skips a sample whose batch_size is 0.
        for complaint in _sample(model, sample) if sample.batch_size else ():
            yield Error.WARMUP, f"warm-up sample {sample.name!r} {complaint}"


def _sample(model: ModelFolder, sample: Any) -> Iterator[str]:
    limit = model.config.max_batch_size
    if sample.batch_size > max(1, limit) and model.batch_size_is_final:
        yield f"has batch_size {sample.batch_size}, above max_batch_size, {limit}; lower it"
    declared = {tensor.name: tensor for tensor in model.config.input}
    for name, tensor in declared.items():
        if name not in sample.inputs and not tensor.optional:
            yield f"lacks the input {name!r}"
    for name, given in sorted(sample.inputs.items()):
        for complaint in _input(model, given, declared.get(name)):
            yield f"has an input {name!r} that {complaint}"


def _input(model: ModelFolder, given: Any, declared: Any) -> Iterator[str]:
    if VARIABLE in given.dims:
        yield "leaves a dimension at -1; give its size"
    elif given.WhichOneof("input_data_type") is None:
        yield "needs zero_data, random_data or an input_data_file"
    elif given.HasField("input_data_file"):
        yield from data_file_complaints(model, f"warmup/{given.input_data_file}", given)
    if declared is None:
        return
    if declared.data_type and given.data_type != declared.data_type:
        yield f"is {type_name(given.data_type)}, where the model takes {type_name(declared.data_type)}"
    if declared.dims and not declared.is_shape_tensor and not fits(given.dims, declared.dims):
        yield f"has dims {list(given.dims)}, where the model takes {list(declared.dims)}"


def data_file_complaints(model: ModelFolder, name: str, tensor: Any) -> Iterator[str]:
    if model.files_may_change:
        return
    path = model.folder / name
    dtype = DTYPES.get(type_name(tensor.data_type).removeprefix("TYPE_"))
    needed = math.prod(tensor.dims) * dtype.itemsize if dtype else 0
    if not path.is_file():
        yield f"reads {name}, which is missing"
    elif (size := path.stat().st_size) < needed:
        yield f"needs {needed} bytes, and {name} has {size}"
