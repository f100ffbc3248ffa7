from pathlib import Path
from typing import Any

import click

from validator.cli import acting, options
from validator.core.errors import ExitCode, UsageError
from validator.core.text import printable


@click.command("release")
@click.argument("name", metavar="[MODEL]", required=False)
@click.option("--all", "everything", is_flag=True, help="Every quarantined model.")
@click.option(
    "--verified", type=options.PATH, metavar="FILE", help="A JSON report that passes this engine at full size."
)
@click.option("--force", is_flag=True, help="Release without proof. It stays released, and keeps alerting.")
@click.option("--forget", is_flag=True, help="For a false alarm: release, and forget what was found wrong.")
@acting.flags
def command(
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
                return acting.show(operator.release(model, report, force, forget), "release", settings.dry_run)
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
