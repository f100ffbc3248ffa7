"""Run the probing loop on a simulated engine in this process, where no server is needed to show the point."""

from dataclasses import replace

import onnx

from validator.check.engine import check_engine
from validator.check.options import CheckOptions, ignore
from validator.core.results import ReferenceInfo, Report
from validator.core.settings import Settings
from validator.core.tensors import Signature
from validator.demo.standin import StandIn, StandInRunner
from validator.demo.toy_model import toy_onnx
from validator.repository.onnx_file import graph_signature

TOY = toy_onnx()
AWKWARD = "../<b id=\"x\">&amp; $(touch ran) 'é' {{7*7}}\x1b\n]]>"


class InProcessReference(StandInRunner):
    def __init__(self, graph, is_engine=False, **behaviour):
        super().__init__(StandIn(graph, **behaviour))
        self.info = ReferenceInfo("the faultless graph", "CPUExecutionProvider", is_engine=is_engine)
        self.signature = graph_signature(onnx.load_from_string(graph).graph)


def served_signature(graph, max_batch_size):
    """What a config would say of the graph: no names for dimensions, and no table sizes."""
    whole = graph_signature(onnx.load_from_string(graph).graph)
    first = 1 if max_batch_size else 0
    inputs, outputs = (
        tuple(replace(spec, shape=spec.shape[first:], dim_names=(), index_limit=None) for spec in specs)
        for specs in (whole.inputs, whole.outputs)
    )
    return Signature(inputs, outputs, max_batch_size)


def check_standin(
    standin,
    limit=8,
    reference=True,
    model=None,
    runner=None,
    also_sizes=(),
    can_contain=False,
    on_step=ignore,
    options=None,
    **settings,
):
    """`reference` is True for the stand-in's own graph, False for none, another graph, or a `Reference`."""
    reference = standin.onnx if reference is True else reference
    return check_engine(
        "m",
        "1",
        served_signature(standin.onnx, limit),
        runner or StandInRunner(standin),
        InProcessReference(reference) if isinstance(reference, bytes) else reference or None,
        Settings.model_validate({"seed": 1, "models": {"m": model or {}}, **settings}),
        CheckOptions(on_step, also_sizes=frozenset(also_sizes), can_contain=can_contain, **options or {}),
    )


def checked(*faults, graph=TOY, name="m", **options):
    return replace(check_standin(StandIn(graph, faults), **options), name=name)


def report_of(*results):
    return Report(results, "triton.internal:8001", {"triton": "2.51.0"})


def with_tensor_name(result, name):
    """The toy network's input and output, both renamed."""
    evidence = result.evidence
    tensors = {"inputs": {name: evidence.inputs["x"]}}
    tensors |= {"outputs": {name: evidence.outputs["y"]}, "expected": {name: evidence.expected["y"]}}
    return replace(
        result,
        summary=f"output {name} is off.",
        measurements=tuple(replace(measurement, output=name, shape=name) for measurement in result.measurements),
        evidence=replace(evidence, output=name, **tensors),
    )
