"""A change to an ONNX graph, and how it is made: add outputs, cut the graph short, or raise its precision."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from validator.engines.facts import BuildOptions
from validator.repair.inner_tensors import InnerTensor, reads
from validator.repository.onnx_file import graphs_in, tensors_of

_LISTED = 3
HALF_TYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_CORNER = 256
"""Elements in a slim output: enough that `check`, which compares it across batches, averages out its rounding."""


@dataclass(frozen=True)
class Setting:
    """Other builder options than the user's."""

    label: str
    fields: tuple[tuple[str, Any], ...] = ()
    opt_batch_size: int | None = None


@dataclass(frozen=True)
class Change:
    """With no fields set, the engine as the user builds it."""

    marks: tuple[InnerTensor, ...] = ()
    """Tensors that become extra outputs."""
    slim: bool = False
    """Only a small corner of each is an output."""
    setting: Setting | None = None
    widened: bool = False
    """Half-precision tensors inside the graph become fp32."""
    cut: InnerTensor | None = None
    """The graph ends at this tensor."""
    start: InnerTensor | None = None
    """With a cut: the graph begins at this one."""

    def options(self, original: BuildOptions) -> BuildOptions:
        if self.widened:
            return replace(original, precision_flags=())
        if self.setting is None:
            return original
        profile = original.profile
        if size := self.setting.opt_batch_size:
            profile = {
                name: shapes._replace(opt=(min(max(size, shapes.min[0]), shapes.max[0]), *shapes.opt[1:]))
                for name, shapes in profile.items()
            }
        return replace(original, profile=profile, **dict(self.setting.fields))

    def __str__(self) -> str:
        if self.cut and self.start:
            return f"from {self.start.name} to {self.cut.name}"
        if self.cut:
            return f"cut after {self.cut.name} ({self.cut.nodes} nodes)"
        if self.widened:
            return "compute in fp32"
        if self.setting:
            return self.setting.label
        if not self.marks:
            return "as built"
        kinds = sorted({inner.kind for inner in self.marks})
        kind = "/".join(kinds) + " " if len(kinds) <= _LISTED else ""
        what = self.marks[0].name if len(self.marks) == 1 else f"{len(self.marks)} {kind}tensors"
        return f"output {'a corner of ' if self.slim else ''}{what}"


AS_BUILT = Change()


def patch(model: onnx.ModelProto, change: Change) -> None:
    """In place. Only a widening needs the weights in memory."""
    graph = model.graph
    if change.cut:
        del graph.output[:]
        _expose(model, change.cut, slim=False)
        if change.start:
            _begin_at(graph, change.start)
        _prune(graph, keep_inputs=change.start is None)
    for inner in change.marks:
        _expose(model, inner, change.slim)
    if change.widened:
        _widen(graph)


def _expose(model: onnx.ModelProto, inner: InnerTensor, slim: bool) -> None:
    """Triton splits every output along its first axis, so the batch is moved there."""
    graph, rank, name = model.graph, 1 + len(inner.row_shape), inner.name

    def add(kind: str, *inputs: str, **attributes: Any) -> str:
        result = f"repair_extra_{len(graph.node)}"
        graph.node.append(helper.make_node(kind, inputs, [result], result, **attributes))
        return result

    def constant(*values: int) -> str:
        return add("Constant", value=numpy_helper.from_array(np.array(values, np.int64)))

    if inner.batch_axis:
        others = [axis for axis in range(inner.rank) if axis != inner.batch_axis]
        name = add("Transpose", name, perm=[inner.batch_axis, *others])
    if inner.folded:
        weights = {tensor.name for tensor in graph.initializer}
        first_input = next(value.name for value in graph.input if value.name not in weights)
        batch = add("Gather", add("Shape", first_input), constant(0))
        name = add("Reshape", name, add("Concat", batch, constant(-1), axis=0))
    if slim and inner.row_shape:
        starts, ends, axes = [0] * (rank - 1), _corner(inner), list(range(1, rank))
        if next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")) < 10:
            name = add("Slice", name, starts=starts, ends=ends, axes=axes)
        else:
            name = add("Slice", name, constant(*starts), constant(*ends), constant(*axes))
    graph.output.append(helper.make_tensor_value_info(name, inner.element_type, [None] * rank))


def _corner(inner: InnerTensor) -> list[int]:
    ends: list[int] = []
    room = _CORNER
    for length in reversed(inner.row_shape):
        ends.insert(0, min(length, room))
        room //= ends[0]
    return ends


def _begin_at(graph: onnx.GraphProto, inner: InnerTensor) -> None:
    for node in graph.node:
        node.output[:] = [f"{name}_unused" if name == inner.name else name for name in node.output]
    for value in [value for value in graph.value_info if value.name == inner.name]:
        graph.value_info.remove(value)
    graph.input.insert(0, helper.make_tensor_value_info(inner.name, inner.element_type, ["batch", *inner.row_shape]))


def _prune(graph: onnx.GraphProto, keep_inputs: bool) -> None:
    """With its unused inputs kept, a prefix takes the same samples as the whole graph."""
    needed = {value.name for value in graph.output}
    weights = {tensor.name for tensor in graph.initializer}
    for index in reversed(range(len(graph.node))):
        if needed.isdisjoint(graph.node[index].output):
            del graph.node[index]
        else:
            needed.update(reads(graph.node[index]))
    needed.update(value.name for value in graph.input if keep_inputs and value.name not in weights)
    for entries in (graph.initializer, graph.input, graph.value_info):
        for index in reversed(range(len(entries))):
            if entries[index].name not in needed:
                del entries[index]


def _widen(graph: onnx.GraphProto) -> None:
    """Inputs and outputs keep their types, so clients see no change."""
    for tensor in (tensor for tensor in tensors_of(graph) if tensor.data_type in HALF_TYPES):
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    weights = {tensor.name for tensor in graph.initializer}
    for part in graphs_in(graph):
        del part.value_info[:]
        for attribute in (attribute for node in part.node for attribute in node.attribute):
            if attribute.name in ("to", "dtype") and attribute.i in HALF_TYPES:
                attribute.i = TensorProto.FLOAT
        for value in (*part.input, *part.output):
            if (part is not graph or value.name in weights) and value.type.tensor_type.elem_type in HALF_TYPES:
                value.type.tensor_type.elem_type = TensorProto.FLOAT
    inputs, outputs = (
        {value.name: kind for value in side if (kind := value.type.tensor_type.elem_type) in HALF_TYPES}
        for side in (graph.input, graph.output)
    )
    wide = {name: f"{name}_as_fp32" for name in (*inputs, *outputs)}
    for node in (node for part in graphs_in(graph) for node in part.node):
        node.input[:] = [wide.get(name, name) for name in node.input]
        node.output[:] = [wide.get(name, name) for name in node.output]
    for name in inputs:
        graph.node.insert(0, helper.make_node("Cast", [name], [wide[name]], to=TensorProto.FLOAT))
    graph.node.extend(helper.make_node("Cast", [wide[name]], [name], to=kind) for name, kind in outputs.items())
