"""Probe an ensemble. It has no queue of its own, so its members' statistics say whether a probe ran as sent."""

import random
import threading
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace

from validator.core.errors import Crowded, InferenceError, Unsafe
from validator.core.strings import left_out
from validator.core.tensors import VARIABLE, Tensors
from validator.repository.config.traits import queue_policy, signature_of
from validator.runners.base import AsSent, Reply
from validator.runners.clients import WATCH_SECONDS, ClientMemory
from validator.runners.stage import LONGEST_LAG_SECONDS, USUAL_LAG_SECONDS, Stage, as_inference_errors, most_together
from validator.triton.served import ServedModel
from validator.triton.server import TritonServer
from validator.triton.statistics import Statistics, Window
from validator.triton.wire import decode, digest, encode, salted

_TRIES_TO_RUN_ALONE = 32


class _Stage(Stage):
    """A part of a pipeline, or the whole, that queues or caches requests."""

    def __init__(self, server: TritonServer, model: ServedModel, memory: ClientMemory) -> None:
        super().__init__(server, model.config, model.version, memory)
        self.model, self.is_used = model, self.clients.is_used
        self.first_ran: dict[bytes, AsSent] = {}
        """By request. A response cache repeats the first answer, whatever that was merged with."""

    def admit(self, shape: object, size: int) -> Statistics:
        before = self.observe()
        if self.clients.fill_the_queue:
            raise Crowded(f"clients fill the `max_queue_size` of its member {self.model.name}; raise that")
        if why := self.clients.why_unsafe(shape, size):
            raise Unsafe(f"{why} at its member {self.model.name}")
        return before

    def await_calls(self, before: Statistics, calls: int, seconds: float) -> Window:
        return self.await_count(
            before, lambda each: each.requests >= calls and (each.executions or each.cache_hits), lambda _: seconds
        )

    def account(self, window: Window, calls: int, shape: object, size: int, seconds: float) -> AsSent:
        """For `calls` requests of ours. A step may change the number of rows, so requests are the surer count."""
        clients, executions, now = self.clients, window.executions, time.monotonic()
        is_alone, is_joinable = window.requests <= calls, self.policy.merges and size < self.model.config.max_batch_size
        ran_at = {ran for ran in executions if ran >= size}
        if is_alone:
            clients.count_own(window.after.rows - window.before.rows, seconds=window.request_seconds)
            clients.observe(window.after, now, full=executions)
        else:
            clients.count_own(size * calls, seconds=min(seconds, window.request_seconds))
            clients.observe(window.after, now, size * is_joinable, Counter([] if is_joinable else [size]))
        clients.note_failures(size, now)
        if ran_at:
            clients.note_pace(shape, size, window.seconds_per_row(min(ran_at)))
        if is_alone or not (is_joinable and window.has_merges) or ran_at == {size}:
            return AsSent.SURE
        return AsSent.POSSIBLY if size in ran_at else AsSent.MERGED


class PipelineRunner:
    """It sends no guards, which the first step would pull apart, and no priority, since each member has its own."""

    def __init__(
        self, server: TritonServer, model: ServedModel, memories: Mapping[tuple[str, str], ClientMemory]
    ) -> None:
        self._server, self.model, self._memories = server, model, memories
        self._stages: dict[tuple[str, str], _Stage] = {}
        self._lock = threading.Lock()
        self._whole = Stage(server, model.config, model.version, ClientMemory())
        policies = [policy for member in model.members if (policy := queue_policy(member.config)).merges]
        self.holds_requests = any(policy.delay for policy in policies)
        self.most_together = min(map(most_together, policies), default=0)
        self.cached: set[str] = set()
        """The models whose response cache answered during a probe."""
        self.may_be_stale = False
        """A cache may have answered with what it held before this check."""
        self.has_run = False
        """A probe got past the pipeline's own cache."""
        self.uncompared: dict[str, str] = {}
        """What the answers say nothing about, and why."""

    def infer(self, inputs: Tensors) -> Reply:
        return self.infer_on(self.model, inputs)

    infer_apart = infer

    def infer_on(self, model: ServedModel, inputs: Tensors) -> Reply:
        """A reference may share members with the pipeline, and must not pass for a client there."""
        # Batches are compared with single rows, so a client's longer one must not have padded its answer.
        must_run_alone = _rows(model, inputs) == 1 and any(VARIABLE in each.dims for each in model.config.output)
        for earlier in range(_TRIES_TO_RUN_ALONE):
            started, reply = time.monotonic(), self._send(model, [inputs])
            if reply.as_sent is AsSent.SURE or not must_run_alone:
                return replace(reply, outputs=reply.parts[0], parts=(), extra_rows=earlier)
            time.sleep(random.uniform(0, 2) * (time.monotonic() - started))  # Uneven, to fall out of step with clients.
        raise Unsafe(f"the members of {model.name} merged every single row of ours with clients' requests")

    def infer_together(self, requests: Sequence[Tensors], least_ahead: int) -> Reply:
        if any(stage.clients.largest_batch for stage in self._stages.values()):
            raise Unsafe("clients would not bear several requests at once")
        return self._send(self.model, requests)

    def has_clients_to_join(self, look_closely: bool) -> bool:
        """As for an engine."""
        with suppress(InferenceError), as_inference_errors():
            stages = [stage for stage in self._calls(self.model) if stage.is_used]
            if any(look_closely or each.policy.delay or each.policy.timeout or each.policy.size for each in stages):
                time.sleep(WATCH_SECONDS + min(max(stage.policy.delay for stage in stages), 1))
                for stage in stages:
                    stage.observe()
            return _largest_batch(stages) > 0
        return False

    def was_reloaded(self) -> bool:
        """Triton reloads an ensemble with each of its members, whose counters may show what its own do not."""
        members = filter(None, (self._stages.get(member.key) for member in self.model.members))
        return self._whole.was_reloaded() or any(stage.was_reset for stage in members)

    def _calls(self, model: ServedModel) -> Counter[_Stage]:
        """How often one request passes each stage, from the outside in."""
        calls: Counter[_Stage] = Counter()
        for part in (model, *model.members):
            if part.config.HasField("dynamic_batching") or part.config.response_cache.enable:
                if part.key not in self._stages:
                    self._stages[part.key] = _Stage(self._server, part, self._memories.get(part.key) or ClientMemory())
                calls[self._stages[part.key]] += 1
        return calls

    def _send(self, model: ServedModel, requests: Sequence[Tensors]) -> Reply:
        with self._lock, as_inference_errors():
            self.was_reloaded()  # Later, clients may have made up for a reset.
            calls = {stage: count * len(requests) for stage, count in self._calls(model).items()}
            if any(stage.model.config.response_cache.enable for stage in calls):
                requests = list(map(salted, requests))
            size = sum(_rows(model, inputs) for inputs in requests)
            shape = tuple(values.shape[1:] for values in requests[0].values())
            before, started = {stage: stage.admit(shape, size) for stage in calls}, time.monotonic()
            with ExitStack() as stack:
                for stage, count in calls.items():
                    stack.enter_context(stage.counting_failures(size * count, count))
                parts = self._ask(model, requests)
            seconds, windows = time.monotonic() - started, self._await_counts(before, calls)
            ran = {each: each.account(window, calls[each], shape, size, seconds) for each, window in windows.items()}
            as_sent = self._mind_caches(list(map(digest, requests)), windows, ran)
            if model is self.model:
                self.has_run |= all(window.executions for stage, window in windows.items() if stage.model is model)
        if requests[1:]:
            as_sent = AsSent.MERGED if any(window.has_merges for window in windows.values()) else AsSent.POSSIBLY
        return Reply({}, as_sent, clients=_largest_batch(calls), parts=parts)

    def _ask(self, model: ServedModel, requests: Sequence[Tensors]) -> list[Tensors]:
        encoded, steps = [encode(*model.key, each) for each in requests], [member.key for member in model.members]
        parts = list(map(decode, self._server.infer_together(encoded, steps)))
        for name in (spec.name for spec in signature_of(model.config).outputs if spec.dtype == object):
            unseen = (left_out(outputs[name]) for outputs in parts if name in outputs)
            self.uncompared |= {f"{what} in output {name}": "rounding would change the text" for what in unseen if what}
        return parts

    def _await_counts(self, before: Mapping[_Stage, Statistics], calls: Mapping[_Stage, int]) -> dict[_Stage, Window]:
        deadline, windows = time.monotonic() + LONGEST_LAG_SECONDS, {}
        if _largest_batch(calls):  # Until ours is counted, a client's request could pass for it.
            time.sleep(USUAL_LAG_SECONDS)
        for stage, count in calls.items():
            windows[stage] = stage.await_calls(before[stage], count, deadline - time.monotonic())
            if stage.model.members and windows[stage].cache_hits:  # Its members may get no request at all.
                deadline = min(deadline, time.monotonic() + USUAL_LAG_SECONDS)
        return windows

    def _mind_caches(
        self, digests: Sequence[bytes], windows: Mapping[_Stage, Window], ran: Mapping[_Stage, AsSent]
    ) -> AsSent:
        """The least sure of the stages, where each that a cache answered counts as it first ran."""
        overall = _least([AsSent.SURE, *ran.values()])
        for stage in (stage for stage in windows if stage.model.config.response_cache.enable):
            now = AsSent.MERGED if digests[1:] else overall if stage.model.members else ran[stage]
            if windows[stage].cache_hits:
                self.cached.add(stage.model.name)
                self.may_be_stale |= not stage.first_ran.keys() >= set(digests)
                overall = _least([overall, stage.first_ran.get(digests[0], now)])
            stage.first_ran = dict.fromkeys(digests, now) | stage.first_ran
        return overall


def _rows(model: ServedModel, inputs: Tensors) -> int:
    """Under a limit of 0, a variable first axis is taken for the batch."""
    config = model.config
    first = next(tensor for tensor in config.input if tensor.name in inputs)
    return len(inputs[first.name]) if config.max_batch_size or first.dims[:1] == [VARIABLE] else 1


def _largest_batch(stages: Iterable[_Stage]) -> int:
    return max((stage.clients.largest_batch for stage in stages if stage.policy.merges), default=0)


def _least(answers: Iterable[AsSent]) -> AsSent:
    return min(answers, key=lambda each: each.value)
