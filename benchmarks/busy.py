"""Start `serve` at its defaults beside clients, again and again: is it right, how soon, and what do the clients pay?

`python -m benchmarks.busy 10` runs the first ten starts.
"""

import shutil

import click

from benchmarks.busy_cases import LIMIT, Case, all_cases
from benchmarks.busy_report import Start, rows
from benchmarks.rig import scratch_triton
from benchmarks.settling import follow
from benchmarks.table import Row, markdown
from validator.core.processes import wait_for
from validator.core.settings import Settings
from validator.demo.clients import fresh_samples, traffic
from validator.demo.local_sidecar import LocalSidecar
from validator.demo.local_triton import LocalTriton
from validator.demo.toy_model import toy_onnx
from validator.triton.server import TritonServer

_PATIENCE_SECONDS = 45
_UNLOAD_SECONDS = 60
_LOG_LINES = 15


def run(count: int | None = None, only: str = "") -> list[Row]:
    cases = [case for case in all_cases() if only in str(case)][:count]
    starts = []
    with scratch_triton("explicit") as triton:
        # It would start one more Python for each load, a cost that the real backends do not have.
        triton.arguments.append("--disable-auto-complete-config")
        with TritonServer(Settings(triton=triton.start().address)) as server:
            for number, case in enumerate(cases, 1):
                start, log = _start(triton, server, f"toy{number}", case)
                click.echo(f"{number}/{len(cases)} {start}", err=True)
                if not start.is_right:
                    click.echo("\n".join(f"    {line}" for line in log.splitlines()[-_LOG_LINES:]), err=True)
                starts.append(start)
                _clear(triton, server)
    return rows(starts)


def _start(triton: LocalTriton, server: TritonServer, name: str, case: Case) -> tuple[Start, str]:
    """Also returns the log of `serve`."""
    server.load(entry := case.write(triton.repository, name))
    # The last start's models have been unloading meanwhile, which takes Triton a second or more.
    if not wait_for(lambda: all(model.state != "UNLOADING" for model in server.index()), _UNLOAD_SECONDS):
        raise RuntimeError("Triton did not unload the models of the last start")
    with (
        traffic(triton.address, entry, fresh_samples(toy_onnx()), case.load.clients, case.load.pause) as clients,
        LocalSidecar(triton.address, triton.scratch / name, ["--repository", triton.repository]) as sidecar,
    ):
        course = follow(sidecar, server, name, LIMIT, _PATIENCE_SECONDS)
    return Start(case, course, clients.between(course.started)), sidecar.log()


def _clear(triton: LocalTriton, server: TritonServer) -> None:
    for model in server.index():
        if model.ready:
            server.unload(model.name)
    for folder in triton.repository.iterdir():
        shutil.rmtree(folder)


@click.command()
@click.argument("count", required=False, type=click.IntRange(min=1))
@click.option("--only", default="", help="Only starts with this in their line, such as 'nested' or 'saturating'.")
def main(count: int | None, only: str) -> None:
    """Run the first COUNT starts, or all of them."""
    if not any(only in str(case) for case in all_cases()):
        raise click.BadParameter(f"no start has {only!r} in its line", param_hint="--only")
    click.echo(markdown(run(count, only)))


if __name__ == "__main__":
    main()
