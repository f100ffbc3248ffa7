"""Drop the beginning of a failing prefix: an inner tensor becomes the input."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx

from validator.core.tensors import VARIABLE
from validator.engines.facts import ShapeRange
from validator.repair.inner_tensors import InnerTensor, reads
from validator.repair.problem import Problem
from validator.repository.onnx_file import graph_signature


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
