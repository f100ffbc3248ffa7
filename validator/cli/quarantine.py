"""`quarantine` and `release`, which change a model by hand."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from validator.cli import options
from validator.core.errors import ExitCode, UsageError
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


@click.command("quarantine")
@click.argument("name", metavar="MODEL")
@click.option(
    "--max-batch-size",
    type=click.IntRange(1, 2**31 - 1),
    metavar="N",
    help="The cap.  [default: 1; a split keeps the cap that is in force]",
)
@click.option(
    "--action",
    type=click.Choice(["cap", "split", "fallback", "rollback", "unload"], case_sensitive=False),
    default="cap",
    show_default=True,
    help="split caps the engine and cuts larger requests to fit; fallback serves the ONNX source instead; "
    "rollback serves the newest version that was seen healthy.",
)
@click.option("--reason", default="by hand", help="Goes into the config's comment and the audit log.")
@flags
def quarantine_command(
    name: str, max_batch_size: int | None, action: Any, reason: str, offline: bool, **flags: Any
) -> ExitCode:
    """Lower a model's max_batch_size, and its ensembles' with it.

    Exit codes: 0 done, 1 refused, 3 not in effect yet.
    """
    from validator.quarantine.manual import by_hand
    from validator.state.record import LIMITING, Mitigation

    if max_batch_size and action not in LIMITING:
        raise UsageError(f"--max-batch-size has no meaning with --action {action}; leave one out")
    settings = options.settings_from(flags)
    wanted = Mitigation(action, max_batch_size or int(action == "cap"))
    with by_hand(settings, offline) as operator:
        return show(operator.quarantine(name, wanted, reason), str(wanted), settings.dry_run)


@click.command("release")
@click.argument("name", metavar="[MODEL]", required=False)
@click.option("--all", "everything", is_flag=True, help="Every quarantined model.")
@click.option(
    "--verified", type=options.PATH, metavar="FILE", help="A JSON report that passes this engine at full size."
)
@click.option("--force", is_flag=True, help="Release without proof. It stays released, and keeps alerting.")
@click.option("--forget", is_flag=True, help="Release, forget what was found wrong, and accept its present answers.")
@flags
def release_command(
    name: str | None, everything: bool, verified: Path | None, force: bool, forget: bool, offline: bool, **flags: Any
) -> ExitCode:
    """Undo a quarantine, keeping what others have edited since.

    Exit codes: 0 done, 1 refused, 3 not in effect yet.
    """
    from validator.core.errors import Refused
    from validator.core.results_json import read_report
    from validator.quarantine.manual import by_hand

    if (name is not None) == everything:
        raise UsageError("name one model, or pass --all")
    if forget and everything:
        raise UsageError("--forget takes one model; name it instead of --all")
    settings = options.settings_from(flags)
    report = read_report(verified) if verified else None
    with by_hand(settings, offline) as operator:

        def release(model: str) -> ExitCode:
            try:
                return show(operator.release(model, report, force, forget), "release", settings.dry_run)
            except Refused as refusal:
                click.echo(printable(f"error: {model} is not released: {refusal}"), err=True)
                return ExitCode.FAULTY

        codes = {model: release(model) for model in (operator.releasable() if name is None else [name])}
        # An ensemble that was moved out can go back only after the last of its members.
        codes |= {model: release(model) for model in operator.still_moved_out() if len(codes) > 1 and model in codes}
        left_behind = operator.left_behind(bool(codes)) if everything and not any(codes.values()) else []
    for sign in left_behind:
        click.echo(printable(f"error: {sign}"), err=True)
    if left_behind:
        return ExitCode.FAULTY
    if not codes:
        click.echo("Nothing is quarantined.")
    return ExitCode.FAULTY if ExitCode.FAULTY in codes.values() else max(codes.values(), default=ExitCode.OK)
