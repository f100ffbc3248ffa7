"""Random lives of a quarantine, and the sequences that once broke one of its invariants."""

import logging
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.stateful import run_state_machine_as_test

from tests.support.quarantine import tree
from tests.support.simulated_life import FULL, SAFE, Life, is_wrong, sha256
from validator.core.results import Verdict
from validator.repository.config import parse_config
from validator.repository.config.marks import is_marked
from validator.serve import model_check
from validator.serve.sidecar import startup_problems
from validator.state.status import status_of

HARD_SEQUENCES = {
    # The split of the old engine must not be put back.
    "old split": lambda life: (
        life.start("explicit", "split"),
        life.deploy("bad", new_version=True, with_config=True, load=True, then="serve"),
    ),
    # Nor because of an undo that is over.
    "old split after an undo": lambda life: (
        life.start("explicit", "split", then="nothing"),
        life.deploy("bad", then="serve"),
        life.deploy("bad", load=True, then="serve"),
        life.deploy("earlier", with_config=True),
        life.load("e", then="serve"),
    ),
    # Nor while a new split waits to be tried again.
    "old split before a retry": lambda life: (
        life.start("explicit", "split", then="nothing"),
        life.deploy("bad", load=True, then="serve"),
        life.deploy("wrong", with_config=True, load=True),
        life.deploy("bad", then="look"),
        life.deploy("earlier", then="serve"),
        life.deploy("earlier", load=True, then="serve"),
    ),
    # Nor over a faulty successor, while a third engine waits on disk.
    "old split beside a waiting version": lambda life: (
        life.start("explicit", "split", is_told=False),
        life.deploy("wrong", new_version=True, with_config=True, load=True),
        life.deploy("good", new_version=True, with_config=True, then="serve"),
    ),
    # A release must not deploy a plan that replaced one which had not yet run.
    "release of a plan that waits": lambda life: (
        life.start("explicit", "cap", is_told=False, private_copy=True),
        life.restart_triton(then="look"),
        life.deploy("good", then="serve"),
    ),
    # A split must not deploy a waiting version, even one that the quarantine is about.
    "split of a waiting version": lambda life: (
        life.start("explicit", "cap", then="nothing"),
        life.quarantine("cap"),
        life.deploy("bad", load=True),
        life.deploy("earlier", new_version=True),
        life.quarantine("split"),
    ),
    # A faulty engine whose folder went before it was hashed must not pass the gate.
    "no hash": lambda life: (
        life.start("none", "cap"),
        life.deploy("earlier", new_version=True),
        life.restart_triton(is_noticed=False, then="look"),
        life.quarantine("unload", then="serve"),
    ),
    # Nor may one check that misses its fault end the quarantine.
    "lucky without hash": lambda life: (
        life.start("poll", "unload"),
        life.revert("m", then="look"),
        life.check(lucky=True),
    ),
    # Nor may a load that could not be hashed erase what is known under the hash.
    "hash kept": lambda life: (
        life.start("poll", "unload", then="nothing"),
        life.revert("m", then="serve"),
        life.revert("m", then="look"),
        life.check(),
        life.quarantine("cap"),
        life.edit_config("dynamic_batching {{}}  # {}", then="look"),
        life.check(lucky=True),
    ),
    # A verdict that was filed under a doubted hash says nothing of the engine that really has it.
    "doubted hash": lambda life: (
        life.start("explicit", "unload", is_told=False, then="poll"),
        life.fill_the_gpu(True),
        life.deploy("wrong", load=True, then="poll"),
        life.quarantine("cap", then="serve"),
        life.restart_triton(then="look"),
        life.quarantine("cap", then="look"),
    ),
    # The end of an overtaken check must not publish the last look again, here with an unload that has been undone.
    "overtaken check": lambda life: (
        life.start("explicit", "cap", then="look"),
        life.check(is_concluded=False),
        life.quarantine("unload"),
        life.deploy("earlier", new_version=True, with_config=True, then="look"),
        life.load("m"),
        life.check(),
    ),
    # An undo that waits for a poll must be followed up at once.
    "undo under polling": lambda life: (
        life.start("poll", "cap", is_told=False),
        life.release("forget"),
        life.fill_the_gpu(True),
        life.quarantine("cap", then="poll"),
        life.look(),
        life.settle(),
    ),
    # A load that was checked and is no fix must not be awaited again, though a dry run cannot put the cap back.
    "dry run without a hash": lambda life: (
        life.start("explicit", "fallback"),
        life.quarantine("cap"),
        life.deploy("good", new_version=True, load=True, then="look"),
        life.deploy("earlier", then="serve"),
        life.edit_config("dynamic_batching {{}}  # {}", then="look"),
        life.restart_sidecar(dry_run=True, then="serve"),
    ),
    # A stored verdict under a doubted hash must not count as contained before a check.
    "doubted hash after a restart": lambda life: (
        life.start("explicit", "unload", then="look"),
        life.deploy("wrong", then="serve"),
        life.quarantine("cap"),
        life.restart_sidecar(then="look"),
    ),
    # A command that is undone must not erase why the sidecar's own change is pending.
    "two undos": lambda life: (
        life.start("explicit", "fallback", then="nothing"),
        life.deploy("wrong", with_config=True, load=True),
        life.quarantine("cap"),
        life.fill_the_gpu(True),
        life.serve(),
        life.quarantine("fallback"),
        life.settle(),
    ),
    # A check of a version that has gone must release nothing.
    "version gone": lambda life: (
        life.start("poll", "cap", is_told=False),
        life.deploy("good", with_config=True, then="look"),
        life.check(is_concluded=False),
        life.deploy("earlier", new_version=True, then="poll"),
        life.serve(),
    ),
    # Nor may a check of a split's copy that has gone publish the split as in effect.
    "copy gone": lambda life: (
        life.start("explicit", "split", then="nothing"),
        life.deploy("earlier", then="serve"),
        life.release("forget"),
        life.check(),
    ),
    # A release that was cut short must be finished, though the last one that we saw was just like it.
    "second release": lambda life: (
        life.start("explicit", "unload"),
        life.release("force", then="look"),
        life.quarantine("cap"),
        life.release("force", die_after=15, then="serve"),
        life.a_release_restores_every_byte(),
    ),
    # So must one that a rejected quarantine overtook.
    "overtaken release": lambda life: (
        life.start("poll", "unload", is_told=False),
        life.fill_the_gpu(True),
        life.release("forget"),
        life.quarantine("split"),
        life.a_release_restores_every_byte(),
    ),
    # The gate must mind a model that is served against its record.
    "served though unloaded": lambda life: (
        life.start("explicit", "unload"),
        life.fill_the_disk(True),
        life.deploy("good", load=True, then="serve"),
        life.restart_triton(),
    ),
    # A plan that is only waiting must not be blamed for the served one, or deployed by the cap.
    "never ran": lambda life: (
        life.start("explicit", "cap", then="look"),
        life.deploy("good", with_config=True, then="serve"),
    ),
    # An unchecked engine must not inherit `contained`.
    "stale contained": lambda life: (life.start("explicit", "cap"), life.deploy("wrong", load=True, then="look")),
    # Nor one that is not hashed yet.
    "stale contained without hash": lambda life: (
        life.start("explicit", "unload"),
        life.deploy("bad", load=True, then="look"),
        life.deploy("wrong", load=True),
        life.quarantine("cap", then="serve"),
    ),
    # The split that a fallback is to replace does not put that fallback in effect.
    "fallback after a split": lambda life: (
        life.start("none", "cap", is_told=False, then="nothing"),
        life.quarantine("split"),
        life.restart_triton(is_noticed=False),
        life.quarantine("fallback"),
        life.deploy("good", then="serve"),
    ),
    # A sync that rehearses a mitigation must still reconcile the record.
    "dry run": lambda life: (
        life.start("none", "fallback", then="nothing"),
        life.restart_sidecar(dry_run=True),
        life.quarantine("cap"),
        life.settle(),
    ),
    # An engine whose folder we moved out again must not be taken for a new one.
    "moved out again": lambda life: (
        life.start("none", "unload"),
        life.restart_triton(then="serve"),
        life.revert("m"),
        life.restart_triton(),
        life.settle(),
    ),
    # A revert must be seen although it restores exactly what the last sync found.
    "same revert twice": lambda life: (
        life.start("explicit", "unload"),
        life.load("m", then="look"),
        life.load("m", then="serve"),
    ),
    # A fallback that cannot be put back must not count as a containment.
    "not put back": lambda life: (
        life.start("explicit", "fallback"),
        life.deploy("good", with_config=True, then="serve"),
        life.deploy("wrong", load=True, then="look"),
        life.deploy("good", then="serve"),
    ),
    # Nor may a dry run that cannot save take the stored record's word for it.
    "unsaved dry run": lambda life: (
        life.start("poll", "unload"),
        life.fill_the_disk(True),
        life.restart_sidecar(dry_run=True),
        life.revert("m", then="serve"),
        life.fill_the_disk(False),
        life.look(),
    ),
    # Nor may a split that answers for a new version with its copy of a wrong engine.
    "wrong behind a split": lambda life: (
        life.start("explicit", "split"),
        life.deploy("wrong", with_config=True, load=True),
        life.restart_sidecar(then="serve"),
        life.deploy("good", new_version=True, load=True, then="serve"),
    ),
    # A splitter with larger pieces is not the split that was asked for.
    "larger pieces": lambda life: (
        life.start("none", "split"),
        life.restart_triton(is_noticed=False, then="serve"),
        life.quarantine("split", die_after=18),
        life.deploy("bad", with_config=True, then="look"),
    ),
    # A check must not publish a cap that a command has released since the last look.
    "released before a check": lambda life: (
        life.start("explicit", "cap", is_told=False),
        life.quarantine("split", then="serve"),
        life.quarantine("cap", die_after=63),
        life.check(),
        life.release("forget"),
        life.check(),
    ),
    # The sidecar finishes a killed command, also one that asked for what was in effect.
    "same again": lambda life: (
        life.start("explicit", "unload", is_told=False, then="nothing"),
        life.quarantine("split", then="serve"),
        life.quarantine("split", die_after=3),
        life.settle(),
    ),
    # A split that is refused must not deploy a waiting version.
    "refused split": lambda life: (
        life.start("explicit", "split"),
        life.deploy("wrong", new_version=True),
        life.release("forget", then="serve"),
    ),
    # A hash that is known faulty stays so, though a later load may be another engine.
    "hash stays certain": lambda life: (
        life.start("poll", "split", is_told=False, then="nothing"),
        life.edit_config("dynamic_batching {{}}  # {}", then="serve"),
        life.edit_config("dynamic_batching {{}}  # {}", then="look"),
        life.check(),
        life.edit_config("dynamic_batching {{}}  # {}", then="look"),
        life.check(lucky=True),
    ),
    # The look that loads an unloaded engine must not publish it as contained.
    "back in service": lambda life: (
        life.start("explicit", "unload", is_told=False),
        life.release("force", die_after=3, then="serve"),
    ),
    # An edit of the config must not hide that the plan was replaced before the sidecar started.
    **{
        f"{action} of a waiting plan": lambda life, action=action: (
            life.start("explicit", action, then="nothing"),
            life.deploy("good", then="look"),
            life.edit_config("dynamic_batching {{}}  # {}"),
            life.settle(),
        )
        for action in ("cap", "split")
    },
    # A quarantine that cannot be put back for lack of a record must not count as contained.
    **{
        f"{action} on a full disk": lambda life, action=action: (
            life.start("explicit", action),
            life.fill_the_disk(True),
            life.revert("m"),
            life.load("m", then="serve"),
            life.fill_the_disk(False),
            life.wait(30),
            life.settle(),
        )
        for action in ("cap", "split", "fallback", "unload")
    },
}


@pytest.fixture
def life():
    machine = Life()
    yield machine
    machine.teardown()


@pytest.mark.parametrize("action", ["cap", "split", "fallback", "unload"])
@pytest.mark.parametrize("mode", ["explicit", "poll", "none"])
def test_a_whole_quarantine(life, mode, action):
    """A few random lives do not take each action to its end in each mode."""
    life.start(mode, action, then="look")
    life.deploy("bad", new_version=True)
    life.restart_triton(then="look")
    life.check(is_concluded=False)
    life.deploy("bad", then="serve")
    life.restart_triton(then="serve")
    life.restart_triton(then="serve")
    engine, limit = life.served_engine()
    assert not (engine and is_wrong(engine, limit))
    life.revert("m")
    life.look()
    life.settle()
    life.revert("m")
    life.restart_triton(then="look")
    life.check(lucky=True)
    life.release("force", then="serve")
    life.restart_triton(then="serve")
    assert (life.record.desired.phase, life.record.status.effect) == ("forced", "served")
    life.a_release_restores_every_byte()


@pytest.mark.parametrize("name", HARD_SEQUENCES)
def test_a_hard_sequence(life, name):
    HARD_SEQUENCES[name](life)


@pytest.mark.parametrize("is_written", [True, False], ids=["file", "API"])
@pytest.mark.parametrize("action", ["cap", "split", "fallback"])
def test_an_undone_quarantine_does_not_count_while_our_load_puts_it_back(life, action, is_written):
    life.start("explicit", action)
    life.write(*["m/config.pbtxt"] * is_written)
    life.triton.load("m", parse_config(life.authored["m/config.pbtxt"]))
    load, claims = life.triton.load, []

    def noting_claims(name, *more):
        if name == "m" and life.served_engine() == (b"bad-0", FULL):
            snapshot = life.worker.snapshot
            claims.extend(map(snapshot.is_contained, snapshot.views))
            claims.extend((snapshot.quarantines["m"].in_effect, status_of(life.record).in_effect))
        load(name, *more)

    life.triton.load = noting_claims
    life.serve()
    assert claims == [False] * 3
    assert all(map(life.worker.snapshot.is_contained, life.worker.snapshot.views))


@pytest.mark.parametrize("die_after", range(12))
def test_a_dry_run_leaves_what_a_killed_command_left_to_the_next_run_that_acts(life, die_after):
    life.start("none", "cap")
    life.restart_sidecar(dry_run=True, then="serve")
    life.release("force", die_after=die_after)
    left = tree(life.repository)
    startup_problems(life.settings.model_copy(update={"dry_run": True}))
    life.serve()
    assert tree(life.repository) == left
    life.restart_sidecar(dry_run=False, then="serve")
    assert (life.store.read().journal, list(life.repository.rglob("*.tmp"))) == (None, [])


def test_a_new_engine_that_was_checked_before_its_quarantine_awaited_that_is_soon_checked_again(life):
    def never_proven(*given, **more):
        return replace(life.check_model(*given, **more), verdict=Verdict.SUSPECT)

    life.start("explicit", "cap")
    life.monkeypatch.setattr(model_check, "check_model", never_proven)
    life.deploy("good", with_config=True, load=True)
    with life.monkeypatch.context() as patch:  # As if the load had come between a look's sync and its reading of loads.
        patch.setattr(life.worker, "_tend_quarantines", set)
        life.worker.look()
        life.wait(1)
        life.worker.work()
        life.worker.conclude_check()
    assert (life.record.status.awaiting_check, life.served_engine()) == (True, (b"good-1", FULL))
    life.wait(30)
    life.serve()
    assert life.served_engine() == (b"good-1", SAFE)


def test_the_stored_status_says_why_a_cap_cannot_be_put_back(life):
    life.start("explicit", "cap")
    life.revert("m")
    life.load("m")
    life.fill_the_gpu(True)
    life.look()
    assert "MemoryError" in status_of(life.record).detail
    life.fill_the_gpu(False)
    life.wait(30)
    life.serve()
    assert (status_of(life.record).in_effect, status_of(life.record).detail) == (True, "")


def test_an_override_that_a_full_gpu_kept_ends_once_there_is_room(life):
    life.start("explicit", "cap", is_told=False, then="poll")
    life.quarantine("split", die_after=42)
    life.fill_the_gpu(True)
    life.settle()
    assert (is_marked(life.triton.served["m"].config), life.served_engine()) == (True, (b"bad-0", 1))
    life.fill_the_gpu(False)
    life.check()
    assert (is_marked(life.triton.served["m"].config), life.served_engine()) == (False, (b"bad-0", 1))


def test_a_release_whose_undoing_fails_too_waits_for_its_retry_and_blames_no_sound_engine(life):
    life.start("explicit", "cap")
    life.deploy("good", load=True, then="look")
    life.edit_config("dynamic_batching {{ max_queue_delay_microseconds: {} }}", then="look")
    life.load("m")
    life.edit_config("dynamic_batching {{ max_queue_delay_microseconds: {} }}")
    life.fill_the_gpu(True)
    life.serve()
    assert life.record.desired.engines == (sha256(b"bad-0"),)
    life.fill_the_gpu(False)
    life.wait(700)
    life.serve()
    assert (life.record, life.served_engine()) == (None, (b"good-1", FULL))


def test_a_plan_that_is_shown_not_to_be_served_loses_the_blame_also_where_a_cap_is_only_put_back(life):
    life.start("explicit", "cap")
    life.deploy("bad", new_version=True, with_config=True, load=True, then="look")
    life.deploy("good", then="serve")
    assert life.served_engine() == (b"bad-1", FULL)
    assert [each.sha256 for each in life.store.read().engines if each.current] == [None]


def test_a_faulty_engine_that_returns_under_the_cap_is_never_logged_as_healthy(life, caplog):
    life.start("explicit", "cap")
    life.deploy("bad", with_config=True, load=True, then="serve")
    with caplog.at_level(logging.INFO):
        life.deploy("earlier", load=True, then="serve")
    assert ("version 1 is contained" in caplog.text, "is healthy" in caplog.text) == (True, False)


def test_a_forced_release_serves_the_plan_that_waits_on_disk(life):
    life.start("explicit", "cap")
    life.deploy("good")
    life.release("force")
    assert life.served_engine() == (b"good-1", FULL)


def test_a_repeat_check_makes_no_load_call_to_ask_for_the_control_mode(life):
    life.start("explicit", "split")
    is_explicit, asked = life.triton.is_explicit, []
    life.triton.is_explicit = lambda: asked.append(True) or is_explicit()
    life.check()
    assert not asked
    life.restart_triton(is_noticed=False, then="serve")
    assert asked


def live(caplog, **how):
    caplog.set_level(logging.CRITICAL)
    run_state_machine_as_test(Life, settings=settings(deadline=None, suppress_health_check=list(HealthCheck), **how))


def test_some_short_lives(caplog):
    live(caplog, max_examples=32, stateful_step_count=15, derandomize=True, phases=["generate"])


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_many_long_lives(caplog):
    live(caplog, max_examples=600, stateful_step_count=40, database=None)
