"""The smallest failing graph, its inputs, and a report to paste into TensorRT's tracker."""

import collections
import platform
import re
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np

from validator.core.results import Evidence, Verdict
from validator.core.tensors import BFLOAT16, Tensors
from validator.engines.recipe import build_command, write_recipe
from validator.repair.files import export_like, make_output_folder, read_graph
from validator.repair.trial import TrialResult
from validator.repair.variants import Attempt, VariantBuilder
from validator.report import replay
from validator.report.privacy import create, holds_samples

_GRAPH = "smallest.onnx"
_LAST_NODES = 8
_SPECIALISED = (
    "Only the shape-specialised kernels are wrong. Set `dynamic_shapes_kernel_specialization_strategy` to `EAGER` "
    "to see the fault at once: with `NONE` the engine is right, and by default it goes wrong after some requests."
)


def write_bug_report(
    builder: VariantBuilder, smallest: Attempt, finding: TrialResult, headline: str, output: Path
) -> None:
    make_output_folder(output)
    export_like(builder.problem.onnx_path, smallest.onnx_path, output / _GRAPH)
    write_recipe(output / "recipe.json", _GRAPH, smallest.problem.options, builder.compiler.toolchain)
    if evidence := finding.result.evidence:
        private = holds_samples(evidence)
        with create(output / "inputs.npz", private=private) as file:
            _write_arrays(file, evidence.inputs)
        for name, pieces in replay.polygraphy_files(evidence).items():
            with create(output / name, private=private) as file:
                file.writelines(pieces)
    text = _markdown(builder, smallest, finding, headline)
    (output / "bug-report.md").write_text(text, encoding="utf-8")


def code(text: str) -> str:
    """Markdown that shows any name as it is."""
    text = " ".join(text.split())
    ticks = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{ticks} {text} {ticks}" if "`" in text else f"`{text}`"


def _markdown(builder: VariantBuilder, smallest: Attempt, finding: TrialResult, headline: str) -> str:
    toolchain, result, model = builder.compiler.toolchain, finding.result, read_graph(smallest.onnx_path)
    when = "in a batch, and right ones alone" if result.verdict is Verdict.BATCH_DIVERGENT else "at every batch size"
    reference = f"ONNX Runtime ({result.reference.provider})" if result.reference else "the same samples sent alone"
    kinds = collections.Counter(node.op_type for node in model.graph.node)
    last = [node for node in model.graph.node if node.op_type != "Constant"][-_LAST_NODES:]
    cuts = sorted((each for each in builder.attempts.values() if each.change.cut), key=lambda each: each.nodes)
    sections = [
        f"# {toolchain} gives wrong results {when}",
        "## Description",
        f"The engine builds and runs without an error, but its answers differ from those of {reference}:",
        _block([result.reason]),
        f"{headline}. The attached `{_GRAPH}` ends with:",
        _block([f"{', '.join(node.output)} = {node.op_type}({', '.join(node.input)})" for node in last]),
        "It consists of " + ", ".join(f"{count} {code(kind)}" for kind, count in kinds.most_common()) + ".",
        "## Environment",
        f"- {toolchain.product}: {toolchain.version}\n"
        f"- GPU: {toolchain.gpu}\n"
        f"- CUDA driver API: {toolchain.cuda_driver}\n"
        f"- System: {platform.platform()}, Python {platform.python_version()}\n"
        f"- ONNX opset: {', '.join(str(entry.version) for entry in model.opset_import)}",
        "## Steps to reproduce",
        _block([build_command(_GRAPH, smallest.problem.options, toolchain), *_replay(builder, finding)]),
        *([_about(result.evidence)] if result.evidence else []),
        *([_SPECIALISED] if finding.loader else []),
        "## Cuts that were tried",
        "Ending the graph at a tensor changes what is fused, so the fault may lie before a cut that is healthy.",
        _block([f"{cut.change}: {cut.outcome}" for cut in cuts] or ["none"]),
    ]
    return "\n\n".join(sections) + "\n"


def _replay(builder: VariantBuilder, finding: TrialResult) -> list[str]:
    """Polygraphy cannot ask for the specialised kernels, so it would pass an engine that is wrong only with those."""
    if (evidence := finding.result.evidence) is None or finding.loader:
        return []
    prefix = "POLYGRAPHY_USE_TENSORRT_RTX=1 " if builder.compiler.toolchain.is_rtx else ""
    commands = replay.replay_commands(replace(finding.result, reference=None), evidence)
    return [prefix + command.line for command in commands if command.name == "polygraphy_engine"]


def _about(evidence: Evidence) -> str:
    return (
        f"The mismatch is in {code(evidence.output)}, the worst in row {evidence.row} of "
        f"{evidence.size}. `inputs.npz` holds the inputs for NumPy, and `{replay.SERVED_JSON}` what the engine gave."
    )


def _block(lines: list[str]) -> str:
    """Indented, because a name could close a fence."""
    return "\n".join("    " + part for line in lines for part in line.splitlines())


def _write_arrays(file: BinaryIO, tensors: Tensors) -> None:
    """`np.savez` would mistake an input called `file` for its own argument."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, values in tensors.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, values.astype(np.float32) if values.dtype == BFLOAT16 else values)
