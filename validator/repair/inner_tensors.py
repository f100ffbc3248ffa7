"""The tensors inside a graph that hold numbers for each row of the batch. Each can become an output, or the input."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from validator.core.tensors import VARIABLE, Shape
from validator.engines.facts import ShapeRange
from validator.repair.files import read_graph
from validator.repair.problem import Problem
from validator.repository.onnx_file import bodies_of, graph_signature

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_LINEAGE = 4
_SHAPE_OF = "shape of "


@dataclass(frozen=True)
class InnerTensor:
    name: str
    kind: str
    """The operator that makes it."""
    readers: tuple[str, ...] = ()
    """The operators that read it."""
    element_type: int = TensorProto.FLOAT
    row_shape: Shape = ()
    """Without the batch axis."""
    batch_axis: int = 0
    folded: bool = False
    """That axis holds several entries for each row, as when attention heads or windows are folded into the batch."""
    row_bytes: int = 0
    nodes: int = 0
    """How many nodes it takes to compute."""
    rank: int = 1
    lineage: tuple[str, ...] = ()
    """The last few operators on the longest path to it. The same place in a repeated block has the same ones."""


def find_inner_tensors(staged: Path, problem: Problem) -> list[InnerTensor]:
    """In graph order. Runs the graph, so it belongs in a child process."""
    tensors = _inner_floats(read_graph(staged), problem)
    names = [inner.name for inner in tensors]
    free = problem.max_batch_size > 0 and all(spec.shape[0] == VARIABLE for spec in problem.inputs)
    sizes = (1, 2) if free else (problem.max_batch_size,) * 2
    first = _shapes(staged, names, problem, sizes[0])
    second = _shapes(staged, names, problem, sizes[1]) if free else first
    return [
        _with_rows(inner, first[inner.name], axis, sizes[0])
        for inner in tensors
        if (axis := _batch_axis(first.get(inner.name, ()), second.get(inner.name, ()), sizes)) is not None
    ]


def _inner_floats(model: onnx.ModelProto, problem: Problem) -> list[InnerTensor]:
    graph, inferred = model.graph, onnx.shape_inference.infer_shapes(model).graph.value_info
    types = {value.name: value.type.tensor_type.elem_type for value in inferred}
    needs, varying = _nodes_needed(graph), _depending_on(graph, {spec.name for spec in problem.inputs})
    readers: dict[str, set[str]] = {}
    lineage: dict[str, tuple[str, ...]] = {}
    for node in graph.node:
        parent = max(sorted(varying.intersection(reads(node))), key=lambda name: needs.get(name, 0), default="")
        lineage.update(dict.fromkeys(node.output, (*lineage.get(parent, ()), node.op_type)[-_LINEAGE:]))
        for name in reads(node):
            readers.setdefault(name, set()).add(node.op_type)
    return [
        InnerTensor(
            name, node.op_type, tuple(sorted(readers[name])), types[name], nodes=needs[name], lineage=lineage[name]
        )
        for node in graph.node
        for name in node.output
        if name in varying and name in readers and types.get(name) in _FLOATS and name not in problem.output_names
    ]


def _with_rows(inner: InnerTensor, shape: Shape, axis: int, size: int) -> InnerTensor:
    elements, folded = math.prod(shape) // max(1, size), size not in (0, shape[axis])
    return replace(
        inner,
        row_shape=(elements,) if folded else shape[:axis] + shape[axis + 1 :],
        batch_axis=axis,
        folded=folded,
        row_bytes=elements * helper.tensor_dtype_to_np_dtype(inner.element_type).itemsize,
        rank=len(shape),
    )


def reads(node: onnx.NodeProto) -> Iterator[str]:
    """The body of a loop or branch reads outer tensors without listing them."""
    yield from filter(None, node.input)
    for body in bodies_of(node):
        yield from (name for inner in body.node for name in inner.input if name)
        yield from (value.name for value in body.output)


def _nodes_needed(graph: onnx.GraphProto) -> dict[str, int]:
    """For each tensor, how many nodes it takes to compute. They are gathered as sets of bits."""
    needs: dict[str, int] = {}
    for index, node in enumerate(graph.node):
        bits = 1 << index
        for name in reads(node):
            bits |= needs.get(name, 0)
        needs.update(dict.fromkeys(node.output, bits))
    return {name: bits.bit_count() for name, bits in needs.items()}


def _depending_on(graph: onnx.GraphProto, inputs: set[str]) -> set[str]:
    """On the inputs' values, and not only on their shapes."""
    varying = set(inputs)
    for node in graph.node:
        if node.op_type not in ("Shape", "Size") and not varying.isdisjoint(reads(node)):
            varying.update(node.output)
    return varying


def _batch_axis(first: Shape, second: Shape, sizes: tuple[int, ...]) -> int | None:
    """The one axis that grows in step with the batch. Where the batch cannot vary, only the first is trusted."""
    if len(first) != len(second) or not first or 0 in first:
        return None
    if sizes[0] == sizes[1]:
        return 0 if sizes[0] in (0, first[0]) else None
    changed = [axis for axis in range(len(first)) if first[axis] != second[axis]]
    in_step = len(changed) == 1 and first[changed[0]] * sizes[1] == second[changed[0]] * sizes[0]
    return changed[0] if in_step else None


def _shapes(staged: Path, names: list[str], problem: Problem, size: int) -> Mapping[str, Shape]:
    given = {name: (size, *shape) if size else shape for name, shape in problem.usual_shapes.items()}
    try:
        return _run_for_shapes(staged, names, problem, given)
    except Exception:  # ONNX Runtime's exceptions share no base class. It cannot run plugins, for one.
        return _infer_shapes(staged, given)


def _run_for_shapes(staged: Path, names: list[str], problem: Problem, given: Mapping[str, Shape]) -> dict[str, Shape]:
    """Shape inference gives up at the first computed reshape, and exported graphs are full of them."""
    import onnxruntime

    model = read_graph(staged)
    model.graph.node.extend(helper.make_node("Shape", [name], [_SHAPE_OF + name]) for name in names)
    model.graph.output.extend(
        helper.make_tensor_value_info(_SHAPE_OF + name, TensorProto.INT64, None) for name in names
    )
    path = staged.with_name("shapes.onnx")
    path.write_bytes(model.SerializeToString())
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    inputs = {spec.name: np.ones(given[spec.name], spec.dtype) for spec in problem.inputs}
    shapes = session.run([_SHAPE_OF + name for name in names], inputs)
    return {name: tuple(shape.tolist()) for name, shape in zip(names, shapes, strict=False)}


def _infer_shapes(staged: Path, given: Mapping[str, Shape]) -> dict[str, Shape]:
    model = read_graph(staged)
    for value in (value for value in model.graph.input if value.name in given):
        for dim, size in zip(value.type.tensor_type.shape.dim, given[value.name], strict=True):
            dim.dim_value = size
    inferred = onnx.shape_inference.infer_shapes(model, data_prop=True).graph.value_info
    return {value.name: tuple(dim.dim_value for dim in value.type.tensor_type.shape.dim) for value in inferred}


def possible_starts(
    graph: onnx.GraphProto, tensors: Sequence[InnerTensor], end: str, problem: Problem
) -> list[InnerTensor]:
    """The tensors through which all data on the way to `end` passes, in the order of `tensors`."""
    if not problem.max_batch_size or any(spec.shape[0] != VARIABLE for spec in problem.inputs):
        return []
    inputs = {spec.name for spec in problem.inputs}
    sources = {
        name: [source for source in reads(node) if not (node.op_type == "Shape" and source in inputs)]
        for node in graph.node
        for name in node.output
    }
    needed = _reached(end, sources, "")
    plain = (inner for inner in tensors if inner.name in needed - {end} and not (inner.batch_axis or inner.folded))
    return [inner for inner in plain if inputs.isdisjoint(_reached(end, sources, inner.name))]


def started_at(problem: Problem, start: InnerTensor, graph: onnx.GraphProto) -> Problem:
    """For the shortened graph. The user's samples do not fit it, so it gets generated ones of the usual shape."""
    inputs = graph_signature(graph).inputs
    shapes = {spec.name: problem.usual_shapes.get(spec.name, start.row_shape) for spec in inputs}
    batches = next(iter(problem.options.profile.values()))
    profile = {name: ShapeRange(*((end[0], *shape) for end in batches)) for name, shape in shapes.items()}
    update = {"samples": (), "inputs": {}, "shapes": {name: (shape,) for name, shape in shapes.items()}}
    models = {name: own.model_copy(update=update) for name, own in problem.settings.models.items()}
    return replace(
        problem,
        inputs=inputs,
        usual_shapes=shapes,
        options=replace(problem.options, profile=profile),
        settings=problem.settings.model_copy(update={"models": models}),
    )


def _reached(end: str, sources: Mapping[str, Sequence[str]], barrier: str) -> set[str]:
    seen, waiting = {end, barrier}, [end]
    while waiting:
        fresh = [name for name in sources.get(waiting.pop(), ()) if name not in seen]
        seen.update(fresh)
        waiting += fresh
    return seen
