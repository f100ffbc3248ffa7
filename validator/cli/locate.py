from typing import Any

import click

from validator.cli import searching
from validator.core.errors import ExitCode


@click.command("locate")
@searching.flags
def command(**flags: Any) -> ExitCode:
    """Find the first tensor that TensorRT gets wrong, and write a bug report.

    Exits 0 when it wrote one or the model is healthy, 1 when the fault stands, and 3 with no GPU or TensorRT.
    """
    from validator.repair.locate import locate

    return searching.run(locate, **flags)
