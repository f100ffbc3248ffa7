"""`rollback` on a real Triton, with stand-in engines. A model that is updated in place fails the test."""

import json
import shutil
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest

from tests.support.product import connect, wait_until
from tests.support.quarantine import command, ensemble_config, losing_no_request, on_disk, tree
from tests.support.sidecar import EAGER, replace_plan
from tests.support.versions import AT_EVERY_SIZE, CACHED, IN_BATCHES, MODES, Deployed
from validator.demo.toy_model import toy_config, toy_onnx
from validator.quarantine.effects import rollback

ROLLING = {"on_wrong": "rollback", "on_batch_divergent": "rollback"}


@pytest.fixture
def deployed(repository, start_triton, state):
    return partial(Deployed, repository, start_triton, state)


@pytest.fixture
def sidecar(start_serve, state):
    def start(m, defaults=ROLLING, **settings):
        flags = "--repository", m.repository, "--state-dir", state
        return start_serve(m.triton.address, *flags, **EAGER, **m.settings, **settings, defaults=defaults)

    return start


def busy(m):
    return nullcontext() if m.mode == "none" else losing_no_request(m.triton, "m", "outer", rows=8)


def quarantines(serve):
    return [(each["action"], each["in_effect"]) for each in serve.json("/verdicts")["quarantines"]]


@pytest.mark.parametrize("mode", MODES)
def test_by_hand_it_serves_the_earlier_answers_and_a_release_restores_every_file(deployed, repository, mode):
    m = deployed(mode, CACHED, CACHED)
    right = m.answer()
    m.deploy(2, IN_BATCHES)
    before = tree(repository)
    assert (m.roll_back("--dry-run")[0], tree(repository)) == (0, before)
    with busy(m):
        code, output = m.roll_back()
        assert (code, "from version 2 to version 1" in output) == (3 if mode == "none" else 0, True)
        m.settle(1)
        assert (m.roll_back()[0], m.served, m.folders) == (0, [1], ["1", "rolled-back-2"])
        np.testing.assert_array_equal(m.answer(), right)
        assert "a release would serve version 2 again" in m.run("release", "m")[1]
        assert "would end the rollback to version 1" in m.run("quarantine", "m")[1]
        assert command("lint", repository)[0] == 0
        m.run("release", "m", "--force")
        m.settle(2)
    assert (m.run("release", "--all")[0], tree(repository)) == (0, before)


@pytest.mark.parametrize(
    "mode", ["poll", *(pytest.param(each, marks=pytest.mark.slow) for each in ("explicit", "none"))]
)
def test_serve_rolls_back_each_faulty_version_until_a_healthy_one_comes(deployed, sidecar, state, mode):
    m = deployed(mode, seen=False)
    serve = sidecar(m)
    serve.wait_for_verdict("m", "healthy")
    for version, fault in ((2, AT_EVERY_SIZE), (3, IN_BATCHES)):
        with busy(m) if fault is AT_EVERY_SIZE else nullcontext():
            m.deploy(version, fault, reference=fault is AT_EVERY_SIZE)
            serve.wait_for(lambda version=version: f"rolled-back-{version}" in m.folders)
            m.settle(1)
        serve.wait_for(lambda version=version: serve.metric("contained", model="m", version=str(version)))
    serve.wait_for_verdict("m", "healthy")
    assert "/1/triton-validator-rolled-back-2/model.onnx " in serve.result("m", "2")["next_step"]
    assert "rolled back to version 1" in serve.result("m", "2")["reason"]
    assert (quarantines(serve), serve.metric("fault_info", version="3", action="rollback")) == ([("rollback", True)], 1)
    gate = serve.wait_for(lambda: (answer := serve.json("/gate?model=m"))["decided"] and answer)
    assert (gate["passed"], serve.request("/readyz")[0]) == (False, 200)
    story = json.loads(command("incident", "m", "--state-dir", state, "--json", "-")[1])
    assert (story["version"], story["state"]) == ("3", "contained")
    with busy(m):
        m.deploy(4)
        serve.wait_for(lambda: not quarantines(serve) and serve.json("/gate?model=m")["passed"])
    assert (m.served, m.folders) == ([4], ["1", "2", "3", "4"])


def test_the_alert_and_the_incident_offer_it_only_while_it_would_work(deployed, sidecar, state):
    m = deployed("explicit")
    m.deploy(2, AT_EVERY_SIZE, reference=True)
    serve = sidecar(m, {})
    serve.wait_for(lambda: serve.metric("fault_info", model="m", remedy="rollback"))
    assert "--action rollback" in command("incident", "m", "--state-dir", state)[1]
    replace_plan(m.repository, "m", seed=9)
    serve.wait_for(lambda: serve.metric("fault_info", model="m", remedy="split"))
    assert "--action rollback" not in command("incident", "m", "--state-dir", state)[1]
    assert "version 1 is no longer the engine that was seen healthy" in m.roll_back()[1]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["explicit", "poll"])
def test_a_deploy_tool_that_brings_it_back_is_counted_and_fills_no_disk(deployed, watch, mode):
    m = deployed(mode)
    m.deploy(2, IN_BATCHES)
    assert m.roll_back()[0] == 0
    sidecar = watch(m.triton, **m.settings)
    for reverts in (1, 2):
        sidecar.look()
        m.deploy(2, IN_BATCHES)
        wait_until(lambda: sidecar.look() is None or sidecar.table.statuses()["m"].in_effect)
        assert (m.served, m.folders, sidecar.table.statuses()["m"].reverts) == ([1], ["1", "rolled-back-2"], reverts)
    m.deploy(2, seed=7)  # The fix, under the same number.
    sidecar.look()
    assert (sidecar.check().verdict, m.served, sidecar.table.statuses()) == ("healthy", [2], {})
    assert [name[:14] for name in m.folders] == ["1", "2", "rolled-back-2-"]


@pytest.mark.slow
def test_where_no_file_may_change_an_override_holds_it_through_a_restart(deployed, sidecar, repository):
    m = deployed("explicit")
    m.deploy(2, IN_BATCHES)
    before, serve = tree(repository), sidecar(m, edit_files=False)
    for _ in range(2):
        serve.wait_for(lambda: m.served == [1] and quarantines(serve) == [("rollback", True)])
        assert not serve.wait_for(lambda: (answer := serve.json("/gate?model=m"))["decided"] and answer)["passed"]
        assert (serve.request("/readyz")[0], tree(repository)) == (200, before)
        m.triton.restart()
    serve.wait_for(lambda: m.served == [1])
    m.deploy(3)
    serve.wait_for(lambda: not quarantines(serve))
    assert m.served == [3]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["explicit", "poll"])
@pytest.mark.parametrize("action", ["cap", "split", "fallback"])
def test_it_takes_the_place_of_a_weaker_quarantine(deployed, repository, mode, action):
    m = deployed(mode)
    right = m.answer()
    m.deploy(2, IN_BATCHES, reference=True)
    assert m.run("quarantine", "m", "--action", action)[0] == 0
    with losing_no_request(m.triton, "outer"):
        code, output = m.roll_back()
        assert (code, m.served, on_disk(repository, "m", "outer")) == (0, [1], [8, 8]), output
    np.testing.assert_array_equal(m.answer(), right)
    assert sorted(path.name for path in repository.iterdir()) == ["m", "outer"]


@pytest.mark.slow
def test_it_passes_over_an_unknown_version_and_leaves_a_waiting_one_alone(deployed):
    m = deployed("explicit")
    m.put(2)
    m.deploy(3, IN_BATCHES)
    m.put(4)
    assert (m.roll_back()[0], m.served, m.folders) == (0, [1], ["1", "4", "rolled-back-2", "rolled-back-3"])
    assert (m.run("release", "m", "--force")[0], m.served, m.folders) == (0, [3], ["1", "2", "3", "4"])
    with connect(m.triton) as server:
        server.load("m")
    assert m.served == [4]


@pytest.mark.slow
def test_where_every_version_is_served_it_lasts_until_the_faulty_one_is_deleted(deployed, watch):
    m = deployed("explicit", "version_policy { all {} }\n")
    sidecar = watch(m.triton, defaults=ROLLING)
    m.put(2, IN_BATCHES)
    m.triton.restart()  # A load would update version 1 in place.
    sidecar.check()
    assert m.served == [1]
    m.put(3)
    m.triton.restart()
    sidecar.check()
    assert (m.served, [*sidecar.table.statuses()]) == ([1, 3], ["m"])
    assert "lasts until you delete that" in sidecar.table.statuses()["m"].detail
    shutil.rmtree(m.folder / "1/triton-validator-rolled-back-2")
    sidecar.check()
    assert (m.served, sidecar.table.statuses()) == ([1, 3], {})


def test_a_forced_release_outlasts_the_wait_for_a_restart(deployed, watch):
    m = deployed("none")
    sidecar = watch(m.triton, defaults=ROLLING, **m.settings)
    m.deploy(2, IN_BATCHES)
    sidecar.check()
    m.settle(1)
    assert m.run("release", "m", "--force")[0] == 3
    sidecar.check()
    m.settle(2)
    assert (sidecar.check().verdict, m.folders) == ("batch_divergent", ["1", "2"])


@pytest.mark.slow
def test_another_action_is_left_when_a_deployment_takes_the_earlier_version_away(deployed, watch):
    m = deployed("explicit")
    m.deploy(2, IN_BATCHES)
    m.roll_back()
    shutil.rmtree(m.folder / "1")
    m.deploy(2, IN_BATCHES)
    (sidecar := watch(m.triton)).look()
    assert (m.folders, "version 1 is no longer on disk" in sidecar.table.statuses()["m"].detail) == (["2"], True)
    assert (m.run("quarantine", "m")[0], on_disk(m.repository, "m")) == (0, [1])


@pytest.mark.slow
def test_a_faulty_successor_gets_the_action_that_its_verdict_calls_for(deployed, watch):
    m = deployed("explicit")
    m.deploy(2, IN_BATCHES)
    m.roll_back()
    m.deploy(3, IN_BATCHES)
    watch(m.triton).check()
    assert (m.served, m.folders, on_disk(m.repository, "m")) == ([3], ["1", "2", "3"], [1])


@pytest.mark.slow
def test_it_goes_further_back_when_the_earlier_version_proves_faulty(deployed, watch, repository):
    m = deployed("explicit")
    m.deploy(2, AT_EVERY_SIZE)
    m.check()
    m.deploy(3, IN_BATCHES)
    assert (m.roll_back()[0], m.served) == (0, [2])
    (m.folder / "2/model.onnx").write_bytes(toy_onnx(seed=2))
    watch(m.triton, defaults={"on_wrong": "fallback"}).check()
    assert (m.served, m.folders) == ([1], ["1", "rolled-back-2", "rolled-back-3"])
    assert (m.run("release", "m", "--forget")[0], m.served, m.folders) == (0, [3], ["1", "2", "3"])


@pytest.mark.slow
def test_deleting_the_moved_folder_under_polling_is_no_update_in_place(deployed, watch):
    m = deployed("poll")
    m.deploy(2, IN_BATCHES)
    m.roll_back()
    loads = m.triton.log().count("successfully loaded 'm'")
    shutil.rmtree(m.folder / "1/triton-validator-rolled-back-2")
    wait_until(lambda: m.triton.log().count("successfully loaded 'm'") > loads)
    assert ((sidecar := watch(m.triton, **m.settings)).check().verdict, sidecar.table.statuses()) == ("healthy", {})


def test_a_version_that_is_served_from_a_moved_folder_keeps_its_reference(deployed):
    m = deployed("none")
    m.deploy(2, AT_EVERY_SIZE, reference=True)
    assert (m.roll_back()[0], m.folders, m.check()) == (3, ["1", "rolled-back-2"], 1)


def test_an_uninstall_with_another_state_folder_names_what_it_leaves(deployed, repository, tmp_path):
    m = deployed("none")
    m.deploy(2)
    m.roll_back()
    code, output = command("release", "--all", "--offline", "--repository", repository, "--state-dir", tmp_path / "new")
    assert (code, "triton-validator-rolled-back-2 is still rolled back" in output) == (1, True)


def test_a_plan_from_another_tensorrt_is_refused(deployed, monkeypatch):
    """The headers are simulated."""
    m = deployed("none")
    m.deploy(2)
    monkeypatch.setattr(rollback, "built_with", lambda plan: f"10.{plan.parent.name}")
    assert "version 1 was built with TensorRT 10.1, and the served engine with 10.2" in m.roll_back()[1]


def test_a_load_that_failed_is_not_held_against_the_next_version(deployed):
    m = deployed("poll")
    (m.folder / "2").mkdir()
    wait_until(lambda: m.check() == 3)
    m.deploy(3)
    assert m.check() == 0


def test_a_link_that_a_move_would_break_leaves_the_folders_alone(deployed, repository):
    m = deployed("explicit")
    m.put(2, IN_BATCHES)
    (m.folder / "2/notes").symlink_to("../config.pbtxt")
    m.triton.restart()
    before, (code, output) = tree(repository), m.roll_back()
    assert (code, "by a config override" in output, m.served, tree(repository)) == (0, True, [1], before)


def test_the_earlier_version_is_compared_with_the_shadow_of_its_own_number(deployed, watch, repository):
    m = deployed("explicit")
    for version in (1, 2):
        (folder := repository / "m_shadow" / str(version)).mkdir(parents=True)
        (folder / "model.onnx").write_bytes(toy_onnx(seed=version))
    (folder.parent / "config.pbtxt").write_text(toy_config(platform="onnxruntime_onnx"))
    m.put(2, AT_EVERY_SIZE)
    m.triton.restart()
    (sidecar := watch(m.triton, defaults=ROLLING)).check()
    result = sidecar.check()
    assert (m.served, result.verdict, result.reference.onnx_path) == ([1], "healthy", folder.parent / "1/model.onnx")


@pytest.mark.slow
def test_the_newer_versions_reference_is_not_held_against_the_earlier_one(deployed, watch, tmp_path):
    m = deployed("explicit")
    m.deploy(2, AT_EVERY_SIZE, reference=True)
    source = shutil.copy(m.folder / "2/model.onnx", tmp_path)
    sidecar = watch(m.triton, defaults=ROLLING, models={"m": {"reference": {"path": source}}})
    sidecar.check()
    assert (m.served, sidecar.check().verdict) == ([1], "healthy")


def configure(m, text, name="m"):
    (m.repository / name / "config.pbtxt").write_text(text)


REFUSALS = {
    "has not been seen healthy": lambda m: shutil.rmtree(m.state / "history"),
    "there is no earlier version": lambda m: shutil.rmtree(m.folder / "1"),
    "only up to batch 8, and clients may send 16": lambda m: configure(m, toy_config(16)),
    "under a config with other tensors": lambda m: configure(
        m, toy_config(extra='instance_group [{ kind: KIND_CPU profile: ["0"] }]')
    ),
    "`version_policy` allows": lambda m: configure(
        m, toy_config(extra="version_policy { specific { versions: [2] } }")
    ),
    "outer asks for version 2": lambda m: configure(
        m, ensemble_config("m").replace("model_version: -1", "model_version: 2"), "outer"
    ),
}


@pytest.mark.parametrize(
    "why", [pytest.param(why, marks=[pytest.mark.slow] * (n > 0)) for n, why in enumerate(REFUSALS)]
)
def test_a_refusal_changes_nothing_and_says_what_else_can_be_done(deployed, repository, why):
    m = deployed("none")
    REFUSALS[why](m)
    m.deploy(2, IN_BATCHES)
    before, (code, output) = tree(repository), m.roll_back()
    assert (code, why in output, "`fallback` or `unload`" in output, tree(repository)) == (1, True, True, before), (
        output
    )
