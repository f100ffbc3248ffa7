"""What `serve` does about the verdicts on one model, while it holds the lock."""

import logging
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from validator.catalog.served import ServedModel, served_model
from validator.errors import Refused, ValidatorError
from validator.history.recorder import Recorder
from validator.quarantine.effects.copies import private_copy
from validator.quarantine.observe import World, observe
from validator.quarantine.reconcile import impose, lift, prepare, reconcile, whom_it_hits
from validator.quarantine.repositories import key_for
from validator.quarantine.rules import policy
from validator.quarantine.rules.caches import stale_caches
from validator.quarantine.rules.change import Change, hashes_of
from validator.quarantine.rules.findings import faults_in, sizes_seen_wrong, untried
from validator.quarantine.state.record import LIMITING, Finding, Measure, Quarantine
from validator.quarantine.state.store import LockedState
from validator.results import ModelResult, Verdict
from validator.service.findings import FindingLog
from validator.system.text import naming

log = logging.getLogger(__name__)


class Response:
    def __init__(
        self, name: str, locked: LockedState, world: World, findings: FindingLog, recorder: Recorder | None
    ) -> None:
        self._name, self._locked, self._world, self._findings = name, locked, world, findings
        self._settings, self._recorder = world.settings, recorder

    def to_verdicts(
        self,
        record: Quarantine | None,
        standing: Sequence[ModelResult],
        was_faulty: bool,
        trial_over: bool,
        spoilt: Collection[str],
    ) -> None:
        """`spoilt` has the versions whose response cache may be stale."""
        name, locked, faults = self._name, self._locked, faults_in(self._findings.of(self._name))
        wanted = policy.desired(record, standing, self._settings.for_model(name), was_faulty, faults)
        if not isinstance(wanted, str):
            asked = policy.wanting_for(record, key_for(self._settings, name), wanted, standing, time.time())
            if self._settings.dry_run:
                self._rehearse(asked)
            else:
                self._tighten(asked, record)
            return
        self._findings.revise(
            name, lambda finding: replace(finding, pending=None, proposal={}, note=_note(finding, record))
        )
        if record and wanted == "drop":
            locked.audit(name, "forget the forced release", "another engine is served")
            locked.drop(record)
        elif record and wanted == "release":
            self.release(record, "the engine now served is right at full size", spoilt)
        elif record and wanted == "undo":
            self._lift(record, "the engine is wrong under the cap too, so the cap only refuses clients")
        elif record and record.held:
            self._keep(policy.blaming(record, standing, trial_over, faults))
        if spoilt and (record is None or wanted == "drop") and not any(each.verdict.faulty for each in standing):
            why = "another engine has replaced a faulty one"
            unheld = policy.wanting(None, key_for(self._settings, name), Measure("uncache"), why, time.time())
            self._turn_caches_off(unheld, why, spoilt)

    def to_new_engine(self, record: Quarantine, check: Callable[[ServedModel], ModelResult]) -> None:
        """Lifts the cap if every served engine is right at full size on a private copy."""
        change, triton, results = observe(record, self._locked.state, self._world), self._world.triton, []
        if not (triton and triton.explicit and change.file and change.served) or self._name in change.seen.replaced:
            return
        config = change.origins[self._name].config
        for version in change.engines:
            with private_copy(self._locked, triton, change, self._name, config, version) as copy:
                results.append(check(served_model(triton.server, copy, version)))
        if change.engines != observe(record, self._locked.state, self._world).engines:
            return
        self._findings.weigh(self._name, results)
        record = self._locked.put(policy.blaming(record, results))
        faults = faults_in(self._findings.of(self._name))
        sizes = sizes_seen_wrong(faults)
        proven = all(policy.is_proof(record, result, faults) and not untried(result, sizes) for result in results)
        if proven and policy.ran_at_full_size(record, results):
            self.release(record, "a private copy of the new engine is right at full size")

    def release(self, record: Quarantine, why: str, spoilt: Collection[str] = ()) -> None:
        if not self._turn_caches_off(record, why, {*spoilt, *record.desired.versions * record.holds_engine}):
            self._lift(record, "no cache can hold the faulty engine's answers" if record.is_only_cache else why)

    def _lift(self, record: Quarantine, why: str) -> None:
        log.info("the quarantine of %s is over: %s", self._name, why)
        lift(policy.released(record), why, self._locked, self._world)

    def _turn_caches_off(self, record: Quarantine, why: str, spoilt: Collection[str]) -> bool:
        """Ends all else of the quarantine. False if no cache can be stale."""
        change = observe(record, self._locked.state, self._world)
        if not (stale := stale_caches(change, spoilt)):
            return False
        asked = policy.without_caches(record, stale, hashes_of(change.engines), why, time.time())
        if asked.desired.wanted == record.measure:
            reconcile(asked, self._locked, self._world)
            return True
        change = prepare(asked, self._locked.state, self._world)
        self._locked.audit(self._name, "release, with the response cache off", why)
        reconcile(change.record, self._locked, self._world)
        return True

    def _rehearse(self, asked: Quarantine) -> None:
        wanted, diff, proposal, change = asked.desired.wanted, "", {}, None
        try:
            policy.require_curable(wanted)
            change = prepare(asked, self._locked.state, self._world)
            if wanted.action == "cap" and change.served and not change.is_outstanding:
                note = "Its own config caps it."
                self._findings.revise(self._name, lambda each: replace(each, pending=None, note=note, proposal={}))
                return
            note, diff, proposal = (
                f"This is a dry run, so the {wanted} is not applied.",
                change.diff(),
                change.patches(),
            )
        except Refused as refusal:
            note = f"{wanted.action} refused: {refusal}."
        if all(finding.note != note for finding in self._findings.current(self._name)):
            effects = self._effects(change) if change else ""
            for line in (f"dry run: {self._name} would get a {wanted}. {note} {effects}".rstrip(), *diff.splitlines()):
                log.warning("%s", line)
        self._findings.revise(
            self._name, lambda each: replace(each, pending=wanted.action, note=note, proposal=proposal)
        )

    def _tighten(self, asked: Quarantine, before: Quarantine | None) -> None:
        self._findings.revise(self._name, lambda finding: replace(finding, pending=None, note="", proposal={}))
        now, state, wanted = time.time(), self._locked.state, asked.desired.wanted
        same = before and (before.desired.wanted, before.desired.engines) == (wanted, asked.desired.engines)
        if same and asked.applied.obstacle and now < asked.applied.retry_at:
            self._keep(asked)
            return
        try:
            policy.require_curable(wanted)
            most = self._settings.max_quarantines_per_hour
            is_known = asked.measure and before and before.holds_engine
            started = state.started if is_known else policy.with_one_more(state.started, most, now)
            change = prepare(asked, state, self._world)
        except Refused as refusal:
            if (obstacle := f"{wanted.action} refused: {refusal}.") != asked.applied.obstacle:
                self._locked.audit(self._name, "alert only", obstacle)
            # An ONNX file takes long to try, and everything else no time at all.
            retry_at = now + policy.RETRY_SECONDS * (wanted.action == "fallback")
            self._keep(asked.with_applied(obstacle=obstacle, retry_at=retry_at))
            return
        except ValidatorError:  # There may be no record yet to show that it waits.
            self._findings.revise(self._name, lambda finding: replace(finding, pending=wanted.action))
            raise
        log.warning("quarantining %s: %s. %s", self._name, change.record.measure, self._effects(change))
        if self._recorder:
            self._recorder.expect_reload(self._name)
        imposed = impose(change.record, self._locked, self._world).record
        self._locked.update(started=started)
        if imposed.applied.explicit and imposed.status.effect == "served":  # The engines have been compared.
            self._findings.revise(self._name, lambda finding: replace(finding, hash_in_doubt=False))

    def _effects(self, change: Change) -> str:
        return " ".join([*change.plan.notes, *whom_it_hits(change, self._recorder)])

    def _keep(self, record: Quarantine) -> None:
        """A quarantine by hand that Triton once rejected is tried again now and then."""
        if record.measure:
            reconcile(record, self._locked, self._world)
        elif record.desired.by_hand and not self._settings.dry_run and time.time() >= record.applied.retry_at:
            impose(prepare(record, self._locked.state, self._world).record, self._locked, self._world)
        else:
            self._locked.put(record)


def _note(finding: Finding, record: Quarantine | None) -> str:
    """Why an engine with a finding is still served as it is."""
    name, result = finding.key.model, finding.result
    if not result.verdict.faulty:
        forget = naming(name, "release", "--forget")
        return f"More such answers will make it faulty. If this is a false alarm, run `{forget}`."
    if (
        record
        and not record.is_only_cache
        and (not record.held or result.verdict is not Verdict.WRONG or record.action not in LIMITING)
    ):
        return "" if record.held else "It was released by force."
    act = naming(name, "quarantine", *["--action", "fallback"] * (result.verdict is Verdict.WRONG))
    how = " under its cap" * bool(record and record.holds_engine)
    return f"`on_{result.verdict}` is `alert`, so it is still served{how}. To act, run `{act}`."
