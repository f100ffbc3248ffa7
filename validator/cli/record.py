from pathlib import Path
from typing import Any

import click

from validator.cli import options
from validator.core.errors import ExitCode


@click.command("record")
@click.option("--output", type=options.PATH, metavar="DIR", required=True, help="The folder for the baselines.")
@options.connection
@options.selection
@options.load
@options.state_dir
@options.seed
def record_command(output: Path, **flags: Any) -> ExitCode:
    """Save each TensorRT model's answers, for --baseline to compare with.

    They come from its ONNX source if there is one, and else from the served engine. Exits 1 if a faulty engine was
    refused, and 3 if another model could not be recorded, or none was.
    """
    settings = options.settings_from(flags)
    from rich.console import Console

    from validator.check.record import record_server
    from validator.cli.reporting import probe_progress
    from validator.report.recorded import exit_code, print_recorded

    with probe_progress() as on_step:
        report, saved = record_server(settings, output, on_step)
    print_recorded(report, saved, output, Console(highlight=False))
    return exit_code(report, saved)
