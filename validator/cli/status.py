from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from validator.cli import options
from validator.core.errors import ExitCode, UsageError


@click.command("status")
@click.option("--patch", is_flag=True, help="Print our edits for `git apply`, run in the model repository.")
@options.json_file
@options.state_dir
@options.repository
@options.config
def command(patch: bool, json_file: Path | None, **flags: Any) -> ExitCode:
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
