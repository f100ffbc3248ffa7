"""`status` and `incident`, which only read the state folder."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from validator.cli import options
from validator.core.errors import ExitCode, Refused, UsageError


@click.command("status")
@click.option("--patch", is_flag=True, help="Print our edits for `git apply`, run in the model repository.")
@options.json_file
@options.state_dir
@options.repository
@options.config
def status_command(patch: bool, json_file: Path | None, **flags: Any) -> ExitCode:
    """Show what is faulty, quarantined or pending, why, and since when."""
    from validator.report.status import Listing
    from validator.state.store import Store

    if patch and options.is_stdout(json_file):
        raise UsageError("--patch and `--json -` both need standard output; give --json a file")
    store = Store(state_dir_from(flags))
    state = store.read()
    if not store.folder.exists():
        click.echo(f"warning: {store.folder} does not exist; give the sidecar's --state-dir", err=True)
    listing = Listing(state, flags["repository"])
    if json_file:
        options.write_output(json_file, json.dumps(listing.as_json(), indent=2))
    if patch:
        click.echo(listing.as_patch().encode(errors="surrogateescape"), nl=False)
    elif not options.is_stdout(json_file):
        click.echo(listing.as_text().encode(errors="replace"))
    return ExitCode.OK


def state_dir_from(flags: Mapping[str, Any]) -> Path:
    """The settings take longer to import than all the rest, so they are loaded only when a file may hold the answer."""
    from validator.core.files import default_state_dir

    given = flags["state_dir"] or os.environ.get("TRITON_VALIDATOR_STATE_DIR")
    if flags["config"] or (not given and os.environ.get("TRITON_VALIDATOR_CONFIG")):
        return options.settings_from(flags).state_dir
    return Path(given).expanduser() if given else default_state_dir()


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
def incident_command(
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
