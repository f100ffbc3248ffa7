"""`python -m benchmarks [NAME ...]` prints the table of targets. A missed target is reported, and fails nothing."""

import importlib
import os
import platform
import sys
import time
import traceback

import click

from benchmarks.table import Row, markdown

NAMES = (
    "overhead",
    "rows",
    "memory",
    "comparison",
    "gpu",
    "split",
    "budget",
    "latency",
    "busy",
    "many_models",
    "scale",
    "startup",
    "false_alarms",
)


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
def main(names: tuple[str, ...]) -> None:
    """Run these benchmarks, or all of them."""
    rows: list[Row] = []
    load, broke = os.getloadavg()[0], False
    for name in names or NAMES:
        started = time.monotonic()
        try:
            rows += importlib.import_module(f"benchmarks.{name}").run()
        except Exception as error:  # The figures of the others took minutes, and are still wanted.
            traceback.print_exc()
            rows.append(Row(name, "", f"broke: {type(error).__name__}", None))
            broke = True
        click.echo(f"{name}: {time.monotonic() - started:.0f} s", err=True)
    click.echo(markdown(rows))
    cores = len(os.sched_getaffinity(0))
    click.echo(
        f"\n{platform.machine()}, {cores} cores, Python {platform.python_version()}, load {load:.1f} at the start"
    )
    sys.exit(broke)


if __name__ == "__main__":
    main()
