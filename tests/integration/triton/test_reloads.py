"""Statistics must show a reload that clients have made up for, and never one that did not happen."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from tritonclient.grpc import service_pb2

from tests.support.busy import runner_for
from tests.support.product import connect, wait_until
from tests.support.quarantine import write_ensemble
from tests.support.sidecar import put_model
from validator.demo.toy_model import toy_config
from validator.runners.pipeline import PipelineRunner
from validator.triton.served import served_model
from validator.triton.statistics import Statistics, parse_statistics
from validator.triton.wire import encode


def rows(count):
    return {"x": np.ones((count, 64), np.float32)}


def send(server, name, sizes):
    """Returns once they are counted."""
    goal = sum(server.statistics(name)[0].executions_by_size.values()) + len(sizes)
    for size in sizes:
        server.infer(encode(name, "1", rows(size)))
    wait_until(lambda: sum(server.statistics(name)[0].executions_by_size.values()) >= goal)


@pytest.mark.parametrize("is_pipeline", [False, True], ids=["engine", "pipeline"])
@pytest.mark.parametrize("afterwards", [[1] * 100, [1, 2, 3]], ids=["heavy traffic", "the very same counts"])
def test_a_runner_sees_a_reload(fleet, is_pipeline, afterwards):
    server, name = fleet.server, (engine := fleet.deploy("sound", limit=8))
    if is_pipeline:
        write_ensemble(fleet.triton.repository, name := f"over_{engine}", engine)
        server.load(name)
    runner = PipelineRunner(server, served_model(server, name, "1"), {}) if is_pipeline else runner_for(server, name)
    for size in (1, 2, 3):
        runner.infer(rows(size))
    assert not runner.was_reloaded()
    fleet.deploy("divergent", engine, limit=8)
    send(server, name, afterwards)
    assert runner.was_reloaded()


BEFORE = Statistics("m", "1", 9, {1: 3, 2: 3}, {1: 0.3, 2: 0.3}, 2, 10, 1.0, 2, {1: 100, 2: 100})
LATER = Statistics("m", "1", 99, {1: 93, 2: 3}, {1: 9.3, 2: 0.3}, 2, 100, 10.0, 2, {1: 3000, 2: 100})


@pytest.mark.parametrize(
    "change",
    [
        {"failures": 1},
        {"failures": 93},
        {"cache_hits": 1},
        {"request_seconds": 0.9},
        {"seconds_by_size": {1: 9.3, 2: 0.2}},
        {"infer_ns_by_size": {1: 3000, 2: 101}},
    ],
    ids=str,
)
def test_any_one_counter_gives_a_reload_away(change):
    assert not LATER.is_reset_since(BEFORE)
    assert replace(LATER, **change).is_reset_since(BEFORE)


def reply(*phases):
    """The count and the nanoseconds of one size's input, inference and output."""
    names = ("compute_input", "compute_infer", "compute_output")
    batch = {name: {"count": count, "ns": ns} for name, (count, ns) in zip(names, phases, strict=True)}
    return parse_statistics(service_pb2.ModelStatistics(batch_stats=[{"batch_size": 1, **batch}]))


@pytest.mark.parametrize(
    "torn", [reply((1, 10), (1, 10), (2, 20)), reply((1, 10), (1, 20), (2, 20)), reply((1, 10), (2, 10), (2, 20))]
)
def test_an_execution_that_is_counted_during_a_reply_is_no_reload(torn):
    assert not torn.is_reset_since(reply((1, 10), (1, 10), (1, 10)))
    assert not reply((2, 20), (2, 20), (2, 20)).is_reset_since(torn)


def test_a_phase_that_was_negative_is_no_reload():
    assert not reply((2, 20), (2, 200), (2, 5)).is_reset_since(reply((1, 10), (1, 100), (1, 2**64 - 3)))


def false_reloads(server, names, seconds):
    """Beside busy clients. Also returns the last statistics."""
    done = threading.Event()

    def client(seed):
        rng = np.random.default_rng(seed)
        while not done.is_set():
            inputs = {"x": np.full((rng.integers(1, 5), 64), rng.integers(1000), np.float32)}
            server.infer(encode(rng.choice(names), "1", inputs))

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(client, seed) for seed in range(4)]
        try:
            deadline, last, wrong = time.monotonic() + seconds, {}, []
            while time.monotonic() < deadline:
                for now in (server.statistics(name)[0] for name in names):
                    wrong += [(last[now.name], now)] if now.is_reset_since(last.get(now.name, now)) else []
                    last[now.name] = now
        finally:
            done.set()
    for each in clients:
        each.result()
    return wrong, last


@pytest.mark.parametrize("seconds", [1, pytest.param(20, marks=pytest.mark.slow)])
def test_a_busy_engine_never_seems_reloaded(fleet, seconds):
    wrong, last = false_reloads(fleet.server, [name := fleet.deploy("sound", limit=8)], seconds)
    assert (wrong, last[name].requests > 20) == ([], True)


@pytest.mark.slow
def test_nor_do_ensembles_and_response_caches(repository, start_triton):
    cache = "response_cache { enable: true }"
    put_model(repository, "engine", config=toy_config(extra=f"dynamic_batching {{}} {cache}"))
    for name in ("plain", "cached"):
        write_ensemble(repository, name, "engine")
    with (repository / "cached/config.pbtxt").open("a") as config:
        config.write(f"\n{cache}")
    with connect(start_triton("none", "--cache-config=local,size=16777216")) as server:
        wrong, last = false_reloads(server, ["engine", "plain", "cached"], 10)
    assert (wrong, last["engine"].cache_hits > 0, last["cached"].cache_hits > 0) == ([], True, True)
