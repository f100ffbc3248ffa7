"""Bring the repository and Triton in line with one record, and undo what Triton rejects.

`serve` and the commands both come through here.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from validator.core.errors import BucketOutage, OtherEngine, Refused, Rejected
from validator.core.paths import url_of
from validator.core.text import naming
from validator.quarantine.effects.container import RestartFailed, restart
from validator.quarantine.effects.perform import perform
from validator.quarantine.effects.validation import validated
from validator.quarantine.observe import Context, observe
from validator.quarantine.rules import policy
from validator.quarantine.rules.actions import SOON, Action, Done, KeepEdit, Restart, Settle
from validator.quarantine.rules.decide import next_action
from validator.quarantine.rules.diff import Diff, hashes_of
from validator.quarantine.rules.progress import pending
from validator.state.history.recorder import Recorder
from validator.state.journal import recover
from validator.state.keys import key_for
from validator.state.record import LIMITING, Quarantine, State
from validator.state.store import LockedState, Store


class Reconciled(NamedTuple):
    record: Quarantine
    requeue_after: float | None


class _DidNotStart(Rejected):
    pass


@contextmanager
def changing(store: Store, wait: float, dry_run: bool = False) -> Iterator[LockedState]:
    with store.locked(wait) as locked:
        recover(locked, dry_run)
        yield locked


def prepare(record: Quarantine, state: State, context: Context) -> Diff:
    """The change that would put `wanted` in force. Raises `Refused` where that is not safe, and saves nothing."""
    record = replace(record, key=key_for(context.settings, record.model, record.key))
    record = policy.attempting(record, record.desired.wanted).with_applied(validated="")
    change = _in_full_view(record, state, context)
    # Only in explicit mode can we learn whether a plan that replaced the faulty one is being served.
    if record.desired.by_hand and (change.seen.mode == "explicit" or not change.seen.doubted):
        record = policy.about(record, hashes_of(change.engines))
    served = change.served.versions if change.served else change.coming(record.model)
    record = record.with_desired(versions=tuple(sorted({*record.desired.versions, *served})))
    # Gross errors call for a cap of 1 whether or not the engine takes a single row.
    is_guess = any(each.result.gross_errors for each in state.engines if each.key.model == record.model)
    record = validated(
        Diff(record, change.seen, context.settings), context.triton, not (record.desired.by_hand or is_guess)
    )
    return observe(record, state, context)


def _in_full_view(record: Quarantine, state: State, context: Context) -> Diff:
    change = observe(record, state, context)
    if change.seen.outage:
        raise BucketOutage(change.seen.outage)
    return change


def whom_it_hits(change: Diff, recorder: Recorder | None) -> list[str]:
    """For a cap that is about to be made. Afterwards the statistics are gone, and refusals are counted nowhere."""
    wanted = change.record.desired.wanted
    above = change.in_triton.ensembles
    impact = recorder.impact(change.model, wanted.limit, above) if recorder and wanted.action == "cap" else None
    return impact.sentences(can_split=not (change.file and url_of(change.file.folder))) if impact else []


def apply(record: Quarantine, locked: LockedState, context: Context, patient: bool = False) -> Reconciled:
    locked.audit(record.model, f"quarantine: {record.mitigation}", record.desired.reason)
    if context.triton:  # A model that never ran may have become an ensemble unseen, and Triton would drop it.
        context.triton.configs.reread_unused()
    return reconcile(record, locked, context, patient)


def release(record: Quarantine, why: str, locked: LockedState, context: Context, patient: bool = False) -> Reconciled:
    # Refuses, before anything is recorded, a config that no longer parses.
    _in_full_view(record, locked.state, context).as_text()
    locked.audit(record.model, "release by force" if record.desired.phase == "forced" else "release", why)
    return reconcile(record, locked, context, patient)


def reconcile(record: Quarantine, locked: LockedState, context: Context, patient: bool = False) -> Reconciled:
    """Raises `Rejected` after undoing the change. With `patient`, it also waits for a Triton that may be polling."""
    if context.triton and not context.settings.dry_run:
        record = record.with_applied(explicit=context.triton.explicit)
    record = locked.put(replace(record, key=key_for(context.settings, record.model, record.key)))
    try:
        return _converge(record, locked, context, patient)
    except Rejected as rejection:
        if not context.settings.dry_run:
            _undo(record, rejection, locked, context, patient)
        raise
    except Refused as refusal:
        if (record := locked.saved(record)).status.effect == "pending":
            locked.put(record.with_status(detail=f"{refusal}."))
        raise


def _undo(record: Quarantine, rejection: Rejected, locked: LockedState, context: Context, patient: bool) -> None:
    locked.audit(record.model, "undo the change", str(rejection))
    was_releasing = record.is_releasing
    record = policy.undone(locked.saved(record), str(rejection), time.time())
    if isinstance(rejection, OtherEngine) and rejection.model == record.model:
        unserved = observe(record, locked.state, context).engines.values()
        record = record.with_desired(engines=tuple(each for each in record.desired.engines if each not in unserved))
    blamed = record.desired.engines
    if was_releasing and blamed:  # The full limit is our doing, not a deployment, so a new engine is capped again.
        record = policy.about(record, observe(record, locked.state, context).seen.engines.values())
    locked.put(record)
    try:
        if isinstance(rejection, _DidNotStart) and context.triton:
            record = _converge(record, locked, replace(context, triton=None), patient).record
            container = context.settings.restart_container
            locked.audit(record.model, f"restart the container {container}", "the change is undone")
            restart(context.settings, context.triton.server)
        _converge(record, locked, replace(context, may_be_new=False), patient)
    finally:
        if was_releasing:
            locked.put(locked.saved(record).with_desired(engines=blamed))


def _converge(record: Quarantine, locked: LockedState, context: Context, patient: bool) -> Reconciled:
    done: list[Action] = []
    lagged = False
    while True:
        change = observe(record, locked.state, context)
        lagged = lagged or (context.mode == "auto" and bool(change.lagging))
        step = next_action(change, done, time.time())
        if isinstance(step, Action):
            done.append(step)
            failure = _take(step, change, locked, context)
            record = locked.saved(record)
            if failure is None:
                continue
            step = failure
        record = locked.put(step.applied_to(record))
        if not (patient and step.requeue_after == SOON):
            break
        time.sleep(SOON)
    followed = lagged and record.status.effect == "served" and not any(isinstance(each, Restart) for each in done)
    if context.mode == "poll" or (context.mode == "auto" and followed and not context.settings.dry_run):
        record = locked.put(record.with_applied(polled=True))
    if record.desired.phase == "released" and record.status.effect != "pending":
        locked.drop(record)
    return Reconciled(record, step.requeue_after)


def _take(action: Action, change: Diff, locked: LockedState, context: Context) -> Done | None:
    """Returns a status if the action cannot be taken."""
    if context.settings.dry_run and not isinstance(action, KeepEdit | Settle):
        command = _as_asked(change.record)
        advice = "it stays on" if change.record.is_only_cache else f"run `triton-validator {command}` to finish this"
        stopped = pending(change, f"The sidecar is a dry run, so {advice}.")
        return Done(replace(stopped.status, proposal=change.patches() if change.record.held else {}))
    locked.put(action.intent(change.record, time.time()))
    if isinstance(action, Restart):
        return _restart(action, change, locked, context)
    perform(action, change, locked, context.triton)
    return None


def _as_asked(record: Quarantine) -> str:
    if not record.held:
        return naming(record.model, "release")
    mitigation = record.desired.wanted
    limit = ["--max-batch-size", str(mitigation.limit)] * (mitigation.action in LIMITING)
    return naming(record.model, "quarantine", "--action", mitigation.action, *limit)


def _restart(action: Restart, change: Diff, locked: LockedState, context: Context) -> Done | None:
    container, before = context.settings.restart_container or "", locked.state.restarts
    locked.audit(action.model, f"restart the container {container}", "mode none reads configs only at start")
    locked.update(restarts={**before, container: time.time()})
    try:
        if context.triton and not restart(context.settings, context.triton.server):
            raise _DidNotStart(f"Triton did not start with the change; see the log of {container}")
    except RestartFailed as error:
        locked.update(restarts=before)
        return pending(change, f"{action.done} But we {error}.", requeue_after=5)
    return None
