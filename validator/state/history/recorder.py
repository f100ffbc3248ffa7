"""Read Triton's statistics into episodes, often enough that a reload loses next to nothing."""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Protocol

from validator.core.errors import Refused, TritonUnreachable
from validator.core.impact import CapImpact
from validator.core.results import ModelResult, Verdict
from validator.repository.config.demands import demands_of
from validator.repository.config.splitting import engine_behind, piece_size
from validator.repository.config.traits import ensembles_above, queue_policy, uses_tensorrt
from validator.state.history.episode import Episode, Event, bounded, identified
from validator.state.history.usage import Load, Usage, cap_impact
from validator.state.record import Quarantine
from validator.triton.configs import ServedConfigs, unless_refused
from validator.triton.server import TritonServer
from validator.triton.statistics import Sent, Statistics

_READINGS_A_SECOND = 20
_MOST_WATCHED = 2
"""With more exposed models than this, only those that we reload are read that often."""
_RELOAD_SECONDS = 120.0
"""For Triton to poll a change of ours, and load it."""
_CONFIGS_A_LOOK = 3

Probes = dict[str, dict[int, Usage]]
"""What one process has sent to a model, by version and by the `engine_limit` at the time."""


class Archive(Protocol):
    """Where episodes outlive the process. It raises nothing, since no record is worth a check or a quarantine."""

    def read(self, model: str) -> Sequence[Episode]: ...

    def write(self, model: str, episodes: Sequence[Episode], probes: Probes) -> None: ...

    def others_probes(self, model: str) -> Probes | None:
        """None unless another process has written since we did."""

    def awaits_probes(self) -> bool:
        """Whether a command may be at work."""

    def has_news(self) -> bool:
        """Whether a command has written about any model since the last call."""


class _Model:
    """All that the recorder holds for one model."""

    def __init__(self, name: str, stored: Sequence[Episode], exposed: set[str]) -> None:
        """It keeps its name in `exposed` for as long as clients can reach a size that is not known right."""
        self._name, self._exposed = name, exposed
        self.episodes: tuple[Episode, ...] = ()
        self.saved = _gist(stored)
        self.probes: Probes = {}
        self.others_probes: list[Probes] = []
        """They come off after the next reading, which is sure to have counted them."""
        self.settled: list[Statistics] | None = None
        """The last reading, if the same again would tell nothing new."""
        self.settled_at = 0.0
        """When it last came again."""
        self.unsure_since = 0.0
        """Its statistics may hide a reload, until its config is read again."""
        self.reloading_until = 0.0
        self.put(None, *(replace(each, load=each.load.unwatched()) for each in stored))

    @property
    def open(self) -> list[Episode]:
        return [each for each in self.episodes if each.ended_at is None]

    @property
    def served(self) -> list[Episode]:
        return [each for each in self.open if each.is_served]

    def put(self, old: Episode | None, *new: Episode) -> None:
        self.episodes = bounded([*(each for each in self.episodes if each is not old), *new])
        self.settled = None
        # Derived here, since every look asks each model, and the watching thread asks many times a second.
        self.is_suspect = any(each.safe_size is not None for each in self.served)
        self.gist = _gist(self.episodes)
        countable = (each for each in self.open if each.is_faulty and each.exposed_rows is not None)
        self.most_exposed = {each.version: each.most_exposed for each in countable}
        (self._exposed.add if any(each.exposes for each in self.episodes) else self._exposed.discard)(self._name)

    def catch_up(self) -> None:
        """With the readings that were passed over."""
        for each in self.served:
            if each.load.read_at < self.settled_at:
                self.put(each, replace(each, load=replace(each.load, read_at=self.settled_at)))


class Recorder:
    """Any thread may call it."""

    def __init__(self, server: TritonServer, archive: Archive | None = None) -> None:
        self._server, self._archive = server, archive
        self._lock = threading.RLock()
        self._models: dict[str, _Model] = {}
        self._exposed: set[str] = set()
        self._loaded_at: dict[tuple[str, str], float | None] | None = None
        """Of all that was served at the last look, with None for what was already there at the first."""

    def follow(self, models: Iterable[str]) -> None:
        """From the next reading on. Call it before the first probe."""
        for name in set(models) - self._models.keys():
            self._model(name)

    def keep_only(self, models: set[str]) -> None:
        with self._lock:
            for name in self._models.keys() - models:
                self._save(name)
                del self._models[name]
                self._exposed.discard(name)

    def read_all(self, readings: Sequence[Statistics] | None = None, asked_at: float = 0.0) -> None:
        """Also notices what is no longer served, and what has been loaded since the last call.

        A caller that has the statistics of all models hands them in, with the monotonic time before it asked for them.
        """
        with self._lock, unless_refused():
            if readings is None:
                asked_at, readings = time.monotonic(), self._server.statistics()
            self._loaded_at = {(each.name, each.version): self._when_loaded(each) for each in readings}
            by_model: dict[str, list[Statistics]] = {}
            for each in readings:
                by_model.setdefault(each.name, []).append(each)
            now, probed = time.time(), set(self._server.sent.addressees())
            for name, model in self._models.items():
                if model.settled == by_model.get(name, []) and name not in probed:
                    model.settled_at = now
                else:
                    self._take(name, by_model.get(name, []), asked_at)
            unsure = (name for name, model in self._models.items() if model.is_suspect and model.unsure_since)
            for name in sorted(unsure, key=lambda name: self._models[name].unsure_since)[:_CONFIGS_A_LOOK]:
                self._models[name].unsure_since = now  # Even if this reading fails, the next turn is another's.
                self.read(name)

    def note_no_triton(self) -> None:
        """Nothing listens, so whatever is served next has only just been loaded."""
        self._loaded_at = {}

    def read(self, model: str, reread_config: bool = True) -> None:
        """One that never ran has no counters to reset, so it takes `reread_config` to notice its reload."""
        with self._lock, unless_refused():
            # The config first: if it is a new one, so are the statistics.
            served, loads = self._model(model).served, {}
            for each in served if reread_config else ():
                with unless_refused():  # Another version may have taken its place.
                    loads[each.version] = self._new_load(model, each.version)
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
        self._model(model).reloading_until = time.monotonic() + _RELOAD_SECONDS

    def identify(self, model: str, hashes: Mapping[str, str | None]) -> None:
        """By version, of the engines that are served now."""
        with self._lock:
            for each in (own := self._model(model)).open:
                if each.version in hashes and not each.has_stand_in:
                    own.put(each, *identified(each, hashes[each.version], False, time.time()))

    def disown(self, model: str) -> None:
        """The hashes that it was given are of files that Triton does not serve."""
        with self._lock:
            for each in (own := self._model(model)).open:
                own.put(each, replace(each, engine_sha256=None, result=each.result and each.result.without_files()))

    def judge(self, result: ModelResult, is_tensorrt: bool, may_clear: bool = True, since: float | None = None) -> None:
        """`may_clear` says that `result` takes all findings into account. `since` is that of its finding."""
        with self._lock:
            now, is_right = time.time(), may_clear and result.verdict is Verdict.HEALTHY
            for before in (own := self._model(result.name)).open:
                if before.version == result.version and (is_tensorrt or not before.has_stand_in):
                    episode = replace(before, is_tensorrt=before.is_tensorrt or is_tensorrt)
                    *ended, episode = identified(episode, result.engine_sha256, is_right, now)
                    if since and all(since < each.first_seen_at for each in own.episodes):
                        episode = replace(episode, detected_at=since)  # The record is younger than the finding.
                    own.put(before, *ended, episode.judged(replace(result, evidence=None, measurements=()), now))

    def distrust(self, record: Quarantine) -> None:
        """For a quarantine by hand, where no verdict says which sizes are safe."""
        with self._lock:
            own, desired = self._model(record.model), record.desired
            if desired.wanted.action == "rollback":  # They may be out of service already.
                barred = {version: record.barred[version] for version in record.barred.keys() & desired.versions}
                episodes = [
                    each
                    for each in own.open
                    if each.version in barred and each.engine_sha256 in (None, barred[each.version])
                ]
            else:
                episodes = [] if own.is_suspect else own.served
            for each in episodes:
                if each.safe_size is None:
                    own.put(each, replace(each, kept_size=desired.wanted.limit))
            self.note_quarantine(record.model)

    def note_quarantine(self, model: str) -> None:
        with self._lock:
            for each in (own := self._model(model)).open:
                if each.safe_size is not None and not each.quarantined_at:
                    own.put(each, replace(each, quarantined_at=time.time()))

    def save(self, model: str) -> None:
        """Also hands over our probes, for a sidecar that has taken them for clients'."""
        with self._lock:
            self._save(model, always=True)

    def save_probed(self) -> None:
        """Or whoever comes next would take those probes for clients'."""
        with self._lock:
            self.read_probed()
            for name in [name for name, model in self._models.items() if model.probes]:
                self.save(name)

    def save_changes(self) -> None:
        """Triton keeps the counts of a sound engine until it reloads it, so mere traffic there writes nothing."""
        with self._lock:
            has_news = self._archive and self._archive.has_news()
            for name, model in self._models.items():
                if has_news or model.gist != model.saved:
                    self._save(name)

    def exposed_rows(self, model: str, version: str) -> int | None:
        """As last saved, so that no restart lowers it. It takes no lock, which a frozen Triton could be holding up."""
        own = self._models.get(model)
        return own.most_exposed.get(version) if own else None

    def impact(self, model: str, cap: int, above: Sequence[str] | None = None) -> CapImpact | None:
        """None if the cap lowers nothing, or Triton does not say. `above` has its ensembles, if they are known."""
        with unless_refused(), suppress(Refused):
            if above is None:
                (configs := ServedConfigs(self._server)).follow(self._server.index())
                above = ensembles_above(model, configs.members)
            for name in (model, *above):
                self.read(name)
            loads = {name: [each.load for each in self._model(name).served] for name in (model, *above)}
            return cap_impact(cap, loads) if any(load.limit > cap for load in loads[model]) else None
        return None

    def _model(self, name: str) -> _Model:
        with self._lock:
            if name not in self._models:
                self._models[name] = _Model(name, self._archive.read(name) if self._archive else (), self._exposed)
            return self._models[name]

    def _watched(self) -> list[str]:
        with self._lock:
            is_few, now = len(self._exposed) <= _MOST_WATCHED, time.monotonic()
            return [name for name in self._exposed if is_few or now < self._models[name].reloading_until]

    def _take(self, name: str, readings: list[Statistics], asked_at: float, loads: Mapping[str, Load] = {}) -> None:
        if (sent := self._server.sent.take(name, asked_at)) is None:
            return
        model, versions = self._models[name], {each.version: each for each in readings}
        model.catch_up()
        for episode in model.served:
            if episode.version not in versions:
                model.put(episode, episode.logged(Event(time.time(), "nothing")))
        newest, is_reloaded = max(versions, key=int, default=""), False
        for version, counters in versions.items():
            own = Counter({each: n for each, n in sent.items() if (each.version or newest) == version})
            with unless_refused():
                is_reloaded |= self._count(counters, own, loads.get(version))
        while model.others_probes:
            probes, model.saved = model.others_probes.pop(), None
            for episode in model.open:
                model.put(episode, episode.less(probes.get(episode.version, {})))
        counted = [each.load.counters for each in model.served if not each.load.owed]
        model.settled = readings if all(each in counted for each in readings) else None
        if is_reloaded:
            self._save(name)

    def _count(self, counters: Statistics, sent: Counter[Sent], served: Load | None) -> bool:
        """Returns whether the model has been reloaded."""
        name, version, now = counters.name, counters.version, time.time()
        model = self._models[name]
        before = next((each for each in model.open if each.version == version), None)
        episode = before or Episode(version, now, self._when_loaded(counters))
        last = episode.load.counters
        is_reset = before is None or counters.is_reset_since(last)
        if is_reset or not episode.is_served or (counters.requests and not last.requests):
            served = self._new_load(name, version)
        if served and (is_reset or served.kind != episode.load.kind):
            episode = episode.reloaded(served)
        elif not episode.is_served:
            episode = episode.served(now)
        if served:
            model.unsure_since = 0.0 if counters.requests else now
        elif counters != last or not counters.requests:  # A little traffic can hide a reset.
            model.unsure_since = model.unsure_since or now
        load = episode.load.after(counters, sent, now)
        if sent or episode.load.owed:
            by_limit = model.probes.setdefault(version, {})
            by_limit[load.engine_limit] = by_limit.get(load.engine_limit, Usage()) + episode.load.probes_until(load)
        model.put(before, replace(episode, load=load))
        return before is not None and before.load.seen_at != load.seen_at

    def _when_loaded(self, model: Statistics) -> float | None:
        return None if self._loaded_at is None else self._loaded_at.get((model.name, model.version), time.time())

    def _new_load(self, name: str, version: str) -> Load:
        config = self._server.config(name, version)
        load = Load(config.max_batch_size, uses_tensorrt(config), queue_policy(config).merges, time.time())
        if engine_behind(config):
            return replace(load, is_splitter=True, piece_size=piece_size(config))
        return replace(load, demands=demands_of(config)) if load.is_tensorrt else load

    def _save(self, name: str, always: bool = False) -> None:
        if self._archive is None or (model := self._models.get(name)) is None:
            return
        # The counter never falls, so it must not rise by the probes that a command has yet to hand over.
        is_final = not (any(each.is_faulty for each in model.episodes) and self._archive.awaits_probes())
        if (others := self._archive.others_probes(name)) is not None:
            model.others_probes.append(others)
            model.settled = None
            self.read(name, reread_config=False)
        if always or model.gist != model.saved:
            model.catch_up()
            for each in model.episodes:
                if is_final and (each.exposed_rows or 0) > each.most_exposed:
                    model.put(each, replace(each, most_exposed=each.exposed_rows or 0))
            self._archive.write(name, model.episodes, model.probes if always else {})
            model.saved, model.probes = model.gist if is_final else None, {} if always else model.probes


def _gist(episodes: Sequence[Episode]) -> object:
    """What is worth a write."""
    return {
        (
            each.version,
            each.log[-1:],
            each.quarantined_at,
            each.safe_size,
            each.exposes and each.load.usage.rows_above(0),
            # No check runs under a fallback, so its pace is saved whenever it has doubled.
            each.has_fallback and int((each.load.usage.rows_per_second() or (0, 0))[1]).bit_length(),
        )
        for each in episodes
        if each.identified_load or each.safe_size is not None
    }
