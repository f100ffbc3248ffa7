"""Which verdict is published for each model and version."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from validator.check.related import with_blame
from validator.core.results import ModelResult
from validator.serve.controller import QuarantineController
from validator.serve.history import History, Totals
from validator.serve.loads import LoadTracker, VersionKey
from validator.serve.snapshot import ModelView
from validator.triton.server import IndexEntry


def standing_verdicts(
    name: str,
    checked: Sequence[ModelResult],
    loads: LoadTracker,
    controller: QuarantineController,
    histories: Mapping[VersionKey, History],
) -> Iterator[ModelResult]:
    """With the findings and the quarantine of an engine, and for a pipeline with what is now known of its members."""

    def own_verdict(key: VersionKey) -> ModelResult | None:
        engine, history = loads.engine(key), histories.get(key)
        if not (engine and history and history.checked and history.load == engine.load):
            return None
        (own,) = controller.describe(key[0], [history.checked])
        return replace(own, max_batch_size=engine.model.config.max_batch_size)

    for result in controller.describe(name, checked):
        served = loads.engine((name, result.version)) if result.is_pipeline and result.verdict.faulty else None
        yield with_blame(result, {each.name: own_verdict(each.key) for each in served.model.engines} if served else {})


class VerdictTable:
    def __init__(self, loads: LoadTracker, controller: QuarantineController) -> None:
        self._loads, self._controller = loads, controller
        self.histories: dict[VersionKey, History] = defaultdict(History)
        self.failed_loads: Sequence[ModelResult] = ()

    def forget_removed(self, index: Sequence[IndexEntry]) -> None:
        """A model that is merely unloaded, as while Triton restarts, keeps its history."""
        listed = {entry.name for entry in index}
        ready = {(entry.name, entry.version) for entry in index if entry.ready}
        serving = {name for name, _ in ready}
        for key in [key for key in self.histories if key[0] not in listed or (key[0] in serving and key not in ready)]:
            del self.histories[key]

    def views(self, is_retrying: Callable[[str], bool], concerns_us: Callable[[str], bool]) -> tuple[ModelView, ...]:
        known = {name: faults for name, faults in self._controller.known_faults().items() if concerns_us(name)}
        unserved = {**self._loads.settled, **{result.name: (result,) for result in self.failed_loads}}
        out_of_service = filter(self._controller.is_quarantined, known.keys() - self._loads.engines.keys())
        for name in out_of_service:
            in_doubt = (each for each in unserved.get(name, ()) if each.verdict.undecided and not each.errored)
            unserved[name] = (*(each for each in in_doubt if each.version), *known[name])
        views = {
            (result.name, result.version): ModelView(result, totals=self._totals(result))
            for results in unserved.values()
            for result in results
        }
        for name in self._loads.engines:
            for view in self.served(name, known.get(name, ()), is_retrying(name)):
                views[name, view.result.version] = view
        return tuple(views[key] for key in sorted(views, key=lambda key: (key[0], int(key[1] or 0))))

    def served(self, name: str, known: Sequence[ModelResult] = (), retrying: bool = False) -> Iterator[ModelView]:
        """Until its first check, an engine shows what was `known` of its version."""
        engines = [(engine, self.histories[engine.key]) for engine in self._loads.engines.get(name, ())]
        checked = [history.checked for _, history in engines if history.checked]
        standing = standing_verdicts(name, checked, self._loads, self._controller, self.histories)
        shown = {result.version: result for result in (*known, *standing)}
        for engine, history in engines:
            if result := shown.get(engine.model.version):
                stale = history.load != engine.load or not self._loads.is_current(engine)
                yield ModelView(result, engine, stale, retrying, self._loads.counters.get(engine.key), history.totals)

    def _totals(self, result: ModelResult) -> Totals:
        history = self.histories.get((result.name, result.version))
        return history.totals if history else Totals()
