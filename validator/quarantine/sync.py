"""Bring one model's quarantine in line with what is known of its engines, while the lock is held.

A verdict, a revert, a retry and a restart all take this path: observe, work out what is desired, and reconcile.
"""

import logging
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from validator.core.errors import BucketOutage, Refused
from validator.core.results import ModelResult, Verdict
from validator.core.text import naming
from validator.quarantine.observe import Context, observe
from validator.quarantine.reconcile import apply, prepare, reconcile, release, whom_it_hits
from validator.quarantine.rules import policy
from validator.quarantine.rules.diff import Diff, hashes_of
from validator.quarantine.rules.policy import stale_caches
from validator.quarantine.rules.versions import Versions
from validator.repository.files import model_folder, versions_on_disk
from validator.state.history.recorder import Recorder
from validator.state.keys import key_for
from validator.state.record import LIMITING, EngineRecord, Inaction, Mitigation, Quarantine
from validator.state.store import LockedState

log = logging.getLogger(__name__)

_UNSERVED = ("rollback", "unload")
"""These load the faulty engine no more."""


@dataclass(frozen=True)
class Checked:
    """A check of every served version of a model."""

    verdicts: Sequence[ModelResult]
    """Those that stand."""
    spoilt: Collection[str] = ()
    """The versions whose response cache may be stale."""
    is_final: bool = True
    """A new engine that these verdicts do not prove right gets no further check."""
    is_of_copy: bool = False
    """Of private copies at full size, which have proved the engines right."""


@dataclass(frozen=True)
class Synced:
    record: Quarantine | None
    """As it was left."""
    requeue_after: float | None = None
    inaction: Inaction | None = None
    """Where the verdicts call for a mitigation. Otherwise `why_served` says why nothing was done."""
    compared_engines: bool = False
    became_ensemble: bool = False


class Sync:
    def __init__(
        self,
        name: str,
        engines: Sequence[EngineRecord],
        locked: LockedState,
        context: Context,
        recorder: Recorder | None,
    ) -> None:
        self._name, self._engines, self._locked, self._context = name, engines, locked, context
        self._settings, self._recorder = context.settings, recorder

    def run(self, record: Quarantine | None, checked: Checked | None) -> Synced:
        if record and record.mitigation:
            self._expect_reload()
        if record and any(engine.current for engine in self._engines):
            record = record.with_desired(had_fault=True)
        if checked is None:
            return self._without_check(record) if record else Synced(None)
        if record and checked.is_of_copy:
            return self._release(record, "a private copy of the new engine is right at full size")
        name, verdicts, faults = self._name, checked.verdicts, [engine.result for engine in self._engines]
        wanted = policy.desired(record, verdicts, self._settings.for_model(name), faults)
        if isinstance(wanted, Mitigation):
            if record and policy.ends_rollback(record, wanted) and self._versions(record).would_return:
                wanted = Mitigation("rollback")
            asked = policy.wanting_for(record, key_for(self._settings, name), wanted, verdicts, time.time())
            if not self._settings.dry_run:
                return self._tighten(asked, record)
            return replace(self._keep(record) if record else Synced(None), inaction=self._rehearse(asked))
        if record and wanted == "drop":
            self._locked.audit(name, "forget the forced release", "another engine is served")
            self._locked.drop(record)
        elif record and wanted == "release" and (not record.barred or self._versions(record).is_superseded):
            return self._release(record, "the engine now served is right at full size", checked.spoilt)
        elif record and wanted == "undo":
            return self._end(record, "the engine is wrong under the cap too, so the cap only refuses clients")
        elif record and record.barred:  # Whatever else was refused is no longer called for.
            return self._keep(record.with_desired(wanted=Mitigation("rollback")).with_applied(obstacle=""))
        elif record:
            return self._keep(policy.blaming(record, verdicts, checked.is_final, faults) if record.held else record)
        if not checked.spoilt or any(each.verdict.faulty for each in verdicts):
            return Synced(None)
        why = "another engine has replaced a faulty one"
        unheld = policy.wanting(None, key_for(self._settings, name), Mitigation("uncache"), why, time.time())
        return self._turn_caches_off(unheld, why, checked.spoilt) or Synced(None)

    def rollback_target(self, record: Quarantine | None) -> str:
        """The version that `quarantine --action rollback` would serve, or "" if it would be refused."""
        folder = model_folder(self._settings.repository, self._name)
        if folder and versions_on_disk(folder)[1:] and not (record and record.action == "unload"):
            key, wanted = key_for(self._settings, self._name), Mitigation("rollback")
            with suppress(Refused, BucketOutage):
                change = prepare(
                    policy.wanting(record, key, wanted, "", time.time()), self._locked.state, self._context
                )
                return [*(change.record.mitigation or wanted).hashes][-1]
        return ""

    def _versions(self, record: Quarantine) -> Versions:
        return observe(record, self._locked.state, self._context).versions

    def _without_check(self, record: Quarantine) -> Synced:
        """An ensemble in the engine's place gets no check under this name, and a cache's new version needs none."""
        if record.desired.phase != "released":
            became_ensemble = observe(record, self._locked.state, self._context).became_ensemble
            if became_ensemble or (record.is_only_cache and record.mitigation):
                return replace(self._release(record, policy.BECAME_ENSEMBLE), became_ensemble=became_ensemble)
        return self._keep(record, may_retry=False)

    def _keep(self, record: Quarantine, may_retry: bool = True) -> Synced:
        """A quarantine by hand that Triton once rejected is tried again now and then."""
        is_due = record.held and record.desired.by_hand and time.time() >= record.applied.retry_at
        if may_retry and is_due and not (record.mitigation or self._settings.dry_run):
            return Synced(
                *apply(prepare(record, self._locked.state, self._context).record, self._locked, self._context)
            )
        if record.mitigation or record.status.effect == "pending":
            return Synced(*reconcile(record, self._locked, self._context))
        return Synced(self._locked.put(record))

    def _tighten(self, asked: Quarantine, before: Quarantine | None) -> Synced:
        now, state, wanted = time.time(), self._locked.state, asked.desired.wanted
        same = before and (before.desired.wanted, before.desired.engines) == (wanted, asked.desired.engines)
        if same and asked.applied.obstacle and now < asked.applied.retry_at:
            return replace(self._keep(asked), inaction=Inaction())
        try:
            policy.require_curable(wanted)
            most = self._settings.max_quarantines_per_hour
            is_known = asked.mitigation and before and before.holds_engine
            started = state.started if is_known else policy.with_one_more(state.started, most, now)
            change = prepare(asked, state, self._context)
        except Refused as refusal:
            if (obstacle := f"{wanted.action} refused: {refusal}.") != asked.applied.obstacle:
                self._locked.audit(self._name, "alert only", obstacle)
            # An ONNX file takes long to try, and everything else no time at all.
            retry_at = now + policy.RETRY_SECONDS * (wanted.action == "fallback")
            return replace(self._keep(asked.with_applied(obstacle=obstacle, retry_at=retry_at)), inaction=Inaction())
        log.warning("%s", f"quarantining {self._name}: {change.record.mitigation}. {self._effects(change)}".rstrip())
        self._expect_reload()
        record, requeue_after = apply(change.record, self._locked, self._context)
        self._locked.update(started=started)
        was_loaded = record.applied.explicit and record.status.effect == "served" and record.action not in _UNSERVED
        return Synced(record, requeue_after, Inaction(), compared_engines=was_loaded)

    def _rehearse(self, asked: Quarantine) -> Inaction:
        wanted, change = asked.desired.wanted, None
        try:
            policy.require_curable(wanted)
            change = prepare(asked, self._locked.state, self._context)
            if wanted.action == "cap" and change.served and not change.is_outstanding:
                return Inaction("Its own config caps it.")
            why, diff = f"This is a dry run, so the {wanted} is not applied.", change.as_text()
            inaction = Inaction(why, wanted.action, change.patches())
        except Refused as refusal:
            inaction, diff = Inaction(f"{wanted.action} refused: {refusal}.", wanted.action), ""
        if all(engine.inaction.why != inaction.why for engine in self._engines):
            effects = self._effects(change) if change else ""
            heading = f"dry run: {self._name} would get a {wanted}. {inaction.why} {effects}"
            for line in (heading.rstrip(), *diff.splitlines()):
                log.warning("%s", line)
        return inaction

    def _release(self, record: Quarantine, why: str, spoilt: Collection[str] = ()) -> Synced:
        if synced := self._turn_caches_off(record, why, {*spoilt, *record.desired.versions * record.holds_engine}):
            return synced
        return self._end(record, "no cache can hold the faulty engine's answers" if record.is_only_cache else why)

    def _end(self, record: Quarantine, why: str) -> Synced:
        log.info("the quarantine of %s is over: %s", self._name, why)
        return Synced(*release(policy.released(record), why, self._locked, self._context))

    def _turn_caches_off(self, record: Quarantine, why: str, spoilt: Collection[str]) -> Synced | None:
        """Ends all else of the quarantine. None if no cache can be stale."""
        change = observe(record, self._locked.state, self._context)
        if not (stale := stale_caches(change, spoilt)):
            return None
        asked = policy.without_caches(record, stale, hashes_of(change.engines), why, time.time())
        if asked.desired.wanted != record.mitigation:
            asked = prepare(asked, self._locked.state, self._context).record
            self._locked.audit(self._name, "release, with the response cache off", why)
        return Synced(*reconcile(asked, self._locked, self._context))

    def _expect_reload(self) -> None:
        """It will reset the statistics, and with them all trace of a load that undid the quarantine."""
        if self._recorder and not self._settings.dry_run:
            self._recorder.read(self._name)
            self._recorder.expect_reload(self._name)

    def _effects(self, change: Diff) -> str:
        return " ".join([*change.plan.notes, *whom_it_hits(change, self._recorder)])


def why_served(engine: EngineRecord, record: Quarantine | None) -> Inaction:
    """Of an engine whose verdict calls for no further mitigation."""
    name, verdict = engine.key.model, engine.result.verdict
    if not verdict.faulty:
        forget = naming(name, "release", "--forget")
        return Inaction(f"More such answers will make it faulty. If this is a false alarm, run `{forget}`.")
    if record and record.desired.phase == "forced":
        return Inaction("It was released by force.")
    is_held = bool(record and record.holds_engine)
    if record and record.barred and not policy.is_barred(record, engine.result):
        is_held = False
    if record and is_held and (verdict is not Verdict.WRONG or record.action not in LIMITING):
        return Inaction()
    action = "rollback" if engine.rollback_to else "fallback"
    act = naming(name, "quarantine", *["--action", action] * (verdict is Verdict.WRONG))
    return Inaction(
        f"`on_{verdict}` is `alert`, so it is still served{' under its cap' * is_held}. To act, run `{act}`."
    )
