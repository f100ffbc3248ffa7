"""The records of our Triton's engines: in the state folder, and in memory for as long as that cannot be written."""

import hashlib
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from validator.core.paths import url_of
from validator.core.results import ModelResult
from validator.core.settings import Settings
from validator.repository.buckets.files import was_uploaded_after
from validator.serve.history import without_arrays
from validator.serve.loads import LoadTracker
from validator.state import evidence
from validator.state.failures import failures_in
from validator.state.keys import key_for
from validator.state.record import EngineRecord, State
from validator.state.status import belonging_to
from validator.state.store import LockedState


class EngineRecords:
    def __init__(self, settings: Settings, loads: LoadTracker) -> None:
        self._settings, self._loads = settings, loads
        self._stored: dict[str, list[EngineRecord]] = {}
        self._unsaved: dict[str, list[EngineRecord]] = {}

    @property
    def models(self) -> set[str]:
        return {*self._stored, *self._unsaved}

    @property
    def with_findings(self) -> set[str]:
        """The models whose deployed engine has a record."""
        return set(filter(self.current, self.models))

    @property
    def is_saved(self) -> bool:
        return not self._unsaved

    def of(self, name: str) -> Sequence[EngineRecord]:
        return self._unsaved.get(name, self._stored.get(name, ()))

    def current(self, name: str) -> list[EngineRecord]:
        return [record for record in self.of(name) if record.current]

    def faults(self, name: str) -> list[ModelResult]:
        """Of its former engines too."""
        return [record.result for record in self.of(name)]

    def standing(self, name: str, fresh: Sequence[ModelResult]) -> list[ModelResult]:
        return [evidence.standing(evidence.record_for(self.of(name), result), result) for result in fresh]

    def read(self, state: State) -> None:
        before, self._stored = self._stored, {}
        for record in self._ours(state.engines):
            self._stored.setdefault(record.key.model, []).append(record)
        # What was forgotten meanwhile must not come back with our unsaved changes to it.
        for name in self._unsaved.keys() & (before.keys() - self._stored.keys()):
            forgotten = {record.since for record in before[name]}
            self._unsaved[name] = [record for record in self._unsaved[name] if record.since not in forgotten]

    def save(self, locked: LockedState) -> None:
        if self._unsaved:
            outdated = [each for each in self._ours(locked.state.engines) if each.key.model in self._unsaved]
            kept = [record for record in locked.state.engines if record not in outdated]
            locked.update(engines=evidence.bounded([*kept, *(each for new in self._unsaved.values() for each in new)]))
            self._unsaved = {}
            self.read(locked.state)

    def add_check(self, name: str, fresh: Sequence[ModelResult]) -> None:
        """Of every engine that is served under this name."""
        former = list(self.of(name))
        served: list[EngineRecord] = []
        for result in fresh:
            if known := evidence.record_for(former, result):
                former.remove(known)
            # Two versions may have the same bytes.
            elif known := evidence.record_for(served, result):
                served.remove(known)
            if known or failures_in(result):
                reloaded = known is not None and self._was_reloaded(known, result.version)
                lean = replace(without_arrays(result), capped_from=None)
                record = evidence.after_check(known, self._as_served(result), lean, self._judged_by(name), reloaded)
                served += [record] if record else []
                if known and known.sha256 and record and not record.sha256:  # It may be another, and this may return.
                    former.append(known)
        self._set(name, [*map(evidence.retired, former), *served])

    def revise(self, name: str, change: Callable[[EngineRecord], EngineRecord]) -> None:
        self._set(name, [change(record) if record.current else record for record in self.of(name)])

    def spoilt_versions(self, name: str) -> set[str]:
        """Those of faulty engines that Triton has since reloaded or replaced, or whose number is served again."""
        served = {engine.model.version for engine in self._loads.engines.get(name, ())}

        def is_spoilt(record: EngineRecord) -> bool:
            if record.current:
                return record.version not in served or self._was_reloaded(record, record.version)
            return record.spoilt_cache and record.version in served

        return {each.version for each in self.of(name) if each.result.verdict.faulty and is_spoilt(each)}

    def add_hashes(self, name: str) -> None:
        """To what was found while a bucket could not be read. Only its hash will tell that engine from a fix."""

        def with_hash(record: EngineRecord) -> EngineRecord:
            if record.sha256:
                return record
            engine = next((each for each in self._loads.identify(name) if each.model.version == record.version), None)
            if not (engine and any(map(url_of, engine.stamps))) or self._was_reloaded(record, record.version):
                return record
            is_same = not was_uploaded_after(engine.stamps, record.counted_at or record.since)
            return replace(record, sha256=engine.sha256) if is_same else record

        if name in self._loads.engines:
            self.revise(name, with_hash)

    def seed_to_repeat(self, name: str, engine: ModelResult) -> int | None:
        known = evidence.record_for(self.of(name), engine)
        return evidence.seed_to_repeat(known, self._judged_by(name)) if known else None

    def is_wrong_within_limit(self, name: str, engine: ModelResult) -> bool:
        """Whether this very engine is served with batches that are known wrong, and no check could clear them."""
        known = evidence.record_for(self.of(name), engine)
        if not known or not known.result.cap:
            return False
        has_hashes = known.sha256 and engine.engine_sha256 and not known.hash_in_doubt
        is_same = has_hashes or not self._was_reloaded(known, engine.version)
        is_uncapped = known.result.cap < (engine.max_batch_size or 0)
        may_pass = any(evidence.may_pass(failure, self._judged_by(name)) for failure in known.failures)
        return bool(is_same) and is_uncapped and not may_pass

    def engine_still_served(self, fresh: ModelResult) -> str | None:
        """The hash of a faulty engine that Triton has not unloaded, though its fix was on disk when we started."""
        for known in self.current(fresh.name) if failures_in(fresh) and fresh.engine_sha256 else ():
            is_other = known.version == fresh.version and known.sha256 != fresh.engine_sha256
            if is_other and not self._was_reloaded(known, fresh.version):
                return known.sha256
        return None

    def _set(self, name: str, records: list[EngineRecord]) -> None:
        if evidence.bounded(records) != evidence.bounded(self.of(name)):
            self._unsaved[name] = records

    def _as_served(self, result: ModelResult) -> EngineRecord:
        key, now = (result.name, result.version), time.time()
        counters, engine = self._loads.counters.get(key), self._loads.engine(key)
        return EngineRecord(
            key_for(self._settings, result.name),
            result.version,
            result.engine_sha256,
            now,
            executions={str(size): count for size, count in counters.executions_by_size.items()} if counters else {},
            counted_at=now,
            hash_in_doubt=bool(engine and engine.may_be_replaced(self._settings)),
            spoilt_cache=bool(engine and engine.model.config.response_cache.enable),
        )

    def _was_reloaded(self, known: EngineRecord, version: str) -> bool:
        engine = self._loads.engine((known.key.model, version))
        if engine is None or engine.seen_at < (known.counted_at or known.since):
            return False
        counts = known.executions.items()
        return not counts or any(engine.first_executions.get(int(size), 0) < count for size, count in counts)

    def _judged_by(self, name: str) -> str:
        probing = self._settings.for_model(name).model_dump_json(
            exclude={"on_batch_divergent", "on_wrong"}, exclude_defaults=True
        )
        return hashlib.sha256(probing.encode()).hexdigest()[:16]

    def _ours(self, records: Iterable[EngineRecord]) -> list[EngineRecord]:
        return belonging_to(records, self._settings.repository, self._settings.triton)
