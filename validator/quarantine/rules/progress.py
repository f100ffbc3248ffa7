"""How far a change has come once all that we can do ourselves is done, and what the operator should do next."""

from collections.abc import Iterator

from validator.core.paths import url_of
from validator.core.text import versions_named
from validator.quarantine.rules.actions import SOON, Action, Done, Reject, Restart
from validator.quarantine.rules.diff import Diff
from validator.repository.config.marks import is_marked
from validator.repository.config.splitting import engine_behind, piece_size
from validator.state.record import Effect, Status
from validator.state.store import timestamp


def pending(change: Diff, detail: str, requeue_after: float | None = None) -> Done:
    proposal = change.patches() if change.obstacle and change.record.held else {}
    return Done(Status("pending", detail, change.record.status.ensembles, proposal), requeue_after)


def engine_would_change(change: Diff, why: str) -> Done:
    advice = "Have Triton load what is on disk, or put the served engine there."
    return pending(change, f"{why}, so no load can change only the limit. {advice}")


def awaiting_check(change: Diff) -> Done:
    record, served = change.record, change.served
    if (change.model in change.seen.replaced or change.seen.doubted) and change.model in change.lagging:
        return engine_would_change(change, f"Triton serves another engine as {change.model} than the one on disk")
    if served is None:
        effect: Effect = "served" if record.action == "unload" else "not_loaded"
    else:
        is_split = record.action == "split" and engine_behind(served.config)
        largest = piece_size(served.config) if is_split else served.config.max_batch_size
        effect = "served" if record.mitigation and record.mitigation.allows(largest) else "pending"
    return Done(Status(effect, "", record.status.ensembles, awaiting_check=True))


def outcome(change: Diff, now: float) -> Iterator[Action | Done]:
    record, seen, applied = change.record, change.seen, change.record.applied
    if applied.moved_out:
        yield pending(change, f"{', '.join(applied.moved_out.values())} cannot go back until every member is released.")
    spared = change.has_successor and record.held and not change.lagging
    if change.obstacle and not change.by_override and (change.unfinished or change.lagging) and not spared:
        yield pending(change, _instructions(change))
    if seen.mode == "offline":
        is_bucket = change.file and url_of(change.file.folder)
        done = "The bucket's configs need no change" if is_bucket else "The files are written"
        yield pending(change, f"{done}, and count once Triton reads them.")
    if not change.served:
        if applied.trying and record.mitigation and seen.mode != "explicit" and seen.load_failure:
            yield Reject(record.model, f"Triton could not load {record.model} with the change: {seen.load_failure}")
        if applied.earlier and applied.earlier.action == "unload" and seen.mode != "explicit":
            yield from awaiting_triton(change, "The model's folder is back.", now)
        yield Done(Status("not_loaded", "Triton does not serve the model now.", record.status.ensembles))
    if change.lagging:
        yield from awaiting_triton(change, "The files are written.", now)
    yield Done(_served(change), by_override=change.by_override and is_marked(change.seen.served[record.model].config))


def awaiting_triton(change: Diff, done: str, now: float) -> Iterator[Action | Done]:
    """The disk is right and Triton is behind."""
    settings, mode, applied = change.settings, change.seen.mode, change.record.applied
    waited = now - applied.changed_at
    if mode == "poll":
        overdue = waited > settings.poll_wait + settings.load_timeout
        if overdue and applied.trying and applied.changed_at:
            hint = ", which may be that it has no Python backend" * (change.record.action == "split")
            why = f"Triton did not load the change within {waited:.0f} s; its log has the cause{hint}"
            yield Reject(change.model, why)
        yield pending(change, f"{done} Waiting for Triton's next poll.", None if overdue else SOON)
    may_be_polling = mode == "auto" and waited < settings.poll_wait
    if settings.restart_container and mode in ("none", "auto") and not may_be_polling:
        yield from _restarting(change, settings.restart_container, done, now)
    advice = ", unless it polls its repository; if it polls and this lasts, see its log" * (mode == "auto")
    yield pending(change, f"{done} Restart Triton{advice}.", SOON if may_be_polling else None)


def _restarting(change: Diff, container: str, done: str, now: float) -> Iterator[Action | Done]:
    last = change.seen.restarted_at
    if last > change.record.applied.changed_at:
        yield pending(change, f"{done} Restarting {container} did not apply it; is that the right one?")
    if now < (allowed := last + change.settings.restart_interval):
        detail = f"{done} {container} will not be restarted again before {timestamp(allowed)}."
        yield pending(change, detail, allowed - now)
    yield Restart(change.model, done)


def _served(change: Diff) -> Status:
    record, ensembles = change.record, change.in_triton.ensembles
    if change.served and (back := change.versions.would_return) and int(change.served.versions[-1]) > int(back[-1]):
        why = f"Its `version_policy` would serve {versions_named(back)} again, so it lasts until you delete that."
        return Status("served", why, ensembles)
    if not (change.obstacle and record.mitigation):
        return Status("served", "", ensembles)
    if not (change.served and is_marked(change.served.config)):
        return Status("served", f"Nothing is written, since {change.obstacle}." if change.unfinished else "", ensembles)
    note = f"It is served by a config override, since {change.obstacle}."
    lost = [name for name in record.status.ensembles if name not in ensembles]
    if lost:
        limit = change.served.config.max_batch_size
        note += f" {', '.join(lost)} is no longer served; to load it, its max_batch_size must be at most {limit}."
    return Status("served", note, (*ensembles, *lost), change.patches())


def _instructions(change: Diff) -> str:
    if not change.file and change.record.is_only_cache:
        what = "Turn response_cache off"
    elif not change.file:
        limits = (f"{step.target.max_batch_size} for {step.model}" for step in change.in_triton.steps)
        what = (
            f"Set max_batch_size to {', then '.join(limits)}; drop preferred sizes and CUDA graphs and lower warmup "
            "batches above that, and turn response_cache off"
        )
    elif not change.record.mitigation:
        how = "Upload the configs without our edit" if url_of(change.file.folder) else "Make the files writable"
        what = f"{how} and release again"
    elif change.versions.to_hide:
        what = f"Take {versions_named(change.versions.to_hide)} off the disk"
    elif change.patches():
        upload = " to a copy and upload it" if url_of(change.file.folder) else ""
        what = f"Apply the patch that `triton-validator status --patch` prints{upload}"
    else:
        what = "Deploy that version, or take it off the disk"
    return f"Nothing was written: {change.obstacle}. {what}, then restart Triton unless it polls."
