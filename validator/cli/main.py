"""The command line. Command modules import nothing heavy at the top, so `--help` and `status` stay quick."""

import importlib
import sys
import traceback

import click

from validator.cli import streams
from validator.core.errors import ExitCode, ValidatorError
from validator.core.text import printable

_COMMANDS = {
    "check": "check",
    "record": "record",
    "serve": "serve",
    "status": "status",
    "incident": "status",
    "quarantine": "quarantine",
    "release": "quarantine",
    "capture": "capture",
    "lint": "lint",
    "canary": "canary",
    "locate": "repair",
    "repair": "repair",
    "demo": "demo",
}
"""Each command's module, which is imported only when the command is used."""
_INTERRUPTED = 130


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = importlib.import_module(f"validator.cli.{_COMMANDS[cmd_name]}")
        command: click.Command = getattr(module, f"{cmd_name}_command")
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="triton-validator")
def cli() -> None:
    """Find TensorRT engines that Triton serves wrongly, cap them and export the evidence.

    Exit codes: 0 passed, 1 a fault, 2 a bad flag or settings file, 3 could not decide, 4 a bug in this tool.
    """


def main() -> None:
    """A command returns its exit code."""
    streams.tolerate_closing()
    try:
        code = cli.main(prog_name="triton-validator", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        code = ExitCode.USAGE
    except click.Abort:
        code = _INTERRUPTED
    except ValidatorError as error:
        click.echo("\n".join(map(printable, f"error: {error}".splitlines())), err=True)
        code = error.exit_code
    except Exception:
        traceback.print_exc()
        click.echo("error: this is a bug in triton-validator; please report it with the lines above", err=True)
        code = ExitCode.BUG
    if cause := streams.why_output_was_lost():
        click.echo(f"error: cannot write standard output: {cause}", err=True)
        code = code or ExitCode.USAGE
    sys.exit(int(code or 0))
