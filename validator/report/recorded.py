"""What `record` saved, and what it refused."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.filesize import decimal

from validator.core.errors import ExitCode
from validator.core.results import ModelResult, Report, Verdict
from validator.inputs.baseline import Saved
from validator.report.terminal import print_lines, print_table
from validator.report.wording import figure, left_out, title, why_unchecked

_HEADINGS = "MODEL", "ENGINE IS", "ANSWERS FROM", "PROBES", "SAMPLES", "NOISE", "SIZE"


def exit_code(report: Report, saved: Sequence[Saved]) -> ExitCode:
    refused = _refused(report, saved)
    if any(result.verdict.faulty for result in refused):
        return ExitCode.FAULTY
    return ExitCode.UNDECIDED if refused or why_unchecked(report) else ExitCode.OK


def print_recorded(report: Report, saved: Sequence[Saved], output: Path, console: Console) -> None:
    results = {(result.name, result.version): result for result in report.models}
    kept = [(results.pop((each.origin.model, each.origin.version)), each) for each in saved]
    if kept:
        print_table(_HEADINGS, [_row(*each) for each in kept], console)
    for result, each in kept:
        lines = [result.summary, *result.details] * (result.verdict.faulty or result.verdict is Verdict.SUSPECT)
        lines += [f"Left out: {'; '.join(each.left_out)}."] * bool(each.left_out)
        lines += [f"{each.path} holds your samples, so only its owner can read it."] * bool(each.samples)
        if lines:
            print_lines(f"{title(result)}: ", result.verdict, lines, console)
    for result in results.values():
        print_lines(f"{title(result)} is not recorded: ", result.verdict, result.lines, console)
    last = [left_out(report), f"error: {why}" if (why := why_unchecked(report)) else ""]
    if kept:
        again = shlex.join(["triton-validator", "check", "--triton", report.triton, "--baseline", str(output)])
        last.append(f"{len(kept)} recorded, {len(_refused(report, saved))} not. After a change, compare with: {again}")
    for line in filter(None, last):
        print_lines("", Verdict.SKIPPED, [line], console)


def _refused(report: Report, saved: Sequence[Saved]) -> list[ModelResult]:
    keys = {(each.origin.model, each.origin.version) for each in saved}
    return [
        each for each in report.models if each.verdict is not Verdict.SKIPPED and (each.name, each.version) not in keys
    ]


def _row(result: ModelResult, saved: Saved) -> list[str]:
    source = "ONNX Runtime" if saved.origin.is_onnx_runtime else "its reference" if saved.origin.reference else "itself"
    state = "steady" if result.verdict in (Verdict.HEALTHY, Verdict.INCONCLUSIVE) else result.verdict.value
    return [
        title(result),
        state,
        source,
        f"{saved.probes}",
        f"{saved.samples}",
        figure(saved.noise),
        decimal(saved.size),
    ]
