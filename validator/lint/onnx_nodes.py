"""Whether ONNX Runtime would refuse a file for one of its nodes.

ONNX's checker is quick, but refuses graphs that ONNX Runtime loads, such as unsorted ones and those with its own
operators. So the checker only raises the doubt, and ONNX Runtime settles it.
"""

from pathlib import Path

import onnx

from validator.engines.isolation import ChildFailed, call_isolated
from validator.onnx_file import graphs_in

_BUILT_IN = ("", "ai.onnx", "ai.onnx.ml")
_LOAD_SECONDS = 120
_NOT_ABOUT_NODES = ("ir version", "under development", "external data")
"""On these our ONNX Runtime may differ from Triton's."""


def why_invalid(path: Path, model: onnx.ModelProto) -> str | None:
    if _passes_checker(path) and not _has_custom_node(model):
        return None
    try:
        return call_isolated(_refusal, path.absolute(), seconds=_LOAD_SECONDS)
    except ChildFailed:  # This machine may lack the memory that the server has.
        return None


def _passes_checker(path: Path) -> bool:
    try:
        onnx.checker.check_model(path, full_check=True)
    except Exception:  # Its C++ exceptions arrive as several unrelated classes.
        return False
    return True


def _has_custom_node(model: onnx.ModelProto) -> bool:
    """The checker passes over these."""
    functions = {(function.domain, function.name) for function in model.functions}
    nodes = (node for graph in graphs_in(model.graph) for node in graph.node)
    return any(node.domain not in _BUILT_IN and (node.domain, node.op_type) not in functions for node in nodes)


def _refusal(path: Path) -> str | None:
    """Only from reading the graph. A kernel that this CPU lacks may exist for the server's GPU."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    except Exception as error:  # They share no base class.
        cause = " ".join(str(error).partition(f"Load model from {path} failed:")[2].split())
        if cause and not any(words in cause.lower() for words in _NOT_ABOUT_NODES):
            return cause[:500]
    return None
