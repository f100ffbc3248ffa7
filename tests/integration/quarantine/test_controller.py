"""The life of a quarantine under `serve`: verdicts, deployments, the rate limit and neighbours."""

import errno
import json
import logging
import os
import time
from dataclasses import replace

import pytest

from tests.support.product import wait_until
from tests.support.quarantine import (
    FAULTY,
    HEALTHY,
    LOAD_ALL,
    command,
    ensemble_config,
    on_disk,
    result,
    served,
    tree,
    write_ensemble,
)
from validator.core.errors import TritonError, UsageError
from validator.core.results import GapKind, Verdict
from validator.demo.standin import Fault, StandIn
from validator.demo.toy_model import toy_config, toy_onnx, write_model
from validator.repository.config import parse_config
from validator.serve.sidecar import startup_problems
from validator.state.store import Store


@pytest.fixture
def triton(repository, start_triton):
    write_model(repository, "m", FAULTY)
    write_ensemble(repository, "outer", "m")
    return start_triton("explicit", LOAD_ALL)


def deploy_engine(repository, standin):
    (repository / "m/1/model.plan").write_bytes(standin.to_plan())


def test_a_faulty_engine_is_capped_and_keeps_its_verdict(repository, triton, watch, state, caplog):
    caplog.set_level(logging.INFO)
    sidecar, before = watch(triton), (repository / "m/config.pbtxt").read_text()
    first = sidecar.check()
    assert served(sidecar.server, "m", "outer") == [1, 1]
    sidecar.check()
    assert "under quarantine, m version 1 is contained" in caplog.text
    lines = (repository / "m/config.pbtxt").read_text().splitlines()
    assert "triton_validator_edit" in lines.pop(0)
    assert lines.pop(1).startswith("# triton-validator: max_batch_size was 8. Quarantined: version 1 is batch_div")
    assert lines == before.replace("max_batch_size: 8", "max_batch_size: 1").splitlines()

    again = watch(triton).check()
    assert again.capped_from == 8
    assert (again.verdict, again.batch_divergence) == (Verdict.BATCH_DIVERGENT, first.batch_divergence)
    assert again.finished_at > first.finished_at
    assert "Capped at 1" in again.reason
    writes = [entry for entry in map(json.loads, (state / "audit.jsonl").read_text().splitlines()) if entry["diff"]]
    assert [entry["what"] for entry in writes] == [f"write {repository / n}/config.pbtxt" for n in ("outer", "m")]
    assert all(entry["when"] and "batch_divergent" in entry["why"] for entry in writes)


def test_a_cap_that_proves_too_high_is_lowered_by_the_next_check(repository, triton, watch):
    sidecar = watch(triton)
    sidecar.observe("m", [result(repository, safe=4)])
    assert served(sidecar.server, "m", "outer") == [4, 4]
    sidecar.check()
    assert served(sidecar.server, "m", "outer") == [1, 1]
    assert (repository / "m/config.pbtxt").read_text().count("# triton-validator: max_batch_size was 8") == 1


def test_reverts_are_mended_and_counted(repository, triton, watch):
    sidecar = watch(triton)
    sidecar.observe("m", [result(repository)])
    capped = tree(repository)
    (repository / "m/config.pbtxt").write_text(toy_config())
    sidecar.server.load("m")
    sidecar.look()
    assert (tree(repository), served(sidecar.server, "m", "outer")) == (capped, [1, 1])

    (repository / "outer/config.pbtxt").write_text(ensemble_config("m"))
    with pytest.raises(TritonError, match="outer"):
        sidecar.server.load("outer")
    assert not next(entry.ready for entry in sidecar.server.index() if entry.name == "outer")
    sidecar.look()
    assert (tree(repository), served(sidecar.server, "m", "outer")) == (capped, [1, 1])
    assert sidecar.table.statuses()["m"].reverts == 2

    write_ensemble(repository, "later", "outer")
    sidecar.look()
    assert on_disk(repository, "later") == [1]
    assert not next(entry.ready for entry in sidecar.server.index() if entry.name == "later")


def test_a_new_engine_with_its_full_limit_is_checked_and_clears_the_quarantine(repository, triton, watch):
    sidecar, ensemble = watch(triton), (repository / "outer/config.pbtxt").read_bytes()
    sidecar.check()
    write_model(repository, "m", StandIn(toy_onnx(), faults=(Fault(from_size=3),)))
    sidecar.look()
    assert (on_disk(repository, "m"), served(sidecar.server, "m")) == ([8], [1]), "loading it is the operator's move"
    sidecar.server.load("m")
    assert sidecar.look() == {"m"}
    assert sidecar.check().verdict is Verdict.BATCH_DIVERGENT
    assert served(sidecar.server, "m", "outer") == [1, 1]

    write_model(repository, "m", HEALTHY)
    sidecar.server.load("m")
    assert sidecar.look() == {"m"}
    assert sidecar.check().verdict is Verdict.HEALTHY
    assert (sidecar.table.statuses(), served(sidecar.server, "m", "outer")) == ({}, [8, 8])
    assert (repository / "outer/config.pbtxt").read_bytes() == ensemble


@pytest.mark.slow
def test_a_new_engine_under_the_cap_is_unproven_until_a_private_copy_passes(repository, triton, watch):
    sidecar = watch(triton)
    sidecar.check()
    deploy_engine(repository, StandIn(toy_onnx(), faults=(Fault(from_size=5),)))
    sidecar.server.load("m")
    sidecar.look()
    unproven = sidecar.check()
    assert unproven.verdict is Verdict.INCONCLUSIVE
    assert "release --verified" in unproven.reason

    sidecar = watch(triton, verify_private_copy=True)
    assert sidecar.check().safe_batch_size == 4
    assert served(sidecar.server, "m") == [1]
    deploy_engine(repository, HEALTHY)
    (repository / "m/1/model.onnx").unlink()
    sidecar.server.load("m")
    sidecar.look()
    sidecar.check()
    assert (sidecar.table.statuses(), served(sidecar.server, "m", "outer")) == ({}, [8, 8])
    assert sorted(counters.name for counters in sidecar.server.statistics()) == ["m", "outer"]


@pytest.mark.slow
def test_a_private_copy_that_fails_to_load_leaves_triton_ready_and_the_cap_on(repository, triton, watch):
    sidecar = watch(triton, verify_private_copy=True)
    sidecar.check()
    deploy_engine(repository, StandIn(toy_onnx(), profiles=((1, 4),)))
    sidecar.server.load("m")
    sidecar.look()
    assert sidecar.check().verdict is Verdict.INCONCLUSIVE
    wait_until(sidecar.server.is_ready)
    assert served(sidecar.server, "m") == [1]
    assert sorted(counters.name for counters in sidecar.server.statistics()) == ["m", "outer"]


def test_in_mode_none_a_new_file_is_not_the_engine_being_served(repository, start_triton, watch):
    write_model(repository, "m", FAULTY)
    triton = start_triton("none")
    sidecar = watch(triton)
    faulty = sidecar.check()
    write_model(repository, "m", HEALTHY)
    sidecar.look()
    assert sidecar.check().engine_sha256 == faulty.engine_sha256
    assert sidecar.table.statuses()["m"].pending
    assert on_disk(repository, "m") == [8], "the new engine has not been blamed for the old one"
    triton.restart()
    sidecar = watch(triton)
    assert sidecar.check().verdict is Verdict.HEALTHY
    assert sidecar.table.statuses() == {}


def test_in_mode_none_reverts_count_and_a_redeployed_config_is_judged_afresh(repository, start_triton, watch):
    path = write_model(repository, "m", FAULTY) / "config.pbtxt"
    sidecar = watch(start_triton("none"))
    sidecar.observe("m", [result(repository)])
    path.write_text(toy_config(16))
    sidecar.look()
    assert (on_disk(repository, "m"), sidecar.table.statuses()["m"].reverts) == ([1], 1)
    for deployed, cause in [
        ("", "waiting for its deployment"),
        (toy_config()[:-25], "does not parse"),
        (toy_config(extra="sequence_batching {}"), "direct sequence batching"),
        (toy_config(0).replace("[64]", "[-1, 64]"), "static batch"),
    ]:
        path.write_text(deployed)
        sidecar.look()
        assert path.read_text() == deployed
        assert cause in sidecar.table.statuses()["m"].detail
    path.write_text(toy_config())
    sidecar.look()
    assert on_disk(repository, "m") == [1]
    assert "Restart Triton" in sidecar.table.statuses()["m"].detail


def test_the_cap_stays_while_any_served_version_is_faulty(repository, start_triton, watch):
    config = toy_config(extra="version_policy { all {} }")
    write_model(repository, "m", FAULTY, config)
    sidecar = watch(start_triton("explicit", LOAD_ALL))
    sidecar.observe("m", [result(repository)])
    write_model(repository, "m", HEALTHY, config, version=2)
    sidecar.server.load("m")
    sidecar.observe("m", [result(repository), result(repository, verdict=Verdict.HEALTHY, version="2")])
    assert served(sidecar.server, "m") == [1]


def test_a_forced_release_stays_released_and_keeps_its_verdict(repository, triton, watch, offline):
    sidecar, before = watch(triton), tree(repository)
    sidecar.observe("m", [result(repository)])
    assert offline("release", "--all", "--force")[0] == 0
    assert sidecar.look() == {"m"}
    assert served(sidecar.server, "m", "outer") == [8, 8]
    for each in (sidecar, watch(triton)):
        assert each.observe("m", [result(repository)])[0].verdict is Verdict.BATCH_DIVERGENT
        each.look()
        status = each.table.statuses()["m"]
        assert (status.in_effect, status.pending, tree(repository)) == (False, False, before)

    deploy_engine(repository, StandIn(toy_onnx(), faults=(Fault("zeros"),)))
    sidecar.server.load("m")
    sidecar.look()
    sidecar.check()
    assert served(sidecar.server, "m") == [1]


def test_what_must_not_act_changes_nothing_and_says_why(repository, triton, watch, state, caplog):
    before, faulty = tree(repository), result(repository)
    rehearsal = watch(triton, dry_run=True)
    assert startup_problems(rehearsal.settings) == []
    rehearsal.observe("m", [faulty])
    rehearsal.look()
    assert rehearsal.table.statuses()["m"].pending
    assert "+max_batch_size: 1" in caplog.text
    assert not (state / "audit.jsonl").exists()

    alerting = watch(triton, defaults={"on_batch_divergent": "alert"})
    alerting.observe("m", [faulty])
    assert command("release", "m", "--forget", "--offline")[0] == 0
    sidecar = watch(triton)
    for verdict in (Verdict.SUSPECT, Verdict.INCONCLUSIVE, Verdict.WRONG):
        sidecar.observe("m", [replace(faulty, verdict=verdict)])
    sidecar.look()
    assert sidecar.table.statuses() == alerting.table.statuses() == {}
    for uncappable in (replace(faulty, safe_batch_size=None), replace(faulty, max_batch_size=0)):
        sidecar.observe("m", [uncappable])
        assert "no cap can cure this" in sidecar.table.statuses()["m"].detail

    (state / "state.json").write_text('{"format": 1, "quarant')
    sidecar = watch(triton)
    assert "corrupt" in startup_problems(sidecar.settings)[0]
    assert sidecar.observe("m", [faulty]) == (faulty,)
    sidecar.look()
    assert sidecar.table.statuses()["m"].pending
    assert "corrupt" in sidecar.table.statuses()["m"].detail
    assert (tree(repository), served(sidecar.server, "m")) == (before, [8])
    with pytest.raises(UsageError, match="inside the repository"):
        startup_problems(watch(triton, state_dir=repository / ".state").settings)


def test_the_rate_limit_holds_across_restarts_and_lets_go_after_an_hour(repository, start_triton, watch, monkeypatch):
    for name in "ab":
        write_model(repository, name, FAULTY)
    triton = start_triton("none")
    for name in "ab":
        (sidecar := watch(triton, max_quarantines_per_hour=1)).observe(name, [result(repository, name)])
    assert on_disk(repository, "a", "b") == [1, 8]
    assert "rate limit" in sidecar.table.statuses()["b"].detail
    later = time.time() + 3601
    monkeypatch.setattr(time, "time", lambda: later)
    sidecar.observe("b", [result(repository, "b")])
    assert on_disk(repository, "b") == [1]


def test_two_sidecars_and_the_command_line_agree(repository, triton, start_triton, watch, online, state):
    before = tree(repository)
    first, second = watch(triton), watch(start_triton("explicit", LOAD_ALL))
    first.observe("m", [result(repository)])
    with Store(state).locked(wait=0):
        assert second.look() == set(), "a tick never waits for the lock"
    assert second.look() == {"m"}
    assert served(second.server, "m", "outer") == [1, 1]
    second.observe("m", [result(repository)])
    log = (state / "audit.jsonl").read_text()
    assert log.count('"write ') == 2
    for sidecar in (first, second) * 2:
        sidecar.look()
    assert (state / "audit.jsonl").read_text() == log

    deploy_engine(repository, HEALTHY)
    report = state.parent / "canary.json"
    proof = {"name": "m", "version": "1", "verdict": "healthy", "reason": "", "sizes_confirmed": [1, 2, 8]}
    proof["engine_sha256"] = result(repository).engine_sha256
    report.write_text(json.dumps({"schema": 1, "models": [proof]}))
    assert online(triton, "release", "m", "--verified", report)[0] == 0
    for sidecar in (first, second) * 2:
        sidecar.look()
        assert (sidecar.table.statuses(), served(sidecar.server, "m", "outer")) == ({}, [8, 8])
    assert tree(repository) == before | {"m/1/model.plan": HEALTHY.to_plan()}
    assert command("status")[1] == "Nothing is quarantined.\n"


@pytest.mark.slow
def test_a_forced_release_does_not_cover_an_engine_that_came_later(repository, triton, watch, online):
    sidecar = watch(triton)
    first = sidecar.check()
    assert online(triton, "release", "m", "--force")[0] == 0
    sidecar.look()
    write_model(repository, "m", StandIn(toy_onnx(seed=1), faults=(Fault(),)), version=2)
    sidecar.server.load("m")
    sidecar.look()
    later = result(repository, version="2")
    sidecar.observe("m", [first, later])
    sidecar.observe("m", [later])
    assert served(sidecar.server, "m") == [1]


@pytest.mark.slow
def test_a_healthy_version_is_not_blamed_for_a_failed_replacement(repository, start_triton, watch):
    config = toy_config(extra="version_policy { all {} }")
    write_model(repository, "m", FAULTY, config)
    write_model(repository, "m", HEALTHY, config, version=2)
    sidecar = watch(start_triton("explicit", LOAD_ALL))
    neighbour = result(repository, verdict=Verdict.HEALTHY, version="2")
    sidecar.observe("m", [result(repository), neighbour])
    for seed, faults, verdict, limit in ((1, (Fault(),), Verdict.BATCH_DIVERGENT, 1), (2, (), Verdict.HEALTHY, 8)):
        write_model(repository, "m", StandIn(toy_onnx(seed=seed), faults=faults), config)
        sidecar.server.load("m")
        sidecar.look()
        sidecar.observe("m", [result(repository, verdict=verdict), neighbour])
        assert served(sidecar.server, "m") == [limit]


def test_a_cap_that_the_state_does_not_know_is_mentioned(repository, triton, watch, tmp_path):
    watch(triton).check()
    found = watch(triton, state_dir=tmp_path / "empty").check()
    assert (found.capped_from, found.unchecked, found.has_gap(GapKind.BATCHES)) == (8, ("batches above 1",), True)


def test_right_answers_under_a_cap_are_not_healthy_while_the_state_cannot_be_read(repository, triton, watch, state):
    watch(triton).observe("m", [result(repository)])
    (state / "state.json").write_text("{")
    found = watch(triton).check()
    assert (found.verdict, "corrupt" in found.reason) == (Verdict.INCONCLUSIVE, True)


@pytest.mark.slow
def test_a_new_faulty_version_is_capped_beside_a_force_released_one(repository, start_triton, watch, online):
    config = toy_config(extra="version_policy { all {} }")
    write_model(repository, "m", FAULTY, config)
    triton = start_triton("explicit", LOAD_ALL)
    (sidecar := watch(triton)).observe("m", [result(repository)])
    assert online(triton, "release", "m", "--force")[0] == 0
    sidecar.look()
    write_model(repository, "m", StandIn(toy_onnx(seed=1), faults=(Fault(),)), config, version=2)
    (repository / "m/1").touch()
    sidecar.server.load("m")
    sidecar.observe("m", [result(repository), result(repository, version="2")])
    assert served(sidecar.server, "m") == [1]


def test_a_simulated_full_state_disk_is_retried_within_seconds_and_loses_no_finding(
    repository, triton, watch, monkeypatch
):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    sidecar = watch(triton)
    sidecar.look()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        for _ in range(12):
            sidecar.observe("m", [result(repository)])
        assert sidecar.observe("m", [result(repository, verdict=Verdict.HEALTHY)])[0].verdict == "batch_divergent"
        assert "No space left" in sidecar.table.statuses()["m"].detail
    wait_until(lambda: [sidecar.look(), served(sidecar.server, "m", "outer") == [1, 1]][1], seconds=30)
    assert (sidecar.table.statuses()["m"].pending, "batch_divergent" in command("status")[1]) == (False, True)


def test_forgetting_a_false_alarm_releases_it_and_a_real_fault_is_found_again(repository, triton, watch, online):
    sidecar, before = watch(triton), tree(repository)
    sidecar.observe("m", [result(repository)])
    assert online(triton, "release", "m", "--forget")[0] == 0
    assert (tree(repository), command("status")[1]) == (before, "Nothing is quarantined.\n")
    sidecar.look()
    assert sidecar.observe("m", [result(repository, verdict=Verdict.HEALTHY)])[0].verdict is Verdict.HEALTHY
    sidecar.check()
    assert served(sidecar.server, "m") == [1]


def test_a_fix_that_waits_on_disk_is_blamed_neither_by_a_new_sidecar_nor_by_hand(
    repository, start_triton, watch, online
):
    write_model(repository, "m", FAULTY, reference=False)
    triton = start_triton("none")
    faulty = watch(triton, dry_run=True).check()
    deploy_engine(repository, HEALTHY)
    code, output = online(triton, "quarantine", "m", "--control-mode", "none")
    assert (code, "another engine" in output) == (3, True)
    (sidecar := watch(triton)).look()
    assert sidecar.check().engine_sha256 == faulty.engine_sha256
    sidecar = watch(triton.restart())
    assert (sidecar.check().verdict, sidecar.table.statuses(), on_disk(repository, "m")) == (Verdict.HEALTHY, {}, [8])


def test_a_dry_run_needs_no_state_folder(repository, triton, watch, tmp_path, caplog):
    (tmp_path / "nowhere").symlink_to("absent")
    sidecar = watch(triton, dry_run=True, state_dir=tmp_path / "nowhere/state")
    sidecar.observe("m", [result(repository)])
    sidecar.look()
    assert "+max_batch_size: 1" in caplog.text
    assert "dry run" in sidecar.table.statuses()["m"].detail


@pytest.mark.slow
def test_with_no_hashes_a_check_under_the_cap_is_no_trial_of_the_next_load(repository, triton, watch):
    sidecar = watch(triton, repository=[])
    sidecar.check()
    sidecar.look()
    under_cap = sidecar.check()
    write_model(repository, "m", HEALTHY, version=2)
    sidecar.server.load("m", parse_config(f'name: "m"\n{toy_config()}'.encode()))
    sidecar.observe("m", [under_cap])
    assert (served(sidecar.server, "m"), sidecar.table.statuses()["m"].reverts) == ([8], 0)
