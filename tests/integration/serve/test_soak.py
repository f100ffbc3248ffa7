"""`serve` for many cycles while Triton is restarted, frozen, and has models added and removed.

A cycle is one check of one model. The engines are stand-ins; one has a simulated fault and the rest only rounding.
"""

import itertools
import shutil
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.product import connect
from tests.support.sidecar import EAGER, put_model, signal_triton
from validator.demo.standin import Fault
from validator.demo.toy_model import toy_config

NOISE = {"noise": 2e-3, "batch_noise": 1e-3}
RESIDENTS = {"healthy", "divergent"}


@dataclass(frozen=True)
class Footprint:
    cycles: int
    megabytes: float
    threads: int
    descriptors: int
    series: int


class Soak:
    def __init__(self, triton, serve):
        self.triton, self.serve, self.guests = triton, serve, itertools.count()
        self.guest_cycles = 0

    def cycles(self):
        counts = [s.value for s in self.serve.samples() if s.name == "triton_validator_checks_total"]
        return self.guest_cycles + int(sum(counts))

    def restart(self):
        self.triton.restart()

    def freeze(self):
        signal_triton(self.triton, signal.SIGSTOP)
        self.serve.wait_for(lambda: self.serve.metric("triton_up") == 0)
        assert self.serve.request("/healthz")[0] == 200
        signal_triton(self.triton, signal.SIGCONT)

    def add_and_remove(self):
        name = f"guest{next(self.guests)}"
        folder = put_model(self.triton.repository, name, reference=True, **NOISE)
        with connect(self.triton) as server:
            server.load(name)
            self.serve.wait_for_verdict(name, "healthy")
            self.guest_cycles += int(self.serve.metric("checks_total", model=name))
            server.unload(name)
        shutil.rmtree(folder)
        self.serve.wait_for(lambda: {s.labels.get("model") for s in self.serve.samples()} == {None, *RESIDENTS})

    def wait_for_recovery(self):
        goal = self.serve.metric("checks_total", model="healthy") + 2

        def recovered():
            if self.triton.process.poll() is not None:
                print("Triton crashed as it thawed, and is restarted")
                self.restart()
            is_healthy = self.serve.result("healthy").get("verdict") == "healthy"
            return is_healthy and self.serve.metric("checks_total", model="healthy") >= goal

        self.serve.wait_for(recovered)

    def round(self, cycles):
        goal = self.cycles() + cycles
        for disturb in (self.restart, self.freeze, self.add_and_remove):
            disturb()
            self.wait_for_recovery()
        self.serve.wait_for(lambda: time.sleep(0.5) or self.cycles() >= goal, 900)
        print(footprint := self.footprint(), flush=True)
        return footprint

    def footprint(self):
        """The least of many readings, since each check or request in flight holds threads and a socket."""
        process, readings = Path(f"/proc/{self.serve.process.pid}"), []

        def read():
            readings.append([len(list((process / folder).iterdir())) for folder in ("task", "fd")])
            return len(readings) == 50

        self.serve.wait_for(read)
        megabytes = round(self.serve.metric("process_resident_memory_bytes") / 1e6, 1)
        return Footprint(self.cycles(), megabytes, *map(min, zip(*readings, strict=True)), len(self.serve.samples()))


@pytest.mark.parametrize(
    ("rounds", "cycles"),
    [
        pytest.param(2, 15, marks=pytest.mark.slow),
        pytest.param(10, 200, marks=[pytest.mark.slow, pytest.mark.timeout(3600)]),
    ],
    ids=["short", "2000 cycles"],
)
def test_nothing_grows_and_nothing_healthy_is_quarantined(rounds, cycles, repository, start_triton, start_serve):
    put_model(repository, "healthy", limit=16, **NOISE)
    put_model(repository, "divergent", Fault(from_size=5), **NOISE)
    triton = start_triton("explicit", "--load-model=*")
    serve = start_serve(triton.address, "--repository", repository, **EAGER | {"interval": 0.01, "timeout": 2})
    serve.wait_for(lambda: serve.request("/readyz")[0] == 200)
    soak = Soak(triton, serve)
    footprints = [soak.round(cycles) for _ in range(rounds)]

    first, last = footprints[0], footprints[-1]
    assert last.megabytes < first.megabytes + 5
    assert last.threads <= first.threads + 1  # gRPC starts and retires a timer thread as it sees fit.
    assert last.descriptors <= first.descriptors
    assert last.series == first.series
    assert (repository / "healthy/config.pbtxt").read_text() == toy_config(16)
    assert [status["model"] for status in serve.json("/verdicts")["quarantines"]] == ["divergent"]
    assert serve.metric("served_batch_size", model="divergent") == 4
    alarms = [
        line for line in serve.log().splitlines() if any(f"is {v}:" in line for v in ("wrong", "batch_divergent"))
    ]
    assert all(" divergent version 1 is batch_divergent" in line for line in alarms)
    assert "INFO divergent version 1 is healthy" not in serve.log()
    assert serve.stop() == 0
