"""Deploys, reverts, restarts, commands, dry runs and crashes in any order, against the pure rules."""

import itertools

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.quarantine.simulation import KEY, Simulation
from validator.core.results import ModelResult, Verdict
from validator.core.settings import ModelSettings
from validator.demo.toy_model import toy_config
from validator.quarantine.rules import policy
from validator.quarantine.rules.published import published
from validator.quarantine.rules.text import plain
from validator.repository.config import parse_config
from validator.repository.config.limits import with_limit
from validator.repository.config.marks import uncommented, unmarked
from validator.state import evidence
from validator.state.patch import without_edit_line
from validator.state.record import EngineRecord, Mitigation

CRASH_POINTS = st.none() | st.none() | st.integers(0, 6)


class Life(RuleBasedStateMachine):
    @initialize(mode=st.sampled_from(["explicit", "explicit", "poll", "none"]))
    def start(self, mode):
        self.world, self.serial = Simulation(mode), itertools.count(1)
        self.authored = {name: folder.config for name, folder in self.world.disk.items()}
        self.findings, self.checked, self.known_faulty, self.engines = [], [], set(), ["bad-0"]

    @rule(kind=st.sampled_from(["good", "bad", "earlier"]), new_version=st.booleans(), with_config=st.booleans())
    def deploy(self, kind, new_version, with_config):
        self.engines.append(self.engines[0] if kind == "earlier" else f"{kind}-{next(self.serial)}")
        self.world.put_engine(str(len(self.world.disk["m"].engines) + new_version), self.engines[-1])
        if with_config:
            self.world.write("m", self.authored["m"])
        self.poll()

    @rule(name=st.sampled_from("me"))
    def revert(self, name):
        self.world.write(name, self.authored[name])
        self.poll()

    @rule(
        edit=st.sampled_from(["dynamic_batching {{}}  # {}", "dynamic_batching {{ max_queue_delay_microseconds: {} }}"])
    )
    def edit_config(self, edit):
        self.authored["m"] = toy_config(extra=edit.format(next(self.serial))).encode()
        self.revert("m")

    @precondition(lambda self: self.world.mode == "explicit")
    @rule(name=st.sampled_from("me"))
    def load(self, name):
        self.world.load(name)

    @rule()
    def restart(self):
        self.world.restart()

    @precondition(lambda self: self.world.record)
    @rule(die_after=CRASH_POINTS)
    def tick(self, die_after):
        self.reconcile(die_after)

    @rule(dry_run=st.booleans(), lucky=st.booleans(), die_after=CRASH_POINTS)
    def check(self, dry_run, lucky, die_after):
        """A `lucky` check misses the fault."""
        world, ((version, engine),) = self.world, self.world.served["m"].engines.items()
        limit = world.limit("m")
        fresh = ModelResult("m", version, Verdict.HEALTHY, "", limit, limit, tuple(range(1, limit + 1)), None, engine)
        if engine.startswith("bad") and limit > 2 and not lucky:
            fresh = ModelResult("m", version, Verdict.BATCH_DIVERGENT, "", 2, limit, (1, 2), None, engine)
            self.known_faulty.add(engine)
        known = evidence.record_for(self.findings, fresh)
        finding = evidence.after_check(known, EngineRecord(KEY, version, engine, world.now()), fresh, "", reloaded=True)
        self.findings = [evidence.retired(each) for each in self.findings if each != known] + [finding] * bool(finding)
        self.checked, standing = [fresh], [evidence.standing(finding, fresh)]
        decision = policy.desired(world.record, standing, ModelSettings(), faults=())
        if isinstance(decision, Mitigation) and not dry_run:
            world.record = policy.attempting(policy.wanting_for(world.record, KEY, decision, standing, 0), decision)
        elif decision in ("release", "drop"):
            assert engine not in self.known_faulty
            world.record = policy.released(world.record) if decision == "release" else None
        elif world.record and world.record.held:
            world.record = policy.blaming(world.record, standing, is_final=True)
        if world.record and not dry_run:
            self.reconcile(die_after)

    @rule(die_after=CRASH_POINTS)
    def cap_by_hand(self, die_after):
        self.world.want(Mitigation("cap", 1))
        self.world.record = self.world.record.with_desired(by_hand=True)
        self.reconcile(die_after)

    @precondition(lambda self: self.world.record)
    @rule(forced=st.booleans(), die_after=CRASH_POINTS)
    def release(self, forced, die_after):
        self.world.record = policy.released(self.world.record, forced)
        self.reconcile(die_after)

    def poll(self):
        if self.world.mode == "poll":
            self.world.load("e")

    def reconcile(self, die_after):
        world, before = self.world, self.served_apart_from_limits()
        ending = world.reconcile(die_after)
        if world.mode == "explicit":
            assert before.items() <= self.served_apart_from_limits().items()
        record = world.record
        if ending and record and record.mitigation and record.status.effect == "served":
            assert world.limit("m") <= record.mitigation.limit
        if ending and not (record and record.held):
            assert {name: folder.config for name, folder in world.disk.items()} == self.authored or ending.status.detail

    def served_apart_from_limits(self):
        return {
            name: (str(plain(with_limit(unmarked(loaded.config), 1))), tuple(loaded.engines.items()))
            for name, loaded in self.world.served.items()
        }

    @invariant()
    def a_known_faulty_engine_never_passes_a_gate(self):
        for result in published(self.world.record, self.findings, self.checked):
            assert result.verdict.faulty or result.engine_sha256 not in self.known_faulty

    @invariant()
    def only_our_own_edits_change(self):
        for name, folder in self.world.disk.items():
            limit = f"max_batch_size: {parse_config(folder.config).max_batch_size}".encode()
            text = without_edit_line(uncommented(folder.config).decode()).encode()
            assert text.replace(limit, b"max_batch_size: 8") == self.authored[name]

    @invariant()
    def no_load_is_an_update_in_place(self):
        assert self.world.in_place == []


TestLife = Life.TestCase
TestLife.settings = settings(
    max_examples=150, stateful_step_count=25, derandomize=True, phases=["generate"], deadline=None
)
