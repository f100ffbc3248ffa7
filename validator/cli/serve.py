"""`serve`: the sidecar."""

import logging
from typing import Any

import click

from validator.cli import options
from validator.core.errors import ExitCode
from validator.core.text import printable


class _OneLine(logging.Formatter):
    """Messages quote names from other people's files, which must not forge a line."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


@click.command("serve", short_help="Run as a sidecar: check, quarantine and serve metrics.")
@options.connection
@options.selection
@options.load
@options.state_dir
@options.dry_run
@options.baseline
@click.option("--listen", metavar="HOST:PORT", help="Where to answer HTTP.  [default: 127.0.0.1:8003]")
@click.option("--interval", metavar="SECONDS", help="Time between checks of an unchanged model.  [default: 300]")
@click.option(
    "--compute-budget",
    metavar="SHARE",
    help="The share of Triton's time that repeat checks may take; stretches the interval.  [default: 0.01]",
)
@click.option("--evidence", type=options.PATH, metavar="DIR", help="Keep what a TensorRT bug report needs.")
def serve_command(**flags: Any) -> ExitCode:
    """Check each TensorRT model at start, after each reload and on a timer, and quarantine the faulty ones.

    Waits for Triton and outlives its restarts. Answers /metrics, /healthz, /readyz, /verdicts and /gate.
    SIGTERM or Ctrl-C stops it, with exit code 0.
    """
    from validator.serve.stopping import Stop

    handler = logging.StreamHandler()
    handler.setFormatter(_OneLine("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("validator").setLevel(logging.INFO)
    stop = Stop()
    # Before the heavy imports, so that an early signal is a clean stop too.
    with stop.on_signals():
        settings = options.settings_from(flags)
        from validator.serve.sidecar import serve

        serve(settings, stop)
    logging.getLogger(__name__).info("stopped")
    return ExitCode.OK
