"""Faults that show only when Triton merges requests, on a real Triton with no clients. The faults are simulated."""

import pytest

from tests.support.busy import IDS
from tests.support.graphs import write_served
from tests.support.in_process import TOY
from tests.support.product import NO_AUTO_COMPLETE, connect
from tests.support.quarantine import CACHE
from validator import check_triton
from validator.demo.local_triton import LocalTriton
from validator.demo.standin import Fault, StandIn

LEAK = (Fault("leak", only_merged=True),)
LEAKY, SOUND = StandIn(TOY, LEAK, noise=1e-3, seconds=0.002), StandIn(TOY, noise=0.01, batch_noise=0.01, seconds=0.002)
CACHED = "dynamic_batching {} response_cache { enable: true }"


def batcher(settings):
    return {"extra": f"dynamic_batching {{ {settings} }}"}


MODELS = {
    "leak": (LEAKY, {}),
    "leak_with_delay": (StandIn(TOY, LEAK), batcher("max_queue_delay_microseconds: 5000")),
    "leak_two_instances": (LEAKY, {"limit": 2, "instances": 2}),
    "leak_cached": (LEAKY, {"extra": CACHED}),
    "leak_cached_ids": (StandIn(IDS, LEAK, seconds=0.002), {"extra": CACHED}),
    "leak_small_queue": (LEAKY, batcher("default_queue_policy { max_queue_size: 4 }")),
    "sound": (SOUND, {"limit": 32}),
    "no_room": (LEAKY, batcher("default_queue_policy { max_queue_size: 2 }")),
    "never_merges": (LEAKY, batcher("preferred_batch_size: [1]")),
    "no_batcher": (LEAKY, {"extra": ""}),
}


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    models = tmp_path_factory.mktemp("merging") / "models"
    for name, (standin, config) in MODELS.items():
        write_served(models, name, standin, **config)
    with LocalTriton(models, models.parent, "none", [NO_AUTO_COMPLETE, CACHE]) as started:
        yield started


def check(triton, model, reference=False):
    return check_triton(triton.address, model=model, repository=[triton.repository] * reference)[model]


def counted(triton, model):
    with connect(triton) as server:
        return server.statistics(model)[0]


@pytest.mark.parametrize(
    ("model", "reference"),
    [*((name, False) for name in MODELS if name.startswith("leak")), ("leak", True), ("leak_cached", True)],
)
def test_an_idle_server_is_made_to_merge(triton, model, reference):
    result = check(triton, model, reference)
    assert (result.verdict, result.safe_batch_size) == ("batch_divergent", 1), result.reason
    assert (result.needs_merge, result.provisional) == (True, False)
    assert (bool(result.reference), 1 in result.sizes_wrong, counted(triton, model).failures) == (reference, False, 0)


def test_a_sound_model_pays_little_and_the_sizes_left_out_are_named(triton):
    result, counts = check(triton, "sound"), counted(triton, "sound")
    assert (result.verdict, result.unchecked[0]) == ("healthy", "batches of 10 to 14, 18 to 30"), result.reason
    assert "merged requests" not in result.unchecked
    assert sum(counts.executions_by_size.values()) < counts.requests < 64
    assert counts.rows == result.rows_sent


@pytest.mark.parametrize(("model", "is_named"), [("no_room", True), ("never_merges", True), ("no_batcher", False)])
def test_a_batcher_that_never_merged_ours_is_named(triton, model, is_named):
    result = check(triton, model)
    assert (result.verdict, "merged requests" in result.unchecked) == ("healthy", is_named), result.reason
