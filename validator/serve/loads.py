"""Follow what Triton serves, and tell one load of an engine from the next.

Triton announces no reload, but it resets a model's statistics at each, and one call reads those of every model.
"""

import itertools
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from validator.core.files import Stamp, stamp
from validator.core.results import ModelResult
from validator.core.settings import Settings
from validator.repository.baselines import named_baseline, own_baseline
from validator.repository.buckets.files import outage_of, was_uploaded_after
from validator.repository.config import config_path
from validator.repository.config.marks import is_marked, is_ours
from validator.repository.config.splitting import own_name
from validator.repository.config.traits import ensembles_above
from validator.repository.files import (
    changed_after,
    engine_files,
    engine_sha256,
    model_folder,
    outage_for,
    reference_file,
)
from validator.serve.buckets import BucketWatch
from validator.triton.configs import ServedConfigs, unless_refused
from validator.triton.served import ServedModel, discover
from validator.triton.server import IndexEntry, TritonServer
from validator.triton.statistics import Statistics

VersionKey = tuple[str, str]
"""A model's name and version."""

_REVISITS = 10
"""Configs reread at each look. A model that never ran has no counters to reset, so only its config shows a change."""


Stamps = Mapping[Path, Stamp | None]


@dataclass(frozen=True)
class LoadedModel:
    """One load of one version."""

    model: ServedModel
    load: int
    """A serial number: a verdict holds only for the load that it was reached on."""
    stamps: Stamps
    """Of the files that were on disk when the load was seen."""
    sha256: str | None = None
    disowned: bool = False
    """It has been shown not to come from those files."""
    seen_at: float = field(default_factory=time.time)
    source: Stamps | None = None
    """Of its reference when it was deployed, which no reload of ours changes. None while that cannot be seen."""
    saw_load: bool = False
    """Otherwise we have only the disk's word that `stamps` are of its files."""
    has_late_files: bool = False
    """They were newer than its config when first seen, or changed before it had run and a reload could show."""
    first_executions: Mapping[int, int] = field(default_factory=dict)
    """Triton's counts when the load was seen."""
    ensembles: tuple[str, ...] = ()
    """The served ones that hold it, innermost first."""

    @property
    def key(self) -> VersionKey:
        return self.model.name, self.model.version

    def is_on_disk(self, settings: Settings) -> bool:
        """False once the plan is replaced, which in mode `none` Triton ignores until it restarts."""
        return not self.disowned and stamps_of(settings, self.model) == self.stamps

    def has_successor(self, settings: Settings) -> bool:
        """Whether another plan lies on disk in its place."""
        return not self.is_on_disk(settings) and bool(stamps_of(settings, self.model))

    def may_be_replaced(self, settings: Settings) -> bool:
        """Whether its plan may have been, with no load that we could have seen."""
        folder = None if self.saw_load else model_folder(settings.repository, self.model.config.name)
        is_late = bool(folder and changed_after(self.stamps, config_path(folder, settings.model_config_name)))
        return is_late or self.has_late_files

    def has_newer_source(self, settings: Settings) -> bool:
        return self.source is not None and self.source != _source_of(settings, self.model)


def stamps_of(settings: Settings, model: ServedModel) -> Stamps:
    files = engine_files(model_folder(settings.repository, model.config.name), model.config, model.version)
    return {path: stamp(path) for path in files}


def _source_of(settings: Settings, model: ServedModel) -> Stamps | None:
    """The files that are deployed with it. `--baseline` is not, and takes their place."""
    if named_baseline(settings, *model.key):
        return {}
    paths = list(filter(None, (reference_file(settings, *model.key), own_baseline(settings, *model.key))))
    if outage_for(settings.repository, model.name) or outage_of(paths):
        return None
    return {path: stamp(path) for path in paths}


class LoadTracker:
    def __init__(self, server: TritonServer, settings: Settings) -> None:
        self._server, self._settings = server, settings
        self._buckets = BucketWatch(settings)
        self._loads = itertools.count()
        self._index: set[IndexEntry] = set()
        self._reloaded: set[VersionKey] = set()
        self._doubted: set[VersionKey] = set()
        self._revisits: deque[str] = deque()
        self._has_looked = False
        self.engines: dict[str, tuple[LoadedModel, ...]] = {}
        self.settled: dict[str, tuple[ModelResult, ...]] = {}
        self.configs = ServedConfigs(server)
        self._members: dict[str, list[str]] = {}
        self._counted: dict[VersionKey, Statistics] = {}
        self.counters: dict[VersionKey, Statistics] = {}
        """As counted, but that a split model has its engine's."""

    def look(self, whole: Sequence[IndexEntry], leave_out: Callable[[str], bool] = lambda _: False) -> set[str]:
        """After a `count` of all models. Returns the names, of any backend, that were loaded, reloaded or unloaded."""
        index = [entry for entry in whole if not leave_out(entry.name)]
        changed = {own_name(entry.name) for entry in self._index.symmetric_difference(index)}
        changed.update(() if self._has_looked else self._settings.model or self._settings.models)
        changed |= {name for name, _ in self._reloaded | self._doubted}
        if changed:
            ready = {(entry.name, entry.version) for entry in index if entry.ready}
            self._counted = {key: counters for key, counters in self._counted.items() if key in ready}
            self.counters = {key: counters for key, counters in self.counters.items() if key in ready}
        self._buckets.follow(at_once=bool(changed))
        names = changed | self._next_revisits(entry.name for entry in index)
        with unless_refused():  # The verdicts say why.
            self.configs.reread(changed - self.configs.follow(whole))
        self._describe(names, [entry for entry in index if entry.name in names])
        self._follow_ensembles(names)
        self._index, self._reloaded, self._doubted = set(index), set(), set()
        self._has_looked = True
        return changed

    def recount(self, name: str = "") -> None:
        """Of one model, or of all. What has gone is in doubt until the next look."""
        engines = self.engines.get(name, ())
        wanted = {(engine.model.config.name, engine.model.version): engine.key for engine in engines}
        statistics: list[Statistics] = []
        for each in {name, *(behind for behind, _ in wanted)}:
            with unless_refused():
                statistics += self._server.statistics(each)
        self.count(statistics)
        gone = wanted.keys() - {(each.name, each.version) for each in statistics}
        self._doubted.update(wanted[key] for key in gone if key in self._counted)

    def count(self, statistics: Sequence[Statistics]) -> None:
        """They must be later than any before."""
        statistics = [each for each in statistics if each is not self._counted.get((each.name, each.version))]
        for counters in statistics:
            key = counters.name, counters.version
            name, before = own_name(counters.name), self._counted.get(key)
            if before and counters.is_reset_since(before):
                self._reloaded.add((name, counters.version))
            elif before and not before.executions_by_size and name in self.engines:
                # Until now, only its files could have shown a reload.
                self.engines[name] = tuple(map(self._restamped, self.engines[name]))
            self._counted[key] = counters
        for key in ((own_name(counters.name), counters.version) for counters in statistics):
            self._alias(key, engine.model if (engine := self.engine(key)) else None)

    def doubt_all(self) -> None:
        """After a lost connection, traffic may have hidden a restart from the counters."""
        self.configs.forget()
        self._doubted = {engine.key for engines in self.engines.values() for engine in engines}

    def is_current(self, engine: LoadedModel) -> bool:
        return not self.may_have_reloaded(engine.key) and engine.load in self.serials(engine.model.name)

    def may_have_reloaded(self, key: VersionKey) -> bool:
        """Since the last look."""
        return key in self._reloaded or key in self._doubted

    def identify(self, name: str) -> tuple[LoadedModel, ...]:
        """A model's engines with their hashes, which take too long to find for every model at once."""
        self.engines[name] = tuple(map(self._hashed, self.engines[name]))
        return self.engines[name]

    def engine(self, key: VersionKey) -> LoadedModel | None:
        return next((engine for engine in self.engines.get(key[0], ()) if engine.key == key), None)

    def is_pipeline(self, name: str) -> bool:
        return name in self.engines and bool(self.engines[name][0].model.members)

    def serials(self, name: str) -> tuple[int, ...]:
        return tuple(engine.load for engine in self.engines.get(name, ()))

    def is_replaced(self, name: str) -> bool:
        """Whether a load would bring another engine than the one that is served under the same version."""
        if any(not engine.is_on_disk(self._settings) for engine in self.engines.get(name, ())):
            self.recount(name)
            engines = [self._restamped(engine) for engine in self.engines[name] if self.is_current(engine)]
            return any(not engine.is_on_disk(self._settings) for engine in engines)
        return False

    def may_be_replaced(self, name: str) -> bool | None:
        """None for a model that is not followed."""
        engines = self.engines.get(name)
        return any(self._restamped(engine).may_be_replaced(self._settings) for engine in engines) if engines else None

    def still_serves(self, name: str, serials: tuple[int, ...]) -> bool:
        return bool(serials) and serials == self.serials(name) and not self.has_reloaded(name)

    def has_reloaded(self, name: str) -> bool:
        return any(self.may_have_reloaded(engine.key) for engine in self.engines.get(name, ()))

    def disown(self, name: str, version: str | None = None, sha256: str | None = None) -> None:
        """Until its next load, the model or this version of it is not what lies on disk."""
        if name in self.engines:
            self.engines[name] = tuple(
                replace(engine, disowned=True, sha256=sha256) if version in (None, engine.model.version) else engine
                for engine in self.engines[name]
            )

    def compute_seconds(self, names: Collection[str]) -> float:
        return sum(counters.compute_seconds for (name, _), counters in self.counters.items() if name in names)

    def _alias(self, key: VersionKey, model: ServedModel | None) -> None:
        if counters := self._counted.get((model.config.name, model.version) if model else key):
            self.counters[key] = counters

    def _follow_ensembles(self, described: set[str]) -> None:
        is_new, self._members = self.configs.members != self._members, dict(self.configs.members)
        for name in self.engines.keys() if is_new else described.intersection(self.engines):
            above = tuple(each for each in ensembles_above(name, self._members) if not is_ours(each))
            self.engines[name] = tuple(replace(engine, ensembles=above) for engine in self.engines[name])

    def _next_revisits(self, names: Iterable[str]) -> set[str]:
        if not self._revisits:
            self._revisits.extend(sorted(set(names)))
        return {self._revisits.popleft() for _ in range(min(_REVISITS, len(self._revisits)))}

    def _describe(self, names: set[str], index: Sequence[IndexEntry]) -> None:
        # `discover` would look for a likely spelling of every chosen model that this part of the index lacks.
        chosen = tuple(name for name in self._settings.model if name in names) or self._settings.model[:1]
        named = {name: own for name, own in self._settings.models.items() if name in names}
        inventory = discover(self._server, self._settings.model_copy(update={"model": chosen, "models": named}), index)
        known = {engine.key: engine for name in names for engine in self.engines.get(name, ())}
        engines = [self._engine(model, known.get((model.name, model.version))) for model in inventory.targets]
        for name in names:
            self.engines.pop(name, None)
            self.settled.pop(name, None)
        for engine in engines:
            self.engines[engine.model.name] = (*self.engines.get(engine.model.name, ()), engine)
        for result in inventory.settled:
            if result.name in names:
                self.settled[result.name] = (*self.settled.get(result.name, ()), result)

    def _engine(self, model: ServedModel, known: LoadedModel | None) -> LoadedModel:
        self._alias(model.key, model)
        if known is None or known.key in self._reloaded:
            engine = replace(self._new_engine(model, known), saw_load=self._has_looked)
            return replace(engine, has_late_files=engine.may_be_replaced(self._settings))
        if known.key in self._doubted or known.model != model:
            known = replace(known, model=model, load=next(self._loads))
        return self._restamped(known)

    def _new_engine(self, model: ServedModel, known: LoadedModel | None) -> LoadedModel:
        counters = self.counters.get((model.name, model.version))
        counts = counters.executions_by_size if counters else {}
        # While a bucket cannot be read, a new load may be any engine.
        stamps = {} if outage_for(self._settings.repository, model.name) else stamps_of(self._settings, model)
        source = _source_of(self._settings, model)
        engine = LoadedModel(model, next(self._loads), stamps, source=source, first_executions=counts)
        if known is None or known.stamps != engine.stamps:
            return engine
        configs = known.model.config, model.config
        by_us = any(map(is_marked, configs)) or configs[0].max_batch_size != configs[1].max_batch_size
        by_us |= any(config.name != model.name for config in configs)
        return replace(engine, source=known.source) if by_us else engine

    def _restamped(self, engine: LoadedModel) -> LoadedModel:
        if engine.source is None:
            engine = replace(engine, source=_source_of(self._settings, engine.model))
        stamps = stamps_of(self._settings, engine.model)
        if stamps == engine.stamps or outage_for(self._settings.repository, engine.model.name):
            return engine
        counters = self.counters.get(engine.key)
        if not (counters and counters.executions_by_size):
            # Nothing could show a reload, so take the disk's word, as at start.
            return replace(self._new_engine(engine.model, None), ensembles=engine.ensembles, has_late_files=True)
        if not engine.stamps:  # They could not be seen when it was loaded.
            if was_uploaded_after(stamps, engine.seen_at):
                return replace(engine, stamps=stamps, disowned=True)
            return replace(engine, stamps=stamps, load=next(self._loads))
        # Sync tools rewrite files with the same bytes.
        same = engine.sha256 and _sizes(stamps) == _sizes(engine.stamps) and engine_sha256([*stamps]) == engine.sha256
        return replace(engine, stamps=stamps) if same else engine

    def _hashed(self, engine: LoadedModel) -> LoadedModel:
        engine = self._restamped(engine)
        if engine.sha256 or not engine.is_on_disk(self._settings):
            return engine
        sha256 = engine_sha256([*engine.stamps])
        return replace(engine, sha256=sha256) if engine.is_on_disk(self._settings) else engine


def _sizes(stamps: Stamps) -> list[int | None]:
    return [each.size if each else None for each in stamps.values()]
