"""One model's job: probe each served version at a gentle pace, then record the verdicts and keep the evidence."""

import logging
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

from validator.check.options import CheckOptions, ProbeEvent
from validator.check.server import check_model, progress_lines
from validator.core.errors import UsageError
from validator.core.files import require_outside
from validator.core.results import GapKind, ModelResult, Report, Verdict
from validator.core.settings import Settings
from validator.inputs.remembered import Recall
from validator.repository.config.traits import uses_tensorrt
from validator.repository.files import shadows_of
from validator.serve.answers import AnswerMemory
from validator.serve.controller import QuarantineController
from validator.serve.errors import ErrorLog
from validator.serve.history import History, needs_fresh_inputs
from validator.serve.loads import LoadedModel, LoadTracker
from validator.serve.schedule import Job
from validator.serve.verdicts import VerdictTable
from validator.state.evidence import had_reference, record_for
from validator.state.failures import sizes_seen_wrong
from validator.state.record import LIMITING
from validator.triton.served import ServedModel
from validator.triton.server import TritonServer

log = logging.getLogger(__name__)
_SECONDS_FOR_UNLIKELY_CASES = 3.0
"""Of one check, so that other models do not wait long for theirs."""
_NEWER_SOURCE = "Its reference changed after the engine was loaded, and is not trusted until the next load"
_BORROWED = "It was rolled back to, and its reference is left out, since that may belong to the newer version"
_DISAGREES = "It disagrees with a newer reference. If that is its own, restart `serve`; if not, deploy its engine"
_UNKNOWN_ENGINE = "Its folder has been moved out, so it cannot be told from the engine that was quarantined"
_UNPROVEN = "capped, but the cap is unproven: single rows may be the wrong ones. To settle it, give it a `reference`"


def prepare_evidence_folder(settings: Settings) -> None:
    """Fail at start, not at the first fault."""
    if (folder := settings.evidence) is None:
        return
    require_outside("--evidence", folder, settings.repository)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"--evidence: cannot make {folder}: {error.strerror}; choose another folder") from None
    if not os.access(folder, os.W_OK | os.X_OK):
        raise UsageError(f"--evidence: cannot write to {folder}; choose another folder")


def finding(result: ModelResult) -> tuple[object, ...]:
    """Checks that agree on this need only one bundle between them."""
    return result.verdict, result.safe_batch_size, result.engine_sha256


def keep_evidence(result: ModelResult, settings: Settings, versions: Mapping[str, str]) -> None:
    from validator.report.evidence import write_evidence

    if settings.evidence:
        report = Report((result,), settings.triton, versions)
        for bundle in write_evidence(report, settings.evidence, keep_bytes=settings.evidence_bytes):
            log.info("%s version %s: the evidence is in %s", result.name, result.version, bundle)


class Interrupted(BaseException):
    """Ends a check between two probes. Not an `Exception`, which would count as the model's failure."""


class Reloaded(Interrupted):
    pass


class ModelCheck:
    def __init__(
        self,
        settings: Settings,
        server: TritonServer,
        controller: QuarantineController,
        loads: LoadTracker,
        errors: ErrorLog,
        verdicts: VerdictTable,
        job: Job,
        pause: Callable[[float], None],
        lock: AbstractContextManager[object],
    ) -> None:
        """`pause` waits between probes, and may raise `Interrupted`. `lock` guards all that the worker knows."""
        self.job, self._lock, self._quarantines = job, lock, controller.table
        self._settings, self._server, self._controller, self._loads = settings, server, controller, loads
        self._errors, self._name, self._pause = errors, job.name, pause
        self._engines = loads.identify(job.name)
        self._histories = {engine.model.version: verdicts.histories[engine.key] for engine in self._engines}
        self.ensembles = {name for engine in self._engines for name in engine.ensembles}
        self._verdicts = verdicts
        self._shadows = shadows_of(settings, job.name)
        self._memory: AnswerMemory | None = None
        self.cost = 0.0
        """An upper bound on the seconds that Triton computed for this job."""

    @property
    def is_current(self) -> bool:
        """With the lock. False once its model has been reloaded."""
        return all(map(self._loads.is_current, self._engines))

    def probe(self) -> list[ModelResult]:
        """On any thread. It takes the lock only for moments."""
        loads, started = self._loads, time.monotonic()
        with self._lock:
            own_before, shadows_before = loads.compute_seconds([self._name]), loads.compute_seconds(self._shadows)
        fresh = list(map(self._check_shielded, self._engines))
        with self._lock:
            for shadow in {name for name, _ in loads.counters}.intersection(self._shadows):
                loads.recount(shadow)
            self._require_current()
            own = loads.compute_seconds([self._name]) - own_before
            shadows = loads.compute_seconds(self._shadows) - shadows_before
        # Our waits include queueing and Triton's counters include clients, so each is a bound and the lower is nearer.
        self.cost = max(0.0, min(self.cost, own)) + max(0.0, min(time.monotonic() - started - self.cost, shadows))
        return fresh

    def conclude(self, fresh: Sequence[ModelResult], versions: Mapping[str, str], publish: Callable[[], None]) -> bool:
        """With the lock. Returns whether the model can wait for a whole interval."""
        if not self.is_current or (self._memory and self._memory.was_forgotten):
            raise Reloaded
        acted = False
        if self._memory:
            with self._errors.shield("remember answers"):
                self._memory.save(fresh[-1])
        for engine, result in zip(self._engines, fresh, strict=True):
            self._mention_cap(engine, result)
            self._histories[result.version].record(result, engine, self.job.routine)
        try:
            with self._errors.shield(f"act on the verdict of {self._name}"):
                try:
                    self._controller.add_check(self._name, fresh)
                finally:
                    self._announce(fresh)
                    publish()  # A reload can take minutes.
                self._controller.sync(self._name)
                self._controller.try_private_copy(self._name, fresh, self._check_copy)
                self._announce(fresh)
                acted = True
        finally:
            self._keep_evidence(fresh, versions)
        undecided = any(result.verdict is Verdict.INCONCLUSIVE for result in fresh)
        undecided |= any(result.verdict is Verdict.HEALTHY and result.has_gap(GapKind.OPEN) for result in fresh)
        in_doubt = any(
            each.passes for known in self._quarantines.engines.current(self._name) for each in known.failures
        )
        return acted and not (undecided or in_doubt or self._quarantines.awaits_check(self._name))

    def count_error(self) -> None:
        for history in self._histories.values():
            history.count_error()

    def _check_shielded(self, engine: LoadedModel) -> ModelResult:
        """Even a bug of ours costs only this model its verdict."""
        (name, version), limit = engine.key, engine.model.config.max_batch_size
        blank = ModelResult(name, version, Verdict.INCONCLUSIVE, "", max_batch_size=limit, engine_sha256=engine.sha256)
        blank, started = replace(blank, is_pipeline=bool(engine.model.members)), time.time()
        with self._errors.shield(task := f"check {name} version {version}"):
            if not self._is_remembered(engine):
                return self._check_served(engine, blank)
            self._memory = AnswerMemory(self._settings, engine)
            return self._memory.told(self._check_served(engine, blank, self._memory.recall))
        return replace(
            blank, summary=self._errors.cause(task), errored=True, started_at=started, finished_at=time.time()
        )

    def _is_remembered(self, engine: LoadedModel) -> bool:
        """Its newest version is, unless a response cache would answer in its place."""
        config = engine.model.config
        return engine is self._engines[-1] and uses_tensorrt(config) and not needs_fresh_inputs(config)

    def _check_served(self, engine: LoadedModel, blank: ModelResult, recall: Recall | None = None) -> ModelResult:
        """The engine that Triton serves is not always the one on disk, nor built from the source there."""
        history, records = self._histories[engine.model.version], self._quarantines.engines
        with self._lock:
            if history.load != engine.load:
                history.tried.clear()
            given = self._settings.seed if (seed := records.seed_to_repeat(self._name, blank)) is None else seed
            extra_sizes = history.extra_sizes(engine.model.config.max_batch_size, rotate=self.job.routine)
            known_wrong = records.is_wrong_within_limit(self._name, blank)
            known_wrong |= history.pipeline_fault(engine) is Verdict.BATCH_DIVERGENT
            # A pipeline shares its engines' memories, or each would take the other's probes for clients.
            parts = filter(None, (engine, *(self._loads.engine(member.key) for member in engine.model.engines)))
            clients = {part.key: self._verdicts.histories[part.key].clients_of(part) for part in parts}
            seed = history.choose_seed(engine, given, self._room_for(history))
        check = partial(self._check, engine.model, extra_sizes, recall, clients=clients, known_wrong=known_wrong)
        result = check(seed, cache=history.answers)
        if result.verdict is not Verdict.HEALTHY and self._may_borrow_reference(result):
            result = check(given, use_reference=False).remarking(_BORROWED)
        elif result.reference and result.verdict is not Verdict.HEALTHY and engine.has_newer_source(self._settings):
            disagrees = result.verdict is Verdict.WRONG and not engine.has_successor(self._settings)
            result = check(given, use_reference=False).remarking(_NEWER_SOURCE)
            if disagrees and result.verdict is Verdict.HEALTHY:
                result = result.overruled(Verdict.INCONCLUSIVE, _DISAGREES)
        with self._lock:
            if earlier := records.engine_still_served(result):
                self._loads.disown(self._name, engine.model.version, earlier)
                engine = replace(engine, disowned=True, sha256=earlier)
            record = self._quarantines.stored.get(self._name)
        if result.verdict is Verdict.HEALTHY and not engine.sha256 and record and record.applied.moved_out:
            result = result.overruled(Verdict.INCONCLUSIVE, _UNKNOWN_ENGINE)
        if engine.is_on_disk(self._settings):
            return replace(result, engine_sha256=engine.sha256 or result.engine_sha256)
        if engine.stamps or engine.disowned:
            result = result.remarking("The plan on disk is not the one that Triton serves")
        return replace(result, engine_sha256=engine.sha256, engine_path=None)

    def _may_borrow_reference(self, result: ModelResult) -> bool:
        """A rollback brings back the engine, and not a shadow or a file that was deployed with the next one."""
        with self._lock:
            record = self._quarantines.stored.get(self._name)
        if not (result.reference and record and record.barred and record.mitigation):
            return False
        source = result.reference.onnx_path
        return result.version in record.mitigation.hashes and not (source and source.parent.name == result.version)

    def _check_copy(self, copy: ServedModel) -> ModelResult:
        result = self._check(copy, (), None, self._settings.seed)
        self._histories[copy.version].count_check(result)
        return result

    def _check(
        self, model: ServedModel, extra_sizes: tuple[int, ...], recall: Recall | None, seed: int | None, **how: Any
    ) -> ModelResult:
        """`how` goes to `check_model`."""
        settings = self._settings.model_copy(update={"seed": seed})
        history, counted, mention = self._histories[model.version], 0, progress_lines(log.info)

        def on_step(step: ProbeEvent) -> None:
            nonlocal counted
            history.count_probe(step.rows_sent - counted, step.seconds)
            counted = step.rows_sent
            self.cost += step.seconds
            mention(step)
            with self._lock:
                self._require_current()
            self._pause(0 if step.is_urgent else step.seconds * (1 / settings.probe_duty - 1))

        with self._lock:
            options = replace(self._options(model), on_step=on_step, extra_sizes=extra_sizes, recall=recall)
        return check_model(self._server, settings, model, options, as_name=self._name, **how)

    def _options(self, model: ServedModel) -> CheckOptions:
        settings, history = self._settings, self._histories[model.version]
        known = self._quarantines.engines.faults(self._name)
        caps = not settings.dry_run and settings.for_model(self._name).on_batch_divergent in LIMITING
        options = CheckOptions(also_sizes=frozenset(sizes_seen_wrong(known)), can_contain=caps and not model.members)
        # Otherwise a verdict can clear a fault, a doubt or a quarantine, whose cause may lie in any case.
        is_in_doubt = history.checked and history.checked.verdict is Verdict.SUSPECT
        if not (known or is_in_doubt or self._quarantines.is_quarantined(self._name)):
            options = replace(options, seconds=_SECONDS_FOR_UNLIKELY_CASES, tried=history.tried)
        limit, current = model.config.max_batch_size, self._quarantines.engines.current(self._name)
        if any(each.result.provisional and limit <= (each.result.safe_batch_size or 0) for each in current):
            options = replace(options, settles_cap=True)
        return options

    def _room_for(self, history: History) -> int:
        """No served model loses its answers to another: checks go round, so evicting the oldest would never hit."""
        for key, other in self._verdicts.histories.items():
            if self._loads.engine(key) is None:
                other.answers.clear()
        taken = sum(other.answers.size for other in self._verdicts.histories.values() if other is not history)
        return self._settings.reference_cache_bytes - taken

    def _require_current(self) -> None:
        self._loads.recount(self._name)
        if not self.is_current:
            raise Reloaded

    def _mention_cap(self, engine: LoadedModel, result: ModelResult) -> None:
        if self._histories[result.version].load == engine.load or not self._quarantines.record(self._name):
            return
        if not self._quarantines.statuses()[self._name].in_effect:
            return
        known = record_for(self._quarantines.engines.of(self._name), result)
        fault, is_healthy = known.result if known else result, result.verdict is Verdict.HEALTHY
        is_capped = known and 0 < (result.max_batch_size or 0) <= (fault.safe_batch_size or 0)
        # Under a cap of 1 there may be nothing left to compare, and that is what the cap is for.
        if is_capped and fault.verdict.faulty and (is_healthy or result.is_right_so_far):
            is_unproven = fault.unproven and not (is_healthy and had_reference(result))
            level, state = (logging.WARNING, _UNPROVEN) if is_unproven else (logging.INFO, "contained")
        else:
            level, state = _level(result), f"{result.verdict}" + f": {result.one_line}" * (not is_healthy)
        log.log(level, "under quarantine, %s version %s is %s", *engine.key, state)

    def _announce(self, fresh: Sequence[ModelResult]) -> None:
        checked = [self._histories[result.version].checked or result for result in fresh]
        for result in self._verdicts.standing(self._name, checked):
            if (news := (finding(result), result.previous)) != (history := self._histories[result.version]).announced:
                history.announced = news
                name, version = result.name, result.version
                log.log(_level(result), "%s version %s is %s: %s", name, version, result.verdict, result.one_line)

    def _keep_evidence(self, fresh: Sequence[ModelResult], versions: Mapping[str, str]) -> None:
        for result in fresh:
            if result.evidence and finding(result) != (history := self._histories[result.version]).evidenced:
                with self._errors.shield("write evidence"):
                    keep_evidence(result, self._settings, versions)
                    history.evidenced = finding(result)


def _level(result: ModelResult) -> int:
    return logging.INFO if result.verdict is Verdict.HEALTHY and not result.has_other_answers else logging.WARNING
