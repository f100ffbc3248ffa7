"""What a probe may cost, from statistics alone."""

from collections import Counter

from tritonclient.grpc import model_config_pb2

from validator.modelconfig.queueing import queue_policy
from validator.runners.clients import ClientMemory, Clients
from validator.triton.server import Statistics


def counted(executions, failures=0, seconds=0.0):
    rows = sum(size * count for size, count in executions.items())
    return Statistics("m", "1", rows, executions, {}, 0, rows + failures, seconds, failures)


def clients_of(memory, first, now=0, **batcher):
    config = model_config_pb2.ModelConfig(max_batch_size=64, dynamic_batching=batcher)
    return Clients(queue_policy(config), memory, first, now)


def after_a_probe_of_32(first, failures):
    clients = clients_of(memory := ClientMemory(), first)
    clients.count_own(32)
    clients.observe(counted({2: first.executions_by_size.get(2, 0) + 50, 32: 1}, failures), 0, full=Counter([32]))
    clients.note_failures(32, now=0)
    return clients, memory


def test_our_own_rows_are_no_clients():
    clients = clients_of(ClientMemory(), counted({4: 9}), default_queue_policy={"max_queue_size": 1})
    clients.count_own(8)
    clients.observe(counted({4: 9, 8: 1}), 0, joinable=8)
    assert (clients.largest_batch, clients.why_unsafe((), 64)) == (0, None)


def test_failures_beside_a_probe_halve_the_largest_for_later_checks_too():
    clients, memory = after_a_probe_of_32(counted({}), failures=1)
    assert [bool(clients.why_unsafe((), rows)) for rows in (16, 17)] == [False, True]
    assert clients_of(memory, counted({2: 90, 32: 1}, 1), now=300).why_unsafe((), 17)
    assert not clients_of(memory, counted({2: 99, 32: 1}, 1), now=10**5).why_unsafe((), 17)


def test_failures_that_clients_have_anyway_are_not_blamed_on_us():
    clients, _ = after_a_probe_of_32(counted({2: 500}, failures=20), failures=23)
    assert not clients.why_unsafe((), 64)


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
    assert full == [True] * 9 + [False] * 3


def test_only_a_timeout_that_rejects_counts_and_the_shortest_of_any_level():
    levels = {1: {"default_timeout_microseconds": 2000}, 2: {"default_timeout_microseconds": 9, "timeout_action": 1}}
    batcher = {"default_queue_policy": {"default_timeout_microseconds": 5000}, "priority_queue_policy": levels}
    assert queue_policy(model_config_pb2.ModelConfig(dynamic_batching=batcher)).timeout == 0.002
