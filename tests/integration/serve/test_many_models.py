"""200 models on a real Triton. They are ensembles over one stand-in, since each stand-in of its own is a process."""

import statistics
import time

import pytest

from tests.support.product import connect
from tests.support.sidecar import put_model
from validator.demo.toy_model import toy_config

NAMES = [f"m{number:03}" for number in range(200)]
STEP = """ensemble_scheduling { step [{
  model_name: "engine" model_version: -1 input_map { key: "x" value: "x" } output_map { key: "y" value: "y" }
}] }"""


def put_ensemble(repository, name, limit=8):
    (repository / name / "1").mkdir(parents=True, exist_ok=True)
    lines = [line for line in toy_config(limit, STEP, "ensemble").splitlines() if "instance_group" not in line]
    (repository / name / "config.pbtxt").write_text("\n".join(lines))


@pytest.fixture
def triton(repository, start_triton):
    put_model(repository, "engine", config=toy_config(extra=""))
    for name in NAMES:
        put_ensemble(repository, name)
    return start_triton("explicit", "--load-model=*")


def checked(serve):
    return [model["name"] for model in serve.json("/verdicts")["models"]]


@pytest.mark.slow
def test_a_changed_model_goes_to_the_front_of_the_queue(triton, start_serve):
    serve = start_serve(triton.address, model=NAMES, probe_duty=0.1)
    serve.wait_for(lambda: checked(serve))
    put_ensemble(triton.repository, NAMES[-1], limit=4)
    with connect(triton) as server:
        server.load(NAMES[-1])
    serve.wait_for_verdict(NAMES[-1], "healthy")
    assert NAMES[100] not in checked(serve)
    assert serve.request("/readyz")[0] == 503
    assert not serve.json("/gate")["decided"]


@pytest.mark.slow
def test_all_200_get_a_verdict(triton, start_serve):
    """Prints the timings, which no test asserts."""
    serve, seconds = start_serve(triton.address, model=NAMES), {}
    for count in (1, 50, 100, 150, 200):
        serve.wait_for(lambda count=count: time.sleep(0.4) or len(checked(serve)) >= count, 280)
        seconds[count] = round(time.monotonic() - serve.started, 1)
    print("seconds until this many verdicts:", seconds)
    for path in ("/metrics", "/gate"):
        times = []
        for _ in range(30):
            started = time.perf_counter()
            serve.request(path)
            times.append(1000 * (time.perf_counter() - started))
        print(f"{path}: median {statistics.median(times):.0f} ms, worst {max(times):.0f} ms")
    cpu_seconds = serve.metric("process_cpu_seconds_total")
    time.sleep(20)
    print(
        f"{len(serve.samples())} series; idle CPU {(serve.metric('process_cpu_seconds_total') - cpu_seconds) / 20:.1%}"
    )
    assert serve.json("/gate")["reason"].startswith(f"healthy: {', '.join(NAMES)}; there was no reference")
