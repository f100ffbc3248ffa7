"""The one thread that acts: look at Triton, start the next check, take in its results, publish a snapshot."""

import logging
import random
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from validator.core.advice import software_versions
from validator.core.errors import NoListener, TritonError, TritonTimeout, TritonUnreachable
from validator.core.results import ModelResult, Verdict
from validator.core.settings import Settings
from validator.repository.files import shadows_of
from validator.serve.controller import QuarantineController
from validator.serve.errors import ErrorLog
from validator.serve.exposure import Exposure
from validator.serve.loads import LoadTracker
from validator.serve.model_check import Interrupted, ModelCheck, Reloaded
from validator.serve.running import RunningChecks
from validator.serve.schedule import CheckQueue, Job
from validator.serve.snapshot import Snapshot
from validator.serve.stopping import Stop
from validator.serve.verdicts import VerdictTable
from validator.state.history.files import HistoryFiles
from validator.state.history.recorder import Recorder
from validator.state.record import Mitigation, Quarantine
from validator.triton.buckets import BucketTriton
from validator.triton.loading import Loader
from validator.triton.served import warn_of_unknown_models
from validator.triton.server import IndexEntry, TritonServer
from validator.triton.statistics import Statistics

log = logging.getLogger(__name__)

_LOOK_SECONDS = 1.0
_IDLE_SECONDS = 0.1
_RECONNECT_SECONDS = 0.5
_STOP_SECONDS = 0.3
"""For the checks to end at their next probe, and again once their calls are cancelled."""


class Worker:
    def __init__(self, settings: Settings, server: TritonServer, stop: Stop) -> None:
        self._settings, self._server, self._stop = settings, server, stop
        self._loads = LoadTracker(server, settings)
        self._recorder = Recorder(server, HistoryFiles(settings, is_sidecar=True))
        self.controller = QuarantineController(settings, server, self._loads, self._recorder)
        self._quarantines = self.controller.table
        self._verdicts = VerdictTable(self._loads, self._quarantines)
        self._errors = ErrorLog()
        self._exposure = Exposure(self._recorder, self._quarantines, self._errors)
        self._loader = Loader(server, settings) if settings.load else None
        self._queue = CheckQueue(settings.interval, settings.compute_budget, time.monotonic(), random.Random())
        self._checks, self._lock = RunningChecks(server.sent, stop), threading.RLock()
        self._index: Sequence[IndexEntry] = ()
        self._versions: Mapping[str, str] = {}
        self._triton_error: str | None = Snapshot().triton_error
        self._next_look = 0.0
        self._next_load = 0.0
        self._outages = 0
        self._gave_way = False
        self._said_stretched = False
        self._beat_at = time.monotonic()
        self.snapshot = Snapshot(interval=settings.interval)
        self.has_been_ready = False

    def is_alive(self) -> bool:
        """Every wait has a deadline, so only a silence longer than several of them means that the worker is stuck."""
        longest_wait = self._settings.load_timeout + self._settings.reference_timeout + self._settings.timeout
        return max(time.monotonic() - self._beat_at, self._checks.longest_silence) < 4 * longest_wait

    def run(self) -> None:
        """Ends only by `Stopped`."""
        try:
            with self._exposure.recording():
                try:
                    self._loop()
                finally:
                    self._checks.join(_STOP_SECONDS)
        finally:
            self._stop.cancel_calls()
            self._checks.join(_STOP_SECONDS)

    def _loop(self) -> None:
        while True:
            with self._lock:
                try:
                    with self._errors.shield("follow Triton"):
                        self._work()
                except TritonUnreachable as error:
                    self._stop.sleep()
                    self._lose_triton(error)
            self._beat_at = time.monotonic()
            self._checks.wait(min(_IDLE_SECONDS, self._settings.interval))
            self._stop.sleep(_RECONNECT_SECONDS if self._triton_error else 0)

    def _work(self) -> None:
        if ended := self._checks.take_ended():
            self._conclude(*ended)
        has_room = self._checks.has_room
        # Looks during a check load nothing, so loading keeps its own time.
        if has_room and time.monotonic() >= self._next_load:
            self._next_load = time.monotonic() + _LOOK_SECONDS
            self._look(may_load=True)
        elif time.monotonic() >= self._next_look:
            self._look()
        job = None if self._triton_error else self._queue.next_job(time.monotonic(), self._checks.names)
        if job and has_room:
            self._start(job)
        # Only once in a row, or a server that changes all the time would never get a repeat check.
        elif job and not job.routine and not self._gave_way:
            self._checks.interrupt_repeats()

    def _look(self, may_load: bool = False) -> None:
        self._next_look = time.monotonic() + _LOOK_SECONDS
        try:
            asked_at, statistics = time.monotonic(), self._read_triton()
            if self._triton_error:
                self._versions = software_versions(self._server.version())
                log.info("Triton %s answers at %s", self._versions["triton"], self._server.address)
                warn_of_unknown_models(self._settings, self._index)
        except TritonError as error:
            self._stop.sleep()
            self._lose_triton(error)
            return
        # Before a quarantine is mended, since that reload resets the statistics.
        self._exposure.look(self._index, self._loads.engines, statistics, asked_at)
        if again := self._tend_quarantines():
            self._read_triton()  # The index is of the time before those changes.
        if may_load and self._loader:
            self._load(self._loader)
        changed = self._loads.look(self._index, self._quarantines.holds_back)
        if changed:
            self._exposure.look(self._index, self._loads.engines)
        for name in changed.intersection(self._quarantines.engines.models, self._loads.engines):
            self._loads.identify(name)
        self._verdicts.forget_removed(self._index)
        self._triton_error, now = None, time.monotonic()
        engines = self._loads.engines
        # A faulty member is capped before a pipeline sends batches through it.
        pipelines = set(filter(self._loads.is_pipeline, engines))
        # A known fault may count as contained only after its check, which must not wait for a whole restart's.
        faulty = self._quarantines.engines.with_findings
        self._queue.follow({name: self._loads.serials(name) for name in engines}, now, faulty, pipelines)
        again |= {name for name in engines if changed and changed.intersection(shadows_of(self._settings, name))}
        for name in again:
            self._queue.hurry(name, now)
        self._publish()

    def _read_triton(self) -> list[Statistics]:
        self._index, statistics = self._server.look()
        self._loads.count(statistics)
        return statistics

    def _tend_quarantines(self) -> set[str]:
        with self._errors.shield("keep the quarantines in effect"):
            return self.controller.sync_changed(self._index, self._publish)
        return set()

    def _load(self, loader: Loader) -> None:
        """One engine at a time, each checked before the next, so that none serves unchecked while others load."""
        at_most = 0 if self._queue.has_fresh_changes() else 1
        with self._errors.shield("load models"):
            self._verdicts.failed_loads = loader.load_new(self._index, self._quarantines.holds_back, at_most)
        self._read_triton()

    def _start(self, job: Job) -> None:
        # A check that waits for its model may hold a reference, and `reference_gpu_memory` is for all of them together.
        settings = self._settings.model_copy(update=None if self._checks.is_idle else {"reference_provider": "cpu"})
        parts = settings, self._server, self.controller, self._loads, self._errors, self._verdicts
        self._exposure.before_check(job.name)
        self._checks.start(ModelCheck(*parts, job, self._pause, self._lock))

    def _conclude(self, check: ModelCheck, results: Callable[[], list[ModelResult]]) -> None:
        job, decided, before = check.job, None, self._quarantines.record(check.job.name)
        try:
            decided = check.conclude(results(), self._versions, partial(self._take_in, job.name))
        except Reloaded:
            self._queue.postpone(job.name, time.monotonic())
        except Interrupted:
            self._gave_way = True
        except Exception:
            check.count_error()
            self._queue.postpone(job.name, time.monotonic())
            raise
        finally:
            self._queue.charge(job, check.cost, time.monotonic())
        if decided is not None:
            self._gave_way &= not job.routine
            self._queue.finish(job, check.cost, decided, time.monotonic())
            self._mention_budget()
        self._loads.recount(job.name)
        if self._quarantines.stored.get(job.name) != before or not check.is_current:
            self._look()  # We, or a command, may just have changed what is served.
        else:
            self._publish()

    def _take_in(self, name: str) -> None:
        """The verdicts of a check, before anything is done about them. Only bad news cannot wait for that."""
        views = list(self._verdicts.served(name))
        self._exposure.after_check(name, views)
        if any(view.result.verdict is not Verdict.HEALTHY for view in views):
            self._publish()

    def _pause(self, seconds: float) -> None:
        self._exposure.after_probe()
        self._checks.pause(seconds)

    def _lose_triton(self, error: TritonError) -> None:
        # Each new cause once. gRPC's own words, in brackets, vary from try to try.
        if str(error).partition("(")[0] != (self._triton_error or "").partition("(")[0]:
            log.warning("%s. Trying again until it answers", error)
        if not isinstance(error, TritonTimeout):
            self._outages += 1
            self._loads.doubt_all()
            self.controller.lose_triton()
        if isinstance(error, NoListener):
            self._recorder.note_no_triton()
        self._triton_error, self._next_look = str(error), 0.0
        self._publish()

    def _mention_budget(self) -> None:
        if self._queue.interval > self._settings.interval + 1 and not self._said_stretched:
            self._said_stretched = True
            log.info(
                "repeat checks will be %.0f s or more apart, not %g, to stay within `compute_budget`",
                self._queue.interval,
                self._settings.interval,
            )

    def _publish(self) -> None:
        listed, quarantines = {entry.name for entry in self._index}, self.snapshot.quarantines

        def concerns_us(name: str) -> bool:
            chosen = name in (self._settings.model or (name,)) and name not in self._settings.exclude
            return chosen and (name in listed or self._quarantines.holds_back(name))

        with self._errors.shield("read the quarantines"):
            quarantines = {name: status for name, status in self._quarantines.statuses().items() if concerns_us(name)}
        views = self._verdicts.views(self._queue.is_retrying, concerns_us)
        served = {engine.key for engines in self._loads.engines.values() for engine in engines}
        stored = self._quarantines.stored
        snapshot = Snapshot(
            views=tuple(map(self._exposure.counted, views)),
            waiting=tuple(sorted(served - {view.key for view in views})),
            quarantines=quarantines,
            undone=frozenset(filter(self._quarantines.is_undone, quarantines)),
            overrides=_overrides(self._quarantines.records),
            outages=self._outages,
            stale_caches={name: each.desired.wanted.stale for name, each in stored.items() if each.is_only_cache},
            takes_load_calls=self.controller.takes_load_calls,
            held_back=frozenset(filter(self._quarantines.holds_back, listed - self._loads.engines.keys())),
            loading=bool(self._loader and self._loader.has_more) or any(entry.loading for entry in self._index),
            triton_error=self._triton_error,
            versions=self._versions,
            interval=self._queue.interval,
        )
        if isinstance(self._server, BucketTriton) and self.snapshot.why_not_ready() and not snapshot.why_not_ready():
            snapshot = replace(snapshot, loading=self._server.is_loading_now())  # Readiness is never taken back.
        self.snapshot = snapshot
        self.has_been_ready = self.has_been_ready or snapshot.why_not_ready() is None


def _overrides(records: Mapping[str, Quarantine]) -> dict[str, Mitigation]:
    """The mitigations that a restart of Triton loses."""
    in_memory = (record for record in records.values() if record.applied.by_override and record.action != "uncache")
    return {record.model: record.mitigation for record in in_memory if record.mitigation}
