"""Send one probe at a time, and spare the model's clients while doing so."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from validator.check.options import CheckOptions, ProbeEvent
from validator.core.errors import Crowded, InferenceError, Unsafe
from validator.core.memory import return_freed_memory
from validator.core.tensors import Tensors
from validator.inputs.batches import divisions
from validator.inputs.constraints import is_crowded_out
from validator.inputs.layout import Layout
from validator.runners.base import AsSent, MergingRunner, OverlappingRunner, Reply, Runner, SharedRunner

NOT_RUN_YET = "ONNX Runtime has not run them yet, and could rebuild its engine while clients wait"
_MOST_TRIES = 32
_SPOILT_BESIDE_ONE_CLIENT = 3
"""Wrong answers that may have been merged, at one size. But for us, a lone client would never be in a batch."""
_SPOILT_BEFORE_A_CAP = 12
"""The same in a row, where clients batch by themselves. A cap then settles what guards could not."""
_BYTES_OF_A_TRY = 2**24
"""A try with this many bytes costs as much as two small ones."""
_HUGE_REPLY = 2**26
_LARGEST_CHEAP_GUARD = 32
_SECONDS_TO_GET_THROUGH = 30
_ROUNDS_OF_WAITING = 3
_WAITS_FOR_ROOM = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6)


@dataclass(frozen=True)
class Response:
    rows: Sequence[Tensors]
    request: int
    as_sent: AsSent
    cost: float = 1.0
    """In small requests."""

    @property
    def weight(self) -> int:
        return self.as_sent.value


class OnlyCached(InferenceError):
    pass


def one_ran_as_sent(tries: Iterable[AsSent]) -> bool:
    return sum(each.value for each in tries if each.value >= AsSent.LIKELY.value) >= AsSent.SURE.value


class Prober:
    def __init__(
        self, name: str, version: str, runner: Runner, options: CheckOptions, max_bytes: int, limit: int
    ) -> None:
        self._name, self._version, self._runner, self._limit = name, version, runner, limit
        self.options, self.max_bytes = options, max_bytes
        self._overlapping = runner if isinstance(runner, OverlappingRunner) else None
        self._shared = runner if isinstance(runner, SharedRunner) else None
        self._merging = runner if isinstance(runner, MergingRunner) and runner.most_together else None
        self._requests = 0
        self._spoilt: dict[int, list[float]] = {}
        """By size, the cost of each response in the last run of spoilt ones."""
        self._gained, self._spent = {False: 2.0, True: 2.0}, {False: 1.0, True: 1.0}
        """The weight and the cost of single rows without a guard and with one, from a hopeful first guess."""
        self._rounds_waited = 0
        self._rest_until, self._is_urgent = 0.0, options.settles_cap
        self.clients = 0
        """As in `Reply`, over the whole check."""
        self.has_seen_wrong_batch = False
        self.rows_sent = 0
        self.busy_seconds = 0.0

    @property
    def is_in_a_hurry(self) -> bool:
        """To find a safe size matters more than to chart the fault: probes cost clients, or a cap is waiting."""
        return self.options.can_contain or self.clients > 0

    @property
    def has_batcher(self) -> bool:
        return self._merging is not None and self.options.only_sizes is None

    def limit(self, layout: Layout) -> int:
        """The largest batch that Triton would take."""
        return self._limit or layout.largest

    def overlap_sizes(self, layout: Layout, largest: int) -> list[int]:
        """A batcher would merge any but full batches, unless instances are idle."""
        if not self._overlapping:
            return []
        return list(dict.fromkeys([largest] * self._overlapping.overlap_at_limit + [layout.smallest]))

    def hurry(self) -> None:
        self._is_urgent |= self.options.can_contain

    def tries(self, layout: Layout, rows: Sequence[Tensors]) -> Iterator[Response]:
        """The same request again and again, until the caller has what it needs or too many answers were spoilt."""
        size, is_single = len(rows), len(rows) == layout.smallest
        for attempt in range(_MOST_TRIES):
            if self._has_spoilt_enough(size):
                return
            is_wary = bool(self._spoilt) and layout.largest <= _LARGEST_CHEAP_GUARD
            apart = self._guards_singles() if is_single else attempt > 0 or is_wary
            response = self.send(layout, rows, apart)
            if is_single:
                self._gained[apart] += response.weight
                self._spent[apart] += response.cost
            yield response

    def blame(self, response: Response) -> None:
        """It was wrong, and so were those of any clients that it was merged with."""
        run = self._spoilt.setdefault(len(response.rows), [])
        run[:] = [] if response.weight >= AsSent.LIKELY.value else [*run, response.cost]

    def clear(self, response: Response) -> None:
        """It was right, which ends a run of spoilt ones."""
        if self.clients > 1:
            self._spoilt.get(len(response.rows), []).clear()

    def send(self, layout: Layout, rows: Sequence[Tensors], apart: bool = False) -> Response:
        if self.options.only_sizes is not None and len(rows) not in self.options.only_sizes:
            raise Unsafe(NOT_RUN_YET)
        inputs, crowded = layout.join(rows), Crowded("its queue had no room for our requests")
        for wait in self._waits_for_room():
            infer = self._shared.infer_apart if apart and self._shared else self._runner.infer
            try:
                reply = self._timed(partial(infer, inputs), len(rows))
            except InferenceError as error:
                if not (isinstance(error, Crowded) or is_crowded_out(str(error))):
                    raise
                crowded = error if isinstance(error, Crowded) else crowded
                self._rest_until, apart = time.monotonic() + wait, False
                self.options.on_step(ProbeEvent(self._name, self._version, len(rows), self.rows_sent, 0.0))
                continue
            if reply.as_sent is AsSent.CACHED:
                raise OnlyCached(
                    f"the response cache answered batch {len(rows)} in place of the engine; "
                    "use other `samples` or no --seed, or turn `response_cache` off"
                )
            self._rounds_waited = 0
            sent = sum(values.nbytes for values in inputs.values()) * (1 + reply.extra_rows / len(rows))
            cost = 1 + sent // _BYTES_OF_A_TRY
            return Response(layout.split(reply.outputs, rows), self._requests, reply.as_sent, cost)
        self._rounds_waited += 1
        raise crowded

    def send_together(self, layout: Layout, rows: Sequence[Tensors], least_ahead: int) -> Response:
        """As separate requests at once, for the batcher to merge. Those past the room in its queue are left out."""
        if runner := self._merging:
            shapes = {tuple(values.shape for values in row.values()) for row in rows}
            can_stack = len(shapes) == 1 and not layout.joins_rows
            singles = [[row] for row in rows[: runner.most_together]]
            for parts in divisions(rows, layout.smallest, runner.most_together) if can_stack else [singles]:
                requests = [layout.join(part) for part in parts]
                reply = self._timed(partial(runner.infer_together, requests, least_ahead), sum(map(len, parts)))
                if reply.as_sent is not AsSent.CACHED:
                    responses = map(layout.split, reply.parts, parts)
                    return Response([row for response in responses for row in response], self._requests, reply.as_sent)
        raise InferenceError("no two requests could be sent together")

    def send_overlapping(self, layout: Layout, requests: Sequence[Sequence[Tensors]]) -> list[Response]:
        assert self._overlapping
        infer = partial(self._overlapping.infer_overlapping, list(map(layout.join, requests)))
        if (reply := self._timed(infer, sum(map(len, requests)))).as_sent is AsSent.CACHED:
            raise OnlyCached("the response cache would answer them")
        first, self._requests = self._requests, self._requests + len(requests) - 1
        answers = enumerate(map(layout.split, reply.parts, requests), first)
        return [Response(rows, request, reply.as_sent) for request, rows in answers]

    def _waits_for_room(self) -> Iterator[float]:
        if self._rounds_waited >= _ROUNDS_OF_WAITING:
            yield 0
        elif self.options.settles_cap:  # Each free place goes to whoever asks first.
            deadline = time.monotonic() + _SECONDS_TO_GET_THROUGH
            while time.monotonic() < deadline:
                yield 0.002
        else:
            yield from _WAITS_FOR_ROOM

    def _timed(self, infer: Callable[[], Reply], size: int) -> Reply:
        time.sleep(max(0.0, self._rest_until - time.monotonic()))
        started = time.monotonic()
        reply = infer()
        seconds = time.monotonic() - started
        self.clients = max(self.clients, reply.clients)
        if sum(values.nbytes for each in (reply.outputs, *reply.parts) for values in each.values()) > _HUGE_REPLY:
            return_freed_memory()
        # The wait includes the queue, so we slow down as it grows.
        self._rest_until = time.monotonic() + seconds * bool(self.clients and not self.options.settles_cap)
        self._requests += 1
        self.rows_sent += size + reply.extra_rows
        self.busy_seconds += seconds
        self.options.on_step(ProbeEvent(self._name, self._version, size, self.rows_sent, seconds, self._is_urgent))
        return reply

    def _guards_singles(self) -> bool:
        """Guard requests fail where requests take long to arrive, and a bare row where the engine is never idle."""
        bare, guarded = (self._gained[apart] / self._spent[apart] for apart in (False, True))
        return guarded > bare or bool(self.clients <= 1 and self._shared and self._shared.holds_requests)

    def _has_spoilt_enough(self, size: int) -> bool:
        run = self._spoilt.get(size, [])
        if self.clients <= 1:
            return len(run) >= _SPOILT_BESIDE_ONE_CLIENT
        return sum(run) >= _SPOILT_BEFORE_A_CAP if self.options.can_contain else len(run) >= _MOST_TRIES
