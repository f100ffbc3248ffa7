"""Requests that several instances run at the same time, on a real Triton. The faults are simulated."""

import numpy as np
import pytest

from tests.support.busy import CACHED, IDS, runner_for
from tests.support.graphs import write_served
from tests.support.in_process import TOY
from tests.support.product import NO_AUTO_COMPLETE, connect
from tests.support.quarantine import CACHE
from validator import check_triton
from validator.core.errors import Unsafe
from validator.demo.clients import fresh_samples, traffic
from validator.demo.local_triton import LocalTriton
from validator.demo.standin import Fault, StandIn, StandInRunner
from validator.runners.base import AsSent, OverlappingRunner

RACY = StandIn(TOY, (Fault("zeros", from_size=1, only_overlapping=True),), seconds=0.1)
SMALL = StandIn(TOY, (Fault("zeros", from_size=1, to_size=2, only_overlapping=True),), seconds=0.02)
MODELS = {
    "small": (SMALL, {"instances": 2, "limit": 4}),
    "held": (SMALL, {"instances": 2, "limit": 4, "extra": "dynamic_batching { max_queue_delay_microseconds: 20000 }"}),
    "batcher": (RACY, {"instances": 2}),
    "capped": (RACY, {"instances": 2, "limit": 1}),
    "no_batcher": (RACY, {"instances": 2, "extra": ""}),
    "no_limit": (RACY, {"instances": 2, "limit": 0}),
    "one_instance": (RACY, {"extra": "dynamic_batching { max_queue_delay_microseconds: 200000 }"}),
    "small_queue": (RACY, {"extra": "dynamic_batching { default_queue_policy { max_queue_size: 4 } }"}),
    "timeout": (RACY, {"extra": "dynamic_batching { default_queue_policy { default_timeout_microseconds: 150000 } }"}),
    "cached_ids": (StandIn(IDS), {"extra": CACHED}),
}


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    models = tmp_path_factory.mktemp("overlap") / "models"
    for name, (standin, config) in MODELS.items():
        write_served(models, name, standin, **config)
    with LocalTriton(models, models.parent, "none", [NO_AUTO_COMPLETE, CACHE]) as started:
        yield started


@pytest.fixture
def server(triton):
    with connect(triton) as connected:
        yield connected


def requests(count, rows):
    return [{"x": np.random.default_rng(seed).standard_normal((rows, 64), np.float32)} for seed in range(count)]


@pytest.mark.parametrize(("model", "rows"), [("batcher", 8), ("capped", 1), ("no_batcher", 3), ("no_limit", 3)])
def test_a_fault_shows_only_while_instances_overlap(server, model, rows):
    runner, sent = runner_for(server, model), requests(4, rows)
    assert isinstance(runner, OverlappingRunner)
    assert runner.overlap_at_limit == (model == "batcher")
    alone = [runner.infer(each).outputs["y"] for each in sent]
    assert all(each.any() for each in alone)
    reply = runner.infer_overlapping(sent)
    assert reply.as_sent is AsSent.SURE
    assert not all(part["y"].any() for part in reply.parts)
    assert all(np.array_equal(part["y"], own) for part, own in zip(reply.parts, alone, strict=True) if part["y"].any())
    runner.infer(sent[0])
    assert runner._clients.largest_batch == 0, "our own rows were taken for clients'"


def test_single_rows_overlap_too_or_the_verdict_says_that_they_could_not(triton):
    report = check_triton(triton.address, model=["small", "held"])
    assert (report["small"].verdict, report["small"].cap) == ("wrong", None)
    assert "overlapping requests of size 1" in report["held"].unchecked


def test_one_instance_never_overlaps_and_a_merge_is_admitted(server):
    runner = runner_for(server, "one_instance")
    full, merged, lone = (runner.infer_overlapping(requests(*each)) for each in ((3, 8), (3, 1), (2, 5)))
    assert [reply.as_sent for reply in (full, merged, lone)] == [AsSent.SURE, AsSent.POSSIBLY, AsSent.SURE]
    assert all(part["y"].any() and not reply.clients for reply in (full, merged, lone) for part in reply.parts)


def test_a_response_cache_is_not_taken_for_the_engine(server):
    runner, sent = runner_for(server, "cached_ids"), [{"x": np.full((8, 64), number)} for number in range(2)]
    answers = [each.infer_overlapping(sent).as_sent for each in (runner, runner, runner_for(server, "cached_ids"))]
    assert answers == [AsSent.SURE, AsSent.CACHED, AsSent.CACHED]


def test_the_queue_policy_and_clients_are_spared(triton, server):
    runner = runner_for(server, "timeout")
    runner.infer(*requests(1, 8))
    with pytest.raises(Unsafe, match="queue timeout of 150 ms"):
        runner.infer_overlapping(requests(3, 8))
    with pytest.raises(Unsafe, match="`max_queue_size` of 4"):
        runner_for(server, "small_queue").infer_overlapping(requests(5, 8))
    with traffic(triton.address, "small_queue", fresh_samples(TOY), clients=2) as clients:
        runner = runner_for(server, "small_queue")
        assert runner.has_clients_to_join(look_closely=True)
        with pytest.raises(Unsafe, match="clients would"):
            runner.infer_overlapping(requests(2, 8))
    assert clients.failed == 0


def test_the_fault_in_process():
    runner, (inputs,) = StandInRunner(RACY), requests(1, 1)
    assert [runner.infer(inputs, overlapping=each).outputs["y"].any() for each in (False, True)] == [True, False]
