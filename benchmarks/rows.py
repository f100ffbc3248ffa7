"""The rows that a first check sends to a healthy model of one input shape, by Triton's own count."""

from benchmarks.rig import require, scratch_triton
from benchmarks.table import Row
from validator.check.server import check_server
from validator.core.results import Verdict
from validator.core.settings import Settings
from validator.demo.standin import StandIn
from validator.demo.toy_model import toy_config, toy_onnx, write_model
from validator.triton.server import TritonServer

_LIMITS = (1, 8, 16, 33, 64, 256, 1024)


def run() -> list[Row]:
    with scratch_triton() as triton:
        for limit in _LIMITS:
            write_model(
                triton.repository, str(limit), StandIn(toy_onnx(), noise=1e-3, batch_noise=1e-3), toy_config(limit)
            )
        settings = Settings(triton=triton.start().address, repository=(triton.repository,), seed=1)
        report = check_server(settings)
        with TritonServer(settings) as server:
            counted = {int(counters.name): counters.rows for counters in server.statistics()}
    for limit in _LIMITS:
        require(report[str(limit)], Verdict.HEALTHY)
    allowed = {limit: 6 * limit + 200 for limit in _LIMITS}
    worst = max(counted[limit] / allowed[limit] for limit in _LIMITS)
    detail = ", ".join(f"{counted[limit]} of {allowed[limit]} at limit {limit}" for limit in _LIMITS)
    return [
        Row("Rows sent by a first check", "at most 6 x limit + 200", f"up to {worst:.0%} of that", worst <= 1, detail)
    ]
