"""The table that an operator reads: the worst first, then what to do about each."""

from rich.console import Console
from rich.segment import Segments
from rich.table import Table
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
        console.print(Segments(console.render(_table(results), console.options.update_width(1000))), crop=False)
    for result in results:
        console.print()
        heading = (printable(f"{title(result)}: "), _STYLES[result.verdict])
        console.print(Text.assemble(heading, printable(result.summary)), soft_wrap=True)
        for line in (*result.lines[1:], *_next_steps(result, report)):
            console.print(Text("  " + printable(line)), soft_wrap=True)
    if report.left_out:
        console.print(Text("\n" * bool(results) + printable(left_out(report))), soft_wrap=True)
    if not report.error:
        console.print(Text(("\n" if results else "") + _summary(report)), soft_wrap=True)


def _table(results: list[ModelResult]) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold")
    has_agreement = any(result.agreement for result in results)
    for heading in ("MODEL", "VERDICT", "SAFE/SERVED", "IN BATCH", "VS REF", "REFERENCE", *["AGREES"] * has_agreement):
        table.add_column(heading, no_wrap=True)
    for result in results:
        sizes = (result.safe_batch_size, result.max_batch_size)
        table.add_row(
            Text(printable(title(result))),
            Text(verdict_label(result), _STYLES[result.verdict]),
            "/".join("-" if size is None else str(size) for size in sizes),
            figure(result.batch_divergence),
            figure(result.reference_divergence),
            result.reference.provider.removesuffix("ExecutionProvider") if result.reference else "none",
            *[Text(printable(agreed(result)))] * has_agreement,
        )
    return table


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
        lines.append("Roll it back or take it out of service; `serve` can fall back to its ONNX source or unload it.")
    if result.next_step:
        lines.append(f"Build a right engine: {result.next_step}")
    return lines


def _summary(report: Report) -> str:
    if unchecked := why_unchecked(report):
        advice = "" if report.unanswered else " Use --load in explicit mode, or --model NAME for another backend."
        return printable(f"error: {unchecked}.{advice}")
    seeds = {result.seed for result in report.models if result.seed is not None}
    return f"{tally(report.models)}." + (f" The same inputs again: --seed {seeds.pop()}" if len(seeds) == 1 else "")
