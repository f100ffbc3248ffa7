"""Read an ONNX file: its graph, its external weights, and what it says about its inputs and outputs."""

import contextlib
from collections.abc import Iterable, Iterator
from enum import Enum
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError, EncodeError
from onnx import external_data_helper

from validator.core.errors import ValidatorError
from validator.core.paths import shown
from validator.core.tensors import VARIABLE, Signature, TensorSpec
from validator.repository.buckets.files import readable

_PASS_THROUGH = ("Cast", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Expand")


class Flaw(Enum):
    UNREADABLE = "cannot be read: {}"
    NOT_ONNX = "is not an ONNX file, or is cut short; export or copy it again"
    NO_GRAPH = "holds no graph; export or copy it again"
    WEIGHTS_MISSING = "keeps its weights in {}, which is missing; copy that beside it"
    WEIGHTS_OUTSIDE = "keeps its weights in {}, which is not in its folder; put it there"
    WEIGHTS_SHORT = "keeps its weights in {}, which is cut short; copy that again"
    TOO_LARGE = "is over 2 GiB with its weights, which is more than one ONNX file can hold"


class BadOnnx(ValidatorError):
    def __init__(self, path: Path, flaw: Flaw, detail: str = "") -> None:
        self.path, self.flaw, self.detail = path, flaw, detail
        self.problem = flaw.value.format(detail)
        super().__init__(f"{shown(path)} {self.problem}")


def load_graph(path: Path, *, weights_anywhere: bool = False) -> onnx.ModelProto:
    """Without external weights, which must however be there. Whoever copies them needs them in the file's folder."""
    try:
        model = onnx.load(readable(path), format="protobuf", load_external_data=False)
        if not model.graph.output:
            raise BadOnnx(path, Flaw.NO_GRAPH)
        for location in external_files(model):
            if not weights_anywhere and (Path(location).is_absolute() or ".." in Path(location).parts):
                raise BadOnnx(path, Flaw.WEIGHTS_OUTSIDE, location)
            if not (path.parent / location).is_file():
                raise BadOnnx(path, Flaw.WEIGHTS_MISSING, location)
    except OSError as error:
        raise BadOnnx(path, Flaw.UNREADABLE, str(error.strerror)) from None
    except DecodeError:
        raise BadOnnx(path, Flaw.NOT_ONNX) from None
    return model


def weight_files(path: Path) -> list[Path]:
    return [path.parent / location for location in external_files(load_graph(path))]


def read_signature(path: Path, *, inferred: bool = False) -> Signature:
    """With `inferred`, the outputs also get the sizes that follow from the graph, as they do in ONNX Runtime."""
    model = load_graph(path, weights_anywhere=True)
    if inferred:
        with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            model = onnx.shape_inference.infer_shapes(model)
    try:
        return graph_signature(model.graph)
    except LookupError:
        raise BadOnnx(path, Flaw.NOT_ONNX) from None


def inline_weights(model: onnx.ModelProto, path: Path) -> onnx.ModelProto:
    """Reads the weights itself, because onnx refuses the symbolic links that model caches consist of."""
    for tensor in _external_tensors(model):
        try:
            place = external_data_helper.ExternalDataInfo(tensor)
            with readable(path.parent / place.location).open("rb") as file:
                file.seek(place.offset or 0)
                tensor.raw_data = file.read(place.length or -1)
        except OSError as error:
            raise BadOnnx(path, Flaw.UNREADABLE, f"{error.filename}: {error.strerror}") from None
        except ValueError:
            raise BadOnnx(path, Flaw.NOT_ONNX) from None
        if place.length and len(tensor.raw_data) != place.length:
            raise BadOnnx(path, Flaw.WEIGHTS_SHORT, place.location)
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    return model


def self_contained(path: Path) -> bytes:
    """The model with its weights inside, so that a copy works from any folder."""
    model = load_graph(path)
    # The copy goes where others can read it, so a link must not bring in just any file of ours.
    homes = (path.parent.resolve(), path.resolve().parent)
    for location in external_files(model):
        if not any(map((path.parent / location).resolve().is_relative_to, homes)):
            raise BadOnnx(path, Flaw.WEIGHTS_OUTSIDE, location)
    try:
        content = bytes(inline_weights(model, path).SerializeToString())
    except (EncodeError, ValueError):
        raise BadOnnx(path, Flaw.TOO_LARGE) from None
    if len(content) > onnx.checker.MAXIMUM_PROTOBUF:
        raise BadOnnx(path, Flaw.TOO_LARGE)
    return content


def external_files(model: onnx.ModelProto) -> list[str]:
    entries = (entry for tensor in _external_tensors(model) for entry in tensor.external_data)
    return sorted({entry.value for entry in entries if entry.key == "location"})


def _external_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    in_functions = _held_by(node for function in model.functions for node in function.node)
    return filter(external_data_helper.uses_external_data, (*tensors_of(model.graph), *in_functions))


def graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The graph itself, and the bodies of its loops and branches."""
    yield graph
    for node in graph.node:
        yield from bodies_of(node)


def bodies_of(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield from graphs_in(attribute.g)


def tensors_of(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    yield from _held_by(graph.node)


def _held_by(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.TensorProto]:
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        if attribute.HasField("t"):
            yield attribute.t
        if attribute.HasField("g"):
            yield from tensors_of(attribute.g)


def graph_signature(graph: onnx.GraphProto) -> Signature:
    """Shapes include any batch axis."""
    weights = {tensor.name for tensor in graph.initializer}
    limits: dict[str, int] = {}
    for name, entries in _table_lookups(graph):
        limits[name] = min(entries, limits.get(name, entries))
    return Signature(
        tuple(_spec(value, limits.get(value.name)) for value in graph.input if value.name not in weights),
        tuple(_spec(value, None) for value in graph.output),
    )


def _spec(value: onnx.ValueInfoProto, index_limit: int | None) -> TensorSpec:
    tensor = value.type.tensor_type
    return TensorSpec(
        name=value.name,
        dtype=onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else np.dtype(object),
        shape=tuple(dim.dim_value if dim.dim_value > 0 else VARIABLE for dim in tensor.shape.dim),
        dim_names=tuple(dim.dim_param or None for dim in tensor.shape.dim),
        index_limit=index_limit,
    )


def _table_lookups(graph: onnx.GraphProto) -> Iterator[tuple[str, int]]:
    """Each input that indexes a table of weights, such as token ids into embeddings, and the table's length."""
    origins = {value.name: value.name for value in graph.input}
    tables = {tensor.name: tensor.dims for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type in _PASS_THROUGH and node.input[0] in origins:
            origins[node.output[0]] = origins[node.input[0]]
        elif node.op_type == "Gather" and node.input[0] in tables and node.input[1] in origins:
            axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 0)
            yield origins[node.input[1]], tables[node.input[0]][axis]
