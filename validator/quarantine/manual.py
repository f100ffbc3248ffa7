"""Quarantine and release by hand."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from validator.core.errors import Refused, Rejected, TritonUnreachable, UsageError
from validator.core.files import require_outside
from validator.core.paths import identity_of
from validator.core.results import ModelResult
from validator.core.settings import Settings
from validator.core.text import versions_named
from validator.quarantine.effects.triton import TritonControl
from validator.quarantine.observe import Context, observe
from validator.quarantine.reconcile import apply, changing, prepare, reconcile, release, whom_it_hits
from validator.quarantine.repositories import Repositories
from validator.quarantine.rules import policy
from validator.quarantine.rules.diff import Diff, hashes_of
from validator.quarantine.rules.policy import require_one_plan, require_proof, stale_caches
from validator.repository.config.traits import ensembles_above, members_of
from validator.repository.files import hidden_versions, open_repositories
from validator.state.answers import answer_files, forget_answers
from validator.state.evidence import retired
from validator.state.history.files import HistoryFiles
from validator.state.history.recorder import Recorder
from validator.state.keys import key_for
from validator.state.record import LIMITING, EngineRecord, Inaction, Mitigation, Quarantine, State
from validator.state.status import belonging_to, status_of
from validator.state.store import FORGET, LockedState, Store
from validator.triton.server import TritonServer

_PROVEN = "a report shows the engine right at full size"
_UNTRIED = (
    "No server was asked. If the engine has no profile that admits the cap, Triton will not start until you release it."
)


@dataclass(frozen=True)
class ChangeResult:
    model: str
    diff: str
    notes: tuple[str, ...]
    done: bool
    """Triton serves the change; or, offline or in a dry run, as much is done as was asked."""
    detail: str = ""


@contextmanager
def by_hand(settings: Settings, offline: bool) -> Iterator["Operator"]:
    open_repositories(settings)
    require_outside("--state-dir", settings.state_dir, settings.repository)
    if offline:
        yield Operator(Context(settings, None))
    else:
        with TritonServer(settings) as server:
            yield Operator(Context(settings, TritonControl(server, settings)))


class Operator:
    def __init__(self, context: Context) -> None:
        self._context, self._settings = context, context.settings
        self._store = Store(context.settings.state_dir)
        self._address = context.settings.triton if context.triton else None
        # Also in a dry run, whose trial request the next command would otherwise take for a client's.
        self._recorder = Recorder(context.triton.server, HistoryFiles(context.settings)) if context.triton else None

    def releasable(self) -> list[str]:
        records = self._records(self._store.read())
        return [record.model for record in records if record.held or record.status.effect == "pending"]

    def left_behind(self, released_any: bool) -> list[str]:
        """Signs that `release --all` was pointed at the wrong state, repository or Triton."""
        settings, state = self._settings, self._store.read()
        planned = {Path(edit.path).resolve() for edit in state.edits} if settings.dry_run else set()
        signs = [
            f"{path} still has a `# triton-validator:` comment. Check --state-dir, or undo that edit by hand"
            for path in Repositories(settings.repository, settings.model_config_name).commented()
            if path.resolve() not in planned
        ]
        models = () if settings.dry_run else (path for root in settings.repository for path in root.glob("*/"))
        moved = (path for folder in models for path in hidden_versions(folder).values())
        signs += [f"{path} is still rolled back. Check --state-dir, or move that folder back by hand" for path in moved]
        elsewhere = () if released_any else (record for record in state.quarantines if record.held)
        return signs + [
            f"{record.model} is quarantined in {record.key.place}, which neither --repository nor --triton names"
            for record in elsewhere
        ]

    def still_moved_out(self) -> list[str]:
        records = self._records(self._store.read())
        return [record.model for record in records if record.applied.moved_out and not record.held]

    def quarantine(self, model: str, wanted: Mitigation, reason: str) -> ChangeResult:
        settings = self._settings
        if self._address is None and not settings.repository:
            raise UsageError("--offline edits files, so it needs --repository")
        if self._address is None and wanted.action == "unload" and settings.control_mode not in ("poll", "none"):
            raise UsageError("an unload offline moves folders, which needs --control-mode poll or none")
        if settings.dry_run:
            with self._recording(model):
                change = self._plan_quarantine(self._store.read(), model, wanted, reason)
                return self._result(change, impact=whom_it_hits(change, self._recorder))
        with changing(self._store, settings.load_timeout) as locked, self._recording(model):
            before = self._find(locked.state, model)
            change = self._plan_quarantine(locked.state, model, wanted, reason)
            impact = whom_it_hits(change, self._recorder)
            self._record_suspicion(change, locked.state)
            try:
                record = apply(change.record, locked, self._context, patient=True).record
            except Rejected:
                self._withdraw(locked, locked.saved(change.record), before)
                raise
            self._revise(locked, model, lambda each: replace(each, inaction=Inaction()))
            return self._result(change, observe(record, locked.state, self._context), impact)

    def release(self, model: str, report: Sequence[ModelResult] | None, force: bool, forget: bool) -> ChangeResult:
        state = self._store.read()
        if forget and not self._find(state, model) and (self._engines(state, model) or self._answers(state, model)):
            if not self._settings.dry_run:
                with changing(self._store, self._settings.load_timeout) as locked:
                    self._forget(locked, model)
            return ChangeResult(model, "", (), True, "It was not quarantined, and its findings are forgotten.")
        if self._settings.dry_run:
            return self._result(self._plan_release(state, model, report, force, forget))
        with changing(self._store, self._settings.load_timeout) as locked, self._recording(model):
            change = self._plan_release(locked.state, model, report, force, forget)
            if (before := self._find(locked.state, model)) and before.held:
                why = "by hand, without proof" if force or forget else _PROVEN
                why = policy.BECAME_ENSEMBLE if change.became_ensemble else why
                why = "the response cache goes on again, by hand" if before.is_only_cache else why
                try:
                    record = release(change.record, why, locked, self._context, patient=True).record
                except Rejected:
                    self._withdraw(locked, locked.saved(before), before)
                    raise
            else:
                record = reconcile(change.record, locked, self._context, patient=True).record
            if forget:
                self._forget(locked, model)
            elif record.desired.proven or change.became_ensemble:
                self._revise(locked, model, retired)
            if force or (before and before.is_only_cache):
                self._revise(locked, model, lambda each: replace(each, spoilt_cache=False))
            now = observe(record, locked.state, self._context)
            if self._recorder and record.status.effect == "served":
                self._recorder.read(model)
                self._recorder.identify(model, now.engines)
            return self._result(change, now)

    @contextmanager
    def _recording(self, model: str) -> Iterator[None]:
        """Our reload resets the statistics, and our requests are no client's."""
        if self._recorder is None:
            yield
            return
        self._recorder.read(model)
        try:
            with self._recorder.watching(model):
                yield
        finally:
            with suppress(TritonUnreachable):
                self._recorder.read(model)
                self._recorder.read_all()
            self._recorder.save(model)

    def _record_suspicion(self, change: Diff, state: State) -> None:
        if recorder := self._recorder:
            recorder.identify(change.model, change.engines)
            for engine in filter(lambda each: each.current, self._engines(state, change.model)):
                recorder.judge(engine.result, is_tensorrt=False, may_clear=False)
            recorder.distrust(change.record)
            recorder.save_changes()

    def _plan_quarantine(self, state: State, model: str, wanted: Mitigation, reason: str) -> Diff:
        before = self._find(state, model)
        current = before.mitigation if before else None
        if wanted.action == "split" and not wanted.limit:
            wanted = replace(wanted, limit=(current and current.limit) or 1)
        if current and current.action in LIMITING and current.limit < wanted.limit:
            raise Refused(f"{model} is already capped at {current.limit}; to raise that, release it first")
        if before and policy.ends_rollback(before, wanted) and (back := self._would_return(before, state)):
            raise Refused(f"a {wanted.action} would end the {current}, and serve {back} again; use `release` for that")
        asked = policy.wanting(before, key_for(self._settings, model), wanted, reason, time.time())
        faulty = [each.sha256 for each in self._engines(state, model) if each.current]
        asked = policy.about(asked, faulty).with_desired(had_fault=asked.desired.had_fault or bool(faulty))
        change = prepare(asked.with_desired(by_hand=True), state, self._context)
        if 0 < (limit := change.record.applied.original_limit) < wanted.limit:
            raise Refused(f"{model} allows only {limit}, so a cap at {wanted.limit} would lower nothing")
        if self._address is None and change.obstacle:
            raise Refused(f"{change.obstacle}, so the change cannot be written. It would be:\n{change.as_text()}")
        return change

    def _plan_release(
        self, state: State, model: str, report: Sequence[ModelResult] | None, force: bool, forget: bool
    ) -> Diff:
        if (before := self._find(state, model)) is None:
            raise Refused(f"{model} is not quarantined; `status` lists what is. Check --state-dir and --repository")
        record = replace(before, key=key_for(self._settings, model, before.key))
        record = policy.released(record, force and not forget) if before.held or forget else record
        change = observe(record, state, self._context)
        if not before.applied.moved_out and (above := _stranded(change)):
            raise Refused(
                f"its folder is gone, and the ensembles that we lowered still name it: {', '.join(above)}. "
                "Put it back or take it out of them, then release again"
            )
        if change.became_ensemble or before.is_only_cache:
            record = policy.released(record)
        elif before.held and (force or forget):
            record = record.with_desired(versions=change.served.versions if change.served else ())
        elif before.held:
            if back := self._would_return(before, state):
                raise Refused(
                    f"a release would serve {back} again. Deploy a newer version, or delete what was "
                    "rolled back. Or pass --force, and accept its answers"
                )
            if report is None:
                raise Refused(
                    f"{model} needs proof that its engine is right at full size: run `canary --json REPORT` on it and "
                    "pass --verified REPORT. Or pass --force, and accept wrong answers if it is not"
                )
            engines = change.seen.engines
            limit = (change.file and change.file.source.original.max_batch_size) or before.applied.original_limit
            require_one_plan(change.seen.plans)
            require_proof(before, [each.result for each in self._engines(state, model)], engines, limit, report)
            record = record.with_desired(proven=tuple(sorted(hashes_of(engines))))
            spoilt = {*before.desired.versions, *(each.version for each in self._engines(state, model))}
            if stale := stale_caches(Diff(record, change.seen, self._settings), spoilt):
                proven = before.with_desired(proven=record.desired.proven)
                asked = policy.without_caches(proven, stale, record.desired.proven, _PROVEN, time.time())
                return prepare(asked, state, self._context)
        return Diff(record, change.seen, self._settings)

    def _would_return(self, record: Quarantine, state: State) -> str:
        back = record.barred and observe(record, state, self._context).versions.would_return
        return versions_named(back) if back else ""

    def _withdraw(self, locked: LockedState, record: Quarantine, before: Quarantine | None) -> None:
        """The operator has been told, so nothing of this change stays pending but its undoing."""
        if before:
            record = replace(record, desired=before.desired).with_applied(obstacle=before.applied.obstacle)
            # Undoing a change that overtook a release also undoes that release.
            locked.put(policy.attempting(record, None) if record.mitigation and not record.held else record)
        elif observe(record, locked.state, self._context).unfinished:
            locked.put(policy.released(record))
        else:
            locked.drop(record)

    def _result(self, planned: Diff, now: Diff | None = None, impact: Sequence[str] = ()) -> ChangeResult:
        """`now` is None in a dry run."""
        record, own, notes = (now or planned).record, planned.plan.own, [*planned.plan.notes, *impact]
        if self._address is None and record.action in LIMITING:
            notes.append(_UNTRIED)
        limit, was = own.target.max_batch_size if own else 0, record.applied.original_limit
        if not record.held and 0 < limit < was:
            notes.append(f"max_batch_size stays at {limit}, not {was}: that value is not our edit.")
        if not record.held and (earlier := planned.record.applied.earlier) and earlier.barred:
            notes.append(
                f"This ends the rollback from {versions_named(earlier.barred_hashes)}, which can be served again."
            )
        if planned.seen.doubted and not record.held and not record.desired.proven:
            notes.append("The plan on disk is not the one that was found faulty, and it is the one that Triton loads.")
        if now is None and planned.obstacle:
            notes.append(f"No file would be written: {planned.obstacle}.")
        done = now is None or _is_done(now)
        return ChangeResult(record.model, planned.as_text(), tuple(notes), done, status_of(record).detail)

    def _forget(self, locked: LockedState, model: str) -> None:
        roots = list(map(identity_of, self._roots(locked.state, model)))
        locked.audit(model, FORGET, "by hand", repositories=roots, triton=self._address)
        forget_answers(self._answers(locked.state, model))
        self._revise(locked, model, lambda _: None)

    def _answers(self, state: State, model: str) -> list[Path]:
        return answer_files(self._store.folder, model, self._roots(state, model), self._address)

    def _revise(self, locked: LockedState, model: str, revise: Callable[[EngineRecord], EngineRecord | None]) -> None:
        own = self._engines(locked.state, model)
        revised = (revise(engine) if engine in own else engine for engine in locked.state.engines)
        locked.update(engines=tuple(filter(None, revised)))

    def _engines(self, state: State, model: str) -> list[EngineRecord]:
        ours = belonging_to(state.engines, self._roots(state, model), self._address)
        return [each for each in ours if each.key.model == model]

    def _roots(self, state: State, model: str) -> Sequence[Path | str]:
        record = self._find(state, model)
        return self._settings.repository or (record.key.repositories if record else ())

    def _records(self, state: State) -> list[Quarantine]:
        return belonging_to(state.quarantines, self._settings.repository, self._address)

    def _find(self, state: State, model: str) -> Quarantine | None:
        matches = [record for record in self._records(state) if record.model == model]
        if len(matches) > 1:
            places = " and ".join(record.key.place for record in matches)
            raise UsageError(f"{model} is quarantined in {places}; say which with --repository")
        return matches[0] if matches else None


def _stranded(change: Diff) -> list[str]:
    """The ensembles above a model whose folder is gone. It may come back capped, so they must not be raised."""
    files = {} if change.file else change.seen.files
    above = ensembles_above(change.model, {name: members_of(file.source.current) for name, file in files.items()})
    return [name for name in above if files[name].content != files[name].original]


def _is_done(change: Diff) -> bool:
    record = change.record
    if change.seen.mode != "offline":
        return record.status.effect == "served" or (record.status.effect == "not_loaded" and not record.held)
    if record.applied.moved_out:
        return record.held
    removed = not record.held and bool(record.key.repository) and Path(record.key.repository).is_dir()
    return bool(change.file or removed) and not change.unfinished
