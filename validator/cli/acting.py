"""What `quarantine` and `release` share."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

import click

from validator.cli import options
from validator.core.errors import ExitCode
from validator.core.text import printable

if TYPE_CHECKING:
    from validator.quarantine.manual import ChangeResult

_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\r(?!\n)")

flags = options.together(
    click.option("--offline", is_flag=True, help="Edit the files and contact no server."),
    options.dry_run,
    options.state_dir,
    click.option("--control-mode", metavar="MODE", help="poll or none, which no call tells apart.  [default: auto]"),
    click.option("--model-config-name", metavar="NAME", help="As given to Triton."),
    options.connection,
)


def show(result: ChangeResult, change: str, dry_run: bool) -> ExitCode:
    """The diff goes out as bytes, since a config's comments may be in any encoding."""
    diff = _CONTROLS.sub(lambda found: printable(found[0]), result.diff)
    click.echo(diff.encode(errors="surrogateescape"), nl=False)
    for note in result.notes:
        click.echo(printable(note))
    if dry_run:
        state = "planned. This was a dry run, so nothing was changed."
    else:
        state = f"{'done' if result.done else 'pending'}. {result.detail}"
    click.echo(printable(f"{result.model}: {change} {state}".rstrip()))
    return ExitCode.OK if result.done else ExitCode.UNDECIDED
