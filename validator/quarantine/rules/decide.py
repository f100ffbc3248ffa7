"""Choose the one next step for a quarantine. A first attempt, a retry and a restart all take this path."""

from collections.abc import Collection, Iterator

from validator.core.paths import shown, url_of
from validator.quarantine.rules import actions as do
from validator.quarantine.rules.actions import SOON, Action, Done
from validator.quarantine.rules.diff import Diff, hashes_of
from validator.quarantine.rules.loads import Loads
from validator.quarantine.rules.mitigations import fingerprint
from validator.quarantine.rules.progress import awaiting_check, awaiting_triton, outcome, pending
from validator.quarantine.rules.split import (
    awaiting_release,
    following_deployments,
    is_amended,
    retiring_engines,
    serving_the_engine,
)
from validator.repository.config.splitting import engine_behind
from validator.repository.config.traits import uses_tensorrt
from validator.state.record import COPY_NAME, Status

QUIET_SECONDS = 0.3
"""A file that stays the same for this long is no longer being written."""


def next_action(change: Diff, done: Collection[Action], now: float) -> Action | Done:
    """The first step that applies and is not among those `done`, so a loop over it ends."""
    step = next(step for step in _steps(change, done, now) if step not in list(done))
    is_harmless = step.status.effect != "pending" if isinstance(step, Done) else isinstance(step, do.KeepEdit)
    # A load might deploy an upload that we cannot see, and what looks like a revert may be a fix.
    return pending(change, change.seen.outage, 2) if change.seen.outage and not is_harmless else step


def _steps(change: Diff, done: Collection[Action], now: float) -> Iterator[Action | Done]:
    """In order. Nothing after a `Done` or a `Reject` is reached."""
    record, model, applied = change.record, change.model, change.record.applied
    loads, unloads = Loads(change, done), record.action == "unload"
    if applied.masks:
        yield do.Unmask(model)
    if applied.private_copy and change.seen.mode != "offline":
        yield do.RemovePrivateCopy(model)
    if applied.moved_out and not unloads:
        yield do.RestoreFolders(model)
    # Where Triton reads the disk by itself, a version comes back only to a config that is ready for it.
    if change.versions.to_restore and not change.obstacle and (change.may_load or model not in change.writes):
        yield do.RestoreVersions(model)
    if record.mitigation:
        yield from _deployment(change, done, now)
        yield from _preparation(change, loads, now)
    if change.may_load and not unloads:
        yield from loads.overrides()
    if not (change.obstacle and change.unfinished):
        if change.versions.to_hide and not _has_stand_in(change):
            yield do.HideVersions(model)
        yield from _writes(change, now)
        if applied.copies and not (record.mitigation and record.mitigation.onnx_name == COPY_NAME):
            yield do.RemoveCopies(model)
    yield from retiring_engines(change, now)
    if unloads:
        yield from _unloading(change, now)
    if change.may_load:
        if applied.earlier and applied.earlier.action == "unload":
            yield from loads.back_into_service()
        yield from loads.from_disk()
        yield from loads.rearming()
    yield from awaiting_release(change)
    yield from outcome(change, now)


def _deployment(change: Diff, done: Collection[Action], now: float) -> Iterator[Action | Done]:
    """Leave alone what may be the start of a fix."""
    record, mitigation = change.record, change.record.mitigation
    for file in change.reverted:
        yield do.Settle(change.model, tuple(each.changed_at for each in change.reverted))
        fresh = not any(isinstance(step, do.Settle) and file.changed_at in step.changed_at for step in done)
        if fresh or (not file.content and file.recorded and file.recorded.original):
            detail = f"{file.path} is empty, missing or still changing; waiting for its deployment to end."
            yield pending(change, detail, 2 if fresh else None)
    if why := change.versions.why_stuck:
        yield pending(change, why)
    hidden = mitigation and mitigation.onnx_name and change.has_successor and change.model not in change.writes
    if hidden and mitigation and (mitigation.onnx_name == COPY_NAME or _lacks_onnx(change, change.seen.engines)):
        yield do.Reject(change.model, "a new engine was deployed, and the fallback has no ONNX file for it")
    if record.desired.engines and hashes_of(change.engines):
        is_free = record.action == "unload" or change.is_outstanding or change.file in change.reverted
        is_new = is_free and change.are_new(change.engines)
    else:
        is_free = _is_back(change) and bool(change.served) if record.action == "unload" else change.is_outstanding
        is_new = is_free and change.seen.may_be_new and not record.applied.trying
    if is_new and not (record.is_only_cache or record.barred):
        yield awaiting_check(change)
    if mitigation and mitigation.action == "split":
        yield from following_deployments(change, mitigation, now)


def _preparation(change: Diff, loads: Loads, now: float) -> Iterator[Action | Done]:
    record, own = change.record, change.on_disk.own or change.in_triton.own
    if change.obstacle and not change.by_override:
        return
    if own and change.is_outstanding and fingerprint(own.source.original) != record.applied.validated:
        yield do.Validate(change.model)
    if _is_undone(change, loads):
        reverted = () if change.obstacle else change.reverted
        yield do.CountRevert(change.model, tuple(file.edit(file.content) for file in reverted))
    if record.action == "fallback" and _lacks_onnx(change, change.protected_versions):
        yield do.CopyOnnx(change.model)
    if change.file and record.mitigation and record.mitigation.second_name:
        yield from serving_the_engine(change, record.mitigation.second_name, now)


def _lacks_onnx(change: Diff, versions: Collection[str]) -> bool:
    return not change.seen.with_onnx.issuperset(versions)


def _has_stand_in(change: Diff) -> bool:
    """In the file. A cap stays until its engine is hidden, but a fallback or a split fits no other version."""
    source = change.seen.files[change.model].source
    return uses_tensorrt(source.current) != uses_tensorrt(source.original) or bool(engine_behind(source.current))


def _is_back(change: Diff) -> bool:
    """After an unload."""
    return bool(change.file if change.record.applied.moved_out else change.served)


def _is_undone(change: Diff, loads: Loads) -> bool:
    record, status = change.record, change.record.status
    # One that gave way to what might have been a new engine was undone after all.
    gave_way = status.awaiting_check and status.effect == "pending"
    was_served = (status.effect == "served" or gave_way) and not record.applied.trying
    if record.action == "unload":
        return was_served and _is_back(change)
    if change.by_override:
        return was_served and (change.model in change.lagging or bool(loads.revivals()))
    if record.is_only_cache and record.applied.trying:  # The files came with the new engine.
        return False
    if was_served and change.versions.to_hide:
        return True
    if change.reverted:
        return not all(map(is_amended, change.reverted))
    return record.action == "split" and was_served and not change.seen.has_split_files


def _writes(change: Diff, now: float) -> Iterator[Action | Done]:
    may_wait = change.seen.mode == "poll" and now - change.record.applied.changed_at < change.settings.poll_wait
    behind = False
    for step in change.on_disk.steps:
        name, edit = step.model, change.edits[step.model]
        if name in change.writes:
            if behind and may_wait:  # One poll could otherwise read an ensemble before we write it, its member after.
                yield pending(change, "The files are written one by one. Waiting for Triton's next poll.", SOON)
            # Triton drops an ensemble that allows more than its member is served with.
            is_raised = step.target.max_batch_size > step.source.current.max_batch_size
            if behind and is_raised and change.seen.mode == "poll":
                yield from awaiting_triton(change, "The files are written one by one.", now)
            yield do.WriteConfig(name, edit)
            yield pending(change, f"Someone else wrote {edit.path} just after us.", requeue_after=30)
        if change.seen.files[name].recorded != (None if edit.original == edit.written else edit):
            yield do.KeepEdit(name, edit)
        behind |= change.lags(step)


def _unloading(change: Diff, now: float) -> Iterator[Action | Done]:
    record, model, mode = change.record, change.model, change.seen.mode
    if mode == "explicit" and change.served:
        yield do.Unload(model, change.in_triton.ensembles)
        yield pending(change, "It is being unloaded.", requeue_after=2)
    if mode != "explicit" and change.file:
        forbidden = "" if change.settings.edit_files else "`edit_files` is false"
        bucket = url_of(change.file.folder) and "a bucket is never written"
        if problem := bucket or forbidden or change.unseen_ensemble:
            advice = f"move {shown(change.file.folder)} and its ensembles out of the repository yourself"
            yield do.Reject(model, f"{problem}; {advice}")
        yield do.MoveFolders(model)
    if mode != "offline" and not change.served:
        yield Done(Status("served", "", record.status.ensembles), by_override=mode == "explicit")
    if not record.applied.moved_out:
        yield pending(change, f"Move {model} and its ensembles out of the repository.")
    yield from awaiting_triton(change, "The model's folder is out of the repository.", now)
