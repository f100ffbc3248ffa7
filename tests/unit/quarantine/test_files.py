"""The commands on files alone."""

import errno
import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.product import run_cli
from tests.support.quarantine import FAULTY, HEALTHY, command, on_disk, result, tree, write_ensemble, write_nested
from validator.core.results import Report, Verdict
from validator.core.results_json import report_json
from validator.demo.local_triton import free_port
from validator.demo.toy_model import toy_config, write_model
from validator.repository.config import read_config


def test_a_dry_run_shows_the_diff_in_the_safe_order_and_writes_nothing(repository, offline, state):
    write_nested(repository)
    write_ensemble(repository, "unbatched", "m", limit=0)
    before = tree(repository)
    code, output = offline("quarantine", "m", "--dry-run")
    assert [line[6:].split("/")[0] for line in output.splitlines() if line[:3] == "+++"] == ["outer", "inner", "m"]
    assert "unbatched has max_batch_size 0" in output
    assert (code, tree(repository), state.exists()) == (0, before, False)


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_two_members_of_one_ensemble_release_independently(repository, offline, order):
    caps = {"a": 2, "b": 4}
    for name in caps:
        write_model(repository, name, FAULTY)
    write_ensemble(repository, "both", "a", "b", extra="response_cache { enable: true }")
    before = tree(repository)
    for name, cap in caps.items():
        assert offline("quarantine", name, "--max-batch-size", cap)[0] == 0
    assert on_disk(repository, "both") == [2]
    assert offline("release", order[0], "--force")[0] == 0
    assert on_disk(repository, *order, "both") == [8, caps[order[1]], caps[order[1]]]
    assert not read_config(repository / "both/config.pbtxt").response_cache.enable
    assert offline("release", order[1], "--force")[0] == 0
    assert tree(repository) == before


def test_an_unload_that_replaces_a_cap_says_only_who_loses_the_model(repository, offline):
    write_nested(repository)
    assert offline("quarantine", "m")[0] == 0
    code, output = offline("quarantine", "m", "--action", "unload", "--control-mode", "none")
    notes = ["Every request to m, inner and outer will fail, from clients and BLS callers alike."]
    assert (code, output.splitlines()[:-1]) == (0, notes)


def test_an_ensemble_that_another_member_holds_lower_is_not_said_to_be_lowered(repository, offline):
    for name in "ab":
        write_model(repository, name, FAULTY)
    write_ensemble(repository, "both", "a", "b")
    assert "both is lowered from 8 to 2" in offline("quarantine", "a", "--max-batch-size", 2)[1]
    assert "both stays lowered, for another" in offline("quarantine", "b", "--max-batch-size", 4)[1]


def test_an_ensemble_is_not_raised_above_a_member_that_someone_lowered(repository, offline):
    for name in "ab":
        write_model(repository, name, FAULTY)
    write_ensemble(repository, "both", "a", "b")
    offline("quarantine", "a")
    write_model(repository, "b", FAULTY, toy_config(4))
    offline("release", "a", "--force")
    assert on_disk(repository, "a", "both") == [8, 4]


@pytest.mark.parametrize(
    ("name", "config", "cause"),
    [
        ("m", toy_config(0), "static batch"),
        ("m", toy_config(extra="sequence_batching { direct {} }"), "direct sequence batching"),
        ("m", toy_config(extra="sequence_batching {}"), "direct sequence batching"),
        ("m", toy_config(extra="newer_field: 1"), "does not parse"),
        ("m", "\ufeff" + toy_config(), "byte-order mark"),
        ("m", toy_config().replace("count: 1", 'profile: ["0", "1"]'), "one of its profiles"),
        ("outer", 'ensemble_scheduling { step { model_name: "inner" ', "outer/config.pbtxt, line 1"),
        ("inner", 'ensemble_scheduling { step [{model_name: "m"}, {model_name: "outer"}] }', "contain each other"),
    ],
)
def test_an_unsafe_cap_is_refused_with_the_reason(repository, offline, name, config, cause):
    write_nested(repository)
    (repository / name / "config.pbtxt").write_text(config)
    before = tree(repository)
    code, output = offline("quarantine", "m")
    assert (code, tree(repository)) == (1, before)
    assert cause in output


def test_names_that_are_no_model_are_refused(repository, offline):
    write_nested(repository)
    assert [offline("quarantine", name)[0] for name in ("absent", "../models/m", "..", "outer")] == [1] * 4
    assert offline("release", "m", "--force")[0] == 1
    assert offline("release", "--force")[0] == offline("quarantine", "m", "--state-dir", repository / "s")[0] == 2


def test_with_triton_down_nothing_is_changed(repository):
    write_nested(repository)
    before, address = tree(repository), f"127.0.0.1:{free_port()}"
    code, output = command("quarantine", "m", "--triton", address, "--repository", repository)
    assert (code, tree(repository), command("status")[1]) == (3, before, "Nothing is quarantined.\n")
    assert address in output


def test_mode_and_owner_survive(repository, offline):
    path = write_model(repository, "m", FAULTY) / "config.pbtxt"
    owner = (1234, 4321) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(path, *owner)
    path.chmod(0o440)
    for arguments in (("quarantine", "m"), ("release", "m", "--force")):
        assert offline(*arguments)[0] == 0
        assert (path.stat().st_mode & 0o7777, path.stat().st_uid, path.stat().st_gid) == (0o440, *owner)


@pytest.mark.parametrize("linked", ["m/config.pbtxt", "m"])
def test_a_link_that_leaves_the_repository_is_not_written_through(repository, offline, tmp_path, linked):
    write_model(repository, "m", FAULTY)
    (tmp_path / "outside").mkdir()
    (repository / linked).symlink_to((repository / linked).rename(tmp_path / "outside/it"))
    before = tree(tmp_path / "outside")
    code, output = offline("quarantine", "m")
    assert (code, tree(tmp_path / "outside")) == (1, before)
    assert "leaves the repository" in output


def test_a_link_within_the_repository_stays_a_link_unless_another_model_shares_it(repository, offline):
    path = write_model(repository, "m", FAULTY) / "config.pbtxt"
    path.symlink_to(path.rename(repository / "shared.pbtxt"))
    assert offline("quarantine", "m")[0] == 0
    assert (path.is_symlink(), on_disk(repository, "m")) == (True, [1])
    offline("release", "m", "--force")
    (repository / "twin").mkdir()
    (repository / "twin/config.pbtxt").symlink_to("../shared.pbtxt")
    assert "is the same file as" in offline("quarantine", "m")[1]


def test_a_simulated_full_disk_at_any_write_damages_nothing(repository, offline, monkeypatch, state):
    write_nested(repository)
    before, real_fsync, room = tree(repository), os.fsync, 0

    def fsync(descriptor):
        nonlocal left
        if (left := left - 1) < 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real_fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    while True:
        left = room = room + 1
        code, output = offline("quarantine", "m")
        assert code == 0 or (code == 3 and "No space left on device" in output)
        limits = on_disk(repository, "outer", "inner", "m")
        assert (limits, tree(repository).keys()) == (sorted(limits), before.keys())
        left = 10**6
        assert command("release", "--all", "--force", "--offline")[0] == 0
        assert tree(repository) == before
        if code == 0:
            break
    assert room > 20


@pytest.mark.parametrize(
    ("content", "cause"),
    [("", "corrupt"), ("[]", "corrupt"), ('{"format": 1}', "corrupt"), ('{"format": 3}', "newer triton-validator")],
)
def test_a_state_that_cannot_be_read_stops_every_command(repository, offline, state, content, cause):
    write_nested(repository)
    offline("quarantine", "m")
    (state / "state.json").write_text(content)
    before = tree(repository)
    for code, output in (command("status"), offline("release", "--all", "--force"), offline("quarantine", "m")):
        assert code == 3
        assert cause in output
    assert (tree(repository), (state / "state.json").read_text()) == (before, content)


def test_release_takes_only_proof_of_this_engine_at_full_size(repository, offline, tmp_path):
    write_model(repository, "m", FAULTY)
    of_old_engine = result(repository, verdict=Verdict.HEALTHY)
    offline("quarantine", "m")
    (repository / "m/1/model.plan").write_bytes(HEALTHY.to_plan())

    def release(*results):
        (tmp_path / "report.json").write_text(json.dumps(report_json(Report(results))))
        return offline("release", "m", "--verified", tmp_path / "report.json")

    for (code, output), cause in [
        (offline("release", "m"), "needs proof"),
        (release(of_old_engine), "says nothing of version 1"),
        (release(result(None, verdict=Verdict.HEALTHY)), "says nothing of version 1"),
        (release(result(repository, verdict=Verdict.HEALTHY, limit=7)), "only up to batch 7"),
        (release(result(repository, verdict=Verdict.SUSPECT)), "suspect"),
    ]:
        assert (code, on_disk(repository, "m")) == (1, [1])
        assert cause in output
    assert offline("release", "m", "--verified", repository / "m/config.pbtxt")[0] == 2
    assert release(result(repository, verdict=Verdict.HEALTHY))[0] == 0
    assert on_disk(repository, "m") == [8]
    assert command("status")[1].startswith("Nothing is quarantined.")


def test_git_applies_the_patch(repository, offline, tmp_path):
    write_model(repository, "crlf", FAULTY)
    (repository / "crlf/config.pbtxt").write_bytes(b"# caf\xe9\r\nmax_batch_size: 8")
    write_model(repository, 'odd "name', FAULTY)
    (write_model(repository, "bare", FAULTY) / "config.pbtxt").unlink()
    write_nested(repository)
    upstream = shutil.copytree(repository, tmp_path / "upstream/models")
    subprocess.run(["git", "init", "-q", upstream.parent], check=True)
    for name in ("crlf", 'odd "name', "bare", "m"):
        assert offline("quarantine", name)[0] == 0
    patch = subprocess.run([sys.executable, "-m", "validator", "status", "--patch"], capture_output=True, check=True)
    subprocess.run(["git", "apply", "--whitespace=nowarn"], input=patch.stdout, cwd=upstream, check=True)
    parameter = re.compile(rb"parameters .*triton_validator_edit.*\n")
    assert tree(upstream) == {name: text and parameter.sub(b"", text) for name, text in tree(repository).items()}


def test_status_imports_nothing_heavy(repository, offline):
    write_nested(repository)
    offline("quarantine", "m")
    run = run_cli("status", env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    assert run.stdout.startswith("m: cap at 1, PENDING")
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "click" in imported
    assert imported.isdisjoint({"numpy", "grpc", "google.protobuf", "pydantic", "rich", "docker", "onnx", "yaml"})


@pytest.mark.parametrize("member", ["removed", "kept"])
def test_release_restores_ensembles_that_no_longer_hold_the_model(repository, offline, member):
    write_nested(repository)
    write_model(repository, "n", HEALTHY)
    write_model(repository, "other", FAULTY)
    write_ensemble(repository, "held", "inner", "other")
    write_ensemble(repository, "top", "outer", "m" if member == "kept" else "n")
    expected = {name: (repository / name / "config.pbtxt").read_text() for name in ("inner", "outer", "top")}
    offline("quarantine", "m")
    offline("quarantine", "other", "--max-batch-size", 2)
    if member == "removed":
        shutil.rmtree(repository / "m")
        code, output = offline("release", "m", "--force")
        assert (code, "still name it: inner" in output) == (1, True)
    inner = repository / "inner/config.pbtxt"
    inner.write_text(inner.read_text().replace('"m"', '"n"'))
    expected["inner"] = expected["inner"].replace('"m"', '"n"')
    assert "+++ b/outer/config.pbtxt" in offline("release", "m", "--force", "--dry-run")[1]
    assert offline("release", "m", "--force")[0] == 0
    assert {name: (repository / name / "config.pbtxt").read_text() for name in expected} == expected
    assert on_disk(repository, "held")[0] <= 2
    assert offline("release", "--all", "--force")[0] == 0
    assert on_disk(repository, "held") == [8]


def test_an_uninstall_that_looks_in_the_wrong_place_does_not_pass(repository, offline, tmp_path):
    write_nested(repository)
    offline("quarantine", "m")
    code, output = offline("release", "--all", "--force", "--state-dir", tmp_path / "typo")
    assert (code, "m/config.pbtxt" in output, "Nothing is quarantined" in output) == (1, True, False)
    code, output = command("release", "--all", "--force", "--triton", f"127.0.0.1:{free_port()}")
    assert (code, f"m is quarantined in {repository}" in output) == (1, True)
    assert "does not exist" in command("status", "--state-dir", tmp_path / "other typo")[1]
    assert offline("release", "--all", "--force")[0] == 0


def test_a_cap_above_the_limit_is_refused(repository, offline):
    write_nested(repository)
    before = tree(repository)
    code, output = offline("quarantine", "m", "--max-batch-size", 16)
    assert (code, "allows only 8" in output, tree(repository)) == (1, True, before)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_root_leaves_the_state_to_the_owner_of_its_folder(repository, offline, state):
    write_nested(repository)
    state.mkdir(parents=True)
    os.chown(state, 1234, 5678)
    assert offline("quarantine", "m")[0] == 0
    assert {(path.stat().st_uid, path.stat().st_gid) for path in state.iterdir()} == {(1234, 5678)}
