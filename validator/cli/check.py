from pathlib import Path
from typing import Any

import click

from validator.cli import options
from validator.core.errors import ExitCode


@click.command("check")
@options.connection
@options.selection
@options.load
@options.state_dir
@options.probing
@options.report_files
def check_command(
    json_file: Path | None, junit: Path | None, html: Path | None, evidence: Path | None, **flags: Any
) -> ExitCode:
    """Probe every TensorRT model that Triton serves, once.

    Needs only an address. --repository adds ONNX references and engine hashes. Changes nothing, unless --load.
    With --state-dir it notes its probes there, so that `incident` does not count them as clients.
    """
    settings = options.settings_from(flags)
    from validator.check.server import check_server
    from validator.check.upgrade import against_earlier
    from validator.cli.reporting import probe_progress, publish
    from validator.state.caps import with_known_caps
    from validator.state.history.files import HistoryFiles

    with probe_progress() as on_step:
        report = against_earlier(
            settings, lambda: check_server(settings, on_step, archive=HistoryFiles.for_check(settings))
        )
    report = with_known_caps(report, settings.state_dir, settings.repository)
    return publish(report, json_file, junit, html, evidence)
