"""Which verdict is published for each model and version."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from validator.check.related import with_blame
from validator.core.results import ModelResult
from validator.serve.history import History, Totals
from validator.serve.loads import LoadTracker, VersionKey
from validator.serve.quarantines import QuarantineTable
from validator.serve.snapshot import ModelView
from validator.state.evidence import record_for
from validator.triton.server import IndexEntry


class VerdictTable:
    def __init__(self, loads: LoadTracker, quarantines: QuarantineTable) -> None:
        self._loads, self._quarantines = loads, quarantines
        self.histories: dict[VersionKey, History] = defaultdict(History)
        self.failed_loads: Sequence[ModelResult] = ()

    def forget_removed(self, index: Sequence[IndexEntry]) -> None:
        """A model that is merely unloaded, as while Triton restarts, keeps its history."""
        listed = {entry.name for entry in index}
        ready = {(entry.name, entry.version) for entry in index if entry.ready}
        serving = {name for name, _ in ready}
        for key in [key for key in self.histories if key[0] not in listed or (key[0] in serving and key not in ready)]:
            del self.histories[key]

    def standing(self, name: str, checked: Sequence[ModelResult]) -> list[ModelResult]:
        """With the findings and the quarantine of an engine, and for a pipeline with what is known of its members."""
        return [self._blamed(each) if each.is_pipeline else each for each in self._quarantines.describe(name, checked)]

    def views(self, is_retrying: Callable[[str], bool], concerns_us: Callable[[str], bool]) -> tuple[ModelView, ...]:
        quarantines, unserved = self._quarantines, {**self._loads.settled}
        unserved |= {result.name: (result,) for result in self.failed_loads}
        for name in filter(concerns_us, quarantines.engines.models - self._loads.engines.keys()):
            if quarantines.is_quarantined(name) and (known := quarantines.known_faults(name)):
                in_doubt = (each for each in unserved.get(name, ()) if each.verdict.undecided and not each.errored)
                unserved[name] = (*(each for each in in_doubt if each.version), *known)
        for name in filter(concerns_us, quarantines.records):
            barred = (each for each in quarantines.rolled_back(name) if not self._loads.engine((name, each.version)))
            unserved[name] = (*unserved.get(name, ()), *barred)
        views = {
            (result.name, result.version): ModelView(result, totals=self._totals(result))
            for results in unserved.values()
            for result in results
        }
        for name in self._loads.engines:
            for view in self.served(name, is_retrying(name)):
                views[name, view.result.version] = view
        return tuple(views[key] for key in sorted(views, key=lambda key: (key[0], int(key[1] or 0))))

    def served(self, name: str, retrying: bool = False) -> Iterator[ModelView]:
        """Until its first check, an engine shows the fault that is known of its version."""
        engines = [(engine, self.histories[engine.key]) for engine in self._loads.engines.get(name, ())]
        checked = [history.checked for _, history in engines if history.checked]
        known = self._quarantines.known_faults(name) if len(checked) < len(engines) else ()
        shown = {result.version: result for result in (*known, *self.standing(name, checked))}
        for engine, history in engines:
            if result := shown.get(engine.model.version):
                stale = history.load != engine.load or self._loads.may_have_reloaded(engine.key)
                filed = history if history.checked else record_for(self._quarantines.engines.of(name), result)
                may_be_other = stale and (not filed or filed.hash_in_doubt or engine.sha256 != result.engine_sha256)
                counters = self._loads.counters.get(engine.key)
                finding = record_for(self._quarantines.engines.current(name), result)
                view = ModelView(result, engine, stale, retrying, counters, history.totals, may_be_other)
                yield replace(view, can_roll_back=True) if finding and finding.rollback_to else view

    def _blamed(self, result: ModelResult) -> ModelResult:
        served = self._loads.engine((result.name, result.version)) if result.verdict.faulty else None
        return with_blame(result, {each.name: self._own(each.key) for each in served.model.engines} if served else {})

    def _own(self, key: VersionKey) -> ModelResult | None:
        """The verdict on a pipeline's member, if it is about the load that is served."""
        engine, history = self._loads.engine(key), self.histories.get(key)
        if not (engine and history and history.checked and history.load == engine.load):
            return None
        (own,) = self._quarantines.describe(key[0], [history.checked])
        return replace(own, max_batch_size=engine.model.config.max_batch_size)

    def _totals(self, result: ModelResult) -> Totals:
        history = self.histories.get((result.name, result.version))
        return history.totals if history else Totals()
