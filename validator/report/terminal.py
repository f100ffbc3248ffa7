"""The table that an operator reads: the worst first, then what to do about each."""

from collections.abc import Callable, Iterable, Sequence

from rich.console import Console
from rich.segment import Segments
from rich.table import Column, Table
from rich.text import Text

from validator.core.advice import quarantine_command, repository_of
from validator.core.results import ModelResult, Report, Verdict
from validator.core.text import printable
from validator.report.wording import (
    WORST_FIRST,
    agreed,
    cap_advice,
    coverage,
    figure,
    left_out,
    likeness,
    tally,
    title,
    verdict_label,
    why_unchecked,
)

_STYLES = {
    Verdict.WRONG: "bold red",
    Verdict.BATCH_DIVERGENT: "bold red",
    Verdict.SUSPECT: "yellow",
    Verdict.INCONCLUSIVE: "yellow",
    Verdict.HEALTHY: "green",
    Verdict.SKIPPED: "dim",
}


def print_report(report: Report, console: Console) -> None:
    """Everything is printed as `Text`, so a name is never read as markup, and no line is folded or cut."""
    results = sorted(report.models, key=lambda result: WORST_FIRST.index(result.verdict))
    if results:
        _print_verdicts(results, console)
    for result in results:
        print_lines(f"{title(result)}: ", result.verdict, [*result.lines, *_next_steps(result, report)], console)
    if report.left_out:
        console.print(Text("\n" * bool(results) + printable(left_out(report))), soft_wrap=True)
    if not report.error:
        console.print(Text(("\n" if results else "") + _summary(report)), soft_wrap=True)


def print_lines(heading: str, verdict: Verdict, lines: Sequence[str], console: Console) -> None:
    console.print()
    console.print(Text.assemble((printable(heading), _STYLES[verdict]), printable(lines[0])), soft_wrap=True)
    for line in lines[1:]:
        console.print(Text("  " + printable(line)), soft_wrap=True)


def print_table(headings: Iterable[str], rows: Iterable[Iterable[str | Text]], console: Console) -> None:
    table = Table(
        *(Column(heading, no_wrap=True) for heading in headings), box=None, pad_edge=False, header_style="bold"
    )
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(printable(cell)) for cell in row))
    console.print(Segments(console.render(table, console.options.update_width(1000))), crop=False)


def _print_verdicts(results: Sequence[ModelResult], console: Console) -> None:
    columns: dict[str, Callable[[ModelResult], str | Text]] = {
        "MODEL": title,
        "VERDICT": lambda each: Text(verdict_label(each), _STYLES[each.verdict]),
        "SAFE/SERVED": lambda each: "/".join(
            "-" if n is None else str(n) for n in (each.safe_batch_size, each.max_batch_size)
        ),
        "IN BATCH": lambda each: figure(each.batch_divergence),
        "VS REF": lambda each: figure(each.reference_divergence),
        "REFERENCE": lambda each: (
            each.reference.provider.removesuffix("ExecutionProvider") if each.reference else "none"
        ),
    }
    columns |= {"ANSWERS": likeness} if any(each.against_baseline for each in results) else {}
    columns |= {"AGREES": agreed} if any(each.agreement for each in results) else {}
    print_table(columns, ([cell(result) for cell in columns.values()] for result in results), console)


def _next_steps(result: ModelResult, report: Report) -> list[str]:
    lines = [f"Reference: {result.reference.source} ({result.reference.provider})"] if result.reference else []
    lines += (f"{label}: {text}" for label, text in coverage(result).items())
    if result.is_pipeline:
        lines += ["A pipeline is never edited: mend or roll back the part at fault."] * result.verdict.faulty
    elif result.cap:
        how = ["--max-batch-size", str(result.cap)]
        command = quarantine_command(result.name, how, report.triton, repository_of(result))
        lines += [f"Cap it (Triton then refuses larger requests): {command}", *cap_advice(result)]
    if not result.is_pipeline and result.verdict.faulty and not result.safe_batch_size:
        lines.append(
            "Roll it back or take it out of service; `quarantine` has the actions rollback, fallback and unload."
        )
    if result.next_step:
        lines.append(f"Build a right engine: {result.next_step}")
    return lines


def _summary(report: Report) -> str:
    if unchecked := why_unchecked(report):
        advice = "" if report.unanswered else " Use --load in explicit mode, or --model NAME for another backend."
        return printable(f"error: {unchecked}.{advice}")
    seeds = {result.seed for result in report.models if result.seed is not None}
    return f"{tally(report.models)}." + (f" The same inputs again: --seed {seeds.pop()}" if len(seeds) == 1 else "")
