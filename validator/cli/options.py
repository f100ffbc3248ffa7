"""Flags that several commands share. Each defaults to None, so that a variable or the file can fill it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from validator.core.errors import UsageError

if TYPE_CHECKING:
    from validator.core.settings import Settings

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
PATH = click.Path(path_type=Path)


def together(*decorators: Decorator) -> Decorator:
    def apply(function: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def switch(name: str, help: str) -> Decorator:
    return click.option(f"--{name}/--no-{name}", default=None, help=help)


config = click.option("--config", type=PATH, metavar="FILE", help="YAML settings.")
triton = click.option("--triton", metavar="HOST:PORT", help="Triton's gRPC address.  [default: localhost:8001]")
repository = click.option(
    "--repository",
    type=PATH,
    metavar="DIR",
    multiple=True,
    help="A model repository as this process sees it, or s3://BUCKET/PATH; repeatable.",
)
timeout = click.option("--timeout", metavar="SECONDS", help="Deadline for each call to Triton.  [default: 30]")
connection = together(triton, repository, timeout, config)
selection = together(
    click.option("--model", metavar="NAME", multiple=True, help="Only this model, whatever its backend; repeatable."),
    click.option("--exclude", metavar="NAME", multiple=True, help="Leave this model out; repeatable."),
)
load = switch("load", "In explicit mode, load TensorRT models and shadows that were never loaded.")
baseline = click.option("--baseline", type=PATH, metavar="DIR", help="Compare with the answers that `record` saved.")
seed = click.option("--seed", metavar="N", help="Reproduce a run's inputs.")
probing = together(
    baseline,
    seed,
    switch("all-sizes", "Try every batch size."),
    switch("require-reference", "A model with no reference is inconclusive."),
)
state_dir = click.option(
    "--state-dir",
    type=PATH,
    metavar="DIR",
    help="Outside every repository.  [default: $XDG_STATE_HOME/triton-validator]",
)
dry_run = switch("dry-run", "Show what would change, and change nothing.")
json_file = click.option(
    "--json", "json_file", type=PATH, metavar="FILE", help="Write JSON here; - is standard output."
)
report_files = together(
    json_file,
    click.option("--junit", type=PATH, metavar="FILE", help="Write JUnit XML, for CI."),
    click.option("--html", type=PATH, metavar="FILE", help="Write one self-contained page."),
    click.option("--evidence", type=PATH, metavar="DIR", help="Write what a TensorRT bug report needs."),
)


def settings_from(flags: Mapping[str, Any]) -> Settings:
    """`flags` holds `config` and any flags that are named like a setting."""
    from validator.core.settings import load_settings

    return load_settings(flags.get("config"), {key: value for key, value in flags.items() if key != "config"})


def is_stdout(path: Path | None) -> bool:
    return path is not None and str(path) == "-"


def write_output(path: Path, text: str) -> None:
    if is_stdout(path):
        click.echo(text)
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n", encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}; choose another path") from None
