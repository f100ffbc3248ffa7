import itertools
import random

import pytest

from validator.serve.schedule import CheckQueue, Job


def agenda_of(names, interval=300, budget=0.01, seed=0):
    queue = CheckQueue(interval, budget, 0, random.Random(seed))
    queue.follow(dict.fromkeys(names, 1), 0)
    return queue


def simulate(queue, costs, seconds, decided=True):
    """On a simulated clock. Returns the time and turn of every check."""
    now, turns = 0.0, []
    while now < seconds:
        if turn := queue.next_job(now):
            turns.append((now, turn))
            now += costs[turn.name]
            queue.charge(turn, costs[turn.name], now)
            queue.finish(turn, costs[turn.name], decided, now)
        else:
            now += 1
    return turns


@pytest.mark.parametrize(
    "costs", [{"one": 20}, {"heavy": 30, "light": 0.01}, {f"m{number}": 0.5 for number in range(50)}]
)
def test_repeat_checks_stay_under_the_budget_at_every_moment_and_starve_nobody(costs):
    queue, spent, last = agenda_of(costs), 0, {}
    turns = simulate(queue, costs, 20_000)
    for now, turn in turns:
        spent += costs[turn.name] * turn.routine
        assert spent < 0.01 * now or not spent
        assert now - last.get(turn.name, now) < 2 * queue.interval
        last[turn.name] = now
    assert min(last.values()) > 20_000 - 2 * queue.interval
    assert queue.interval == pytest.approx(sum(costs.values()) / 0.009)


def test_cheap_checks_keep_the_interval_with_jitter_that_differs_between_replicas():
    replicas = [[now for now, _ in simulate(agenda_of(["m"], seed=seed), {"m": 0.1}, 3000)] for seed in (1, 2)]
    gaps = [later - earlier for times in replicas for earlier, later in itertools.pairwise(times)]
    assert 270 <= min(gaps) < max(gaps) <= 332
    assert not set(replicas[0][1:]) & set(replicas[1][1:])


def test_a_changed_model_goes_ahead_of_200_that_wait_for_their_first_check():
    names = [f"m{number:03}" for number in range(200)]
    queue = agenda_of(names)
    assert queue.next_job(2) == Job("m000", routine=False)
    queue.follow(dict.fromkeys(names, 1) | {"m150": 2}, 5)
    assert queue.next_job(6) == Job("m150", routine=False)


def test_a_change_does_not_wait_for_the_budget():
    queue = agenda_of(["m"], interval=1)
    queue.finish(queue.next_job(1), 100, True, 2)
    assert queue.next_job(10) is None
    queue.follow({"m": 2}, 10)
    assert queue.next_job(11) == Job("m", routine=False)


def test_an_undecided_check_is_retried_soon_three_times_and_then_within_the_budget():
    times = [now for now, _ in simulate(agenda_of(["m"]), {"m": 1}, 2000, decided=False)]
    assert times[3] < 25
    assert times[4] > 300
    assert len(times) - 1 < 0.01 * 2000


def test_a_model_whose_checks_are_cut_short_does_not_hold_up_the_others():
    queue = agenda_of(["crashes", "other"])
    queue.postpone(queue.next_job(2).name, 2)
    queue.follow({"crashes": 2, "other": 2}, 10)
    assert queue.next_job(20).name == "other"


def test_a_change_during_a_check_gets_a_check_of_its_own():
    queue = agenda_of(["m"])
    turn = queue.next_job(2)
    queue.hurry("m", 3)
    queue.finish(turn, 1, True, 4)
    assert queue.next_job(4) == Job("m", routine=False)


def test_a_removed_model_gets_no_turn():
    queue = agenda_of(["m"])
    queue.follow({}, 1)
    queue.finish(Job("m", routine=False), 1, True, 2)
    assert queue.next_job(1000) is None


def test_a_known_fault_is_checked_first_after_a_restart_but_not_before_a_later_change():
    queue = CheckQueue(60, 0.01, 0, random.Random(0))
    queue.follow(dict.fromkeys("abz", 1), 0, first={"z"})
    assert queue.next_job(2).name == "z"
    queue.follow({"a": 1, "b": 2, "z": 1}, 2, first={"z"})
    assert queue.next_job(4).name == "b"
