from typing import Any

import click

from validator.cli import acting, options
from validator.core.errors import ExitCode, UsageError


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
    type=click.Choice(["cap", "split", "fallback", "unload"], case_sensitive=False),
    default="cap",
    show_default=True,
    help="split caps the engine and cuts larger requests to fit; fallback serves the ONNX source instead.",
)
@click.option("--reason", default="by hand", help="Goes into the config's comment and the audit log.")
@acting.flags
def command(name: str, max_batch_size: int | None, action: Any, reason: str, offline: bool, **flags: Any) -> ExitCode:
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
        return acting.show(operator.quarantine(name, wanted, reason), str(wanted), settings.dry_run)
