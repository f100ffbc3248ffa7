"""A simulated compiler, for the CPU. It miscompiles a chosen pair of adjacent nodes unless the tensor between them
is an output, and its plans are stand-ins that a local Triton serves.

`python -m tests.support.simulated_compiler BUG_AS_JSON ARGUMENTS...` is the real command line with this compiler.
"""

import functools
import json
import os
import signal
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from validator.demo.standin import StandIn, StandInRunner
from validator.engines.facts import Toolchain
from validator.repair.compiler import Compiler
from validator.repair.files import read_whole
from validator.repository.onnx_file import graph_signature


@dataclass(frozen=True)
class Bug:
    pair: tuple[str, str] = ("Tanh", "MatMul")
    from_size: int = 2
    up_to_size: int = 1000
    factor: float = -1
    """What the wrong node's result is multiplied by."""
    outputs_help: bool = True
    profile_helps: bool = False
    """A profile that holds only the faulty sizes gets another kernel."""
    only_fp16: bool = False
    faint_at: str | None = None
    """After this tensor, the fault is too small for `check` to see."""
    only_specialised: bool = False
    """As with TensorRT-RTX, the first set of kernels is right."""
    crash_on: str | None = None
    """The compiler crashes when a tensor from this kind of node is an output."""
    hang_on: str | None = None
    """Likewise, after writing its process id to `hang_file`."""
    hang_file: str | None = None
    sizes_file: str | None = None
    """It gets a line for each engine that is loaded, with the batch sizes that ran."""

    def command(self, *arguments):
        return [
            sys.executable,
            "-m",
            "tests.support.simulated_compiler",
            json.dumps(asdict(self)),
            *map(str, arguments),
        ]


def build(bug, onnx_path, options, plan, _timing_cache):
    model = read_whole(onnx_path)
    graph = model.graph
    makers = {name: node for node in graph.node for name in node.output}
    exposed = {_behind(value.name, makers) for value in graph.output}
    exposed_kinds = {makers[name].op_type for name in exposed - {"y"}}
    if bug.crash_on in exposed_kinds:
        os.kill(os.getpid(), signal.SIGSEGV)
    if bug.hang_on in exposed_kinds:
        Path(bug.hang_file).write_text(str(os.getpid()))
        time.sleep(600)
    is_fp16 = any(tensor.data_type == TensorProto.FLOAT16 for tensor in graph.initializer)
    is_apart = bug.profile_helps and (bug.from_size, bug.up_to_size) in options.batch_ranges
    for node in [] if is_apart else list(graph.node):
        between = node.input[0] if node.input else None
        is_pair = between in makers and [makers[between].op_type, node.op_type] == list(bug.pair)
        if is_pair and not (bug.outputs_help and between in exposed) and (is_fp16 or not bug.only_fp16):
            _scale_in_batches(graph, node, bug, 1.006 if between == bug.faint_at else bug.factor)
    onnx.checker.check_model(model)
    compiled = onnx.shape_inference.infer_shapes(model).SerializeToString()
    plan.write_bytes(StandIn(compiled, profiles=options.batch_ranges).to_plan())


def _behind(name, makers):
    """A slice or another layout of a tensor forces it into memory just as well."""
    while name.startswith("repair_extra_"):
        name = makers[name].input[0]
    return name


def _scale_in_batches(graph, node, bug, factor):
    result = node.output[0]
    right, shape, size, near, faulty, wrong, first, low, high = (f"{result}:{step}" for step in range(9))
    node.output[0] = right
    for name, value in ((first, 0), (low, bug.from_size), (high, bug.up_to_size)):
        graph.initializer.append(numpy_helper.from_array(np.array(value), name))
    steps = [
        helper.make_node("Shape", [graph.input[0].name], [shape]),
        helper.make_node("Gather", [shape, first], [size]),
        helper.make_node("Clip", [size, low, high], [near]),
        helper.make_node("Equal", [size, near], [faulty]),
        helper.make_node("Constant", [], [wrong + "f"], value_float=float(factor)),
        helper.make_node("CastLike", [wrong + "f", right], [wrong + "c"]),
        helper.make_node("Mul", [right, wrong + "c"], [wrong]),
        helper.make_node("Where", [faulty, wrong, right], [result]),
    ]
    place = list(graph.node).index(node) + 1
    for step in reversed(steps):
        graph.node.insert(place, step)


class Engine(StandInRunner):
    def __init__(self, plan):
        standin = StandIn.from_plan(plan)
        super().__init__(standin)
        self.signature = graph_signature(onnx.load_from_string(standin.onnx).graph)

    def seconds_per_run(self, inputs, runs):
        """Simulated, so that tests can assert on it: a millisecond at any size, and a hundredth for each output."""
        return 0.001 + 0.00001 * len(self.signature.outputs)


class WatchedEngine(Engine):
    def __init__(self, path, plan):
        super().__init__(plan)
        self._log = Path(path).open("a", buffering=1)  # noqa: SIM115
        print(file=self._log)

    def infer(self, inputs):
        print(len(inputs["x"]), end=" ", file=self._log, flush=True)
        return super().infer(inputs)


class SpotlessEngine(Engine):
    def __init__(self, plan):
        model = onnx.load_from_string(StandIn.from_plan(plan).onnx)
        for node in (node for node in model.graph.node if node.op_type == "Where"):
            node.input[1] = node.input[2]
        super().__init__(StandIn(model.SerializeToString()).to_plan())


def main():
    import validator.cli.main
    from validator.repair import compiler, variants

    bug = Bug(**json.loads(sys.argv.pop(1)))
    engine = functools.partial(WatchedEngine, bug.sizes_file) if bug.sizes_file else Engine
    loaders = (SpotlessEngine, engine) if bug.only_specialised else (engine,)
    simulated = Compiler(Toolchain("Simulated compiler", "1", "the CPU"), functools.partial(build, bug), loaders)
    compiler.installed_compiler = lambda: simulated
    variants.ROUND_SECONDS = 0.001
    validator.cli.main.main()


if __name__ == "__main__":
    # Child processes find these functions by the module's real name.
    from tests.support import simulated_compiler

    simulated_compiler.main()
