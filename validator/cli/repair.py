from typing import Any

import click

from validator.cli import options, searching
from validator.core.errors import ExitCode


@click.command("repair")
@searching.flags
@click.option(
    "--model-config",
    type=options.PATH,
    metavar="FILE",
    help="The served config.pbtxt to keep.  [default: that of the model whose source MODEL.onnx is]",
)
def command(**flags: Any) -> ExitCode:
    """Build an engine that is right at full batch size. Nothing is deployed.

    Exits 0 when it wrote one or the model is healthy, 1 when the fault stands, and 3 with no GPU or TensorRT.
    """
    from validator.repair.repair import repair

    return searching.run(repair, **flags)
