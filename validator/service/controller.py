"""All that `serve` knows of quarantine. One thread calls it; it raises only `TritonUnreachable`, and logs the rest."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial

from validator.buckets.files import refresh
from validator.buckets.paths import is_writable, shown
from validator.catalog.served import ServedModel
from validator.errors import BucketOutage, OtherEngine, StateBusy, StorageError, TritonUnreachable, ValidatorError
from validator.history.recorder import Recorder
from validator.modelconfig.placeholder import COPY_PREFIX
from validator.modelconfig.traits import uses_tensorrt
from validator.quarantine.effects.container import require_container
from validator.quarantine.effects.triton import TritonControl
from validator.quarantine.observe import World, fingerprint, observe
from validator.quarantine.reconcile import changing, reconcile
from validator.quarantine.rules import policy
from validator.quarantine.rules.findings import faults_in, finding_about, retired, standing
from validator.quarantine.rules.published import published
from validator.quarantine.state.record import Measure, Quarantine, Stale
from validator.quarantine.state.status import QuarantineStatus, belonging_to, how_to_end_reverts, status_of
from validator.quarantine.state.store import LockedState, Store, UnsavedState
from validator.results import ModelResult, Verdict
from validator.service.findings import FindingLog
from validator.service.loads import LoadTracker
from validator.service.response import Response
from validator.service.retry import RetryState
from validator.settings import Settings
from validator.system.files import require_outside
from validator.triton.server import IndexEntry, TritonServer

log = logging.getLogger(__name__)

_TRIAL_CHECKS = 2
_JUST_FOUND = "It has only just been found."


class QuarantineController:
    def __init__(
        self, settings: Settings, server: TritonServer, loads: LoadTracker, recorder: Recorder | None = None
    ) -> None:
        self._settings, self._server, self._loads = settings, server, loads
        self._store, self._recorder = Store(settings.state_dir), recorder
        self.findings = FindingLog(settings, loads)
        self._stored: dict[str, Quarantine] = {}
        self._models: dict[str, RetryState] = {}
        self._state_problem = ""
        self._seen_polling = False
        self._explicit: bool | None = None

    def startup_problems(self) -> list[str]:
        settings, problems = self._settings, []
        require_outside("--state-dir", settings.state_dir, settings.repository)
        try:
            with suppress(StateBusy), changing(self._store, wait=0):
                pass
            if settings.restart_container and not settings.dry_run:
                require_container(settings)
        except ValidatorError as error:
            problems.append(str(error))
        unwritable = [shown(root) for root in settings.repository if not is_writable(root)]
        if not settings.dry_run and settings.edit_files and (unwritable or not settings.repository):
            why = f"{unwritable[0]} is read-only" if unwritable else "no --repository is given"
            problems.append(f"{why}, so a model can be capped only if Triton runs in explicit mode")
        return problems

    def judge(self, name: str, fresh: Sequence[ModelResult]) -> None:
        """Take in a check of every served version of a model."""
        self._read()
        if self._loads.is_pipeline(name):
            self.findings.revise(name, retired)  # Earlier releases kept findings about ensembles too.
            return
        self._model(name).was_faulty |= bool(self.findings.current(name))
        if self._serves_onnx(name):
            return
        self._model(name).spoilt |= self.findings.spoilt_versions(name)
        self.findings.weigh(name, fresh)
        if self._explicit is None and self.findings.current(name):
            self._explicit = TritonControl(self._server, self._settings).explicit
        wanted = policy.measure_for(self.describe(name, fresh), self._settings.for_model(name))
        if wanted and (name not in self._stored or self._stored[name].is_only_cache):
            found = partial(replace, pending=wanted.action, note=_JUST_FOUND)
            self.findings.revise(name, lambda each: each if each.note else found(each))

    def act(self, name: str, fresh: Sequence[ModelResult], check_copy: Callable[[ServedModel], ModelResult]) -> None:
        """On the results that were just judged. `check_copy` checks a private copy."""
        if self._loads.is_pipeline(name) or self._serves_onnx(name):
            return
        verdicts = [standing(finding_about(self.findings.of(name), result), result) for result in fresh]
        model = self._model(name)
        model.trial_checks += bool(model.trial_began)
        if name in self._stored or self.findings.current(name) or model.spoilt:
            self._respond(name, verdicts, self._settings.load_timeout)
        if self._wants_private_copy(model, verdicts):
            with self._guarded(name), self._locked(self._settings.load_timeout) as locked:
                if record := self._own_view(name):
                    self._response(name, locked, self._world_to_change(name)).to_new_engine(record, check_copy)
            model.copies_tried.update(result.engine_sha256 for result in verdicts)
            self._refresh(name)

    def tick(self, index: Sequence[IndexEntry]) -> set[str]:
        """Finish pending changes, mend reverts and follow what others did. Returns the models to check again."""
        self._read()
        self._retire_the_departed({entry.name for entry in index})
        again = set()
        for name in sorted({*self._stored, *self._models}):
            model = self._model(name)
            before = model.standing
            if model.unanswered and model.is_due:
                (verdicts, loads), model.unanswered = model.unanswered, None
                if loads == self._loads.serials(name):
                    self._respond(name, verdicts, wait=0)
            if name in self._stored or model.record:
                with self._guarded(name):
                    self._tend(name, index)
            if model.standing != before or (model.trial_began and model.trial_checks == 1):
                again.add(name)
            if not (name in self._stored or model.record or model.unanswered):
                del self._models[name]
        if not self.findings.is_saved:
            with suppress(StorageError), self._locked(wait=0):
                pass
        return again

    def lose_triton(self) -> None:
        """It may come back in another mode."""
        self._seen_polling, self._explicit = False, None
        for model in self._models.values():
            model.fingerprint, model.last_served = None, (-math.inf, None)

    def describe(self, name: str, checked: Sequence[ModelResult]) -> tuple[ModelResult, ...]:
        if self._loads.is_pipeline(name):
            return tuple(checked)
        return published(self._record(name), self.findings.of(name), checked)

    def known_faults(self) -> Mapping[str, tuple[ModelResult, ...]]:
        current = {name: [each.result for each in self.findings.current(name)] for name in self.findings.models}
        return {name: self.describe(name, results) for name, results in current.items() if results}

    def statuses(self) -> Mapping[str, QuarantineStatus]:
        statuses = {name: status_of(model.record) for name, model in self._models.items() if model.record}
        for name in self.findings.models:
            for finding in self.findings.current(name):
                if finding.pending:
                    known = statuses.get(name) or QuarantineStatus(name, finding.pending, False, True, 0, "")
                    statuses[name] = replace(known, pending=True, detail=finding.note)
        for name, model in self._models.items():
            if model.problem and name in statuses:
                statuses[name] = replace(statuses[name], pending=True, detail=model.problem)
        return statuses

    def takes_load_calls(self) -> bool | None:
        """None if that is not known. This asks nobody."""
        if self._explicit or any(record.applied.explicit for record in self._stored.values()):
            return True
        told = self._settings.control_mode
        if told == "auto":
            return None if self._settings.dry_run else self._explicit
        return told == "explicit" and self._explicit is None

    def overrides(self) -> dict[str, Measure]:
        """The measures that a restart of Triton loses."""
        return {
            name: record.measure
            for name, model in self._models.items()
            if (record := model.record) and record.measure and record.applied.by_override and record.action != "uncache"
        }

    def stale_caches(self) -> dict[str, Stale]:
        return {name: record.desired.wanted.stale for name, record in self._stored.items() if record.is_only_cache}

    def limits_by_hand(self) -> dict[str, int]:
        """Of the quarantines that an operator made, with 0 where no size is kept."""
        return {
            name: each.desired.wanted.limit for name, each in self._stored.items() if each.held and each.desired.by_hand
        }

    def is_quarantined(self, name: str) -> bool:
        record = self._record(name)
        return record is not None and (record.holds_engine or record.desired.phase == "forced")

    def holds_back(self, name: str) -> bool:
        record = self._record(name)
        unloaded = record and record.action == "unload" and not record.status.on_trial
        return bool(unloaded and record and record.status.effect == "served") or name.startswith(COPY_PREFIX)

    def _respond(self, name: str, verdicts: Sequence[ModelResult], wait: float) -> None:
        model, loads = self._model(name), self._loads.serials(name)
        undecided = any(result.verdict is Verdict.INCONCLUSIVE for result in verdicts)
        trial_over = not (undecided and 0 < model.trial_checks < _TRIAL_CHECKS)
        with self._guarded(name), self._locked(wait) as locked:
            if any(result.verdict.faulty for result in verdicts) and not self.findings.current(name):
                return  # It was forgotten while we waited for the lock.
            faults = faults_in(self.findings.of(name))
            is_proven = all(policy.is_proof(self._stored.get(name), result, faults) for result in verdicts)
            world = self._world_to_change(name, trial_over and not is_proven and not self._was_capped(name))
            if loads != self._loads.serials(name):
                return  # Its files have come into view, and may be a fix. That brings a new check.
            self._watch_for_polling(name, world)
            hashes = {each.result.version: each.result.engine_sha256 for each in self.findings.current(name)}
            verdicts = [replace(v, engine_sha256=v.engine_sha256 or hashes.get(v.version)) for v in verdicts]
            response = self._response(name, locked, world)
            response.to_verdicts(self._own_view(name), verdicts, model.was_faulty, trial_over, model.spoilt)
            model.problem, model.failures, model.fingerprint, model.spoilt = "", 0, None, set()
        self._refresh(name)
        model.unanswered = (verdicts, self._loads.serials(name)) if model.problem else None
        if model.problem and not model.record:
            self.findings.revise(name, lambda finding: replace(finding, note=model.problem))

    def _was_capped(self, name: str) -> bool:
        """When it was checked. That says nothing of an engine that has been loaded with its full limit since."""
        measure, engines = self._stored[name].measure if name in self._stored else None, self._loads.engines.get(name)
        return bool(measure and engines and measure.allows(engines[0].model.config.max_batch_size))

    def _tend(self, name: str, index: Sequence[IndexEntry]) -> None:
        model, stored, world = self._model(name), self._stored.get(name), self._world(name)
        self._watch_for_polling(name, world)
        summary = fingerprint(stored, world, index) if stored else None
        if stored and summary == model.fingerprint and not model.is_due:
            return
        with suppress(StateBusy), self._locked(wait=0) as locked:
            model.fingerprint, model.next_try = summary, model.next_try if model.unanswered else math.inf
            try:
                world = self._world_to_change(name)
                self._end_without_check(name, locked, world)
                record = self._to_reconcile(name, world)
                if record and self._recorder and not self._settings.dry_run:
                    self._recorder.expect_reload(name)
                if record and (reconciled := reconcile(record, locked, world)).requeue_after is not None:
                    model.next_try = min(model.next_try, time.monotonic() + reconciled.requeue_after)
                    # Or our own change would cut the wait short.
                    model.fingerprint = fingerprint(reconciled.record, world, index)
            finally:
                self._refresh(name)
            if not model.unanswered:
                model.problem, model.failures = "", 0

    def _end_without_check(self, name: str, locked: LockedState, world: World) -> None:
        """An ensemble in the engine's place gets no check under this name, and a cache's new version needs none."""
        if not (record := self._own_view(name)) or record.desired.phase == "released":
            return
        if became_ensemble := observe(record, locked.state, world).became_ensemble:
            self.findings.revise(name, retired)
        if became_ensemble or (record.is_only_cache and record.measure):
            self._response(name, locked, world).release(record, policy.BECAME_ENSEMBLE)
            self._refresh(name)

    def _to_reconcile(self, name: str, world: World) -> Quarantine | None:
        model = self._model(name)
        record, last = self._own_view(name), model.record
        caught_up = model.is_no_longer_replaced(name in (world.replaced or ()))
        is_deployed = caught_up and world.may_be_new and world.mode == "explicit"
        if record and record.measure and is_deployed and not record.desired.engines:
            # What held up the change has been loaded. No hash can tell whether it is a fix, so a check must.
            record = record.with_applied(trying=False)
        if last and last.measure and not (record and record.measure):
            # Someone else released it, and their Triton need not be ours.
            if record:
                return record.with_applied(earlier=record.applied.earlier or last.measure).with_status(effect="pending")
            return policy.released(last) if world.mode == "explicit" and not self._settings.dry_run else None
        return record if record and (record.measure or record.status.effect == "pending") else None

    def _watch_for_polling(self, name: str, world: World) -> None:
        """Without load calls, only a poll or a restart changes a served config."""
        if self._settings.control_mode != "auto" or self._settings.dry_run or self._seen_polling or not world.triton:
            return
        if self._model(name).changed_without_restart(world.triton.config(name)) and not world.triton.explicit:
            log.info("Triton followed a change to the files, so it polls its repository")
            self._seen_polling = True

    def _retire_the_departed(self, listed: set[str]) -> None:
        triton = TritonControl(self._server)
        for name in self.findings.models - self._stored.keys():
            if self.findings.current(name):
                config = triton.config(name)
                other_backend = config and not uses_tensorrt(config) and not self._settings.model
                if other_backend or not (config or name in listed):
                    self.findings.revise(name, retired)

    def _serves_onnx(self, name: str) -> bool:
        record = self._stored.get(name)
        served = TritonControl(self._server).config(name) if record and record.action == "fallback" else None
        return served is not None and not uses_tensorrt(served)

    def _wants_private_copy(self, model: RetryState, verdicts: Sequence[ModelResult]) -> bool:
        record, settings = model.record, self._settings
        if not record or record.action != "cap" or record.status.on_trial:
            return False
        # At a cap of 1 with no reference there is nothing to compare, and the verdict is `inconclusive`.
        unblemished = not any(each.verdict.faulty or each.verdict is Verdict.SUSPECT for each in verdicts)
        promising = policy.all_new(record, verdicts) and unblemished and not any(each.errored for each in verdicts)
        untried = not model.copies_tried.issuperset(result.engine_sha256 for result in verdicts)
        return settings.verify_private_copy and not settings.dry_run and promising and untried

    def _response(self, name: str, locked: LockedState, world: World) -> Response:
        return Response(name, locked, world, self.findings, self._recorder)

    def _world(self, name: str, trial_failed: bool = False) -> World:
        model, record = self._model(name), self._stored.get(name)
        about_engine = not (record and record.desired.by_hand) or model.was_faulty or bool(self.findings.of(name))
        may_be_new = about_engine and not (model.trial_has_expired or trial_failed)
        triton, loads = TritonControl(self._server, self._settings), self._loads
        return World(self._settings, triton, loads.replaced(), may_be_new, self._seen_polling, loads.seen_loading())

    def _world_to_change(self, name: str, trial_failed: bool = False) -> World:
        """A load would deploy a plan that was uploaded a moment ago."""
        with suppress(BucketOutage):
            refresh(self._settings.repository, self._settings.bucket_cache_size)
        self.findings.add_hashes(name)
        return self._world(name, trial_failed)

    def _own_view(self, name: str) -> Quarantine | None:
        """The stored record, but with how our own Triton was last seen."""
        stored, own = self._stored.get(name), self._model(name).record
        if stored and own and (stored.desired.phase, stored.measure) == (own.desired.phase, own.measure):
            return stored.with_status(effect=own.status.effect, on_trial=own.status.on_trial)
        return stored

    def _refresh(self, name: str) -> None:
        self._read()
        model, record = self._model(name), self._stored.get(name)
        status, last = record and status_of(record), model.record and status_of(model.record)
        if status and status.detail and not (last and last.detail == status.detail):
            log.log(logging.WARNING if status.pending else logging.INFO, "%s: %s", name, status.detail)
        if record and status and last and status.reverts > last.reverts:
            log.warning("the quarantine of %s was undone and is made again; %s", name, how_to_end_reverts(record))
        model.follow(record)

    def _read(self) -> None:
        """While the state cannot be read, the last that was seen of it stands."""
        try:
            state = self._store.read()
        except ValidatorError as error:
            if str(error) != self._state_problem:
                log.error("%s", error)
            self._state_problem = str(error)
            return
        records = belonging_to(state.quarantines, self._settings.repository, self._settings.triton)
        self._stored, self._state_problem = {record.model: record for record in records}, ""
        self.findings.read(state)

    def _record(self, name: str) -> Quarantine | None:
        return self._models[name].record if name in self._models else None

    def _model(self, name: str) -> RetryState:
        return self._models.setdefault(name, RetryState())

    @contextmanager
    def _locked(self, wait: float) -> Iterator[LockedState]:
        """Findings are saved first, so that no failure to act loses them. A dry run can do without saving."""
        with ExitStack() as stack:
            try:
                locked = stack.enter_context(changing(self._store, wait))
                self._read()
                self.findings.save(locked)
            except StorageError as error:
                if not self._settings.dry_run or isinstance(error, StateBusy):
                    raise
                yield UnsavedState(self._store, self._store.read())
                return
            yield locked
            self.findings.save(locked)

    @contextmanager
    def _guarded(self, name: str) -> Iterator[None]:
        """One model's trouble is logged once, shown as pending, and tried again."""
        model = self._model(name)
        try:
            yield
        except TritonUnreachable:
            self.lose_triton()
            raise
        except (ValidatorError, OSError) as error:
            if str(error) != model.problem:
                log.error("cannot quarantine or release %s: %s", name, error)
            if isinstance(error, OtherEngine):
                self._loads.disown(error.model)
                self.findings.revise(error.model, lambda each: replace(each, result=each.result.without_files()))
                if self._recorder:
                    self._recorder.disown(error.model)
            model.fail(error)
