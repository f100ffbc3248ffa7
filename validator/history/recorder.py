"""Read Triton's statistics into episodes, often enough that a reload loses next to nothing."""

import itertools
import logging
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Protocol

from validator.errors import Refused, TritonError, TritonUnreachable
from validator.history.episode import Episode, bounded, identified
from validator.history.impact import cap_impact
from validator.history.usage import Load, Usage
from validator.modelconfig.ensembles import ensembles_above
from validator.modelconfig.queueing import queue_policy
from validator.modelconfig.splitting import engine_behind, piece_size
from validator.modelconfig.traits import uses_tensorrt
from validator.results import ModelResult, Verdict
from validator.results.impact import CapImpact
from validator.triton.configs import ServedConfigs
from validator.triton.sent import Sent
from validator.triton.server import Statistics, TritonServer

log = logging.getLogger(__name__)

_READINGS_A_SECOND = 20
_MOST_WATCHED = 2
"""With more exposed models than this, only those that we reload are read that often."""
_RELOAD_SECONDS = 120.0
"""For Triton to poll a change of ours, and load it."""
_CONFIGS_A_LOOK = 3

Probes = Mapping[str, Mapping[int, Usage]]
"""What one process has sent to a model, by version and by the `engine_limit` at the time."""


class Archive(Protocol):
    """Where episodes outlive the process. It raises nothing, since no record is worth a check or a quarantine."""

    def read(self, model: str) -> Sequence[Episode]: ...

    def write(self, model: str, episodes: Sequence[Episode], probes: Probes) -> None: ...

    def others_probes(self, model: str) -> Probes | None:
        """None unless another process has written since we did."""

    def has_news(self) -> bool:
        """Whether a command has written about any model since the last call."""


class Recorder:
    def __init__(self, server: TritonServer, archive: Archive | None = None) -> None:
        self._server, self._archive = server, archive
        self._lock = threading.RLock()
        self._episodes: dict[str, tuple[Episode, ...]] = {}
        self._saved: dict[str, object] = {}
        self._unsaved: set[str] = set()
        self._suspects: set[str] = set()
        """The models with a fault or a quarantine."""
        self._unconfirmed: dict[str, None] = {}
        """The suspects whose statistics may hide a reload, the longest waiting first."""
        self._reloading_until: dict[str, float] = {}
        self._settled: dict[str, tuple[list[Statistics], float]] = {}
        """Of each other model, the reading whose repetition tells nothing new, and when it last came."""
        self._probes: dict[str, dict[str, dict[int, Usage]]] = {}
        self._loaded_at: dict[tuple[str, str], float | None] | None = None
        """Of all that was served at the last look, with None for what was already there at the first."""

    def follow(self, models: Iterable[str]) -> None:
        """From the next reading on. Call it before the first probe."""
        with self._lock:
            for name in set(models) - self._episodes.keys():
                stored = self._archive.read(name) if self._archive else ()
                self._episodes[name] = ()
                self._put(name, None, *(replace(each, load=each.load.unwatched()) for each in stored))
                self._saved[name] = _gist(self._episodes[name])

    def keep_only(self, models: set[str]) -> None:
        with self._lock:
            for name in self._episodes.keys() - models:
                self._save(name)
                del self._episodes[name], self._saved[name]
                for notes in (self._probes, self._unconfirmed, self._reloading_until, self._settled):
                    notes.pop(name, None)
                self._suspects.discard(name)

    def read_all(self, readings: Sequence[Statistics] | None = None, asked_at: float = 0.0) -> None:
        """Also notices what is no longer served, and what has been loaded since the last call.

        A caller that has the statistics of all models hands them in, with the monotonic time before it asked for them.
        """
        with self._lock, _unless_refused():
            if readings is None:
                asked_at, readings = time.monotonic(), self._server.statistics()
            self._loaded_at = {(each.name, each.version): self._when_loaded(each) for each in readings}
            by_model: dict[str, list[Statistics]] = {}
            for each in readings:
                by_model.setdefault(each.name, []).append(each)
            now, busy = time.time(), {*self._suspects, *self._server.sent.addressees()}
            for name in self._episodes:
                own, settled = by_model.get(name, []), self._settled.get(name)
                if settled and settled[0] == own and name not in busy:
                    self._settled[name] = own, now
                else:
                    self._take(name, own, asked_at)
            for name in list(self._unconfirmed)[:_CONFIGS_A_LOOK]:
                del self._unconfirmed[name]
                self.read(name)

    def note_no_triton(self) -> None:
        """Nothing listens, so whatever is served next has only just been loaded."""
        self._loaded_at = {}

    def read(self, model: str, reread_config: bool = True) -> None:
        """One that never ran has no counters to reset, so it takes `reread_config` to notice its reload."""
        self.follow([model])
        with self._lock, _unless_refused():
            # The config first: if it is a new one, so are the statistics.
            loads = {
                each.version: self._new_load(model, each.version)
                for each in self._open(model)
                if reread_config and each.is_served
            }
            asked_at = time.monotonic()
            if readings := self._server.statistics(model):
                self._take(model, readings, asked_at, loads)

    def read_probed(self) -> None:
        """After each probe, since the fewer batches it may have run in, the surer its place among them."""
        for name in self._server.sent.addressees():
            self.read(name, reread_config=False)

    @contextmanager
    def watching(self, changing: str = "") -> Iterator[None]:
        """The old model serves for as long as its successor loads, and meanwhile our own thread waits for the load.

        The model that is `changing` is read even if contained, since one load may expose it and the next hide that.
        """
        done = threading.Event()

        def watch() -> None:
            for turn in itertools.count(1):
                if done.wait(1 / _READINGS_A_SECOND):
                    return
                for name in {*self._watched(), changing} - {""}:
                    with self._lock, suppress(TritonUnreachable):
                        self.read(name, reread_config=False)
                        if turn % _READINGS_A_SECOND == 0 and not done.is_set():
                            self._save(name)

        threading.Thread(target=watch, name="statistics", daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def expect_reload(self, model: str) -> None:
        """Call it before a change. While the model is exposed, it is then watched however many others are."""
        self._reloading_until[model] = time.monotonic() + _RELOAD_SECONDS

    def identify(self, model: str, hashes: Mapping[str, str | None]) -> None:
        """By version, of the engines that are served now."""
        with self._lock:
            for episode in self._open(model):
                if episode.version in hashes and not episode.has_stand_in:
                    self._put(model, episode, *identified(episode, hashes[episode.version], False, time.time()))

    def disown(self, model: str) -> None:
        """The hashes that it was given are of files that Triton does not serve."""
        with self._lock:
            for episode in self._open(model):
                result = episode.result and episode.result.without_files()
                self._put(model, episode, replace(episode, engine_sha256=None, result=result))

    def judge(self, result: ModelResult, is_tensorrt: bool, may_clear: bool = True, since: float | None = None) -> None:
        """`may_clear` says that `result` takes all findings into account. `since` is that of its finding."""
        with self._lock:
            now, is_right = time.time(), may_clear and result.verdict is Verdict.HEALTHY
            for before in self._open(result.name):
                if before.version == result.version and (is_tensorrt or not before.has_stand_in):
                    episode = replace(before, is_tensorrt=before.is_tensorrt or is_tensorrt)
                    *ended, episode = identified(episode, result.engine_sha256, is_right, now)
                    if since and all(since < each.first_seen_at for each in self._episodes[result.name]):
                        episode = replace(episode, detected_at=since)  # The record is younger than the finding.
                    lean = replace(result, evidence=None, measurements=())
                    self._put(result.name, before, *ended, episode.judged(lean, now).timed(now))

    def distrust(self, model: str, above: int) -> None:
        """For a quarantine by hand, where no verdict says which sizes are safe."""
        with self._lock:
            episodes = [each for each in self._open(model) if each.is_served]
            for episode in episodes if all(each.safe_size is None for each in episodes) else ():
                self._put(model, episode, replace(episode, safe_size=above).timed(time.time()))
            self.note_quarantine(model)

    def note_quarantine(self, model: str) -> None:
        with self._lock:
            for episode in self._open(model):
                if episode.safe_size is not None and not episode.was_quarantined:
                    self._put(model, episode, replace(episode, was_quarantined=True))

    def save(self, model: str) -> None:
        """Also hands over our probes, for a sidecar that has taken them for clients'."""
        with self._lock:
            self._save(model, always=True)

    def save_probed(self) -> None:
        """Or whoever comes next would take those probes for clients'."""
        with self._lock:
            self.read_probed()
            for name in list(self._probes):
                self.save(name)

    def save_changes(self) -> None:
        """Triton keeps the counts of a sound engine until it reloads it, so mere traffic there writes nothing."""
        with self._lock:
            names = list(self._episodes if self._archive and self._archive.has_news() else self._unsaved)
            for name in names:
                self._save(name)

    def exposed_rows(self, model: str, version: str) -> int | None:
        """As last saved, so that no restart lowers it. It takes no lock, which a frozen Triton could be holding up."""
        episode = next((each for each in self._open(model) if each.version == version), None)
        return episode.most_exposed if episode and episode.is_faulty and episode.exposed_rows is not None else None

    def impact(self, model: str, cap: int, above: Sequence[str] | None = None) -> CapImpact | None:
        """None if the cap lowers nothing, or Triton does not say. `above` has its ensembles, if they are known."""
        with _unless_refused(), suppress(Refused):
            if above is None:
                (configs := ServedConfigs(self._server)).follow(self._server.index())
                above = ensembles_above(model, configs.members)
            for name in (model, *above):
                self.read(name)
            loads = {name: [each.load for each in self._open(name) if each.is_served] for name in (model, *above)}
            return cap_impact(cap, loads) if any(load.limit > cap for load in loads[model]) else None
        return None

    def _take(self, name: str, readings: list[Statistics], asked_at: float, loads: Mapping[str, Load] = {}) -> None:
        if (sent := self._server.sent.take(name, asked_at)) is None:
            return
        self._catch_up(name)
        versions = {each.version: each for each in readings}
        for episode in self._open(name):
            if episode.is_served and episode.version not in versions:
                self._put(name, episode, replace(episode, is_served=False).timed(time.time()))
        newest, is_reloaded = max(versions, key=int, default=""), False
        for version, counters in versions.items():
            own = Counter({each: n for each, n in sent.items() if (each.version or newest) == version})
            with _unless_refused():
                is_reloaded |= self._count(counters, own, loads.get(version))
        counted = [each.load for each in self._open(name) if each.is_served]
        if len(counted) == len(readings) and all(load.counters in readings and not load.owed for load in counted):
            self._settled[name] = readings, time.time()
        if is_reloaded:
            self._save(name)

    def _count(self, counters: Statistics, sent: Counter[Sent], served: Load | None) -> bool:
        """Returns whether the model has been reloaded."""
        name, version, now = counters.name, counters.version, time.time()
        before = episode = next((each for each in self._open(name) if each.version == version), None)
        if episode is None:
            load = self._new_load(name, version)
            episode = Episode(version, load, now, self._when_loaded(counters), load.is_tensorrt)
        elif counters.is_reset_since(episode.load.counters):
            episode = episode.reloaded(self._new_load(name, version))
        else:
            if counters.requests and not episode.load.counters.requests:
                served = self._new_load(name, version)
            if served and served.kind != episode.load.kind:
                episode = episode.reloaded(served)
        load = episode.load.after(counters, sent, now)
        if sent or episode.load.owed:
            self._note_probes(name, episode, load)
        if served:
            self._unconfirmed.pop(name, None)
        elif name in self._suspects and (counters != episode.load.counters or not counters.requests):
            self._unconfirmed[name] = None
        self._put(name, before, replace(episode, load=load).served().timed(now))
        return before is not None and before.load.seen_at != load.seen_at

    def _note_probes(self, name: str, episode: Episode, after: Load) -> None:
        """They are what a process that knew nothing of them would have counted besides."""
        unaware, ours = replace(episode.load, owed={}).after(after.counters, Counter(), 0).usage, after.usage
        probes = Usage(Counter(unaware.rows) - Counter(ours.rows), unaware.further_rows - ours.further_rows)
        by_limit = self._probes.setdefault(name, {}).setdefault(episode.version, {})
        by_limit[after.engine_limit] = by_limit.get(after.engine_limit, Usage()) + probes

    def _when_loaded(self, model: Statistics) -> float | None:
        return None if self._loaded_at is None else self._loaded_at.get((model.name, model.version), time.time())

    def _new_load(self, name: str, version: str) -> Load:
        config = self._server.config(name, version)
        load = Load(config.max_batch_size, uses_tensorrt(config), queue_policy(config).merges, time.time())
        return replace(load, is_splitter=True, piece_size=piece_size(config)) if engine_behind(config) else load

    def _watched(self) -> list[str]:
        with self._lock:
            exposed = [name for name in self._suspects if any(each.exposes for each in self._open(name))]
        if len(exposed) <= _MOST_WATCHED:
            return exposed
        return [name for name in exposed if time.monotonic() < self._reloading_until.get(name, 0)]

    def _catch_up(self, model: str) -> None:
        """With the readings that were passed over."""
        if settled := self._settled.pop(model, None):
            for each in filter(lambda each: each.is_served, self._open(model)):
                self._put(model, each, replace(each, load=replace(each.load, read_at=settled[1])))

    def _open(self, model: str) -> list[Episode]:
        return [each for each in self._episodes.get(model, ()) if each.ended_at is None]

    def _put(self, model: str, old: Episode | None, *new: Episode) -> None:
        self._episodes[model] = bounded([*(each for each in self._episodes[model] if each is not old), *new])
        self._unsaved.add(model)
        if any(each.safe_size is not None for each in self._open(model)):
            self._suspects.add(model)
        else:
            self._suspects.discard(model)

    def _save(self, name: str, always: bool = False) -> None:
        if self._archive is None or name not in self._episodes:
            return
        if (others := self._archive.others_probes(name)) is not None:
            self.read(name, reread_config=False)
            for episode in self._open(name):
                corrected = episode
                for limit, probes in others.get(episode.version, {}).items():
                    corrected = corrected.less(limit, probes)
                self._put(name, episode, corrected)
        if always or others is not None or _gist(self._episodes[name]) != self._saved[name]:
            self._catch_up(name)
            episodes = tuple(
                replace(each, most_exposed=max(each.most_exposed, each.exposed_rows or 0))
                for each in self._episodes[name]
            )
            self._archive.write(name, episodes, self._probes.pop(name, {}) if always else {})
            self._episodes[name], self._saved[name] = episodes, _gist(episodes)
        self._unsaved.discard(name)


def _gist(episodes: Sequence[Episode]) -> object:
    """What is worth a write."""
    return sorted(
        (
            each.version,
            each.load.seen_at,
            each.is_served,
            each.was_quarantined,
            str(each.safe_size),
            each.exposes and each.load.usage.rows_above(0),
            # No check runs under a fallback, so its pace is saved whenever it has doubled.
            int((each.load.usage.rows_per_second() or (0, 0))[1]).bit_length() * each.has_fallback,
        )
        for each in episodes
        if each.identified_load or each.safe_size is not None
    )


@contextmanager
def _unless_refused() -> Iterator[None]:
    """A model may go away during any call. The next reading settles that."""
    try:
        yield
    except TritonUnreachable:
        raise
    except TritonError as error:
        log.debug("no statistics: %s", error)
