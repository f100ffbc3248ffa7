"""`demo`: the whole story on a local Triton."""

import tempfile
from pathlib import Path

import click

from validator.core.errors import ExitCode
from validator.core.processes import on_signals


@click.command("demo", short_help="Watch a wrong engine get found and capped on a local Triton.")
@click.option("--simulate", is_flag=True, help="Use simulated faults even if there is a GPU with TensorRT.")
def demo_command(simulate: bool) -> ExitCode:
    """Serve three models on a real Triton, start the sidecar beside it, and show what clients get, and the incident.

    With a GPU and TensorRT the engines are real; otherwise the faults are simulated on the CPU. The first run
    downloads Triton (55 MB). Everything else happens in a scratch folder. Exits 0 when the story held.
    """
    from validator.demo.story import tell
    from validator.engines.inspection import why_no_tensorrt

    simulated = simulate or why_no_tensorrt() is not None
    if simulated:
        why = "As asked" if simulate else "No GPU with TensorRT here"
        click.echo(f"{why}: the engines are CPU stand-ins and their faults are simulated.\n")
    else:
        click.echo("Building three real TensorRT engines on this GPU. No fault is injected.\n")
    # Triton has a session of its own, and would outlive us unless every kind of stop unwinds.
    with on_signals(_interrupt), tempfile.TemporaryDirectory(prefix="triton-validator-demo-") as scratch:
        problems = tell(Path(scratch), simulated, click.echo)
    if problems:
        click.echo("\nThe story did not hold:\n" + "\n".join(f"   {problem}" for problem in problems))
        return ExitCode.FAULTY
    click.echo("\nThe story held. To try your own server: triton-validator check --triton HOST:8001")
    return ExitCode.OK


def _interrupt(_number: int) -> None:
    raise KeyboardInterrupt
