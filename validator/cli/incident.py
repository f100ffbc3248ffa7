import json
from pathlib import Path
from typing import Any

import click

from validator.cli import options
from validator.cli.status import state_dir_from
from validator.core.errors import ExitCode, Refused, UsageError


@click.command("incident")
@click.argument("name", metavar="MODEL")
@click.option("--model-version", metavar="N", help="Only this version.")
@click.option(
    "--triton", "address", metavar="HOST:PORT", help="Only this Triton, where several share the state folder."
)
@options.json_file
@click.option("--html", type=options.PATH, metavar="FILE", help="Write one self-contained page.")
@options.state_dir
@options.config
def command(
    name: str, model_version: str | None, address: str | None, json_file: Path | None, html: Path | None, **flags: Any
) -> ExitCode:
    """Explain a fault afterwards: when, how many rows, at what cost, and what next.

    Reads the state folder, and contacts no server. Exit codes: 0, or 1 if nothing is known of the model.
    """
    from validator.incident.story import find_incident, members_to_ask_about
    from validator.report.incident import incident_html, incident_json, incident_text

    if options.is_stdout(json_file) and options.is_stdout(html):
        raise UsageError("`--json -` and `--html -` both need standard output; give one of them a file")
    state_dir = state_dir_from(flags)
    if (incident := find_incident(state_dir, name, address, model_version)) is None:
        hint = "check the name, and give the sidecar's --state-dir. For an ensemble, ask about the member at fault"
        if members := members_to_ask_about(state_dir, name):
            hint = f"it is an ensemble, so ask about what is quarantined beneath it: {', '.join(members)}"
        raise Refused(f"nothing is known of {name} in {state_dir}; {hint}")
    if not (options.is_stdout(json_file) or options.is_stdout(html)):
        click.echo(incident_text(incident))
    if json_file:
        options.write_output(json_file, json.dumps(incident_json(incident), indent=2))
    if html:
        options.write_output(html, incident_html(incident))
    return ExitCode.OK
