"""The share of Triton's time that `serve` takes after its first check, by Triton's own counters.

At the default interval of 300 s this model would come nowhere near the budget. With an interval of one second,
only the default `compute_budget` holds `serve` back, so this is the most that its defaults allow.
"""

import time

from benchmarks.rig import scratch_triton
from benchmarks.table import Row
from validator.core.settings import Settings
from validator.demo.local_sidecar import LocalSidecar
from validator.demo.standin import StandIn
from validator.demo.toy_model import toy_onnx, write_model
from validator.triton.server import TritonServer

_TARGET = 0.01
_REPEAT_CHECKS = 3


def run() -> list[Row]:
    with scratch_triton() as triton:
        write_model(triton.repository, "toy", StandIn(toy_onnx(), seconds=0.001))
        settings = Settings(triton=triton.start().address)
        flags = ["--repository", triton.repository, "--interval", 1]
        with TritonServer(settings) as server, LocalSidecar(triton.address, triton.scratch / "serve", flags) as sidecar:

            def after(checks: int) -> tuple[float, float]:
                """The window closes as a check ends, when the share is at its highest."""
                sidecar.wait_for(lambda: _checks_done(sidecar) >= checks, seconds=600)
                return time.monotonic(), server.statistics("toy")[0].compute_seconds

            (started, before), (ended, computed) = after(1), after(1 + _REPEAT_CHECKS)
    share, per_check = (computed - before) / (ended - started), (computed - before) / _REPEAT_CHECKS
    detail = (
        f"{_REPEAT_CHECKS} checks of {1000 * per_check:.0f} ms each in {ended - started:.0f} s with --interval 1; "
        f"every {settings.interval:g} s they would take {per_check / settings.interval:.3%}"
    )
    return [
        Row(
            "Triton's time taken by `serve`, at the default budget", "under 1%", f"{share:.2%}", share < _TARGET, detail
        )
    ]


def _checks_done(sidecar: LocalSidecar) -> float:
    lines = sidecar.request("/metrics")[1].splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith("triton_validator_checks_total{"))
