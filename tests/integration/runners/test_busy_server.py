"""`check` beside clients. Real Triton and real clients; the faults are simulated."""

import json
import re

import numpy as np
import pytest

from tests.support.busy import CACHED, IDS, SATURATED, STEADY
from tests.support.graphs import write_served
from tests.support.in_process import TOY
from tests.support.product import NO_AUTO_COMPLETE, WatchedTriton, connect, run_cli
from tests.support.quarantine import CACHE
from validator import check_triton
from validator.core.results_json import result_from_json
from validator.demo.clients import fresh_samples, traffic
from validator.demo.standin import Fault, StandIn

FAULTS = {
    "right": (),
    "from_two": (Fault(),),
    "from_five": (Fault(from_size=5),),
    "any_size": (Fault("scale", 0.25, from_size=1),),
    "only_under_load": (Fault("zeros", only_merged=True),),
}
SLOW_BY_THE_ROW = StandIn(TOY, seconds=0.004, seconds_per_row=0.012)
QUEUES = {
    "small_queue": "default_queue_policy { max_queue_size: 4 }",
    "timeout": "default_queue_policy { timeout_action: REJECT default_timeout_microseconds: 700000 }",
}


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    models = tmp_path_factory.mktemp("busy") / "models"
    for name, faults in FAULTS.items():
        write_served(models, name, StandIn(TOY, faults, noise=1e-3, seconds=0.002))
    for name, policy in QUEUES.items():
        write_served(models, name, SLOW_BY_THE_ROW, limit=64, extra=f"dynamic_batching {{ {policy} }}")
    levels = "dynamic_batching { priority_levels: 3 default_priority_level: 1 }"
    write_served(models, "levels", StandIn(TOY, (Fault(from_size=8),), seconds=0.005), extra=levels)
    for name, faults in (("cached_ids", (Fault(),)), ("cached_ids_right", ())):
        write_served(models, name, StandIn(IDS, faults, seconds=0.002), extra=CACHED)
    with WatchedTriton(models, models.parent, "none", [NO_AUTO_COMPLETE, CACHE]) as started:
        yield started


def check_beside(triton, model, load, reference=True, samples=None, **settings):
    """In a process of its own, as it would wait for the clients' threads in this one."""
    (config := triton.scratch / "settings.json").write_text(json.dumps(settings))
    flags = ["--triton", triton.address, "--model", model, "--config", config, "--json", "-"]
    with traffic(triton.address, model, samples or fresh_samples(TOY), **load) as clients:
        finished = run_cli("check", *flags, *["--repository", triton.repository] * reference)
    return result_from_json(json.loads(finished.stdout)["models"][0]), clients


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        pytest.param("right", ("healthy", 8), marks=pytest.mark.slow),
        ("from_two", ("batch_divergent", 1)),
        pytest.param("from_five", ("batch_divergent", 4), marks=pytest.mark.slow),
        pytest.param("any_size", ("wrong", None), marks=pytest.mark.slow),
    ],
)
def test_a_saturated_server_gives_the_right_verdict_and_cap(triton, model, expected):
    result, clients = check_beside(triton, model, SATURATED)
    assert (result.verdict, result.safe_batch_size) == expected, result.reason
    assert not clients.errors


@pytest.mark.parametrize(
    ("model", "expected"),
    [("right", ("healthy", 8)), ("from_two", ("batch_divergent", 1)), ("from_five", ("batch_divergent", 4))],
)
def test_steady_traffic_neither_hides_nor_makes_a_fault_even_with_no_reference(triton, model, expected):
    result, _ = check_beside(triton, model, STEADY, reference=False)
    assert (result.verdict, result.safe_batch_size) == expected, result.reason


@pytest.mark.slow
@pytest.mark.parametrize(
    ("load", "reference"),
    [(SATURATED, True), (STEADY, False)],
    ids=["saturated", "steady with no reference"],
)
def test_a_fault_that_needs_load_is_seen_under_load(triton, load, reference):
    result, _ = check_beside(triton, "only_under_load", load, reference)
    assert (result.verdict, result.safe_batch_size) == ("batch_divergent", 1), result.reason
    assert result.sizes_wrong and 1 not in result.sizes_wrong


@pytest.mark.parametrize(
    ("model", "count", "verdict", "unchecked", "named"),
    [
        ("small_queue", 4, "inconclusive", "all batch sizes", "clients fill its `max_queue_size` of 4"),
        ("small_queue", 2, "healthy", " to 64", "`max_queue_size` of 4"),
        pytest.param("timeout", 4, "healthy", " to 64", "700 ms", marks=pytest.mark.slow),
    ],
)
def test_probes_stay_inside_the_queue_policy(triton, model, count, verdict, unchecked, named):
    result, clients = check_beside(triton, model, {"clients": count})
    assert not clients.errors
    assert (result.verdict, result.errored) == (verdict, False), result.reason
    assert any(phrase.endswith(unchecked) for phrase in result.unchecked), result.reason
    assert named in result.reason
    assert "inputs" not in result.reason


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "expected"), [("cached_ids", ("batch_divergent", 1)), ("cached_ids_right", ("healthy", 8))]
)
def test_a_cached_answer_to_whole_numbers_does_not_pass_for_one_that_ran_alone(triton, model, expected):
    def ids(rng):
        return (x := rng.integers(0, 1000, (1, 64))), np.sin(x, dtype=np.float32)

    result, _ = check_beside(triton, model, {"clients": 4, "pause": 0.01}, samples=ids)
    assert (result.verdict, result.safe_batch_size) == expected, result.reason


def test_probes_take_the_last_priority_level(triton):
    logged = len(triton.log())
    assert check_triton(triton.address, model="levels")["levels"].safe_batch_size == 7
    assert set(re.findall(r"model: levels, .* priority: (\d)", triton.log()[logged:])) == {"3"}


@pytest.mark.slow
def test_clients_that_starve_the_last_level_hide_no_fault(triton):
    result, clients = check_beside(triton, "levels", {"clients": 24})
    assert result.verdict == "batch_divergent", result.reason
    assert not clients.errors


@pytest.mark.slow
def test_guards_obey_the_memory_limit(triton):
    def full_batches():
        with connect(triton) as server:
            return server.statistics("right")[0].executions_by_size.get(8, 0)

    before = full_batches()
    result, _ = check_beside(triton, "right", {"clients": 1}, max_request_bytes=256 * 4)
    assert (result.verdict, result.unchecked[-1]) == ("healthy", "batches above 4")
    assert full_batches() == before
