"""Many callers of the gate, beside a real Triton and a worker that notices nothing more."""

import json
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest

from benchmarks.fleet import scratch_fleet
from tests.support.sidecar import EAGER, last_snapshot
from validator.core.settings import Settings
from validator.serve.http.routes import Request, Routes
from validator.triton.server import TritonServer

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="the tiny backend needs a C compiler")


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    with scratch_fleet() as fleet:
        for name in "abc":
            fleet.write("sound", name)
        fleet.start()
        # Without the repository, only Triton can give a reload away.
        state_dir = tmp_path_factory.mktemp("state")
        settings = Settings(triton=fleet.triton.address, state_dir=state_dir, **EAGER | {"interval": 3600})
        yield fleet, settings, last_snapshot(settings)


@pytest.fixture
def gate(checked):
    fleet, settings, snapshot = checked
    with TritonServer(settings.model_copy(update={"timeout": 1})) as server:
        route = Routes(SimpleNamespace(snapshot=snapshot), server, settings).by_path["/gate"]["GET"]
        yield SimpleNamespace(fleet=fleet, server=server, ask=lambda request: json.loads(route(request).body))


def test_callers_who_wait_together_cost_two_calls(gate):
    requests = [Request(query) for query in ("model=a", "model=a&model=b") * 8]
    with mock.patch.object(gate.server, "_call", wraps=gate.server._call) as call, ThreadPoolExecutor(4) as pool:
        assert all(answer["passed"] for answer in pool.map(gate.ask, requests))
    assert [each.args[0] for each in call.call_args_list] == ["RepositoryIndex", "ModelStatistics"]


def test_a_caller_in_a_loop_leaves_triton_time_between_readings(gate):
    started = time.monotonic()
    assert all(gate.ask(Request("model=a"))["passed"] for _ in range(4))
    assert time.monotonic() - started >= 0.3


def test_a_reading_that_began_before_the_request_does_not_answer_it(gate):
    has_read, may_go_on, look = threading.Event(), threading.Event(), gate.server.look

    def slow_look():
        seen = look()
        has_read.set()
        may_go_on.wait(30)
        return seen

    with mock.patch.object(gate.server, "look", slow_look), ThreadPoolExecutor(2) as pool:
        early = pool.submit(gate.ask, Request("model=c"))
        assert has_read.wait(30)
        gate.fleet.deploy("divergent", "c")
        late = pool.submit(gate.ask, Request("model=c"))
        may_go_on.set()
    assert early.result()["passed"]
    assert (late.result()["passed"], late.result()["reason"]) == (
        False,
        "c version 1 was reloaded after its last check",
    )


def test_a_frozen_triton_costs_its_callers_one_deadline_and_not_the_next_answer(gate):
    gate.fleet.triton.process.send_signal(signal.SIGSTOP)
    try:
        with mock.patch.object(gate.server, "look", wraps=gate.server.look) as look, ThreadPoolExecutor(2) as pool:
            first = pool.submit(gate.ask, Request("model=a"))
            time.sleep(0.1)
            second = pool.submit(gate.ask, Request("model=b"))
            assert all("did not answer" in each.result()["reason"] for each in (first, second))
    finally:
        gate.fleet.triton.process.send_signal(signal.SIGCONT)
    assert look.call_count == 1
    assert gate.ask(Request("model=a"))["passed"]
