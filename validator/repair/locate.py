"""`locate`: confirm the fault, find the shortest prefix of the graph that shows it, and write a bug report."""

from collections.abc import Sequence
from pathlib import Path

from validator.engines.isolation import Stopped
from validator.errors import ExitCode
from validator.repair.bisection import first_failing, spread_over
from validator.repair.bug_report import code, write_bug_report
from validator.repair.change import Change
from validator.repair.files import read_graph
from validator.repair.result import SearchResult, without_search
from validator.repair.starts import possible_starts
from validator.repair.variants import VariantBuilder

_STARTS_TRIED = 8


def locate(builder: VariantBuilder, output: Path) -> SearchResult:
    as_built, fault = builder.confirm()
    if outcome := without_search(fault, builder):
        return outcome
    stopped = None
    try:
        _search(builder)
    except Stopped:
        stopped = builder.clock.why_stopped
    failing = [attempt for attempt in builder.attempts.values() if attempt.miscompiled]
    # Generated values for an inner tensor could provoke another fault, such as an overflow.
    alike = [attempt for attempt in failing if not attempt.change.start or attempt.outcome == as_built.outcome]
    smallest = min(alike, key=lambda attempt: attempt.nodes)
    cut, start, finding = smallest.change.cut, smallest.change.start, smallest.finding or fault
    evidence, total = finding.result.evidence, as_built.nodes
    tensor = cut.name if cut else evidence.output if evidence else builder.problem.output_names[0]
    if cut:
        headline = f"The first tensor found wrong is {code(tensor)}, from a {cut.kind} node, after {cut.nodes} nodes"
    else:
        headline = f"No cut that was tried fails, so the first tensor found wrong is the output {code(tensor)}"
    begins = f", from {code(start.name)} on" if start else ""
    headline += f". The smallest failing graph has {smallest.nodes} of the {total} nodes{begins}"
    write_bug_report(builder, smallest, finding, headline, output)
    lines = [
        f"As built, with {builder.compiler.toolchain}: {fault.result.one_line}",
        f"{headline}.",
        *([f"The search ended early ({stopped}), so a shorter cut may fail too."] if stopped else []),
        f"Wrote {output}: smallest.onnx, its inputs and bug-report.md. They hold your weights and samples.",
    ]
    details = {
        "output": str(output),
        "tensor": tensor,
        "start": start and start.name,
        "prefix_nodes": cut.nodes if cut else total,
        "nodes": smallest.nodes,
        "total_nodes": total,
    }
    status, exit_code = ("unlocated", ExitCode.FAULTY) if stopped and not cut else ("located", ExitCode.OK)
    return SearchResult(status, exit_code, "\n".join(lines), details, stopped)


def _search(builder: VariantBuilder) -> None:
    tensors = sorted(builder.tensors(), key=lambda inner: inner.nodes)
    builder.say(f"bisecting {len(tensors)} places to cut the graph")

    def fails(numbers: Sequence[int]) -> list[bool]:
        return [attempt.miscompiled for attempt in builder.attempt([Change(cut=tensors[cut]) for cut in numbers])]

    first = first_failing([inner.lineage for inner in tensors], fails)
    if first < len(tensors):
        starts = possible_starts(read_graph(builder.staged).graph, tensors, tensors[first].name, builder.problem)
        builder.attempt([Change(cut=tensors[first], start=start) for start in spread_over(starts, _STARTS_TRIED)])
