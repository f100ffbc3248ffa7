"""Results of the real probing loop on simulated engines, for the tests of the report files."""

from dataclasses import replace

from tests.in_process import TOY, check_standin
from validator.core.results import Report
from validator.demo.standin import StandIn

AWKWARD = "../<b id=\"x\">&amp; $(touch ran) 'é' {{7*7}}\x1b\n]]>"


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
