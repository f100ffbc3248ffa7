"""Carry out one action. Whatever it learns goes into the saved record."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from validator.core.errors import Refused, Rejected
from validator.quarantine.effects import copies, fallback, split, version_folders
from validator.quarantine.effects.files import move_back, move_out, touch_versions, write_config
from validator.quarantine.effects.triton import TritonControl, hold_place, unload_own, unmask
from validator.quarantine.effects.validation import validated
from validator.quarantine.repositories import Repositories
from validator.quarantine.rules import actions as do
from validator.quarantine.rules.decide import QUIET_SECONDS
from validator.quarantine.rules.diff import Diff, served_diff
from validator.quarantine.rules.mitigations import profiles_to_drop, with_mitigation
from validator.quarantine.rules.policy import attempting
from validator.repository.config.marks import marked
from validator.state.record import Quarantine
from validator.state.store import LockedState


def perform(action: do.Action, change: Diff, locked: LockedState, triton: TritonControl | None) -> None:
    record, files = locked.saved(change.record), change.seen.files
    match action:
        case do.Reject():
            raise Rejected(action.reason)
        case do.Settle():
            time.sleep(QUIET_SECONDS)
        case do.Validate():
            locked.put(validated(change, triton))
        case do.CountRevert():
            locked.audit(record.model, "notice a revert", "our change is gone, so it is made again")
            for edit in action.edits:
                locked.keep_edit(edit)
        case do.KeepEdit():
            locked.keep_edit(action.edit)
        case do.WriteConfig():
            write_config(locked, files[action.model], action.edit, record.model, _why(record))
        case do.Touch() | do.Rearm():
            touch_versions(files[action.model])
        case do.Resplit():
            locked.put(validated(Diff(attempting(record, record.mitigation), change.seen, change.settings), triton))
        case do.AddSecondModel() if record.mitigation:
            split.add_second_model(locked, change, files[record.model], record.mitigation)
        case do.FillPlaceholder() if record.mitigation:
            split.fill_placeholder(locked, files[record.model], record.mitigation)
        case do.Unmask():
            unmask(locked, change)
        case do.RemoveSecondModel():
            split.remove_second_model(locked, change, triton, action.model)
        case do.CopyOnnx():
            fallback.add_copies(locked, change)
        case do.RemoveCopies():
            fallback.remove_copies(locked, record)
        case do.HideVersions() if record.mitigation:
            version_folders.hide(locked, change, record.mitigation, _why(record))
        case do.RestoreVersions():
            version_folders.restore(locked, change, _why(record))
        case do.MoveFolders():
            move_out(locked, record, [files[step.model].folder for step in change.on_disk.steps])
        case do.RestoreFolders():
            key = record.key
            move_back(locked, record, Repositories(key.repositories, key.config_name, locked.state.edits))
        case _ if triton:
            _ask_triton(action, change, locked, triton)


def _ask_triton(action: do.Action, change: Diff, locked: LockedState, triton: TritonControl) -> None:
    record, name, timeout = locked.saved(change.record), action.model, change.settings.timeout
    match action:
        case do.RemovePrivateCopy():
            unload_own(locked, triton, change, record.applied.private_copy, record.model)
            locked.put(record.with_applied(private_copy=""))
        case do.LeavePlaceholder():
            split.leave_placeholder(locked, change, triton, name)
        case do.CompareEngines():
            with _undoable(locked, record):
                copies.require_same_engine(locked, triton, change, name, action.optional)
        case do.Hold():
            locked.audit(record.model, f"hold {name}", "loading its ensemble would otherwise deploy it from disk")
            with _undoable(locked, record):
                triton.load(name, action.config)
        case do.Override():
            step = change.in_triton.step(name)
            diff = served_diff(step) if step and change.by_override else ""
            locked.audit(record.model, f"override {name}", _why(record), diff)
            with _undoable(locked, record, action.optional):
                _override(action, change, locked, triton)
        case do.Load():
            locked.audit(record.model, f"load {name}", _why(record))
            if name in change.seen.served:  # An override outlives a load, unless the folder has changed.
                touch_versions(change.seen.files[name])
            elif record.mitigation and name == record.mitigation.second_name:
                hold_place(locked, triton, change, name, record.model, change.protected_versions)
            with _undoable(locked, record, action.optional):
                triton.load(name)
        case do.Unload():
            locked.audit(name, f"unload {name}", record.desired.reason)
            triton.unload(name, timeout)


def _override(action: do.Override, change: Diff, locked: LockedState, triton: TritonControl) -> None:
    """No call tells which profiles admit a cap, so Triton is asked by trial."""
    mitigation, own = change.record.mitigation, change.in_triton.own
    trials = [(mitigation, action.config)]
    if own and mitigation and mitigation.action == "cap" and action.model == change.model:
        for guess in profiles_to_drop(own.source.original):
            candidate = replace(mitigation, dropped_profiles=guess)
            config = marked(with_mitigation(own.source.original, candidate), own.source.original)
            if action.config.HasField("version_policy"):
                config.version_policy.CopyFrom(action.config.version_policy)
            trials += [(candidate, config)] * (candidate != mitigation)
    rejections = []
    for accepted, config in trials:
        try:
            triton.load(action.model, config)
        except Rejected as rejection:
            rejections.append(rejection)
            if "binding dimension" not in str(rejection):  # Anything else, such as memory, is no profile's fault.
                break
        else:
            record = locked.saved(change.record).with_applied(mitigation=accepted)
            if not config.max_batch_size and action.model == change.model and (served := triton.config(action.model)):
                record = record.with_applied(original_limit=served.max_batch_size)  # A new engine may fill in less.
            locked.put(record)
            return
    raise rejections[0]


@contextmanager
def _undoable(locked: LockedState, record: Quarantine, optional: bool = False) -> Iterator[None]:
    """Only a new change is undone. One that Triton has served before is tried again later."""
    try:
        yield
    except Rejected as rejection:
        if optional:
            locked.audit(record.model, "carry on", str(rejection))
        elif record.applied.trying:
            raise
        else:
            raise Refused(str(rejection)) from rejection


def _why(record: Quarantine) -> str:
    if record.mitigation:
        return f"{record.mitigation}: {record.desired.reason}"
    return record.applied.obstacle or "it is released"
