"""`locate`: confirm the fault, find the shortest prefix of the graph that fails, and report it."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from validator.core.errors import ExitCode
from validator.engines.isolation import Stopped
from validator.repair.bug_report import code, write_bug_report
from validator.repair.files import read_graph
from validator.repair.inner_tensors import possible_starts
from validator.repair.patch import Change
from validator.repair.result import SearchResult, without_search
from validator.repair.variants import VariantBuilder

Fails = Callable[[Sequence[int]], list[bool]]
T = TypeVar("T")
_TWINS = 4

_STARTS_TRIED = 8


def first_failing(places: Sequence[Hashable], fails: Fails) -> int:
    """Cuts are numbered from the shortest, and those at the same place in a repeated block have equal `places`.
    Returns their number, which stands for the whole graph, if none is found to fail.

    A cut changes what is fused, so one that passes says nothing certain about those before it, and a fault may show
    only at one place in each block. Bisection therefore tries the earlier twins of the first cut that fails. When it
    ends, it samples earlier cuts, and a failure among them starts it again.
    """
    whole = best = len(places)
    passed: set[int] = set()

    def shortest_failing(cuts: Iterable[int]) -> int:
        untried = sorted(set(cuts) - passed)
        failed = [cut for cut, answer in zip(untried, fails(untried), strict=True) if answer]
        passed.update(set(untried) - set(failed))
        return min(failed, default=best)

    def twins() -> list[int]:
        alike = [cut for cut in range(best) if best < whole and places[cut] == places[best] and cut not in passed]
        return spread_over(alike, _TWINS)

    while True:
        while best - (low := max((cut for cut in passed if cut < best), default=-1)) > 1:
            is_first = best == whole
            best = shortest_failing([(low + best) // 2])
            while is_first and (earlier := shortest_failing(twins())) < best:
                best = earlier
        if (earlier := shortest_failing([*twins(), *_samples_before(best)])) == best:
            return best
        best = earlier


def spread_over(items: Sequence[T], count: int) -> list[T]:
    """At most `count`, evenly spaced from the first."""
    return [items[index] for index in sorted({len(items) * step // count for step in range(count)}) if items]


def _samples_before(cut: int) -> set[int]:
    """Close behind it, where its own fusions reach, and spread over the rest."""
    spread = max(2, cut.bit_length() // 2 + 1)
    near = {cut - distance for distance in (2, 4, 8) if distance <= cut}
    return near | {cut * step // spread for step in range(1, spread) if cut}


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
