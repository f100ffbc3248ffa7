"""Cap and release on a real Triton, in each way that it can be run."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.support.product import connect, wait_until
from tests.support.quarantine import (
    CACHE,
    FAULTY,
    HEALTHY,
    LOAD_ALL,
    command,
    is_right,
    losing_no_request,
    on_disk,
    result,
    served,
    tree,
    write_ensemble,
    write_nested,
)
from validator.core.errors import TritonError
from validator.core.results import Verdict
from validator.demo.standin import StandIn
from validator.demo.toy_model import toy_config, toy_onnx, write_model
from validator.repository.config import read_config

NESTED = ("m", "inner", "outer")


@pytest.mark.parametrize(
    ("mode", "told"),
    [("explicit", "auto"), *(pytest.param("poll", told, marks=pytest.mark.slow) for told in ("poll", "auto"))],
)
def test_cap_and_release_lose_no_request_and_the_cap_survives_a_restart(repository, start_triton, online, mode, told):
    write_nested(repository)
    write_ensemble(repository, "beside", "inner")
    before, names = tree(repository), (*NESTED, "beside")
    triton = start_triton(mode, CACHE, *[LOAD_ALL] * (mode == "explicit"), auto_complete=True)
    with losing_no_request(triton, *names):
        code, output = online(triton, "quarantine", "m", "--control-mode", told)
    assert code == 0, output
    assert "The ensemble outer is lowered from 8 to 1" in output
    assert "BLS" in output
    with connect(triton.restart()) as server:
        assert served(server, *names) == [1, 1, 1, 1]
        assert not any(server.config(name).response_cache.enable for name in names)
        with losing_no_request(triton, *names):
            assert online(triton, "release", "m", "--force", "--control-mode", told)[0] == 0
        assert served(server, *names) == [8, 8, 8, 8]
    assert tree(repository) == before


def test_mode_none_is_pending_until_a_restart(repository, start_triton, watch, online):
    write_nested(repository)
    triton = start_triton("none", CACHE)
    sidecar = watch(triton)
    sidecar.observe("m", [result(repository)])
    status = sidecar.table.statuses()["m"]
    assert (status.pending, status.in_effect) == (True, False)
    assert "Restart Triton" in status.detail
    assert (on_disk(repository, *NESTED), served(sidecar.server, *NESTED)) == ([1, 1, 1], [8, 8, 8])
    assert "PENDING" in command("status")[1]

    sidecar = watch(triton.restart())
    assert sidecar.look() == {"m"}
    assert (sidecar.table.statuses()["m"].pending, sidecar.table.statuses()["m"].in_effect) == (False, True)
    assert served(sidecar.server, *NESTED) == [1, 1, 1]
    assert sidecar.look() == set()
    assert online(triton, "release", "m", "--force", "--control-mode", "none")[0] == 3
    assert on_disk(repository, *NESTED) == [8, 8, 8]


def test_an_override_needs_no_repository_and_returns_after_a_restart(repository, start_triton, watch):
    write_nested(repository)
    before = tree(repository)
    triton = start_triton("explicit", CACHE, LOAD_ALL)
    sidecar = watch(triton, repository=[])
    with losing_no_request(triton, *NESTED):
        sidecar.observe("m", [result(None)])
    assert served(sidecar.server, *NESTED) == [1, 1, 1]
    assert sidecar.table.statuses()["m"].in_effect
    assert tree(repository) == before

    # With no hash, whatever is loaded now may be a new engine, so it is checked before the cap goes back.
    sidecar = watch(triton.restart(), repository=[])
    assert sidecar.look() == {"m"}
    assert sidecar.table.statuses()["m"].pending
    sidecar.observe("m", [result(None)])
    assert served(sidecar.server, *NESTED) == [1, 1, 1]
    assert sidecar.table.statuses()["m"].reverts == 1

    with losing_no_request(triton, *NESTED):
        assert command("release", "m", "--force", "--triton", triton.address)[0] == 0
    assert served(sidecar.server, *NESTED) == [8, 8, 8]
    assert not sidecar.server.config("m").parameters


def test_a_repository_that_we_may_not_write_gets_an_override_and_a_patch(repository, start_triton, watch, online):
    write_model(repository, "m", FAULTY)
    write_ensemble(repository, "outer", "m")
    before = tree(repository)
    triton = start_triton("explicit", LOAD_ALL)
    watch(triton, edit_files=False).observe("m", [result(repository)])
    assert command("status", "--patch")[1].count("+max_batch_size: 1") == 2
    sidecar = watch(triton.restart(), edit_files=False)
    sidecar.look()
    assert served(sidecar.server, "m", "outer") == [1, 1]

    write_ensemble(repository, "outer", "m")
    with pytest.raises(TritonError, match="outer"):
        sidecar.server.load("outer")
    sidecar.look()
    assert served(sidecar.server, "m", "outer") == [1, 1]
    assert online(triton, "release", "m", "--force")[0] == 0
    assert served(sidecar.server, "m", "outer") == [8, 8]
    assert tree(repository) == before


@pytest.mark.parametrize(("action", "limits"), [("cap", [1]), ("unload", [])])
def test_a_revert_before_the_next_look_is_undone_each_time(repository, start_triton, watch, action, limits):
    write_model(repository, "m", FAULTY)
    sidecar = watch(start_triton("explicit", LOAD_ALL), edit_files=False, defaults={"on_batch_divergent": action})
    sidecar.check()
    original = read_config(repository / "m/config.pbtxt")
    original.name = "m"
    for reverts in (1, 2, 3):
        sidecar.server.load("m", original)
        sidecar.look()
        configs = [sidecar.server.config("m", version) for version in sidecar.server.versions("m")]
        assert ([each.max_batch_size for each in configs], sidecar.table.statuses()["m"].reverts) == (limits, reverts)


def test_a_read_only_mount_gets_an_override_unasked(repository, start_triton):
    write_model(repository, "m", FAULTY)
    mounted = ["unshare", "-rm", "sh", "-c", 'mount --bind -o ro "$0" "$0" && exec "$@"', repository]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], capture_output=True, check=False).returncode:
        pytest.skip("this user cannot make a mount namespace")
    before, triton = tree(repository), start_triton("explicit", LOAD_ALL)
    arguments = ["-m", "validator", "quarantine", "m", "--triton", triton.address, "--repository", repository]
    run = subprocess.run([*mounted, sys.executable, *arguments], capture_output=True, text=True, check=False)
    assert (run.returncode, tree(repository)) == (0, before), run.stderr
    assert "is read-only" in run.stdout
    with connect(triton) as server:
        assert served(server, "m") == [1]


def test_where_nothing_is_possible_the_operator_is_told_what_to_change(repository, start_triton, watch):
    write_nested(repository)
    triton = start_triton("none", CACHE)
    sidecar = watch(triton, repository=[])
    sidecar.check()
    assert sidecar.table.statuses()["m"].pending
    assert "Set max_batch_size to 1 for outer, then 1 for inner, then 1 for m" in sidecar.table.statuses()["m"].detail
    assert sidecar.observe("m", [result(None, verdict=Verdict.HEALTHY)])[0].verdict is Verdict.BATCH_DIVERGENT
    write_nested(repository, HEALTHY)
    sidecar = watch(triton.restart(), repository=[])
    assert "The response cache of m and outer must go off" in sidecar.check().reason
    assert command("release", "m", "--triton", triton.address)[0] == 0
    sidecar.look()
    assert (sidecar.check().verdict, sidecar.table.statuses()) == (Verdict.HEALTHY, {})


def test_profiles_that_do_not_admit_the_cap_are_dropped_and_a_static_engine_is_refused(
    repository, start_triton, online
):
    profiles = toy_config().replace("count: 1", 'count: 1 profile: ["0", "1", "2"]')
    write_model(repository, "m", StandIn(toy_onnx(), profiles=((1, 2), (4, 8), (1, 8))), profiles)
    write_model(repository, "static", StandIn(toy_onnx(), profiles=((2, 2),)), toy_config(2))
    before = tree(repository)
    triton = start_triton("explicit", LOAD_ALL)
    code, output = online(triton, "quarantine", "static")
    assert (code, tree(repository)) == (1, before)
    assert "static batch" in output
    assert online(triton, "quarantine", "m")[0] == 0
    assert 'profile: ["0", "2"]' in (repository / "m/config.pbtxt").read_text()
    assert online(triton, "release", "m", "--force")[0] == 0
    assert tree(repository) == before


def write_fussy_model(repository):
    """Runs a batch of 1, but its only listed profile fails the load under a cap."""
    config = toy_config().replace("count: 1", 'count: 1 profile: "1"')
    write_model(repository, "m", StandIn(toy_onnx(), profiles=((1, 8), (2, 8))), config)
    write_ensemble(repository, "outer", "m")


def test_explicit_mode_undoes_what_triton_rejects(repository, start_triton, watch, online, state):
    write_fussy_model(repository)
    before = tree(repository)
    triton = start_triton("explicit", LOAD_ALL)
    sidecar = watch(triton)
    with losing_no_request(triton, "m", "outer"):
        code, output = online(triton, "quarantine", "m")
        assert (code, command("status")[1]) == (1, "Nothing is quarantined.\n")
        assert "binding dimension" in output
        for _ in range(3):
            sidecar.observe("m", [result(repository)])
            sidecar.look()
    assert (tree(repository), served(sidecar.server, "m", "outer")) == (before, [8, 8])
    assert sidecar.table.statuses()["m"].pending
    assert "undone" in sidecar.table.statuses()["m"].detail
    assert (state / "audit.jsonl").read_text().count('"undo the change"') == 2


def test_poll_mode_undoes_what_never_loads(repository, start_triton, online, monkeypatch):
    write_fussy_model(repository)
    before = tree(repository)
    triton = start_triton("poll")
    monkeypatch.setenv("TRITON_VALIDATOR_POLL_WAIT", "2")
    monkeypatch.setenv("TRITON_VALIDATOR_LOAD_TIMEOUT", "1")
    assert online(triton, "quarantine", "m", "--control-mode", "poll")[0] == 1
    assert tree(repository) == before
    with connect(triton) as server:
        wait_until(lambda: served(server, "m", "outer") == [8, 8])


def test_mode_none_undoes_what_failed_to_load_at_the_restart(repository, start_triton, watch):
    write_fussy_model(repository)
    before, triton = tree(repository), start_triton("none", "--exit-on-error=false")
    watch(triton).observe("m", [result(repository)])
    sidecar = watch(triton.restart())
    sidecar.look()
    assert tree(repository) == before
    assert "undone" in sidecar.table.statuses()["m"].detail


def test_a_named_config_is_edited_only_once_we_know_that_triton_reads_it(repository, start_triton, online):
    folder = write_model(repository, "m", FAULTY)
    (folder / "configs").mkdir()
    (folder / "configs/h100.pbtxt").write_text(toy_config(16))
    before = tree(repository)
    triton = start_triton("poll", "--model-config-name=h100")
    code, output = online(triton, "quarantine", "m")
    assert (code, tree(repository)) == (3, before)
    assert "set `model_config_name`" in output
    assert online(triton, "quarantine", "m", "--model-config-name", "h100")[0] == 0
    assert [name for name, content in tree(repository).items() if content != before[name]] == ["m/configs/h100.pbtxt"]
    assert online(triton, "release", "m", "--force")[0] == 0
    assert tree(repository) == before


SELF_COMPLETING = """
class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        for add, name in ((config.add_input, "x"), (config.add_output, "y")):
            add({"name": name, "data_type": "TYPE_FP32", "dims": [64]})
        config.set_max_batch_size(config.as_dict().get("max_batch_size") or 8)
        return config

    def execute(self, requests):
        raise NotImplementedError
"""


@pytest.mark.slow
@pytest.mark.parametrize("config", [None, 'backend: "python"\ninstance_group { kind: KIND_CPU }\n'])
def test_a_limit_that_triton_filled_in_is_added_and_taken_away(repository, start_triton, online, config):
    (repository / "m/1").mkdir(parents=True)
    (repository / "m/1/model.py").write_text(SELF_COMPLETING)
    if config:
        (repository / "m/config.pbtxt").write_text(config)
    triton = start_triton("explicit", LOAD_ALL, auto_complete=True)
    with connect(triton) as server:
        assert online(triton, "quarantine", "m", "--max-batch-size", 2)[0] == 0
        assert (served(server, "m"), on_disk(repository, "m")) == ([2], [2])
        assert online(triton, "release", "m", "--force")[0] == 0
        assert served(server, "m") == [8]
    assert tree(repository).get("m/config.pbtxt") == (config and config.encode())


@pytest.mark.slow
def test_a_fallback_keeps_batches_working_and_leaves_no_file(repository, start_triton, watch, online, tmp_path):
    write_nested(repository)
    write_model(repository, "far", FAULTY, reference=False)
    (tmp_path / "far.onnx").write_bytes(toy_onnx())
    before = tree(repository)
    triton = start_triton("explicit", CACHE, LOAD_ALL)
    models = {"far": {"reference": tmp_path / "far.onnx"}}
    sidecar = watch(triton, defaults={"on_batch_divergent": "fallback"}, models=models)
    with losing_no_request(triton, "m", "outer", "far"):
        for name in ("m", "far"):
            (published,) = sidecar.observe(name, [result(repository, name)])
            assert published.verdict is Verdict.BATCH_DIVERGENT
    assert sidecar.server.config("m").backend == "onnxruntime"
    assert all(is_right(triton, name, 8) for name in ("outer", "far"))
    assert sidecar.table.known_faults("far")[0].batch_divergence == 0.93
    assert online(triton, "release", "--all", "--force")[0] == 0
    assert tree(repository) == before
    assert not is_right(triton, "far", 8)


@pytest.mark.parametrize(
    ("source", "cause"),
    [(b"no graph", "cannot load"), (toy_onnx(32), "x is [-1, 32]"), (None, "no ONNX source")],
    ids=["corrupt", "other shapes", "missing"],
)
def test_a_fallback_that_onnx_runtime_cannot_serve_is_refused(repository, offline, source, cause):
    folder = write_model(repository, "m", FAULTY, reference=False)
    if source:
        (folder / "1/model.onnx").write_bytes(source)
    before = tree(repository)
    code, output = offline("quarantine", "m", "--action", "fallback")
    assert (code, tree(repository)) == (1, before)
    assert cause in output


def test_explicit_mode_unloads_again_until_a_new_engine_comes(repository, start_triton, watch):
    write_model(repository, "m", FAULTY)
    write_ensemble(repository, "outer", "m")
    sidecar = watch(start_triton("explicit", LOAD_ALL), defaults={"on_wrong": "unload"})

    def ready():
        return sorted(entry.name for entry in sidecar.server.index() if entry.ready)

    sidecar.observe("m", [result(repository, verdict=Verdict.WRONG)])
    assert (ready(), sidecar.table.holds_back("m")) == ([], True)
    assert sidecar.table.known_faults("m")[0].verdict is Verdict.WRONG
    sidecar.server.load("outer")
    sidecar.look()
    assert (ready(), sidecar.table.statuses()["m"].reverts) == ([], 1)
    assert "1; stop deploying and loading m and its ensembles to end the reverts" in command("status")[1]

    write_model(repository, "m", HEALTHY)
    sidecar.look()
    assert not sidecar.table.holds_back("m")
    sidecar.server.load("m")
    assert sidecar.look() == {"m"}
    sidecar.observe("m", [result(repository, verdict=Verdict.HEALTHY)])
    assert (ready(), sidecar.table.statuses()) == (["m", "outer"], {})


@pytest.mark.slow
def test_poll_mode_unloads_by_moving_folders_and_triton_starts_on_the_rest(repository, start_triton, online):
    for name in ("a", "b"):
        write_model(repository, name, FAULTY)
    write_ensemble(repository, "both", "a", "b")
    before = tree(repository)
    triton = start_triton("poll")
    assert online(triton, "quarantine", "a", "--action", "unload")[0] == 0
    assert [entry.name for entry in repository.iterdir()] == ["b"]
    triton.restart()
    assert online(triton, "quarantine", "b", "--action", "unload")[0] == 0
    code, output = online(triton, "release", "--all", "--force")
    assert (code, tree(repository)) == (0, before), output
    assert json.loads(command("status", "--json", "-")[1])["quarantines"] == []
    with connect(triton) as server:
        wait_until(lambda: sum(entry.ready for entry in server.index()) == 3)


def test_releasing_one_unload_leaves_the_other_and_survives_a_deleted_ensemble(repository, start_triton, online):
    for name in "ab":
        write_model(repository, name, FAULTY)
    write_ensemble(repository, "both", "a", "b")
    write_ensemble(repository, "gone", "a")
    triton = start_triton("explicit", LOAD_ALL)
    assert [online(triton, "quarantine", name, "--action", "unload")[0] for name in "ab"] == [0, 0]
    shutil.rmtree(repository / "gone")
    with connect(triton) as server:
        for name, ready in (("a", ["a"]), ("b", ["a", "b", "both"])):
            assert online(triton, "release", name, "--force")[0] == 0
            assert sorted(entry.name for entry in server.index() if entry.ready) == ready


@pytest.mark.slow
def test_a_release_ends_where_the_new_engine_fills_in_the_very_limit_of_the_cap(repository, start_triton, online):
    write_model(repository, "m", FAULTY, toy_config().replace("max_batch_size: 8\n", ""))
    triton = start_triton("explicit", LOAD_ALL, auto_complete=True)
    assert online(triton, "quarantine", "m", "--max-batch-size", 4)[0] == 0
    (repository / "m/1/model.plan").write_bytes(StandIn(toy_onnx(), profiles=((1, 4),)).to_plan())
    assert online(triton, "release", "m", "--force")[0] == 0
