"""Progress and reports, for `check` and `canary`."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import click
from rich.console import Console
from rich.text import Text

from validator.check.options import ProbeEvent
from validator.check.server import describe_step, progress_lines
from validator.cli.options import is_stdout, write_output
from validator.core.errors import ExitCode, UsageError
from validator.core.results import Report
from validator.core.results_json import report_json
from validator.core.text import printable
from validator.report.evidence import write_evidence
from validator.report.junit import junit_xml
from validator.report.privacy import create, holds_samples
from validator.report.terminal import print_report


@contextmanager
def probe_progress() -> Iterator[Callable[[ProbeEvent], None]]:
    """On standard error: a status line on a terminal, and otherwise a line now and then."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield progress_lines(lambda line: click.echo(printable(line), err=True))
        return
    with console.status("Finding models") as status:
        yield lambda step: status.update(Text(describe_step(step)))


def publish(
    report: Report, json_file: Path | None, junit: Path | None, html: Path | None, evidence: Path | None
) -> ExitCode:
    """A file that cannot be written costs neither the other files nor, for a fault, the exit code."""
    console = Console(stderr=any(map(is_stdout, (json_file, junit, html))), highlight=False)
    print_report(report, console)
    if report.error:
        click.echo(f"error: {report.error}", err=True)
    unwritten = False
    for path, write in (
        (json_file, _write_json),
        (junit, _write_junit),
        (html, _write_html),
        (evidence, _write_evidence),
    ):
        try:
            if path:
                write(report, path)
        except UsageError as error:
            click.echo(f"error: {error}", err=True)
            unwritten = True
    return ExitCode.USAGE if unwritten and report.exit_code is not ExitCode.FAULTY else report.exit_code


def _write_json(report: Report, path: Path) -> None:
    write_output(path, json.dumps(report_json(report), indent=2))


def _write_junit(report: Report, path: Path) -> None:
    write_output(path, junit_xml(report))


def _write_html(report: Report, path: Path) -> None:
    from validator.report.html import html_page

    if not is_stdout(path) and any(holds_samples(result.evidence) for result in report.models):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with create(path, private=True) as file:
                file.write(f"{html_page(report)}\n".encode())
        except OSError as error:
            raise UsageError(f"cannot write {path} as a private file: {error.strerror}; choose another path") from None
    else:
        write_output(path, html_page(report))


def _write_evidence(report: Report, folder: Path) -> None:
    for bundle in write_evidence(report, folder):
        click.echo(f"Evidence: {bundle}", err=True)
