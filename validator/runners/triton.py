"""Probe a model behind Triton, and learn from its statistics whether each probe ran as sent."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from validator.core.errors import Crowded, InferenceError, QueueTimeout, TritonTimeout, Unsafe
from validator.core.tensors import VARIABLE, Tensors, least_bytes
from validator.repository.config import ModelConfig
from validator.repository.config.traits import instance_count, signature_of
from validator.runners.base import AsSent, Reply
from validator.runners.clients import WATCH_SECONDS, ClientMemory, Clients
from validator.runners.stage import LONGEST_LAG_SECONDS, USUAL_LAG_SECONDS, Stage, as_inference_errors, most_together
from validator.triton.server import TritonServer
from validator.triton.statistics import Statistics, Window
from validator.triton.wire import can_be_salted, decode, digest, encode, salted

_STARVED_SECONDS = 2.0
_HUNGRY_SECONDS = 0.25
"""At such a wait for each probe, a fault would be served for a minute before its cap."""
_LEAST_SHARE_HELD = 0.4
_GUARDS = 2
_TOO_MANY = "clients would not bear several requests at once"
_Shape = tuple[tuple[int, ...], ...]


class TritonRunner:
    def __init__(
        self,
        server: TritonServer,
        config: ModelConfig,
        version: str,
        guard_bytes: int,
        memory: ClientMemory,
        must_get_through: bool,
    ) -> None:
        """`guard_bytes` is the most that a full batch, or its reply, may have if it is to serve as a guard."""
        self._server, self._name, self._version = server, config.name, version
        self._limit, self._guard_bytes = int(config.max_batch_size), guard_bytes
        self._stage = Stage(server, config, version, memory)
        self._policy, self._must_get_through = self._stage.policy, must_get_through
        self._caches = bool(config.response_cache.enable)
        self._shape_tensors = {tensor.name for tensor in config.input if tensor.is_shape_tensor}
        self._priority = self._policy.low_priority
        outputs = signature_of(config).outputs
        self._fixed_reply_bytes = None if any(VARIABLE in each.shape for each in outputs) else least_bytes(outputs)
        self._reply_bytes: dict[object, int] = {}
        self._sent: set[bytes] = set()
        """What the response cache now holds of ours. Beside clients, the statistics cannot show whose a hit was."""
        self._guards_held: list[bool] = []
        self._instances, self.overlap_at_limit = instance_count(config), self._policy.merges
        self.holds_requests, self.most_together = self._policy.delay > 0, most_together(self._policy)

    def infer(self, inputs: Tensors) -> Reply:
        return self._probe(inputs, apart=False)

    def infer_apart(self, inputs: Tensors) -> Reply:
        return self._probe(inputs, apart=True)

    def infer_together(self, requests: Sequence[Tensors], least_ahead: int) -> Reply:
        filling, size = self._shortest_rows(requests), sum(self._sizes(requests))
        with as_inference_errors():
            before = self._stage.observe()
            ahead, behind = self._guards_around(filling, requests, least_ahead)
            if self._would_be_cached(requests):
                return Reply({}, AsSent.CACHED)
            sent, extra_rows = len(requests) + ahead + behind, (ahead + behind) * self._limit
            with self._stage.counting_failures(size + extra_rows, sent):
                parts = list(map(decode, self._send_between(filling, requests, ahead, behind)))
            window = self._await_rows(before, size + extra_rows)
        self._count_own(window, size + extra_rows, window.executions)
        # Clients only add to this count, so they can hide a merge but not feign one.
        answers = window.executions.total() + window.cache_hits
        as_sent = AsSent.MERGED if window.executions and answers < sent else AsSent.POSSIBLY
        return Reply({}, as_sent, extra_rows, self._clients.largest_batch, parts)

    def infer_overlapping(self, requests: Sequence[Tensors]) -> Reply:
        sizes = self._sizes(requests)
        rows, ours = sum(sizes), Counter(sizes)
        joinable = [size for size in ours if self._policy.merges and size < self._limit]
        with as_inference_errors():
            clients, before = self._clients, self._stage.observe()
            self._refuse_unsafe_overlap(requests)
            if self._would_be_cached(requests):
                return Reply({}, AsSent.CACHED)
            with self._stage.counting_failures(rows, len(requests)):
                parts = list(map(decode, self._server.infer_together(list(map(self._request, requests)))))
            if joinable and clients.largest_batch:  # Until ours are counted, clients' executions could pass for them.
                time.sleep(USUAL_LAG_SECONDS)
            window = self._await_rows(before, rows)
        missing, others = ours - window.executions, window.executions - ours
        may_be_merged = joinable and (missing or max(others, default=0) > min(joinable))
        self._count_own(window, rows, window.executions if may_be_merged else ours)
        as_sent = AsSent.POSSIBLY if may_be_merged else AsSent.SURE
        if window.cache_hits and sum(window.executions.elements()) < rows:
            as_sent = AsSent.CACHED
        return Reply({}, as_sent, 0, clients.largest_batch if self._policy.merges else 0, parts)

    def has_clients_to_join(self, look_closely: bool) -> bool:
        """Call it before the first probe. Where that probe could hurt clients, they get a moment to show."""
        policy = self._policy
        with suppress(InferenceError), as_inference_errors():
            clients = self._clients
            is_delicate = look_closely or policy.delay or policy.timeout or policy.low_priority
            if policy.merges and clients.is_used and (policy.size or (is_delicate and not clients.largest_batch)):
                time.sleep(WATCH_SECONDS + min(policy.delay, 1))
                self._stage.observe()
            return policy.merges and clients.largest_batch > 0
        return False

    def was_reloaded(self) -> bool:
        return self._stage.was_reloaded()

    @property
    def _clients(self) -> Clients:
        return self._stage.clients

    def _size_and_shape(self, inputs: Tensors) -> tuple[int, _Shape]:
        batched = [rows for name, rows in inputs.items() if self._limit and name not in self._shape_tensors]
        return len(batched[0]) if batched else 1, tuple(rows.shape[1:] for rows in batched)

    def _sizes(self, requests: Sequence[Tensors]) -> list[int]:
        return [self._size_and_shape(each)[0] for each in requests]

    def _shapes(self, requests: Sequence[Tensors]) -> set[_Shape]:
        return {self._size_and_shape(each)[1] for each in requests}

    def _probe(self, inputs: Tensors, apart: bool) -> Reply:
        size, shape = self._size_and_shape(inputs)
        joinable = self._policy.merges and size < self._limit
        with as_inference_errors():
            clients, before, started = self._clients, self._stage.observe(), time.monotonic()
            # Each priority level has a queue of its own.
            if clients.fill_the_queue and not (self._priority or self._must_get_through):
                raise Crowded(
                    f"clients fill its `max_queue_size` of {self._policy.size}; "
                    "raise that, or add a priority level below theirs for our probes"
                )
            if why := clients.why_unsafe(shape, size):
                raise Unsafe(why)
            is_one_shot = self._caches and not can_be_salted(inputs)
            if is_one_shot and digest(inputs) in self._sent:
                return Reply({}, AsSent.CACHED)
            guarded = (apart or (is_one_shot and size == 1)) and joinable and self._may_guard(inputs)
            guards = Counter({self._limit: 2 * guarded})
            extra_rows = 2 * self._limit * guarded
            with self._stage.counting_failures(extra_rows, 1 + 2 * guarded):
                outputs = decode(self._send_between(inputs, [inputs], 1, 1)[0] if guarded else self._send(inputs))
            clients.count_own(size + extra_rows, seconds=time.monotonic() - started)
            self._sent |= {digest(inputs)} if is_one_shot else set()
            self._reply_bytes[shape] = sum(values.nbytes for values in outputs.values()) // size
            if not (self._policy.merges or self._caches):
                return Reply(outputs)
            window, ran_at = self._await_count(before, size, guards, joinable)
        clients.observe(window.after, time.monotonic(), size * joinable, guards if joinable else Counter([size]))
        clients.note_failures(size + extra_rows, time.monotonic())
        if not ran_at and window.after.cache_hits > before.cache_hits:
            return Reply(outputs, AsSent.CACHED, extra_rows)
        if ran_at:
            clients.note_pace(shape, size, window.seconds_per_row(min(ran_at)))
            waited = time.monotonic() - started - min(ran_at) * window.seconds_per_row(min(ran_at))
            if waited > _HUNGRY_SECONDS and clients.largest_batch and not clients.fill_the_queue:
                self._priority = 0
        as_sent = self._as_sent(size, ran_at, guarded) if joinable else AsSent.SURE
        return Reply(outputs, as_sent, extra_rows, clients.largest_batch if self._policy.merges else 0)

    def _as_sent(self, size: int, ran_at: set[int], guarded: bool) -> AsSent:
        self._guards_held += [size in ran_at] * guarded
        if size not in ran_at:
            return AsSent.MERGED
        if len(ran_at) == 1:
            return AsSent.SURE
        # Where guards mostly fail, a whole batch of clients does slip in, and an execution of our size is theirs.
        may_trust = guarded and sum(self._guards_held) >= _LEAST_SHARE_HELD * len(self._guards_held)
        return AsSent.LIKELY if may_trust and ran_at == {size, self._limit} else AsSent.POSSIBLY

    def _await_count(
        self, before: Statistics, size: int, guards: Counter[int], joinable: bool
    ) -> tuple[Window, set[int]]:
        """The sizes at which the probe may have run. It cannot have been part of an execution smaller than itself."""

        def ran_at(window: Window) -> set[int]:
            return {ran for ran in window.executions - guards if ran >= size}

        window = self._stage.await_count(before, lambda each: ran_at(each) and not guards - each.executions, _patience)
        # A client's execution of our size could pass for ours, unless a guard is known to have run after it.
        if joinable and not +guards and self._clients.largest_batch and ran_at(window) == {size}:
            time.sleep(USUAL_LAG_SECONDS)
            window = Window(before, self._stage.read())
        return window, ran_at(window)

    def _await_rows(self, before: Statistics, rows: int) -> Window:
        return self._stage.await_count(before, lambda each: sum(each.executions.elements()) >= rows, _patience)

    def _send(self, inputs: Tensors) -> Any:
        """Behind all clients where the model has priority levels, unless they leave no turn for the last level."""
        request = self._request(inputs)
        if self._priority:
            request.parameters["priority"].int64_param = self._priority
            with suppress(TritonTimeout, QueueTimeout):
                return self._server.infer(request, _STARVED_SECONDS if self._clients.largest_batch else None)
            self._priority = 0
            self._clients.count_own(failures=1)
            request = self._request(inputs)
        return self._server.infer(request)

    def _send_between(self, filling: Tensors, probes: Sequence[Tensors], ahead: int, behind: int) -> list[Any]:
        """Between requests of exactly the limit, which nothing can join, probes can merge only with each other."""
        full = [self._request(self._full_batch(filling, turn)) for turn in range(ahead + behind)]
        ours = [self._request(inputs, f"probe {number}") for number, inputs in enumerate(probes)]
        # Only a stream keeps their order for certain, but on a stream Triton fails every cache miss.
        send = self._server.infer_together if self._caches else self._server.infer_in_order
        wanted = [request.id for request in ours]
        answers = {each.id: each for each in send([*full[:ahead], *ours, *full[ahead:]]) if each.id in wanted}
        if len(answers) < len(wanted):
            raise InferenceError("Triton ended the stream without answering")
        return [answers[label] for label in wanted]

    def _full_batch(self, inputs: Tensors, turn: int) -> Tensors:
        """Each turn starts at another row, since what a response cache answers holds nothing up."""
        order = np.arange(turn, turn + self._limit)
        return {
            name: rows if name in self._shape_tensors else rows.take(order, axis=0, mode="wrap")
            for name, rows in inputs.items()
        }

    def _shortest_rows(self, requests: Sequence[Tensors]) -> Tensors:
        """To fill guards with. A ragged engine's profile may not admit a full batch of the longest."""
        shapes = [self._size_and_shape(each)[1] for each in requests]
        shortest = min(shapes, key=lambda shape: sum(map(math.prod, shape)))
        alike = [each for each, shape in zip(requests, shapes, strict=True) if shape == shortest]
        return {
            name: rows if name in self._shape_tensors else np.concatenate([each[name] for each in alike])
            for name, rows in alike[0].items()
        }

    def _guards_around(self, filling: Tensors, requests: Sequence[Tensors], least_ahead: int) -> tuple[int, int]:
        """The full batches ahead of requests that are to merge, and behind. Beside clients they are guards."""
        clients, size, shapes = self._clients, sum(self._sizes(requests)), self._shapes(requests)
        if clients.largest_batch:
            is_unsafe = any(clients.why_unsafe(shape, size + _GUARDS * self._limit) for shape in shapes)
            if is_unsafe or self._is_cramped(len(requests) + _GUARDS) or not self._may_guard(filling):
                raise Unsafe(_TOO_MANY)
            return 1, 1
        # All are in memory at once, so together they get the bytes of two guards.
        affordable = int(_GUARDS * (self._guard_bytes // self._full_batch_bytes(filling)))
        least_ahead = min(least_ahead, self.most_together - len(requests), affordable)
        while least_ahead and any(clients.nears_timeout(shape, size + least_ahead * self._limit) for shape in shapes):
            least_ahead -= 1
        return least_ahead, 0

    def _refuse_unsafe_overlap(self, requests: Sequence[Tensors]) -> None:
        clients, sizes = self._clients, self._sizes(requests)
        if clients.largest_batch and (clients.fill_the_queue or self._is_cramped(len(requests))):
            raise Unsafe(_TOO_MANY)
        if 0 < self._policy.size < len(requests):
            raise Unsafe(f"{len(requests)} requests at once would overflow its `max_queue_size` of {self._policy.size}")
        for shape in self._shapes(requests):
            if why := clients.why_unsafe(shape, sum(sizes), len(requests)):
                raise Unsafe(why)
            if clients.nears_timeout(shape, sum(sizes[self._instances :])):
                raise Unsafe(f"requests at once would near its queue timeout of {1000 * self._policy.timeout:g} ms")

    def _is_cramped(self, requests: int) -> bool:
        return 0 < self._policy.size < 2 * (requests + self._clients.largest_batch)

    def _would_be_cached(self, requests: Sequence[Tensors]) -> bool:
        """If not, they are noted as sent."""
        if self._caches and not any(map(can_be_salted, requests)):
            if not self._sent.isdisjoint(map(digest, requests)):
                return True
            self._sent.update(map(digest, requests))
        return False

    def _count_own(self, window: Window, rows: int, executions: Counter[int]) -> None:
        """`executions` are those that may have been ours."""
        self._clients.count_own(rows, seconds=window.request_seconds)
        self._clients.observe(window.after, time.monotonic(), full=executions)
        self._clients.note_failures(rows, time.monotonic())

    def _may_guard(self, inputs: Tensors) -> bool:
        clients, (size, shape) = self._clients, self._size_and_shape(inputs)
        is_safe = not (clients.fill_the_queue or clients.why_unsafe(shape, size + 2 * self._limit, requests=3))
        return clients.largest_batch > 0 and is_safe and self._full_batch_bytes(inputs) <= self._guard_bytes

    def _full_batch_bytes(self, inputs: Tensors) -> float:
        """Of the request or of its reply, whichever is larger. Infinite while the reply's are unknown."""
        size, shape = self._size_and_shape(inputs)
        if (reply_bytes := self._reply_bytes.get(shape, self._fixed_reply_bytes)) is None:
            return math.inf
        return max(1, reply_bytes, sum(rows.nbytes for rows in inputs.values()) // size) * self._limit

    def _request(self, inputs: Tensors, label: str = "") -> Any:
        return encode(self._name, self._version, salted(inputs) if self._caches else inputs, label)


def _patience(window: Window) -> float:
    """A cache hit is never counted as an execution, but the hit may as well be a client's."""
    return 5 * USUAL_LAG_SECONDS if window.cache_hits > 0 else LONGEST_LAG_SECONDS
