"""`capture MODEL`"""

from __future__ import annotations

import logging
from dataclasses import fields
from typing import TYPE_CHECKING, Any

import click

from validator.cli import options
from validator.core.errors import ExitCode

if TYPE_CHECKING:
    from validator.capture.run import Order, Tally
    from validator.core.settings import Settings


def _bound(flag: str, default: int, help: str) -> options.Decorator:
    return click.option(flag, type=click.IntRange(1, 10**6), metavar="N", default=default, show_default=True, help=help)


@click.command("capture")
@click.argument("model")
@click.option("--trace-dir", type=options.PATH, metavar="DIR", required=True, help="Where Triton's traces appear.")
@click.option("--output", type=options.PATH, metavar="DIR", required=True, help="The folder for the samples.")
@_bound("--count", 32, "Requests to save.")
@_bound("--max-seconds", 300, "Stop after this long.")
@_bound("--max-mib", 1024, "Stop once Triton has written this much.")
@_bound("--max-delay-ms", 1000, "Refuse a model whose trace would delay one row by more.")
@click.option("--allow-crash-risk", is_flag=True, help="Also trace before Triton 25.04, or beside shared memory.")
@options.connection
def capture_command(**flags: Any) -> int:
    """Save live requests as samples, from Triton's traces.

    Triton must run with `--trace-config triton,file=PATH`. Prints the settings that make `check` use the samples.
    Exits 3 if it saved fewer than --count.
    """
    from validator.capture.run import Order, Tally, capture
    from validator.core.processes import on_signals

    order = Order(**{field.name: flags.pop(field.name) for field in fields(Order)})
    settings, tally, signals = options.settings_from(flags), Tally(), list[int]()
    logger = logging.getLogger("validator.capture")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    # A signal only asks the loop to end, so none can fall between a change to Triton and our note of it.
    with on_signals(signals.append):
        try:
            capture(order, settings, tally, lambda: bool(signals))
        finally:
            _report(order, settings, tally)
    if signals or tally.saved == order.count:
        return 128 + signals[0] if signals else ExitCode.OK
    advice = "raise --max-seconds or --max-mib"
    if not tally.traced_bytes:
        advice = f"no trace of {order.model} came. If its clients reach it through an ensemble, capture that"
    click.echo(f"Stopped at a limit with {tally.saved} of {order.count} requests: {advice}.", err=True)
    return ExitCode.UNDECIDED


def _report(order: Order, settings: Settings, tally: Tally) -> None:
    """Standard output gets only the settings, so that it can be a settings file."""
    import yaml

    for reason, count in tally.skipped.items():
        click.echo(f"Skipped {count}: {reason}.", err=True)
    if tally.saved:
        paths = (*settings.for_model(order.model).samples, order.output)
        own: dict[str, object] = {"samples": list(dict.fromkeys(str(path.resolve()) for path in paths))}
        own |= {"batch_axis": False} if tally.lacks_batch_axis else {}
        click.echo(f"Requests saved: {tally.saved}. Put these lines in the file that --config names:", err=True)
        click.echo(yaml.safe_dump({"models": {order.model: own}}), nl=False)
