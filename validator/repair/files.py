"""Read, write and copy the ONNX files of a repair."""

import shutil
from pathlib import Path

import onnx
from onnx import external_data_helper

from validator.core.errors import UsageError
from validator.report.privacy import PRIVATE_FOLDER
from validator.repository.onnx_file import BadOnnx, Flaw, external_files, inline_weights, load_graph

_SMALL_BYTES = 1024
"""Smaller tensors stay in the graph, where shape inference needs them."""


def read_graph(path: Path) -> onnx.ModelProto:
    """Without external weights, which must however be there."""
    try:
        model = load_graph(path)
        if not model.graph.node:
            raise BadOnnx(path, Flaw.NO_GRAPH)
    except BadOnnx as error:
        raise _as_usage_error(error) from None
    return model


def read_whole(path: Path) -> onnx.ModelProto:
    try:
        return inline_weights(read_graph(path), path)
    except BadOnnx as error:
        raise _as_usage_error(error) from None


def _as_usage_error(error: BadOnnx) -> UsageError:
    path, detail = error.path, error.detail
    match error.flaw:
        case Flaw.UNREADABLE:
            return UsageError(f"cannot read {path}: {detail}; give the path of an ONNX file")
        case Flaw.WEIGHTS_MISSING | Flaw.WEIGHTS_OUTSIDE:
            return UsageError(f"{path} {Flaw.WEIGHTS_OUTSIDE.value.format(detail)}")
        case Flaw.WEIGHTS_SHORT:
            return UsageError(f"{path.parent / detail} is cut short; copy it again")
    return UsageError(f"{path} is not an ONNX model; give the file that the engine was built from")


def write_model(model: onnx.ModelProto, path: Path, *, weights_apart: bool) -> None:
    """With `weights_apart`, the weights move out of `model` into a file beside it."""
    large = [tensor for tensor in model.graph.initializer if weights_apart and len(tensor.raw_data) > _SMALL_BYTES]
    if large:
        with path.with_name(path.name + ".data").open("wb") as file:
            for tensor in large:
                external_data_helper.set_external_data(tensor, path.name + ".data", file.tell(), len(tensor.raw_data))
                file.write(tensor.raw_data)
                tensor.ClearField("raw_data")
    path.write_bytes(model.SerializeToString())


def make_output_folder(path: Path) -> None:
    """A new one is private, for it gets the user's weights. What is inside stays readable for Triton, once deployed."""
    path.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)


def export_like(original: Path, variant: Path, destination: Path) -> None:
    """Write a variant for the user, in one file if the original was."""
    write_model(read_whole(variant), destination, weights_apart=bool(external_files(read_graph(original))))


def copy_model(source: Path, destination: Path) -> None:
    shutil.copy(source, destination)
    for location in external_files(read_graph(source)):
        (destination.parent / location).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source.parent / location, destination.parent / location)
