"""The one thread that probes and acts: look at Triton, take the next model's turn, publish a snapshot."""

import logging
import random
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from validator.catalog.loading import Loader
from validator.catalog.served import warn_of_unknown_models
from validator.catalog.shadows import shadows_of
from validator.errors import TritonError, TritonUnreachable
from validator.history.recorder import Recorder
from validator.quarantine.archive import HistoryFiles
from validator.quarantine.state.record import Measure, Quarantine
from validator.report.advice import software_versions
from validator.results import Verdict
from validator.service.bucket_triton import BucketTriton
from validator.service.controller import QuarantineController
from validator.service.errors import ErrorLog
from validator.service.exposure import Exposure
from validator.service.loads import LoadTracker
from validator.service.model_check import Interrupted, ModelCheck, Reloaded
from validator.service.schedule import CheckQueue, Turn
from validator.service.snapshot import Snapshot
from validator.service.stopping import Stop
from validator.service.verdicts import VerdictTable
from validator.settings import Settings
from validator.triton.server import IndexEntry, TritonServer

log = logging.getLogger(__name__)

_LOOK_SECONDS = 1.0
_IDLE_SECONDS = 0.1
_RECONNECT_SECONDS = 0.5


class Worker:
    def __init__(self, settings: Settings, server: TritonServer, stop: Stop) -> None:
        self._settings, self._server, self._stop = settings, server, stop
        self._loads = LoadTracker(server, settings)
        self._recorder = Recorder(server, HistoryFiles(settings, is_sidecar=True))
        self.controller = QuarantineController(settings, server, self._loads, self._recorder)
        self._verdicts = VerdictTable(self._loads, self.controller)
        self._errors = ErrorLog()
        self._exposure = Exposure(self._recorder, self.controller, self._errors)
        self._loader = Loader(server, settings) if settings.load else None
        self._queue = CheckQueue(settings.interval, settings.compute_budget, time.monotonic(), random.Random())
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
        return time.monotonic() - self._beat_at < 4 * longest_wait

    def run(self) -> None:
        """Ends only by `Stopped`."""
        with self._exposure.recording():
            self._loop()

    def _loop(self) -> None:
        while True:
            worked = False
            try:
                with self._errors.shield("follow Triton"):
                    worked = self._work()
            except TritonUnreachable as error:
                self._stop.sleep()
                self._lose_triton(error)
            self._beat_at = time.monotonic()
            idle = _RECONNECT_SECONDS if self._triton_error else min(_IDLE_SECONDS, self._settings.interval)
            self._stop.sleep(0 if worked else idle)

    def _work(self) -> bool:
        # Looks during a check load nothing, so loading keeps its own time.
        if time.monotonic() >= min(self._next_look, self._next_load):
            self._next_load = time.monotonic() + _LOOK_SECONDS
            self._look(may_load=True)
        turn = None if self._triton_error else self._queue.next_turn(time.monotonic())
        if turn:
            self._take(turn)
        return turn is not None

    def _look(self, may_load: bool = False) -> None:
        self._next_look = time.monotonic() + _LOOK_SECONDS
        try:
            self._index = self._server.index()
            if self._triton_error:
                self._versions = software_versions(self._server.version())
                log.info("Triton %s answers at %s", self._versions["triton"], self._server.address)
                warn_of_unknown_models(self._settings, self._index)
        except TritonError as error:
            self._stop.sleep()
            self._lose_triton(error)
            return
        # Before a quarantine is mended, since that reload resets the statistics.
        self._exposure.look(self._index, self._loads.engines)
        again = self._tend_quarantines()
        if may_load and self._loader:
            self._load(self._loader)
        changed = self._loads.look(self._index, self.controller.holds_back)
        if changed:
            self._exposure.look(self._index, self._loads.engines)
        self._verdicts.forget_removed(self._index)
        self._triton_error, now = None, time.monotonic()
        engines = self._loads.engines
        # A faulty member is capped before a pipeline sends batches through it.
        pipelines = set(filter(self._loads.is_pipeline, engines))
        self._queue.follow({name: self._loads.serials(name) for name in engines}, now, last=pipelines)
        again |= {name for name in engines if changed and changed.intersection(shadows_of(self._settings, name))}
        for name in again:
            self._queue.hurry(name, now)
        self._publish()

    def _tend_quarantines(self) -> set[str]:
        with self._errors.shield("keep the quarantines in effect"):
            return self.controller.sync_changed(self._index)
        return set()

    def _load(self, loader: Loader) -> None:
        """One engine at a time, each checked before the next, so that none serves unchecked while others load."""
        at_most = 0 if self._queue.has_fresh_changes() else 1
        with self._errors.shield("load models"):
            self._verdicts.failed_loads = loader.load_new(self._index, self.controller.holds_back, at_most)
        self._index = self._server.index()

    def _take(self, turn: Turn) -> None:
        parts = self._settings, self._server, self.controller, self._loads, self._errors
        check = ModelCheck(*parts, self._verdicts.histories, turn, lambda seconds: self._pause(turn, seconds))
        decided = None
        try:
            self._exposure.before_check(turn.name)
            decided = check.run(self._versions, partial(self._take_in, turn.name))
        except Reloaded:
            self._queue.postpone(turn.name, time.monotonic())
        except Interrupted:
            self._gave_way = True
        except Exception:
            check.count_error()
            self._queue.postpone(turn.name, time.monotonic())
            raise
        finally:
            self._queue.charge(turn, check.cost, time.monotonic())
        if decided is not None:
            self._gave_way &= not turn.routine
            self._queue.finish(turn, check.cost, decided, time.monotonic())
            self._mention_budget()
        if self.controller.engines.of(turn.name) or self.snapshot.quarantines.get(turn.name):
            self._look()  # A quarantine may just have changed what is served.
        else:
            self._loads.recount(turn.name)
            self._publish()

    def _take_in(self, name: str) -> None:
        """The verdicts of a check, before anything is done about them. Only bad news cannot wait for that."""
        views = list(self._verdicts.served([name], {}))
        self._exposure.after_check(name, views)
        if any(view.result.verdict is not Verdict.HEALTHY for view in views):
            self._publish()

    def _pause(self, turn: Turn, seconds: float) -> None:
        """Between two probes. Triton is watched during a long check too, and a change cuts a repeat check short."""
        until = time.monotonic() + seconds
        self._exposure.after_probe()
        while True:
            self._beat_at = time.monotonic()
            self._stop.sleep(min(max(0.0, until - time.monotonic()), _LOOK_SECONDS))
            if time.monotonic() >= self._next_look:
                self._look()
                waiting = self._queue.next_turn(time.monotonic())
                # Only once in a row, or a server that changes all the time would never get a repeat check.
                if turn.routine and waiting and not waiting.routine and not self._gave_way:
                    raise Interrupted
            if time.monotonic() >= until:
                return

    def _lose_triton(self, error: TritonError) -> None:
        # Each new cause once. gRPC's own words, in brackets, vary from try to try.
        if str(error).partition("(")[0] != (self._triton_error or "").partition("(")[0]:
            log.warning("%s. Trying again until it answers", error)
        if error.code != "DEADLINE_EXCEEDED":
            self._outages += 1
            self._loads.doubt_all()
            self.controller.lose_triton()
        if "refused" in error.detail.lower():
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
            return chosen and (name in listed or self.controller.holds_back(name))

        with self._errors.shield("read the quarantines"):
            quarantines = {name: status for name, status in self.controller.statuses().items() if concerns_us(name)}
        views = self._verdicts.views(self._queue.is_retrying, concerns_us)
        served = {engine.key for engines in self._loads.engines.values() for engine in engines}
        stored = self.controller.stored
        snapshot = Snapshot(
            views=tuple(map(self._exposure.counted, views)),
            waiting=tuple(sorted(served - {view.key for view in views})),
            quarantines=quarantines,
            overrides=_overrides(self.controller.quarantines),
            outages=self._outages,
            stale_caches={name: each.desired.wanted.stale for name, each in stored.items() if each.is_only_cache},
            takes_load_calls=self.controller.takes_load_calls,
            held_back=frozenset(filter(self.controller.holds_back, listed)),
            loading=bool(self._loader and self._loader.has_more) or any(entry.loading for entry in self._index),
            triton_error=self._triton_error,
            versions=self._versions,
            interval=self._queue.interval,
        )
        if isinstance(self._server, BucketTriton) and self.snapshot.why_not_ready() and not snapshot.why_not_ready():
            snapshot = replace(snapshot, loading=self._server.is_loading_now())  # Readiness is never taken back.
        self.snapshot = snapshot
        self.has_been_ready |= snapshot.why_not_ready() is None


def _overrides(records: Mapping[str, Quarantine]) -> dict[str, Measure]:
    """The measures that a restart of Triton loses."""
    in_memory = (record for record in records.values() if record.applied.by_override and record.action != "uncache")
    return {record.model: record.measure for record in in_memory if record.measure}
