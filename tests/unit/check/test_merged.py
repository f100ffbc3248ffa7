"""Beside a simulated batcher, whose seeds reach more orders of events than a real one does in a test's time."""

import time

import numpy as np
import pytest

from tests.support import graphs
from tests.support.in_process import TOY, check_standin
from tests.support.simulated_batcher import (
    MERGED,
    NEVER_ALONE,
    ONE_WAITING,
    POSSIBLY,
    SATURATED,
    STEADY,
    SURE,
    Busy,
    Load,
)
from validator.core.errors import InferenceError, Unsafe
from validator.demo.standin import Fault, StandIn, StandInRunner
from validator.runners.base import Reply

any_load = pytest.mark.parametrize("load", [ONE_WAITING, STEADY, SATURATED], ids=["one", "steady", "saturated"])
both_ways = pytest.mark.parametrize("reference", [True, False], ids=["reference", "no reference"])
SEEDS = range(3)


def results(standin, load, reference=True, runner=Busy, **how):
    return [check_standin(standin, 8, reference, runner=runner(standin, load, n), seed=n, **how) for n in SEEDS]


def outcomes(*arguments, **how):
    return {(result.verdict, result.safe_batch_size) for result in results(*arguments, **how)}


@any_load
@both_ways
@pytest.mark.parametrize(
    ("fault", "cap"),
    [(Fault(), 1), (Fault("nan"), 1), (Fault(from_size=5), 4), (Fault("scale", 0.3), 1)],
    ids=["garbage", "nan", "from five", "mild"],
)
def test_the_cap_is_exact_under_any_load(fault, cap, load, reference):
    found = results(StandIn(TOY, (fault,), noise=1e-3), load, reference)
    assert {(result.verdict, result.safe_batch_size) for result in found} == {("batch_divergent", cap)}
    assert not any(1 in result.sizes_wrong for result in found)


@any_load
@pytest.mark.parametrize(
    ("fault", "unproven"), [(Fault(), False), (Fault(from_size=1, to_size=1), True)], ids=["in batches", "alone"]
)
def test_clients_do_not_change_whether_a_cap_is_proven(fault, unproven, load):
    found = results(StandIn(TOY, (fault,), noise=1e-3), load, reference=False)
    assert {(result.safe_batch_size, result.unproven) for result in found} == {(1, unproven)}


@any_load
def test_an_engine_that_gives_zeros_alone_is_not_capped_under_any_load(load):
    standin = StandIn(TOY, (Fault("zeros", from_size=1, to_size=1),), noise=1e-3)
    assert outcomes(standin, load, reference=False, can_contain=True) == {("wrong", None)}


def test_a_merged_answer_that_passed_for_a_single_row_proves_no_cap():
    standin = StandIn(TOY, (Fault(from_size=1, to_size=1),), noise=1e-3)
    found = [check_standin(standin, 8, False, runner=Busy(standin, STEADY, n), can_contain=True) for n in (75, 162)]
    assert [result.unproven for result in found] == [True, True]


@pytest.mark.parametrize("load", [ONE_WAITING, STEADY], ids=["one", "steady"])
@both_ways
def test_a_fault_at_one_size_keeps_its_own_cap(load, reference):
    assert outcomes(StandIn(TOY, (Fault(from_size=3, to_size=3),)), load, reference) == {("batch_divergent", 2)}


@any_load
def test_a_size_that_only_seemed_to_run_is_not_covered_by_the_cap(load):
    assert outcomes(StandIn(TOY, (Fault(from_size=3, to_size=3), Fault(from_size=7))), load) == {("batch_divergent", 2)}


@pytest.mark.parametrize("load", [None, STEADY], ids=["idle", "steady"])
def test_an_obvious_fault_does_not_hide_a_subtle_one_below_it(load):
    standin = StandIn(TOY, (Fault(amount=0.02, to_size=4), Fault(from_size=5)), noise=4e-4)
    result = check_standin(standin, runner=load and Busy(standin, load, seed=0), can_contain=True)
    assert (result.verdict, result.safe_batch_size) == ("batch_divergent", 1)


@any_load
def test_a_subtle_fault_does_not_pass_for_the_engines_own_error(load):
    assert outcomes(StandIn(TOY, (Fault(amount=0.02),), noise=4e-4), load) == {("batch_divergent", 1)}


@any_load
@both_ways
def test_a_fault_that_needs_a_merge_is_capped_at_one(load, reference):
    assert outcomes(StandIn(TOY, (Fault("zeros", only_merged=True),)), load, reference) == {("batch_divergent", 1)}


def test_a_merge_fault_in_labels_is_capped_too():
    assert outcomes(StandIn(graphs.class_map(), (Fault(only_merged=True),)), SATURATED) == {("batch_divergent", 1)}


@any_load
@both_ways
@pytest.mark.parametrize("can_contain", [True, False], ids=["serve", "check"])
def test_the_rounding_of_merged_batches_is_no_fault(load, reference, can_contain):
    sound = StandIn(TOY, noise=0.015, batch_noise=0.015)
    assert outcomes(sound, load, reference, can_contain=can_contain) == {("healthy", 8)}


@any_load
@both_ways
@pytest.mark.parametrize("make", [graphs.class_map, graphs.top_k, graphs.detector], ids=["map", "top", "nms"])
def test_ties_are_no_fault_beside_clients(make, load, reference):
    assert outcomes(StandIn(make(0.005)), load, reference and make()) == {("healthy", 8)}


@any_load
@pytest.mark.parametrize(
    "fault",
    [Fault("scale", 0.25, from_size=1), Fault(from_size=1), Fault(from_size=1, first_value_above=0)],
    ids=["mild", "garbage", "some inputs"],
)
def test_an_engine_that_is_wrong_alone_is_wrong_under_any_load(fault, load):
    assert outcomes(StandIn(TOY, (fault,)), load) == {("wrong", None)}


@any_load
def test_an_engine_that_never_repeats_itself_is_not_capped(load):
    assert outcomes(StandIn(graphs.RANDOM), load, reference=False) == {("wrong", None)}


@pytest.mark.parametrize("fault", [Fault(), Fault("scale", 0.25, from_size=1)], ids=["in batches", "at every size"])
def test_where_no_row_runs_alone_the_cap_is_an_experiment(fault):
    for result in results(StandIn(TOY, (fault,)), NEVER_ALONE, can_contain=True):
        assert (result.verdict, result.safe_batch_size, result.provisional) == ("batch_divergent", 1, True)
        assert "may be wrong at every size" in result.reason


def test_a_right_answer_alone_makes_the_cap_no_experiment():
    always_held = ONE_WAITING._replace(bare={(SURE, False): 100}, guarded={(SURE, False): 100})
    assert not any(result.provisional for result in results(StandIn(TOY, (Fault(),)), always_held))


@both_ways
def test_single_rows_that_never_surely_ran_alone_are_named(reference):
    for result in results(StandIn(TOY), NEVER_ALONE, reference):
        assert result.verdict == ("healthy" if reference else "inconclusive")
        assert result.unchecked[0].startswith("batches of 1")


def test_with_no_row_alone_and_no_reference_nothing_is_claimed():
    always_merged = Load(8, {(MERGED, True): 100}, {(MERGED, True): 100})
    for result in results(StandIn(TOY, (Fault(),)), always_merged, reference=False):
        assert (result.verdict, result.unchecked[0]) == ("inconclusive", "all batch sizes")
        assert "cannot be probed safely under its load" in result.reason
        assert "inputs" not in result.reason


@pytest.mark.parametrize("slip", [15, 50, 100])
def test_a_lone_client_loses_at_most_three_answers_however_often_it_slips_through(slip):
    standin = StandIn(TOY, (Fault(),))
    load = ONE_WAITING._replace(guarded={(SURE, False): 100 - slip, (POSSIBLY, True): slip})
    for seed in range(20):
        runner = Busy(standin, load, seed)
        runner.holds_requests = True
        result = check_standin(standin, runner=runner, seed=seed)
        assert (result.verdict, result.safe_batch_size) == ("batch_divergent", 1)
        assert len(runner.merged_at) <= 3


@any_load
def test_no_size_between_a_wrong_one_and_the_limit_is_sent(load):
    runner = Busy(standin := StandIn(TOY, (Fault(from_size=4),)), load, seed=0)
    assert check_standin(standin, runner=runner).safe_batch_size == 3
    assert set(runner.sent) - {4} == {1, 2, 3, 8}


@pytest.mark.parametrize(
    ("faults", "urgent"),
    [((), False), ((Fault(from_size=1),), False), ((Fault(),), True)],
    ids=["sound", "wrong", "cap"],
)
def test_only_a_check_that_a_cap_waits_for_goes_without_pauses(faults, urgent):
    steps = []
    check_standin(StandIn(TOY, faults), can_contain=True, on_step=steps.append)
    assert (steps[0].is_urgent, steps[-1].is_urgent) == (False, urgent)


def test_one_answer_that_seemed_right_does_not_outweigh_a_run_of_wrong_ones():
    class SeemsRightOnce(Busy):
        def infer(self, inputs, apart=False):
            if len(inputs["x"]) != 3:
                return super().infer(inputs, apart)
            self.sent.append(3)
            first = self.sent.count(3) == 1
            outputs = StandInRunner.infer(self, {"x": np.resize(inputs["x"], (3 + first, 64))}).outputs
            return Reply({"y": outputs["y"][:3]}, POSSIBLY, clients=3)

    standin = StandIn(TOY, (Fault(from_size=3, to_size=3), Fault(from_size=8)))
    assert outcomes(standin, STEADY, runner=SeemsRightOnce) == {("batch_divergent", 2)}


@pytest.mark.parametrize(("largest", "verdict"), [(2, "inconclusive"), (3, "healthy")])
def test_it_is_not_healthy_if_clients_run_larger_batches_than_we_may_send(largest, verdict):
    class Delicate(StandInRunner):
        def infer(self, inputs):
            if len(inputs["x"]) > largest:
                raise Unsafe("clients would time out")
            return Reply(super().infer(inputs).outputs, clients=3)

    result = check_standin(StandIn(TOY), runner=Delicate(StandIn(TOY)))
    assert (result.verdict, result.unchecked) == (verdict, (f"batches of {largest + 1} to 8",))


@pytest.mark.parametrize(("clients", "verdict"), [(4, "healthy"), (6, "healthy"), (7, "inconclusive")])
def test_a_size_that_clients_always_joined_was_not_one_that_we_dared_not_send(clients, verdict):
    class Joined(StandInRunner):
        def infer(self, inputs):
            if (size := len(inputs["x"])) > 6:
                raise Unsafe("clients would time out")
            return Reply(super().infer(inputs).outputs, MERGED if size > 3 else SURE, clients=clients)

    result = check_standin(StandIn(TOY), runner=Joined(StandIn(TOY)))
    assert (result.verdict, sorted(result.unchecked)) == (verdict, ["batches of 4 to 6", "batches of 7 to 8"])


class KeepsUp(StandInRunner):
    """It runs each request before the next has arrived, so many times."""

    most_together, tries = 8, 0

    def __init__(self, standin, misses, seconds=0.0, error=None):
        super().__init__(standin)
        self.misses, self.seconds, self.error = misses, seconds, error

    def infer_together(self, requests, least_ahead):
        self.tries += 1
        if self.error:
            raise InferenceError(self.error)
        time.sleep(self.seconds)
        parts = [self.infer(request).outputs for request in requests]
        return Reply({}, MERGED if self.tries > self.misses else POSSIBLY, parts=parts)


@pytest.mark.parametrize(
    ("how", "tries", "unchecked"),
    [
        ({"misses": 22}, 23, ()),
        ({"misses": 999}, 32, ("merged requests",)),
        ({"misses": 22, "seconds": 0.35}, 6, ("merged requests",)),
        ({"misses": 0, "error": "refused"}, 6, ("merged requests",)),
    ],
    ids=["fast", "never", "slow", "refused"],
)
def test_an_engine_too_fast_to_merge_gets_more_tries_while_they_are_cheap(how, tries, unchecked):
    result = check_standin(StandIn(TOY), runner=(runner := KeepsUp(StandIn(TOY), **how)))
    assert (result.verdict, result.unchecked, runner.tries) == ("healthy", unchecked, tries)


@pytest.mark.parametrize(
    ("merges", "verdict", "unchecked"),
    [(12, "healthy", ("batches of 3 to 8",)), (999, "inconclusive", ("batches of 2", "batches of 3 to 8"))],
)
def test_the_only_batch_that_clients_can_bear_is_worth_many_tries(merges, verdict, unchecked):
    class Cramped(StandInRunner):
        left = merges

        def infer(self, inputs):
            if (size := len(inputs["x"])) > 2:
                raise Unsafe("clients would overflow")
            self.left -= size == 2
            return Reply(super().infer(inputs).outputs, MERGED if size == 2 and self.left >= 0 else SURE, clients=2)

    result = check_standin(StandIn(TOY), runner=Cramped(StandIn(TOY)))
    assert (result.verdict, tuple(sorted(result.unchecked))) == (verdict, unchecked)


def test_padding_to_a_clients_length_is_no_fault():
    class Padded(Busy):
        def reply(self, rows, merged):
            return np.pad(rows, ((0, 0), (0, merged)))

    assert outcomes(StandIn(TOY), STEADY, runner=Padded) == {("suspect", 8)}


class FullQueue(StandInRunner):
    def __init__(self, standin, size, times):
        super().__init__(standin)
        self.size, self.left = size, times

    def infer(self, inputs):
        if len(inputs["x"]) == self.size and self.left:
            self.left -= 1
            raise InferenceError("[request id: <id_unknown>] Exceeds maximum queue size")
        return super().infer(inputs)


@pytest.mark.parametrize("can_contain", [True, False], ids=["serve", "check"])
def test_two_probes_that_meet_a_full_queue_do_not_lower_the_cap(can_contain):
    standin = StandIn(TOY, (Fault(from_size=6),))
    result = check_standin(standin, runner=FullQueue(standin, 2, times=2), can_contain=can_contain)
    assert (result.verdict, result.safe_batch_size, result.errored) == ("batch_divergent", 5, False)


def test_a_queue_that_stays_full_is_named_and_our_inputs_are_not_blamed(monkeypatch):
    monkeypatch.setattr("validator.check.prober._WAITS_FOR_ROOM", (0, 0))
    some, none = (check_standin(StandIn(TOY), runner=FullQueue(StandIn(TOY), size, 999)) for size in (5, 1))
    assert (some.verdict, some.unchecked) == ("healthy", ("batches of 5",))
    assert (none.verdict, none.unchecked[0]) == ("inconclusive", "all batch sizes")
    assert all("its queue had no room" in each.reason and "inputs" not in each.reason for each in (some, none))
