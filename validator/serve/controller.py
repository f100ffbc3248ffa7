"""Keep each model's quarantine in line with its engines' records. A check only adds to those, and asks for a `sync`.

It raises only `TritonUnreachable`, and logs the rest.
"""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cache

from validator.core.errors import (
    BucketOutage,
    OtherEngine,
    Refused,
    Rejected,
    StateBusy,
    StorageError,
    TritonUnreachable,
    ValidatorError,
)
from validator.core.results import ModelResult, Verdict
from validator.core.settings import Settings
from validator.quarantine.effects.triton import TritonControl
from validator.quarantine.observe import Context, fingerprint
from validator.quarantine.reconcile import changing
from validator.quarantine.repositories import Repositories
from validator.quarantine.rules import policy
from validator.quarantine.sync import Checked, Sync, Synced, why_served
from validator.repository.buckets.files import refresh
from validator.repository.config.traits import uses_tensorrt
from validator.serve import private_copy
from validator.serve.control_mode import ControlMode
from validator.serve.loads import LoadTracker
from validator.serve.quarantines import QuarantineTable
from validator.state.evidence import retired
from validator.state.history.recorder import Recorder
from validator.state.record import Quarantine
from validator.state.status import how_to_end_reverts, status_of
from validator.state.store import LockedState, UnsavedState
from validator.triton.served import ServedModel
from validator.triton.server import IndexEntry, TritonServer

log = logging.getLogger(__name__)

_STORAGE_RETRY_SECONDS = 2.0
_RETRY_SECONDS = 5.0
_LONGEST_RETRY_SECONDS = 300.0
_UNCHECKED_SECONDS = 120.0
"""How long an engine that may be new, but cannot be hashed, serves uncapped while it waits for a verdict."""
_FILES_A_SECOND = 250
"""Any config may be edited into an ensemble above a quarantined model. With more than this, that is seen later."""


class QuarantineController:
    def __init__(
        self,
        settings: Settings,
        server: TritonServer,
        loads: LoadTracker,
        recorder: Recorder | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._settings, self._server, self._loads = settings, server, loads
        self._recorder, self._clock, self._mode = recorder, clock, ControlMode(settings)
        self._listed, self._listed_until = Repositories(settings.repository, settings.model_config_name), -math.inf
        self.table = QuarantineTable(settings, loads)
        self._engines = self.table.engines

    def add_check(self, name: str, fresh: Sequence[ModelResult]) -> None:
        """Of every served version of a model."""
        self.table.read()
        if self._serves_onnx(name):
            return
        item, is_pipeline = self.table.item(name), self._loads.is_pipeline(name)
        item.spoilt |= self._engines.spoilt_versions(name)
        self._engines.add_check(name, () if is_pipeline else fresh)
        if is_pipeline or not (name in self.table.stored or self._engines.current(name) or item.spoilt):
            return
        verdicts = self._engines.standing(name, fresh)
        is_first_try = self.table.awaits_check(name) and not item.has_been_checked
        may_try_again = is_first_try and any(each.verdict is Verdict.INCONCLUSIVE for each in verdicts)
        item.checked, item.loads = Checked(verdicts, item.spoilt, not may_try_again), self._loads.serials(name)
        item.has_been_checked, item.due = self.table.awaits_check(name), -math.inf
        if self._engines.current(name):
            self._mode.ask_once(self._triton())
            self._mode.watch(name, self._triton(), self._clock())

    def sync_changed(self, index: Sequence[IndexEntry], publish: Callable[[], None] = lambda: None) -> set[str]:
        """Sync each model that is due, or around which something has changed. Returns those to check again."""
        self.table.read()
        if (self.table.stored or self._engines.models) and self._loads.configs.follow(index):
            self._listed_until = -math.inf
        self._retire_the_departed()
        if self._clock() >= self._listed_until:
            self._listed = Repositories(self._settings.repository, self._settings.model_config_name)
            self._listed_until = self._clock() + len(index) // _FILES_A_SECOND
        again = set[str]()
        for name in sorted({*self.table.stored, *self.table.items}):
            item = self.table.item(name)
            before = item.standing
            with self._guarded(name), suppress(StateBusy):
                if self._fingerprint(name) != item.fingerprint or self._clock() >= item.due:
                    if self.table.is_undone(name):
                        publish()  # A reload can take minutes.
                    self._sync(name, wait=0)
                    self._loads.recount()
            again.update([name] * (item.standing != before))
            if not (name in self.table.stored or item.record or item.checked):
                del self.table.items[name]
        if not self._engines.is_saved:
            with suppress(StorageError), self._locked(wait=0):
                pass
        return again

    def sync(self, name: str) -> None:
        """After a check, which is worth waiting for the lock."""
        if name in self.table.items and self.table.items[name].checked:
            with self._guarded(name):
                self._sync(name, self._settings.load_timeout)

    def try_private_copy(
        self, name: str, fresh: Sequence[ModelResult], check: Callable[[ServedModel], ModelResult]
    ) -> None:
        """A new engine under the cap can show only there that it is right at full size."""
        item, settings = self.table.item(name), self._settings
        if not (settings.verify_private_copy and item.record) or settings.dry_run:
            return
        verdicts = self._engines.standing(name, fresh)
        hashes = {result.engine_sha256 for result in verdicts}
        if private_copy.is_promising(item.record, verdicts) and not item.copies_tried >= hashes:
            with self._guarded(name), self._locked(settings.load_timeout) as locked:
                context = self._context_to_change(name)
                record = self._own_view(name)
                if record and private_copy.proves(record, self._engines, locked, context, check):
                    item.checked, item.loads = Checked((), is_of_copy=True), self._loads.serials(name)
            item.copies_tried.update(() if item.checked else hashes)
            self.sync(name)

    def lose_triton(self) -> None:
        self._mode = ControlMode(self._settings)
        for item in self.table.items.values():
            item.fingerprint = None

    @property
    def takes_load_calls(self) -> bool | None:
        return any(record.applied.explicit for record in self.table.stored.values()) or self._mode.takes_load_calls

    def _sync(self, name: str, wait: float) -> None:
        item = self.table.item(name)
        with self._locked(wait) as locked:
            try:
                context = self._context_to_change(name)
                item.fingerprint, item.due = self._fingerprint(name), math.inf
                checked = item.checked = self._still_true(name)
                record = self._as_seen(name, context)
                if checked and self._is_unproven(name, checked):
                    item.unproven, context = item.loads, replace(context, may_be_new=False)
                sync = Sync(name, self._engines.of(name), locked, context, self._recorder)
                synced = sync.run(record, checked)
            except Rejected:  # The record says why, and when to try again.
                item.checked = None
                raise
            except Refused:
                self.table.read()
                item.fingerprint = self._fingerprint(name)  # Or our own attempt ends the wait for the next.
                raise
            finally:
                self._follow_record(name)
            if checked and any(each.verdict.faulty for each in checked.verdicts):
                target = sync.rollback_target(synced.record)
                self._engines.revise(name, lambda each: replace(each, rollback_to=target))
            self._note(name, synced, was_checked=bool(checked))
            item.explicit_during = self._loads.serials(name) if context.mode == "explicit" else ()
            item.checked, item.problem, item.failures = None, "", 0
            item.spoilt = set() if checked else item.spoilt
            if synced.requeue_after is not None:
                item.due = self._clock() + synced.requeue_after
                item.fingerprint = self._fingerprint(name)  # Or our own change ends the wait.
            elif item.record != record:
                item.fingerprint = None  # It is of the time before our change, which a revert would bring back.

    def _fingerprint(self, name: str) -> int | None:
        """None where nothing is to be kept in effect."""
        if not (record := self.table.stored.get(name) or self.table.record(name)):
            return None
        summary = fingerprint(record, self._context(name), self._listed)
        self._mode.watch(name, self._triton(), self._clock())
        return hash((summary, name in self.table.stored))

    def _still_true(self, name: str) -> Checked | None:
        """The check, unless another load came, or its failures were forgotten, while we waited for the lock."""
        item, engines = self.table.item(name), self._engines.current(name)
        if not (checked := item.checked):
            return None
        self._loads.recount(name)
        if item.loads != self._loads.serials(name) or self._loads.has_reloaded(name):
            return None
        if any(result.verdict.faulty for result in checked.verdicts) and not engines:
            return None
        hashes = {engine.version: engine.sha256 for engine in engines}
        verdicts = [replace(v, engine_sha256=v.engine_sha256 or hashes.get(v.version)) for v in checked.verdicts]
        return replace(checked, verdicts=verdicts)

    def _is_unproven(self, name: str, checked: Checked) -> bool:
        """A check under the cap says nothing of an engine that has been loaded with its full limit since."""
        record, engines = self.table.stored.get(name), self._loads.engines.get(name)
        cap = record.mitigation if record else None
        if cap and engines and cap.allows(engines[0].model.config.max_batch_size):
            return False
        faults = self._engines.faults(name)
        return checked.is_final and not all(policy.is_proof(record, result, faults) for result in checked.verdicts)

    def _as_seen(self, name: str, context: Context) -> Quarantine | None:
        """The record, with what has happened to our own Triton since the last sync."""
        item, record = self.table.item(name), self._own_view(name)
        was_replaced, item.was_replaced = item.was_replaced, self._loads.is_replaced(name)
        is_deployed = was_replaced and not item.was_replaced and context.may_be_new and context.mode == "explicit"
        if record and record.mitigation and is_deployed and not record.desired.engines:
            # What held up the change has been loaded. No hash can tell whether it is a fix, so a check must.
            return record.with_applied(trying=False)
        if (last := item.record) and last.mitigation and not (record and record.mitigation):
            # Someone else released it, and their Triton need not be ours.
            if record:
                earlier = record.applied.earlier or last.mitigation
                return record.with_applied(earlier=earlier).with_status(effect="pending")
            return policy.released(last) if context.mode == "explicit" and not self._settings.dry_run else None
        return record

    def _own_view(self, name: str) -> Quarantine | None:
        stored, own = self.table.stored.get(name), self.table.record(name)
        if stored and own and _aim(stored) == _aim(own):
            return stored.with_status(effect=own.status.effect, awaiting_check=own.status.awaiting_check)
        return stored

    def _note(self, name: str, synced: Synced, was_checked: bool) -> None:
        if was_checked:
            given, record = synced.inaction, synced.record
            self._engines.revise(name, lambda each: replace(each, inaction=given or why_served(each, record)))
        if synced.compared_engines:
            self._engines.revise(name, lambda each: replace(each, hash_in_doubt=False))
        if synced.became_ensemble:
            self._engines.revise(name, retired)

    def _follow_record(self, name: str) -> None:
        self.table.read()
        item, record = self.table.item(name), self.table.stored.get(name)
        status, last = record and status_of(record), item.record and status_of(item.record)
        if status and status.detail and not (last and last.detail == status.detail):
            log.log(logging.WARNING if status.pending else logging.INFO, "%s: %s", name, status.detail)
        if record and status and last and status.reverts > last.reverts:
            log.warning("the quarantine of %s was undone and is made again; %s", name, how_to_end_reverts(record))
        item.record = record
        if record and record.status.awaiting_check and record.status.effect == "pending":
            item.awaited_until = min(item.awaited_until, self._clock() + _UNCHECKED_SECONDS)
        else:
            item.awaited_until, item.has_been_checked = math.inf, False

    def _retire_the_departed(self) -> None:
        configs = self._loads.configs
        for name in self._engines.models - self.table.stored.keys():
            config = configs.by_name.get(name)
            if name not in configs.entries or (config and not uses_tensorrt(config) and not self._settings.model):
                self._engines.revise(name, retired)

    def _serves_onnx(self, name: str) -> bool:
        record = self.table.stored.get(name)
        served = self._triton().config(name) if record and record.action == "fallback" else None
        return served is not None and not uses_tensorrt(served)

    def _triton(self) -> TritonControl:
        return TritonControl(self._server, self._settings, self._loads.configs)

    def _context(self, name: str) -> Context:
        record, item, loads = self.table.stored.get(name), self.table.item(name), self._loads
        is_about_engine = not (record and record.desired.by_hand) or record.desired.had_fault or self._engines.of(name)
        has_a_chance = self._clock() < item.awaited_until and not loads.still_serves(name, item.unproven)
        may_be_new, triton = bool(is_about_engine) and has_a_chance, self._triton()
        if loads.still_serves(name, item.explicit_during):
            triton.explicit = True  # It cannot have restarted in another mode.
        return Context(
            self._settings,
            triton,
            cache(loads.is_replaced),
            loads.may_be_replaced,
            may_be_new,
            self._mode.polls,
        )

    def _context_to_change(self, name: str) -> Context:
        """A load would deploy a plan that was uploaded a moment ago."""
        with suppress(BucketOutage):
            refresh(self._settings.repository, self._settings.bucket_cache_size)
        self._engines.add_hashes(name)
        return self._context(name)

    @contextmanager
    def _locked(self, wait: float) -> Iterator[LockedState]:
        """Evidence is saved first, so that no failure to act loses it. A dry run need not save its evidence."""
        with ExitStack() as stack:
            try:
                locked = stack.enter_context(changing(self.table.store, wait, self._settings.dry_run))
                self.table.read()
                self._engines.save(locked)
            except StorageError as error:
                if not self._settings.dry_run or isinstance(error, StateBusy):
                    raise
                yield (unsaved := UnsavedState(self.table.store, stored := self.table.store.read()))
                if unsaved.state.quarantines != stored.quarantines:
                    raise
                return
            yield locked
            self._engines.save(locked)

    @contextmanager
    def _guarded(self, name: str) -> Iterator[None]:
        """One model's trouble is logged once, shown as pending, and tried again."""
        item = self.table.item(name)
        try:
            yield
        except TritonUnreachable:
            self.lose_triton()
            raise
        except (ValidatorError, OSError) as error:
            if str(error) != item.problem:
                log.error("cannot quarantine or release %s: %s", name, error)
            if isinstance(cause := error.__cause__ or error, OtherEngine):
                self._loads.disown(cause.model)
                self._engines.revise(cause.model, lambda each: replace(each, sha256=None))
                if self._recorder:
                    self._recorder.disown(cause.model)
            item.problem, item.failures = "" if isinstance(error, Rejected) else str(error), item.failures + 1
            if item.checked or not item.problem:
                self._engines.revise(
                    name, lambda each: replace(each, inaction=self.table.awaiting_sync(name, item.problem))
                )
            # A full disk or a lost bucket costs nothing to try again.
            is_storage = isinstance(error, StorageError | OSError | BucketOutage)
            backoff = min(_RETRY_SECONDS * 2 ** min(item.failures, 16), _LONGEST_RETRY_SECONDS)
            item.due = self._clock() + (_STORAGE_RETRY_SECONDS if is_storage else backoff)


def _aim(record: Quarantine) -> object:
    return record.desired.since, record.desired.phase, record.mitigation
