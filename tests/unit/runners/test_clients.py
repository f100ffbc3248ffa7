"""What a probe may cost, from statistics alone."""

from collections import Counter

from tritonclient.grpc import model_config_pb2

from validator.repository.config.traits import queue_policy
from validator.runners.clients import ClientMemory, Clients
from validator.triton.statistics import Statistics


def counted(executions, failures=0, seconds=0.0):
    rows = sum(size * count for size, count in executions.items())
    return Statistics("m", "1", rows, executions, {}, 0, rows + failures, seconds, failures)


def clients_of(memory, first, now=0, **batcher):
    config = model_config_pb2.ModelConfig(max_batch_size=64, dynamic_batching=batcher)
    return Clients(queue_policy(config), memory, first, now)


def after_a_probe_of_32(memory, first, failures):
    clients = clients_of(memory, first)
    clients.count_own(32)
    executions = Counter(first.executions_by_size) + Counter({2: 50, 32: 1})
    clients.observe(counted(executions, failures), 0, full=Counter([32]))
    clients.note_failures(32, now=0)
    return clients


def test_our_own_rows_are_no_clients():
    clients = clients_of(ClientMemory(), counted({4: 9}), default_queue_policy={"max_queue_size": 1})
    clients.count_own(8)
    clients.observe(counted({4: 9, 8: 1}), 0, joinable=8)
    assert (clients.largest_batch, clients.why_unsafe((), 64)) == (0, None)


def test_a_merged_probe_that_is_counted_late_is_not_all_clients():
    clients = clients_of(ClientMemory(), counted({}))
    clients.count_own(2)
    clients.observe(counted({2: 1}), 0, joinable=2)
    clients.observe(counted({2: 1, 4: 1}), 0)
    assert clients.largest_batch == 2


def test_failures_beside_a_probe_halve_the_largest_and_the_second_time_for_later_checks_too():
    memory = ClientMemory()
    clients = after_a_probe_of_32(memory, counted({}), failures=1)
    assert [bool(clients.why_unsafe((), rows)) for rows in (16, 17)] == [False, True]
    assert not clients_of(memory, counted({2: 10**5, 32: 1}, 1)).why_unsafe((), 17)
    after_a_probe_of_32(memory, counted({2: 10**5, 32: 1}, 1), failures=5)
    assert clients_of(memory, counted({2: 10**6, 32: 2}, 5), now=300).why_unsafe((), 17)
    assert not clients_of(memory, counted({2: 10**7, 32: 2}, 5), now=10**5).why_unsafe((), 17)


def test_failures_that_clients_have_anyway_are_not_blamed_on_us():
    assert not after_a_probe_of_32(ClientMemory(), counted({2: 500}, failures=20), failures=23).why_unsafe((), 64)


def test_in_a_tight_queue_probes_double_until_requests_pile_up_behind_them():
    clients = clients_of(ClientMemory(counted({})), counted({1: 5}), default_queue_policy={"max_queue_size": 8})
    clients.note_pace((), 8, 0.01)
    assert [bool(clients.why_unsafe((), rows)) for rows in (16, 17)] == [False, True]
    assert clients.why_unsafe((), 3, requests=3)
    clients.observe(counted({1: 5, 4: 1}), 0)
    assert [bool(clients.why_unsafe((), rows)) for rows in (4, 5)] == [False, True]


def test_the_queue_counts_as_full_only_while_nearly_as_many_requests_are_under_way():
    clients, full = clients_of(ClientMemory(), counted({}), default_queue_policy={"max_queue_size": 4}), []
    for now in range(1, 13):
        clients.observe(counted({2: 50 * now}, seconds=1.8 + 2 * now), now)
        full.append(clients.fill_the_queue)
    assert full == [True] * 4 + [False] * 8


def test_our_own_wait_may_be_longer_than_triton_counts():
    clients = clients_of(ClientMemory(), counted({}), default_queue_policy={"max_queue_size": 4})
    clients.count_own(1, seconds=0.5)
    clients.observe(counted({1: 2}, seconds=0.4), now=1)
    assert not clients.fill_the_queue


def test_only_a_timeout_that_rejects_counts_and_the_shortest_of_any_level():
    levels = {1: {"default_timeout_microseconds": 2000}, 2: {"default_timeout_microseconds": 9, "timeout_action": 1}}
    batcher = {"default_queue_policy": {"default_timeout_microseconds": 5000}, "priority_queue_policy": levels}
    assert queue_policy(model_config_pb2.ModelConfig(dynamic_batching=batcher)).timeout == 0.002
