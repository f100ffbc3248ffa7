"""Rules for the inputs and outputs that a config declares, and for their label files."""

import functools
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tritonclient.grpc import model_config_pb2 as pb

from validator.core.tensors import VARIABLE
from validator.lint.findings import Caution, Error, Problems
from validator.lint.releases import refused_by
from validator.repository.buckets.files import readable
from validator.repository.config.traits import type_name
from validator.repository.folder import ModelFolder

_TENSORRT_TYPES = ("BOOL", "INT8", "UINT8", "INT32", "INT64", "FP16", "BF16", "FP32", "INVALID")


def check_tensors(model: ModelFolder) -> Problems:
    for kind, tensors in (("input", model.config.input), ("output", model.config.output)):
        for tensor in tensors:
            for complaint in (*_incomplete(model, tensor), *_shape(model, tensor), *_backend_only(model, tensor)):
                yield Error.TENSOR, f"{kind} {tensor.name!r} {complaint}"
        for name, count in Counter(tensor.name for tensor in tensors).items():
            if count > 1:
                yield Caution.DUPLICATE_TENSOR, f"{kind} {name!r} is listed {count} times; keep one"
    for complaint in _batch_tensors(model):
        yield Error.TENSOR, complaint


def _incomplete(model: ModelFolder, tensor: Any) -> Iterator[str]:
    if not tensor.name:
        yield "needs a `name`"
    if not model.may_complete_tensors:
        if not tensor.data_type:
            yield "needs a `data_type`"
        if not tensor.dims:
            yield "needs `dims`; for a scalar in a batch write `dims: [1] reshape { shape: [] }`"


def _shape(model: ModelFolder, tensor: Any) -> Iterator[str]:
    dims, reshape = list(tensor.dims), list(tensor.reshape.shape)
    if any(size < 1 and size != VARIABLE for size in dims + reshape):
        yield "has a dimension that is neither positive nor -1"
    elif dims and tensor.HasField("reshape"):
        if _runs(dims) != _runs(reshape):
            yield f"cannot be reshaped from {dims} to {reshape}: the sizes differ"
        elif not reshape and model.config.max_batch_size == 0 and model.batch_size_is_final:
            yield "has an empty reshape, which needs a max_batch_size above 0"
    is_image = getattr(tensor, "format", None) in (pb.ModelInput.FORMAT_NHWC, pb.ModelInput.FORMAT_NCHW)
    if (is_image or tensor.is_non_linear_format_io) and dims and len(dims) != 3:
        yield f"has {len(dims)} dims, but its format needs 3; leave out the batch axis, or the format"


def _runs(dims: Sequence[int]) -> list[int]:
    """The number of elements before, between and after the variable dimensions."""
    counts = [1]
    for size in dims:
        counts = [*counts, 1] if size == VARIABLE else [*counts[:-1], counts[-1] * size]
    return counts


def _backend_only(model: ModelFolder, tensor: Any) -> Iterator[str]:
    config = model.config
    for flag in ("is_shape_tensor", "is_non_linear_format_io"):
        if getattr(tensor, flag) and config.platform != "tensorrt_plan":
            yield f"sets `{flag}`, which only TensorRT models may"
    if config.backend == "tensorrt" and type_name(tensor.data_type).removeprefix("TYPE_") not in _TENSORRT_TYPES:
        yield f"is {type_name(tensor.data_type)}, which TensorRT does not have"
    if config.backend == "tensorrt" and getattr(tensor, "optional", False):
        yield "is optional, which the TensorRT backend refuses; remove `optional`"
    if config.backend == "onnxruntime" and getattr(tensor, "optional", False) and config.max_batch_size > 0:
        yield "is optional, which the ONNX Runtime backend allows only with max_batch_size 0"


def _batch_tensors(model: ModelFolder) -> Iterator[str]:
    config = model.config
    inputs, outputs = ({tensor.name for tensor in tensors} for tensors in (config.input, config.output))
    for field in ("batch_input", "batch_output"):
        for entry in getattr(config, field):
            if len(entry.source_input) != 1:
                yield f"a {field} needs exactly one source_input"
            elif inputs and entry.source_input[0] not in inputs and not model.may_add_anything:
                yield f"the source_input {entry.source_input[0]!r} of a {field} is not an input"
    if any(entry.data_type not in (pb.TYPE_INT32, pb.TYPE_FP32) for entry in config.batch_input):
        yield "a batch_input must be TYPE_INT32 or TYPE_FP32"
    for entry in config.batch_output:
        for name, count in Counter(entry.target_name).items():
            if count > 1 or (outputs and name not in outputs and not model.may_add_anything):
                yield f"the target_name {name!r} of a batch_output must be an output, named once"


def check_labels(model: ModelFolder, release: str | None) -> Problems:
    for output in () if model.files_may_change else model.config.output:
        if not (name := output.label_filename):
            continue
        path = label_path(model.folder, name)
        if not path.is_file():
            yield Error.MISSING_FILE, f"{name}, the label_filename of {output.name!r}, is not in the model's folder"
            continue
        if not is_inside(path, model.folder):
            complaint = f"{name} leads out of the model's folder, which Triton 26.07 refuses; put a copy there"
            yield from refused_by({"26.07": complaint}, release, Error.MISSING_FILE, Caution.LABELS_OUTSIDE)
        content = readable(path).read_bytes()
        # Only a line feed ends a label.
        lines = content.count(b"\n") + bool(content.rpartition(b"\n")[2])
        if lines < (classes := _classes(output)):
            yield (
                Caution.LABELS_SHORT,
                (
                    f"{name} has labels for {lines} of the {classes} classes of {output.name!r}, since Triton takes "
                    "each value of a row for a class; give one on each line"
                ),
            )


def label_path(folder: Path, name: str) -> Path:
    """Triton appends even an absolute name to the model's folder."""
    return folder / name.lstrip("/")


def is_inside(path: Path, folder: Path) -> bool:
    """As Triton 26.07 decides it, after following the links in both."""
    return path.resolve().is_relative_to(folder.resolve())


def _classes(output: Any) -> int:
    """0 unless it holds scores. Triton ranks a whole row at once, and a variable axis has at least one entry."""
    sizes = [size for size in output.dims if size > 1]
    is_scores = sizes and type_name(output.data_type).startswith(("TYPE_FP", "TYPE_BF"))
    return functools.reduce(lambda count, size: min(count * size, sys.maxsize), sizes, 1) if is_scores else 0
