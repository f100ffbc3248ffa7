"""What the sidecar knows of each model's quarantine. The controller fills it in, and the rest of `serve` reads it."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from validator.core.errors import ValidatorError
from validator.core.results import ModelResult, Verdict
from validator.core.settings import Settings
from validator.quarantine.rules import policy
from validator.quarantine.rules.published import published
from validator.quarantine.sync import Checked
from validator.repository.config.marks import COPY_PREFIX
from validator.repository.config.traits import uses_tensorrt
from validator.repository.files import where_it_lies
from validator.serve.loads import LoadTracker
from validator.serve.records import EngineRecords
from validator.state.record import Inaction, Quarantine, State
from validator.state.status import QuarantineStatus, belonging_to, status_of
from validator.state.store import Store

log = logging.getLogger(__name__)

_JUST_FOUND = "It has only just been found."


@dataclass
class Item:
    """One model in the work queue."""

    record: Quarantine | None = None
    """With how our own Triton was last seen. Sidecars of other Tritons may share the stored one."""
    checked: Checked | None = None
    """Until a sync has acted on it."""
    loads: tuple[int, ...] = ()
    """Those that `checked` is about."""
    spoilt: set[str] = field(default_factory=set)
    """As in `Checked`. Unlike a verdict, a later check cannot find it again."""
    fingerprint: int | None = None
    due: float = math.inf
    """When to sync even though the fingerprint is the same."""
    failures: int = 0
    problem: str = ""
    awaited_until: float = math.inf
    has_been_checked: bool = False
    unproven: tuple[int, ...] = ()
    """The loads that had their chance to show a fix, and did not."""
    was_replaced: bool = False
    """At the last sync, Triton served another engine than the one on disk."""
    explicit_during: tuple[int, ...] = ()
    """The loads under which Triton last took load calls. Asking again would reload the model's ensembles."""
    copies_tried: set[str | None] = field(default_factory=set)

    @property
    def standing(self) -> object:
        record = self.record
        return record and (record.desired.phase, record.mitigation, record.status.effect, record.status.awaiting_check)


class QuarantineTable:
    def __init__(self, settings: Settings, loads: LoadTracker) -> None:
        self._settings, self._loads = settings, loads
        self._state, self._state_problem = State(), ""
        self.store = Store(settings.state_dir)
        self.stored: dict[str, Quarantine] = {}
        self.engines = EngineRecords(settings, loads)
        self.items: dict[str, Item] = {}

    def read(self) -> None:
        """While the state cannot be read, the last that was seen of it stands."""
        try:
            state, self._state_problem = self.store.read(), ""
        except ValidatorError as error:
            if str(error) != self._state_problem:
                log.error("%s", error)
            self._state_problem = str(error)
            return
        if state is not self._state:
            records = belonging_to(state.quarantines, self._settings.repository, self._settings.triton)
            self._state, self.stored = state, {record.model: record for record in records}
            self.engines.read(state)

    def record(self, name: str) -> Quarantine | None:
        return self.items[name].record if name in self.items else None

    def item(self, name: str) -> Item:
        return self.items.setdefault(name, Item())

    @property
    def records(self) -> dict[str, Quarantine]:
        """As our own Triton was last seen."""
        return {name: item.record for name, item in self.items.items() if item.record}

    def describe(self, name: str, checked: Sequence[ModelResult]) -> tuple[ModelResult, ...]:
        record, engines = self.record(name), self.engines.of(name)
        if self._state_problem and not record:
            checked = [_of_unknown_cap(result, self._state_problem) for result in checked]
        is_plain = not (record or engines) or self._loads.is_pipeline(name)
        return tuple(checked) if is_plain else published(record, engines, checked)

    def known_faults(self, name: str) -> tuple[ModelResult, ...]:
        """For a model that has no check of its own to show."""
        return self.describe(name, [each.result for each in self.engines.current(name)])

    def rolled_back(self, name: str) -> tuple[ModelResult, ...]:
        """The faults of the engines that a rollback keeps out of service."""
        record = self.record(name)
        barred = [each.result for each in self.engines.of(name) if record and policy.is_barred(record, each.result)]
        return tuple(map(where_it_lies, self.describe(name, barred)))

    def statuses(self) -> Mapping[str, QuarantineStatus]:
        statuses = {name: status_of(record) for name, record in self.records.items()}
        for name in filter(self.is_undone, statuses):
            statuses[name] = replace(statuses[name], in_effect=False, pending=True)
        for name in {*self.engines.models, *statuses}:
            item, waiting = self.items.get(name), [each.inaction for each in self.engines.current(name)]
            if item and not any(each.why for each in waiting):
                waiting.append(self.awaiting_sync(name, _JUST_FOUND))
            for each in waiting:
                if each.action:
                    known = statuses.get(name) or QuarantineStatus(name, each.action, False, True, 0, "")
                    statuses[name] = replace(known, pending=True, detail=each.why)
            if item and item.problem and name in statuses:
                statuses[name] = replace(statuses[name], pending=True, detail=item.problem)
        return statuses

    def is_quarantined(self, name: str) -> bool:
        record = self.record(name)
        return record is not None and (record.holds_engine or record.desired.phase == "forced")

    def awaits_check(self, name: str) -> bool:
        """Whether its quarantine has given way to what may be a new engine."""
        return name in self.items and self.items[name].awaited_until < math.inf

    def holds_back(self, name: str) -> bool:
        if (record := self.record(name)) is None or record.action != "unload":
            return name.startswith(COPY_PREFIX)
        return record.status.effect == "served" and not (record.status.awaiting_check or self.is_undone(name))

    def is_undone(self, name: str) -> bool:
        """By what Triton serves. The record lags behind that during a load, and while it cannot be written."""
        record, served = self.record(name), self._loads.configs.by_name.get(name)
        if not (record and record.mitigation and served and status_of(record).in_effect):
            return False
        if record.barred:
            ready = record.barred.keys() & {entry.version for entry in self._loads.configs.entries[name] if entry.ready}
            engines = {version: self._loads.engine((name, version)) for version in ready}
            return any(not each or each.sha256 in (None, record.barred[version]) for version, each in engines.items())
        is_uncapped = uses_tensorrt(served) and not record.mitigation.allows(served.max_batch_size)
        return is_uncapped or record.action == "unload"

    def awaiting_sync(self, name: str, why: str) -> Inaction:
        """What the last check calls for, where no quarantine says so yet."""
        checked, record = self.item(name).checked, self.stored.get(name)
        if not checked or (record and not record.is_only_cache):
            return Inaction()
        wanted = policy.mitigation_for(checked.verdicts, self._settings.for_model(name))
        return Inaction(why, wanted.action if wanted else None)


def _of_unknown_cap(result: ModelResult, state_problem: str) -> ModelResult:
    if result.verdict is not Verdict.HEALTHY or not result.capped_from:
        return result
    return result.overruled(Verdict.INCONCLUSIVE, "It is under a cap, whose cause is not known").remarking(
        state_problem
    )
