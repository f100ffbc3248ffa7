"""`lint DIR`"""

import json
from pathlib import Path
from typing import Any

import click

from validator.cli import options
from validator.core.errors import ExitCode
from validator.core.paths import is_url

triton_release = click.option(
    "--triton-release",
    type=click.Choice(["24.10", "26.07"]),
    help="The release that will serve it. Without this, what only one of them refuses is a warning.",
)
model_config_name = click.option(
    "--model-config-name", metavar="NAME", help="As Triton's flag: read configs/NAME.pbtxt."
)


@click.command("lint")
@click.argument("directory", metavar="DIR", type=options.PATH)
@triton_release
@model_config_name
@click.option(
    "--default-max-batch-size",
    type=click.IntRange(min=0),
    metavar="N",
    help="As in Triton's --backend-config, for ONNX models with no limit.  [default: 4]",
)
@click.option(
    "--version-compatible",
    is_flag=True,
    help="As in Triton's --backend-config, to load version-compatible plans from an older TensorRT.",
)
@options.config
@options.json_file
def lint_command(
    directory: Path,
    triton_release: str | None,
    default_max_batch_size: int | None,
    version_compatible: bool,
    json_file: Path | None,
    **flags: Any,
) -> ExitCode:
    """Validate a model repository with no server or GPU. DIR may be a bucket, such as s3://BUCKET/PATH.

    Exits 1 on any error, and 3 if DIR holds no model.
    """
    from validator.lint.findings import findings_json
    from validator.lint.rules import lint, read_repository
    from validator.repository.buckets.files import refresh

    settings = options.settings_from(flags | {"repository": (directory,) if is_url(directory) else ()})
    directory = settings.repository[0] if is_url(directory) else directory
    refresh([directory], settings.bucket_cache_size, retry=True)
    repository = read_repository(directory, settings.model_config_name)
    findings = lint(repository, settings, triton_release, None, default_max_batch_size, version_compatible)
    errors = sum(finding.is_error for finding in findings)
    counts = {"model": len(repository.models), "error": errors, "warning": len(findings) - errors}
    summary = ", ".join(f"{count} {noun}{'' if count == 1 else 's'}" for noun, count in counts.items())
    click.echo("\n".join([*map(str, findings), summary]), err=options.is_stdout(json_file))
    if json_file:
        options.write_output(json_file, json.dumps(findings_json(findings), indent=2))
    if errors:
        return ExitCode.FAULTY
    return ExitCode.OK if repository.models else ExitCode.UNDECIDED
