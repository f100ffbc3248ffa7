"""`canary DIR`"""

from __future__ import annotations

import logging
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from validator.cli import lint, options
from validator.core.errors import ExitCode, UsageError
from validator.core.files import repository_holding

if TYPE_CHECKING:
    from validator.canary.launch import Launch
    from validator.canary.run import Canary

_REPORT_FLAGS = ("json_file", "junit", "html", "evidence")
_server = options.together(
    click.option("--image", metavar="IMAGE", help="The Triton image that will serve these models."),
    click.option("--server-command", metavar="COMMAND", help="Start this local tritonserver instead of a container."),
    click.option("--server-arg", metavar="ARGUMENT", multiple=True, help="Pass this on to Triton; repeatable."),
    click.option("--env", metavar="NAME[=VALUE]", multiple=True, help="Set this variable for Triton; repeatable."),
    click.option("--volume", metavar="SOURCE:TARGET[:rw]", multiple=True, help="Mount this too; repeatable."),
    click.option("--gpus", metavar="all|none|IDS", default="all", show_default=True, help="The GPUs to use, as 0,1."),
    click.option("--network", metavar="NAME", help="Docker network.  [default: bridge if there is one, else host]"),
)


@click.command("canary")
@click.argument("directory", metavar="DIR", type=options.PATH)
@_server
@options.selection
@click.option(
    "--max-batch-size",
    type=click.IntRange(1, 2**31 - 1),
    metavar="N",
    help="Raise lower limits to N, in memory only, to test above a cap.",
)
@click.option("--retrained", is_flag=True, help="New versions have new weights: do not compare them with the old.")
@click.option("--lint/--no-lint", "linted", default=True, help="Lint first, and stop on an error.  [default: lint]")
@lint.triton_release
@lint.model_config_name
@options.probing
@options.timeout
@options.config
@options.report_files
def canary_command(directory: Path, linted: bool, triton_release: str | None, **flags: Any) -> ExitCode:
    """Check a candidate repository on a throwaway Triton, before it is rolled out.

    Never writes into DIR. Exits 1 for a faulty model or a lint error, and 3 if a model does not load or cannot be
    judged, or if nothing was checked.
    """
    from validator.canary.launch import gpu_variables
    from validator.canary.run import refusal
    from validator.check.upgrade import against_earlier
    from validator.cli.reporting import probe_progress, publish
    from validator.core.processes import exit_on_signals
    from validator.lint.settings_file import check_names

    files = {flag: flags.pop(flag) for flag in _REPORT_FLAGS}
    canary = _canary(directory, flags)
    _require_outside(directory, files)
    # The ONNX reference and lint keep to the chosen GPUs too.
    os.environ.update(gpu_variables(canary.launch.gpus))
    _show_progress()
    release = triton_release or _release_of(canary.launch.image)
    findings = canary.findings(release) if linted else check_names(canary.repository, canary.settings)
    for finding in findings:
        if not finding.is_error:
            click.echo(str(finding), err=True)
    if any(finding.is_error for finding in findings):
        publish(refusal(findings), **files)
        return ExitCode.FAULTY
    with exit_on_signals(), probe_progress() as on_step:
        report = against_earlier(canary.settings, lambda: canary.run(on_step))
    return publish(report, **files)


def _canary(directory: Path, flags: dict[str, Any]) -> Canary:
    from validator.canary.run import Canary
    from validator.lint.rules import read_repository

    launch = _launch(directory, flags)
    max_batch_size, retrained = flags.pop("max_batch_size"), flags.pop("retrained")
    # Triton and we must read the same config, whichever of us was told its name.
    flags["model_config_name"] = launch.flag_value("--model-config-name") or flags["model_config_name"]
    settings = options.settings_from(flags)
    if name := settings.model_config_name:
        launch = replace(launch, arguments=(*launch.arguments, f"--model-config-name={name}"))
    repository = read_repository(directory, name).unsplit()
    return Canary(repository, settings, launch, max_batch_size, retrained, only_chosen=bool(flags["model"]))


def _launch(directory: Path, flags: dict[str, Any]) -> Launch:
    from validator.canary import launch

    return launch.Launch(
        image=flags.pop("image"),
        command=launch.parse_words("--server-command", flags.pop("server_command") or ""),
        arguments=flags.pop("server_arg"),
        variables=launch.parse_variables(flags.pop("env")),
        volumes=tuple(launch.parse_volume(text, directory) for text in flags.pop("volume")),
        gpus=launch.parse_gpus(flags.pop("gpus")),
        network=flags.pop("network"),
    )


def _require_outside(directory: Path, files: dict[str, Path | None]) -> None:
    for path in files.values():
        if path and not options.is_stdout(path) and repository_holding(path, [directory]):
            raise UsageError(f"{path} is inside the repository, which canary never changes; write it elsewhere")


def _release_of(image: str | None) -> str | None:
    tag = re.search(r"/tritonserver:(24\.10|26\.07)-py3$", image or "")
    return tag[1] if tag else None


def _show_progress() -> None:
    logger = logging.getLogger("validator.canary")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
