"""Deploys, reverts, restarts, commands, dry runs and crashes in any order, against the real worker, commands and gate.

A model `m` lies under an ensemble `e` in a real repository. Triton, the clock and the engines are simulated: a plan
holds only its name, which says whether it is `good`, `bad` in batches above 2, or `wrong` at every size.
"""

import hashlib
import itertools
import random
import shutil
import tempfile
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
)

from tests.support.quarantine import ensemble_config, tree
from tests.support.simulated_host import Killed, SimulatedHost
from tests.support.simulated_triton import SimulatedTriton
from validator.core.errors import Refused, Rejected, StorageError, TritonError
from validator.core.files import file_sha256
from validator.core.results import ModelResult, ReferenceInfo, Verdict
from validator.core.settings import Settings
from validator.demo.toy_model import toy_config, toy_onnx
from validator.quarantine.effects import copies, fallback, validation
from validator.quarantine.effects.triton import TritonControl
from validator.quarantine.manual import Operator
from validator.quarantine.observe import Context
from validator.quarantine.rules.text import plain
from validator.repository.config import parse_config, splitting
from validator.repository.config.limits import with_limit
from validator.repository.config.marks import is_marked, uncommented, unmarked
from validator.repository.config.splitting import engine_behind, own_name
from validator.repository.config.traits import is_ensemble, uses_tensorrt
from validator.serve import model_check, worker
from validator.serve.controller import QuarantineController
from validator.serve.errors import ErrorLog
from validator.serve.http.gate import Gate, Question
from validator.serve.schedule import Job
from validator.serve.stopping import Stop
from validator.serve.worker import Worker
from validator.state.history.recorder import Recorder
from validator.state.patch import without_edit_line
from validator.state.record import LIMITING, Mitigation
from validator.state.status import status_of
from validator.state.store import Store

SAFE, FULL, LAST_VERSION = 2, 8, 4
ONE_WRITE_NS = 10**7
"""The files of one deployment are dated in any order within this time."""
ONNX = toy_onnx()
ACTIONS = st.sampled_from(["cap", "split", "fallback", "unload"])
MODES = st.sampled_from(["explicit", "poll", "none", "explicit"])
SELDOM = st.sampled_from([False, False, False, True])
CRASH_POINTS = st.sampled_from([None] * 60 + list(range(0, 90, 3)))
THEN = st.sampled_from(["serve", "look", "poll", "nothing"])
"""What follows an operator's step. Left to chance, few runs would get to the end of a quarantine."""


def sha256(engine):
    return hashlib.sha256(engine).hexdigest()


def is_wrong(engine, limit):
    return engine.startswith(b"wrong") or (engine.startswith(b"bad") and limit > SAFE)


def result_for(engine, version, limit, engine_sha256, lucky=False):
    verdict, safe, sizes = Verdict.HEALTHY, limit, limit
    if engine.startswith(b"wrong"):
        verdict, safe, sizes = Verdict.WRONG, None, 0
    elif is_wrong(engine, limit) and not lucky:
        verdict, safe, sizes = Verdict.BATCH_DIVERGENT, SAFE, SAFE
    confirmed, reference = tuple(range(1, sizes + 1)), ReferenceInfo("model.onnx", "cpu")
    return ModelResult("m", version, verdict, "Simulated.", safe, limit, confirmed, reference, engine_sha256)


class InlineChecks:
    """In the place of `RunningChecks`: a check has no thread, and has ended once it is started."""

    names, has_room, is_idle = frozenset(), True, True

    def __init__(self):
        self._ended = None

    def start(self, check):
        outcome = Future()
        try:
            outcome.set_result(check.probe())
        except (model_check.Interrupted, TritonError) as error:
            outcome.set_exception(error)
        self._ended = check, outcome.result

    def take_ended(self):
        ended, self._ended = self._ended, None
        return ended


class SteppedWorker(Worker):
    def __init__(self, settings, triton):
        super().__init__(settings, triton, Stop())
        self._checks, self._queue._rng = InlineChecks(), random.Random(0)

    def look(self):
        self._look()

    def work(self):
        self._work()

    def start_check(self):
        if "m" in self._loads.engines:
            self._start(Job("m", routine=False))

    def conclude_check(self):
        if ended := self._checks.take_ended():
            self._conclude(*ended)

    @property
    def is_retrying(self):
        return any(item.problem for item in self.controller.table.items.values())

    @property
    def has_unchecked_load(self):
        return any(slot.changed_at is not None for slot in self._queue._slots.values())

    def forget_fingerprints(self):
        for item in self.controller.table.items.values():
            item.fingerprint = None


class Life(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder, self.monkeypatch = Path(tempfile.mkdtemp()), pytest.MonkeyPatch()
        self.repository, self.store = self.folder / "models", Store(self.folder / "state")
        self.repository.mkdir()
        self.triton = None
        self.serial, self.known_faulty, self.lucky = itertools.count(1), set(), False
        self.unsaved, self.misfiled, self.last_seen = set(), set(), None

    def teardown(self):
        self.monkeypatch.undo()
        shutil.rmtree(self.folder)

    @initialize(mode=MODES, action=ACTIONS, is_told=st.booleans(), private_copy=SELDOM, then=THEN)
    def start(self, mode, action, is_told=True, private_copy=False, then="serve"):
        self.host = SimulatedHost(self.monkeypatch, self.repository)
        self.stub_what_needs_an_engine()
        self.engines, self.version = [b"bad-0"], 1
        self.authored = {"m/config.pbtxt": toy_config().encode(), "e/config.pbtxt": ensemble_config("m").encode()}
        self.authored |= {"m/1/model.plan": b"bad-0", "m/1/model.onnx": ONNX, "e/1/empty": b"\n"}
        self.write(*self.authored)
        self.triton = SimulatedTriton(self.repository, mode, self.host)
        self.host.each_second = self.triton.poll
        self.settings = Settings(
            triton=self.triton.address,
            repository=[self.repository],
            state_dir=self.store.folder,
            control_mode=mode if is_told else "auto",
            defaults={"on_batch_divergent": action, "on_wrong": "alert" if action in LIMITING else action},
            verify_private_copy=private_copy,
            has_python_backend=True,
            has_onnxruntime_backend=True,
            poll_wait=1,
            load_timeout=2,
        )
        self.restart_sidecar(dry_run=False, then=then)

    def stub_what_needs_an_engine(self):
        patch, add_check = self.monkeypatch.setattr, QuarantineController.add_check

        def noting_faults(controller, name, fresh):
            is_overtaken = self.record and self.record.action == "fallback" and not self.served_engine()[0]
            found = {self.probed for result in fresh if result.verdict.faulty and not is_overtaken}
            self.unsaved |= found - self.known_faulty if self.host.is_disk_full else set()
            self.known_faulty |= found
            self.misfiled |= {each for each in found if fresh[-1].engine_sha256 not in (None, sha256(each))}
            add_check(controller, name, fresh)

        patch(model_check, "check_model", self.check_model)
        patch(copies, "answers_alike", self.answers_alike)
        patch(fallback, "_require_drop_in", lambda *_: None)
        patch(validation, "why_no_tensorrt", lambda: "the engines are simulated")
        patch(QuarantineController, "add_check", noting_faults)
        patch(worker, "QuarantineController", partial(QuarantineController, clock=self.host.now))
        patch(Recorder, "watching", lambda *_: nullcontext())  # Its thread would make runs differ.
        patch(ErrorLog, "shield", lambda *_: nullcontext())
        patch(splitting, "_FORESEEN", LAST_VERSION)  # Two hundred links would take most of the time.

    def check_model(self, server, settings, model, options, **_):
        name, limit = model.config.name, model.config.max_batch_size
        served = self.triton.served.get(name)
        if not (served and uses_tensorrt(served.config) and (version := served.versions.get(model.version))):
            return ModelResult("m", model.version, Verdict.INCONCLUSIVE, "It has gone.", errored=True)
        limit = min(limit, served.config.max_batch_size)
        for size in range(1, limit + 1):
            self.triton.execute(version, size)
        version.was_checked, self.probed = True, version.content
        on_disk = self.repository / (name if own_name(name) == "m" else "m") / model.version / "model.plan"
        return result_for(version.content, model.version, limit, file_sha256(on_disk), self.lucky)

    def answers_alike(self, server, config, version, copy, *_):
        one, other = (self.triton.served[name].versions[version].content for name in (config.name, copy))
        return one == other

    # What operators and their tools do.

    @rule(
        kind=st.sampled_from(["good", "bad", "earlier", "good", "wrong"]),
        new_version=st.booleans(),
        with_config=st.booleans(),
        load=st.booleans(),
        then=THEN,
    )
    def deploy(self, kind, new_version=False, with_config=False, load=False, then="nothing"):
        self.engines.append(self.engines[0] if kind == "earlier" else f"{kind}-{next(self.serial)}".encode())
        self.version = min(self.version + new_version, LAST_VERSION)
        files = {f"m/{self.version}/model.plan": self.engines[-1], f"m/{self.version}/model.onnx": ONNX}
        self.authored |= files
        self.write(*files, *["m/config.pbtxt"] * with_config)
        self.load("m", then) if load else self.go_on(then)

    @rule(name=st.sampled_from("me"), then=THEN)
    def revert(self, name, then="nothing"):
        self.write(f"{name}/config.pbtxt")
        self.go_on(then)

    @rule(
        edit=st.sampled_from(
            ["dynamic_batching {{}}  # {}", "dynamic_batching {{ max_queue_delay_microseconds: {} }}"]
        ),
        then=THEN,
    )
    def edit_config(self, edit, then="nothing"):
        self.authored["m/config.pbtxt"] = toy_config(extra=edit.format(next(self.serial))).encode()
        self.revert("m", then)

    @precondition(lambda self: self.triton.mode == "explicit")
    @rule(name=st.sampled_from("me"), then=THEN)
    def load(self, name, then="nothing"):
        ours = list(self.triton.updated_in_place)
        with suppress(TritonError):
            self.triton.load(name)
        self.triton.updated_in_place = ours
        self.go_on(then)

    @rule(is_full=st.booleans())
    def fill_the_gpu(self, is_full):
        """Then loads fail, and changes are undone."""
        self.triton.is_full = is_full

    @rule(is_full=SELDOM)
    def fill_the_disk(self, is_full):
        """Then nothing can be recorded, and so nothing is changed."""
        self.host.is_disk_full = is_full

    @rule(is_noticed=st.booleans(), then=THEN)
    def restart_triton(self, is_noticed=True, then="nothing"):
        if is_noticed:
            self.triton.is_up = False
            self.worker.look()
        self.start_triton()
        self.go_on(then)

    @rule(dry_run=SELDOM, then=THEN)
    def restart_sidecar(self, dry_run=False, then="nothing"):
        self.dry_run = dry_run
        saved = {each.sha256 for each in self.store.read().engines}
        self.known_faulty -= {engine for engine in self.unsaved if sha256(engine) not in saved}
        self.worker = SteppedWorker(self.settings.model_copy(update={"dry_run": dry_run}), self.triton)
        self.go_on(then)

    @rule(action=ACTIONS, dry_run=SELDOM, die_after=CRASH_POINTS, then=THEN)
    def quarantine(self, action, dry_run=False, die_after=None, then="nothing"):
        with self.command(dry_run, die_after) as operator:
            operator.quarantine("m", Mitigation(action, int(action in LIMITING)), "by hand")
        self.go_on(then)

    @precondition(lambda self: self.record)
    @rule(how=st.sampled_from(["force", "verified", "forget"]), dry_run=SELDOM, die_after=CRASH_POINTS, then=THEN)
    def release(self, how, dry_run=False, die_after=None, then="nothing"):
        engine = self.engines[-1]
        report = [result_for(engine, str(self.version), FULL, sha256(engine))] if how == "verified" else None
        with self.command(dry_run, die_after, may_deploy=how == "verified" or bool(self.replaced_plan())) as operator:
            operator.release("m", report, how == "force", how == "forget")
        if how == "forget" and not self.store.read().engines:
            self.known_faulty.clear()
        self.go_on(then)

    # What the sidecar does.

    @rule(die_after=CRASH_POINTS)
    def look(self, die_after=None):
        self.step(self.worker.look, die_after)

    @rule(lucky=SELDOM, is_concluded=st.sampled_from([True, True, False]), die_after=CRASH_POINTS)
    def check(self, lucky=False, is_concluded=True, die_after=None):
        """A `lucky` check misses a fault in batches. Anything may happen before a check is concluded."""
        self.step(self.worker.conclude_check)
        # A sidecar that did not see the load, or doubts a hash, knows a replaced engine only by its fault.
        engine = self.worker._loads.engine(("m", str(self.version)))
        is_in_doubt = any(each.hash_in_doubt for each in self.worker.controller.table.engines.of("m"))
        self.lucky = lucky and not (is_in_doubt or (engine and not engine.saw_load and self.replaced_plan()))
        self.worker.start_check()
        self.lucky = False
        if is_concluded:
            self.step(self.worker.conclude_check, die_after)

    @rule(seconds=st.sampled_from([1, 30, 150, 700, 4000]))
    def wait(self, seconds):
        self.host.sleep(seconds)

    @rule()
    def settle(self):
        """Left to itself the sidecar contains a fault or says why not, and then only retries change anything."""
        self.serve()
        before = self.everything()
        self.look()
        self.worker.forget_fingerprints()
        self.look()
        after = self.everything()
        # An override of ours would hide a deployment, so the load that ends it is tried until there is room.
        waits_for_room = self.triton.is_full and any(is_marked(each.config) for each in self.triton.served.values())
        assert after == before or self.worker.is_retrying or (waits_for_room and after[1:3] == before[1:3])
        engine, limit = self.served_engine()
        if engine in self.known_faulty and is_wrong(engine, limit):
            status, is_forced = self.worker.snapshot.quarantines.get("m"), self.record and not self.record.held
            only_alerts = engine.startswith(b"wrong") and self.settings.defaults.on_wrong == "alert"
            assert is_forced or only_alerts or (status and status.pending and status.detail)

    def go_on(self, then):
        self.check_invariants_now()
        if then in ("poll", "look"):
            self.triton.poll()
        if then == "look":
            self.look()
        if then == "serve":
            self.serve()

    def serve(self):
        """The worker's own loop and schedule, until nothing has happened for a while."""
        quiet = 0
        for _ in range(40):
            before = self.everything()
            self.host.sleep(1.5)
            self.step(self.worker.work)
            quiet = quiet + 1 if self.everything() == before and not self.worker.has_unchecked_load else 0
            if quiet == 2:
                return
        assert self.host.is_disk_full and self.worker.is_retrying, "the sidecar never comes to rest"

    def write(self, *paths):
        """As a deploy tool would. It makes a folder whole that was moved away, and has no update made in place."""
        self.host.sleep(0.25)
        gone = {name for name in "me" if not (self.repository / name).exists()} & {path[0] for path in paths}
        for path in (*paths, *(path for path in self.authored if path[0] in gone)):
            (self.repository / path).parent.mkdir(parents=True, exist_ok=True)
            (self.repository / path).write_bytes(self.authored[path])
            self.host.touch(self.repository / path)
        served = self.triton and self.triton.mode == "poll" and self.triton.served.get("m")
        as_written = parse_config(self.authored["m/config.pbtxt"] + b'name: "m"')
        if "m/config.pbtxt" in paths and served and served.config == as_written:
            for version in self.repository.glob("m/[0-9]"):
                self.host.touch(version)

    @contextmanager
    def command(self, dry_run, die_after, may_deploy=False):
        own = self.settings.model_copy(update={"dry_run": dry_run})
        state = self.store.read()
        self.avoid_the_blind_spot()
        with self.changing(dry_run, die_after, may_deploy), suppress(Refused, Rejected, StorageError):
            yield Operator(Context(own, TritonControl(self.triton, own)))
        assert not dry_run or self.store.read() == state

    def step(self, action, die_after=None):
        version, _ = self.triton.engine_of("m")
        if not self.worker.snapshot.versions:
            self.avoid_the_blind_spot()
        elif version is not self.last_seen or (version and not version.executions and self.triton.mode != "explicit"):
            self.avoid_the_blind_spot(is_fresh=True)
        before, snapshot, known = self.record, self.worker.snapshot, set(self.known_faulty)
        is_alive, changes = False, self.triton.changes
        with self.changing(self.dry_run, die_after):
            action()
            is_alive = True
        if self.worker.snapshot is not snapshot:
            self.last_seen = self.triton.engine_of("m")[0]
        if not is_alive:
            saved = {each.sha256 for each in self.store.read().engines}
            self.known_faulty = known | {engine for engine in self.known_faulty if sha256(engine) in saved}
            self.restart_sidecar(self.dry_run)
        # What a poll loads in the middle of a look is for the next look to see.
        elif self.worker.snapshot is not snapshot and (self.triton.mode != "poll" or self.triton.changes == changes):
            self.what_is_published_is_true()
        if before and before.holds_engine and not (self.record and self.record.holds_engine):
            engine, _ = self.served_engine()
            assert engine not in self.known_faulty or (before.desired.provisional and engine.startswith(b"wrong"))
        self.the_gate_passes_no_faulty_or_unchecked_engine()

    @contextmanager
    def changing(self, dry_run, die_after, may_deploy=False):
        """Around all that we do. In explicit mode it changes only the limit, and a dry run changes nothing."""
        if dry_run:
            self.triton.poll()
        before, files, changes = self.served_apart_from_limits(), self.files(), self.triton.changes
        record = self.record
        self.host.steps_left = die_after
        with suppress(Killed):
            yield
        self.host.steps_left = None
        if dry_run:
            assert (self.files(), self.triton.changes) == (files, changes)
        elif self.triton.mode == "explicit" and self.triton.changes != changes:
            records = [each for each in (record, self.record) if each]
            actions = {action for each in records for action in (each.desired.wanted.action, each.action)}
            # Proof lets a release deploy an engine, and a new engine ends a split.
            may_deploy |= any(each.desired.proven for each in records)
            was_split = "m" not in before and ("split" in actions or "engine" in before)
            may_deploy |= was_split and before.get("engine") != self.engines[-1]
            after = self.served_apart_from_limits()
            left_out = {"unload": {"m", "e", "engine"}, "fallback": {"m", "engine"}, "split": {"m"}}
            may_go = set().union(*(left_out.get(action, ()) for action in actions)) - after.keys()
            for name in before.keys() - may_go - ({"m", "engine"} if may_deploy else set()):
                assert after.get(name) == before[name]

    def avoid_the_blind_spot(self, is_fresh=False):
        """As documented, a sidecar that did not see the load cannot always tell that the plan was replaced since."""
        if (plan := self.replaced_plan()) and uses_tensorrt(self.triton.served["m"].config):
            dates = self.host.dates_in
            config_at, plan_at = dates(plan.parents[1])["config.pbtxt"], dates(plan.parent)[plan.name]
            if is_fresh or config_at >= plan_at - ONE_WRITE_NS:
                self.start_triton()

    def start_triton(self):
        self.host.sleep(3)  # A config that changes any sooner is taken for a poll.
        self.triton.start()

    # What is really so.

    def replaced_plan(self):
        """The file, if Triton serves another engine than it holds."""
        version, _ = self.triton.engine_of("m")
        numbers = self.triton.served["m"].versions if version else ()
        plans = (self.repository / "m" / number / "model.plan" for number in numbers)
        return next((plan for plan in plans if plan.exists() and plan.read_bytes() != version.content), None)

    @property
    def record(self):
        return next(iter(self.store.read().quarantines), None)

    def served_engine(self):
        version, limit = self.triton.engine_of("m")
        return version and version.content, limit

    def served_apart_from_limits(self):
        served = {
            name: (plain(with_limit(unmarked(model.config), 1)), tuple(model.versions))
            for name, model in self.triton.served.items()
            if name in ("m", "e") and (uses_tensorrt(model.config) or is_ensemble(model.config))
        }
        return served | ({"engine": engine} if (engine := self.served_engine()[0]) else {})

    def files(self):
        return self.host.dates_in(self.repository)

    def everything(self):
        audit = self.store.folder / "audit.jsonl"
        logged = audit.exists() and not self.host.is_disk_full and audit.stat().st_size  # Only `fsync` fails.
        return self.files(), self.triton.changes, self.store.read(), logged

    # What must hold.

    def what_is_published_is_true(self):
        snapshot, (engine, limit) = self.worker.snapshot, self.served_engine()
        if engine and is_wrong(engine, limit):
            assert not any(map(snapshot.is_contained, snapshot.views))
        record = self.worker.controller.table.records.get("m")
        if engine and record and status_of(record).in_effect and not snapshot.quarantines["m"].pending:
            assert limit <= record.mitigation.limit

    def check_invariants_now(self):
        self.the_gate_passes_no_faulty_or_unchecked_engine()
        self.only_our_own_edits_change()
        self.a_release_restores_every_byte()
        self.no_load_is_an_update_in_place()

    @invariant()
    def the_gate_passes_no_faulty_or_unchecked_engine(self):
        """A fault that was filed under the hash of a waiting plan is known again only where it shows."""
        version, limit = self.triton.engine_of("m")
        known = self.known_faulty - {engine for engine in self.misfiled if not is_wrong(engine, limit)}
        if version and (version.content in known or not version.was_checked):
            gate = Gate(lambda: self.worker.snapshot, self.triton, self.settings)
            for question in (Question(), Question(("m",))):
                assert not gate.ask(question, asked_at=0).passed

    @invariant()
    def only_our_own_edits_change(self):
        for path, authored in self.authored.items():
            if not (self.repository / path[0]).exists():
                assert self.record.applied.moved_out
            elif (content := (self.repository / path).read_bytes()) != authored:
                config = parse_config(content)
                if uses_tensorrt(config) or is_ensemble(config):
                    text = without_edit_line(uncommented(content).decode())
                    limit = f"max_batch_size: {config.max_batch_size}"
                    assert text.replace(limit, f"max_batch_size: {FULL}").encode() == authored
                else:
                    assert config.dynamic_batching == parse_config(authored).dynamic_batching or engine_behind(config)

    @invariant()
    def a_release_restores_every_byte(self):
        if not (record := self.record) or not (record.held or record.status.effect == "pending"):
            found = tree(self.repository)
            folders = {str(Path(path).parent): False for path in self.authored}
            assert found == folders | self.authored

    @invariant()
    def no_load_is_an_update_in_place(self):
        assert self.triton.updated_in_place == []
