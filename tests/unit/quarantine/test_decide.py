"""`next_action` as a table, on a simulated repository and Triton."""

import pytest

from tests.support.quarantine import ensemble_config
from tests.support.simulated_rules import SETTINGS, Simulation
from validator.demo.toy_model import toy_config
from validator.quarantine.rules import policy
from validator.quarantine.rules.actions import Done
from validator.quarantine.rules.decide import next_action
from validator.repository.config import parse_config
from validator.state.record import Mitigation

CAP, UNLOAD, FALLBACK = Mitigation("cap", 1), Mitigation("unload"), Mitigation("fallback", onnx_name="model.onnx")


def capped(mode="explicit"):
    world = Simulation(mode)
    world.want(CAP)
    world.reconcile()
    world.restart()
    world.reconcile()
    world.taken.clear()
    return world


def steps(world):
    ending = world.reconcile()
    return ", ".join([*world.taken, "awaiting a check" if ending.status.awaiting_check else ending.status.effect])


def revert(world):
    world.write("m", toy_config().encode())


def stage(world):
    world.put_engine("2", "good-1")


def load_through_api(world):
    world.load("m", parse_config(toy_config(16).encode()))


@pytest.mark.parametrize(
    ("mode", "before", "expected"),
    [
        ("explicit", None, "Validate m, Override e, Override m, WriteConfig e, WriteConfig m, Load m, Load e, served"),
        ("poll", None, "Validate m, WriteConfig e, WriteConfig m, served"),
        ("none", None, "Validate m, WriteConfig e, WriteConfig m, pending"),
        ("explicit", stage, "Validate m, Hold m, Override e, Override m, Rearm m, served"),
        ("none", stage, "pending"),
        ("explicit", lambda world: world.put_engine("1", "good-1"), "pending"),
        (
            "explicit",
            load_through_api,
            "Validate m, CompareEngines m, Hold m, Override e, Override m, "
            "WriteConfig e, WriteConfig m, Rearm m, served",
        ),
    ],
)
def test_a_cap(mode, before, expected):
    world = Simulation(mode)
    if before:
        before(world)
    world.want(CAP)
    assert steps(world) == expected


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([], "served"),
        ([revert], "Settle m, CountRevert m, WriteConfig m, served"),
        ([lambda world: world.write("m", b"")], "Settle m, pending"),
        (
            [lambda world: world.write("m", toy_config(16).encode())],
            "Settle m, Validate m, CountRevert m, WriteConfig m, served",
        ),
        ([revert, lambda world: world.load("m")], "Settle m, CountRevert m, Override m, WriteConfig m, Load m, served"),
        ([revert, lambda world: world.put_engine("1", "good-1")], "Settle m, awaiting a check"),
        ([revert, stage], "Settle m, served"),
        ([revert, stage, lambda world: world.load("m")], "Settle m, awaiting a check"),
        (
            [lambda world: world.write("e", ensemble_config("m").encode()), lambda world: world.load("e")],
            "Settle m, CountRevert m, Override e, WriteConfig e, Load e, served",
        ),
        (
            [lambda world: setattr(world, "record", policy.released(world.record))],
            "Override m, Override e, WriteConfig m, WriteConfig e, Load m, Load e, served",
        ),
    ],
)
def test_under_a_cap(events, expected):
    world = capped()
    for event in events:
        event(world)
    assert steps(world) == expected


@pytest.mark.parametrize(
    ("mode", "mitigation", "applied", "expected"),
    [
        ("explicit", CAP, {"private_copy": "left"}, "RemovePrivateCopy"),
        ("none", CAP, {"moved_out": {"/models/m": "/state/m"}}, "RestoreFolders"),
        ("explicit", FALLBACK, {}, "CopyOnnx"),
        ("explicit", UNLOAD, {}, "Unload"),
        ("poll", UNLOAD, {}, "MoveFolders"),
    ],
)
def test_the_first_step_once_validated(mode, mitigation, applied, expected):
    world = Simulation(mode)
    world.want(mitigation)
    vet = next_action(world.change(world.record.with_applied(validated="")), [], world.now())
    change = world.change(world.record.with_applied(**applied))
    assert type(next_action(change, [vet] * (type(vet).__name__ == "Validate"), world.now())).__name__ == expected


@pytest.mark.parametrize(
    ("mode", "waited", "restarted_ago", "expected"),
    [
        ("poll", 1, None, "Waiting for Triton's next poll"),
        ("poll", 10_000, None, "Reject"),
        ("auto", 1, None, "unless it polls"),
        ("auto", 100, None, "Restart"),
        ("none", 1, None, "Restart"),
        ("none", 1, 100, "will not be restarted again before"),
        ("none", 100, 1, "did not apply it"),
    ],
)
def test_when_triton_lags_the_disk(mode, waited, restarted_ago, expected):
    world = Simulation("none", settings=SETTINGS.model_copy(update={"restart_container": "triton"}))
    world.want(CAP)
    world.reconcile()
    now = 100_000
    record = world.record.with_applied(changed_at=now - waited)
    step = next_action(world.change(record, mode=mode, restarted_at=now - (restarted_ago or now)), [], now)
    assert expected in step.status.detail if isinstance(step, Done) else expected == type(step).__name__
