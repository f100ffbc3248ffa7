"""The findings about our Triton's engines: in the state folder, and in memory for as long as that cannot be written."""

import hashlib
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from validator.buckets.files import was_uploaded_after
from validator.buckets.paths import url_of
from validator.quarantine.repositories import key_for
from validator.quarantine.rules import findings as rules
from validator.quarantine.state.record import Finding, State
from validator.quarantine.state.status import belonging_to
from validator.quarantine.state.store import LockedState
from validator.results import ModelResult
from validator.service.history import without_arrays
from validator.service.loads import LoadTracker
from validator.settings import Settings


class FindingLog:
    def __init__(self, settings: Settings, loads: LoadTracker) -> None:
        self._settings, self._loads = settings, loads
        self._stored: dict[str, list[Finding]] = {}
        self._unsaved: dict[str, list[Finding]] = {}

    @property
    def models(self) -> set[str]:
        return {*self._stored, *self._unsaved}

    @property
    def is_saved(self) -> bool:
        return not self._unsaved

    def of(self, name: str) -> Sequence[Finding]:
        return self._unsaved.get(name, self._stored.get(name, ()))

    def current(self, name: str) -> list[Finding]:
        return [finding for finding in self.of(name) if finding.current]

    def read(self, state: State) -> None:
        before, self._stored = self._stored, {}
        for finding in self._ours(state.findings):
            self._stored.setdefault(finding.key.model, []).append(finding)
        # What was forgotten meanwhile must not come back with our unsaved changes to it.
        for name in self._unsaved.keys() & (before.keys() - self._stored.keys()):
            forgotten = {finding.since for finding in before[name]}
            self._unsaved[name] = [finding for finding in self._unsaved[name] if finding.since not in forgotten]

    def save(self, locked: LockedState) -> None:
        outdated = [each for each in self._ours(locked.state.findings) if each.key.model in self._unsaved]
        kept = [finding for finding in locked.state.findings if finding not in outdated]
        locked.update(findings=rules.bounded([*kept, *(each for new in self._unsaved.values() for each in new)]))
        self._unsaved = {}
        self.read(locked.state)

    def weigh(self, name: str, fresh: Sequence[ModelResult]) -> None:
        """Take in a check of every served version."""
        former = list(self.of(name))
        served: list[Finding] = []
        for result in fresh:
            if known := rules.finding_about(former, result):
                former.remove(known)
            # Two versions may have the same bytes.
            elif known := rules.finding_about(served, result):
                served.remove(known)
            reloaded = known is not None and self._was_reloaded(known, result.version)
            served += filter(None, [rules.weighed(known, self._sighting(result), reloaded)])
        self._set(name, [*map(rules.retired, former), *served])

    def revise(self, name: str, change: Callable[[Finding], Finding]) -> None:
        self._set(name, [change(finding) if finding.current else finding for finding in self.of(name)])

    def spoilt_versions(self, name: str) -> set[str]:
        """Those of faulty engines that Triton has since reloaded or replaced, or whose number is served again."""
        served = {engine.model.version for engine in self._loads.engines.get(name, ())}

        def is_spoilt(finding: Finding, version: str) -> bool:
            if finding.current:
                return version not in served or self._was_reloaded(finding, version)
            return finding.spoilt_cache and version in served

        faults = (each for each in self.of(name) if each.result.verdict.faulty)
        return {each.result.version for each in faults if is_spoilt(each, each.result.version)}

    def add_hashes(self, name: str) -> None:
        """To what was found while a bucket could not be read. Only its hash will tell that engine from a fix."""

        def with_hash(finding: Finding) -> Finding:
            result = finding.result
            if result.engine_sha256:
                return finding
            engine = next((each for each in self._loads.identify(name) if each.model.version == result.version), None)
            if not (engine and any(map(url_of, engine.stamps))) or self._was_reloaded(finding, result.version):
                return finding
            is_same = not was_uploaded_after(engine.stamps, finding.counted_at or finding.since)
            return replace(finding, result=replace(result, engine_sha256=engine.sha256)) if is_same else finding

        if name in self._loads.engines:
            self.revise(name, with_hash)

    def seed_to_repeat(self, name: str, engine: ModelResult) -> int | None:
        """The seed of the probes that failed, where a right answer to them would count."""
        known = rules.finding_about(self.of(name), engine)
        return known.result.seed if known and rules.may_be_acquitted(known, self._judged_by(name)) else None

    def is_wrong_within_limit(self, name: str, engine: ModelResult) -> bool:
        """Whether this very engine is served with batches that are known wrong, and no check could clear them."""
        known = rules.finding_about(self.of(name), engine)
        if not known or not known.result.cap:
            return False
        has_hashes = known.result.engine_sha256 and engine.engine_sha256 and not known.hash_in_doubt
        is_same = has_hashes or not self._was_reloaded(known, engine.version)
        is_uncapped = known.result.cap < (engine.max_batch_size or 0)
        return bool(is_same) and is_uncapped and not rules.may_be_acquitted(known, self._judged_by(name))

    def engine_still_served(self, fresh: ModelResult) -> str | None:
        """The hash of a faulty engine that Triton has not unloaded, though its fix was on disk when we started."""
        for known in self.current(fresh.name) if rules.is_trouble(fresh) and fresh.engine_sha256 else ():
            is_other = known.result.version == fresh.version and known.result.engine_sha256 != fresh.engine_sha256
            if is_other and not self._was_reloaded(known, fresh.version):
                return known.result.engine_sha256
        return None

    def _set(self, name: str, findings: list[Finding]) -> None:
        if rules.bounded(findings) != rules.bounded(self.of(name)):
            self._unsaved[name] = findings

    def _sighting(self, result: ModelResult) -> Finding:
        counters = self._loads.counters.get((result.name, result.version))
        executions = {str(size): count for size, count in counters.executions_by_size.items()} if counters else {}
        key, judged_by = key_for(self._settings, result.name), self._judged_by(result.name)
        result, now = replace(without_arrays(result), capped_from=None), time.time()
        engine = self._loads.engine((result.name, result.version))
        in_doubt = bool(engine and engine.may_be_replaced(self._settings))
        cached = bool(engine and engine.model.config.response_cache.enable)
        finding = Finding(key, result, now, executions=executions, counted_at=now, judged_by=judged_by)
        return replace(finding, hash_in_doubt=in_doubt, spoilt_cache=cached)

    def _was_reloaded(self, known: Finding, version: str) -> bool:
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

    def _ours(self, findings: Iterable[Finding]) -> list[Finding]:
        return belonging_to(findings, self._settings.repository, self._settings.triton)
