"""`locate` and `repair`: their flags, and everything around the search."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from validator.cli import lint, options
from validator.core.errors import ExitCode, UsageError
from validator.core.files import repository_holding
from validator.repair.clock import Clock

if TYPE_CHECKING:
    from validator.repair.problem import Problem
    from validator.repair.result import SearchResult
    from validator.repair.variants import VariantBuilder

_MOST_JOBS = 8
_COUNT = click.IntRange(min=1)

flags = options.together(
    click.argument("onnx_path", metavar="MODEL.onnx", type=options.PATH),
    click.option(
        "--shape",
        "shapes",
        metavar="NAME:DIMS",
        multiple=True,
        help="An input's shape without the batch axis, like x:4096x128. Repeat it for other inputs, or for a range.",
    ),
    click.option(
        "--max-batch-size",
        type=click.IntRange(min=0),
        metavar="N",
        required=True,
        help="The largest batch of the profile; 0 if the model has no batch axis.",
    ),
    click.option(
        "--opt-batch-size", type=_COUNT, metavar="N", help="The batch to optimise for.  [default: half the largest]"
    ),
    click.option(
        "--precision",
        type=click.Choice(["fp32", "tf32", "fp16", "bf16", "int8"], case_sensitive=False),
        help="Of the engine. It tightens the limits, and on TensorRT 10 sets the builder's flag.",
    ),
    click.option("--strongly-typed", is_flag=True, help="On TensorRT 10, take the types from the ONNX file."),
    click.option("--tf32/--no-tf32", default=True, help="Allow TF32, as TensorRT does by default."),
    click.option("--name", metavar="MODEL", help="The model's name in Triton and in the settings."),
    click.option("--output", type=options.PATH, metavar="DIR", required=True, help="A new or empty folder."),
    click.option(
        "--time-limit",
        type=click.FloatRange(min=0, min_open=True),
        metavar="SECONDS",
        default=3600,
        help="Then write the best result so far.  [default: 3600]",
    ),
    click.option("--jobs", type=_COUNT, metavar="N", help="Builds at once.  [default: half the cores, at most 8]"),
    click.option("--seed", metavar="N", help="Reproduce the inputs of the search."),
    lint.model_config_name,
    options.json_file,
    options.config,
)


def run(
    search: Callable[[VariantBuilder, Path], SearchResult],
    output: Path,
    time_limit: float,
    jobs: int | None,
    json_file: Path | None,
    config: Path | None,
    seed: str | None,
    model_config_name: str | None,
    **request: Any,
) -> ExitCode:
    from validator.engines.isolation import Stopped
    from validator.repair.compiler import installed_compiler, version_warning
    from validator.repair.problem import Request, pose
    from validator.repair.result import SearchResult
    from validator.repair.variants import VariantBuilder

    clock = Clock(time_limit)
    settings = options.settings_from({"config": config, "seed": seed, "model_config_name": model_config_name})
    problem = pose(Request(**request), settings)
    _require_usable(output, problem)
    compiler = installed_compiler()
    if warning := version_warning(problem.served.built_with, compiler.toolchain):
        click.echo(f"warning: {warning}", err=True)
    jobs = jobs or max(1, min(_MOST_JOBS, len(os.sched_getaffinity(0)) // 2))
    with clock.catching_signals(), tempfile.TemporaryDirectory(prefix="triton-validator-") as scratch:
        with _progress(clock) as say, _explaining_write_errors():
            builder = VariantBuilder(problem, compiler, Path(scratch), clock, jobs, say)
            try:
                outcome = search(builder, output)
            except Stopped:
                message = f"Stopped ({clock.why_stopped}) before the first engine was judged, so nothing is known."
                outcome = SearchResult("undecided", ExitCode.UNDECIDED, message, stopped=clock.why_stopped)
        if warning:  # Once more, since an hour of progress may have buried it.
            outcome = replace(outcome, message=f"{outcome.message}\nWarning: {warning}.")
        click.echo(outcome.message, err=options.is_stdout(json_file))
        text = json.dumps(outcome.to_json(builder), indent=2)
        for path in filter(None, (output / "result.json" if "output" in outcome.details else None, json_file)):
            options.write_output(path, text)
    return outcome.exit_code


def _require_usable(output: Path, problem: Problem) -> None:
    """Checked first, so that an hour's search does not end in a folder that cannot be written."""
    target, served = output.resolve(), problem.served
    in_repository = served.folder is not None and (served.folder / served.version).is_dir()
    repositories = [*problem.settings.repository, *([served.folder.parent] if served.folder and in_repository else [])]
    if repository := repository_holding(target, repositories):
        raise UsageError(f"--output: Triton would take a folder in {repository} for a model; choose one outside it")
    existing = next(path for path in (target, *target.parents) if os.access(path, os.F_OK))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise UsageError(f"--output: {existing} is not a writable folder; choose another")
    if existing == target and any(target.iterdir()):
        raise UsageError(f"--output: {output} is not empty; choose a new folder")


@contextlib.contextmanager
def _explaining_write_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = "make room there; TMPDIR moves the scratch files"
        raise UsageError(f"cannot write {error.filename or 'a file'}: {error.strerror}; {advice}") from None


@contextlib.contextmanager
def _progress(clock: Clock) -> Iterator[Callable[[str], None]]:
    """A line for each build, for logs too, and a spinner on a terminal: one build can take minutes."""
    from rich.console import Console

    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    with console.status("Ctrl-C keeps the best result so far") if console.is_terminal else contextlib.nullcontext():
        yield lambda text: console.print(f"{clock.elapsed:5.0f} s  {text}")


@click.command("locate")
@flags
def locate_command(**flags: Any) -> ExitCode:
    """Find the first tensor that TensorRT gets wrong, and write a bug report.

    Exits 0 when it wrote one or the model is healthy, 1 when the fault stands, and 3 with no GPU or TensorRT.
    """
    from validator.repair.locate import locate

    return run(locate, **flags)


@click.command("repair")
@flags
@click.option(
    "--model-config",
    type=options.PATH,
    metavar="FILE",
    help="The served config.pbtxt to keep.  [default: that of the model whose source MODEL.onnx is]",
)
def repair_command(**flags: Any) -> ExitCode:
    """Build an engine that is right at full batch size. Nothing is deployed.

    Exits 0 when it wrote one or the model is healthy, 1 when the fault stands, and 3 with no GPU or TensorRT.
    """
    from validator.repair.repair import repair

    return run(repair, **flags)
