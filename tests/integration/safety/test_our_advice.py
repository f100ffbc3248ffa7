"""Nothing that we do or advise stops Triton. `start_triton` fails a test on an update in place."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.clients import (
    LOAD_ALL,
    answers_rightly,
    apply_patch,
    client,
    deploy_file,
    limit,
    load,
    served_config,
    staying_ready,
)
from tests.support.incidents import send
from tests.support.paths import DATA
from tests.support.product import wait_until
from tests.support.quarantine import tree, write_ensemble
from tests.support.sidecar import put_model, replace_plan
from validator.demo.standin import Fault
from validator.demo.toy_model import toy_onnx

slow = pytest.mark.slow
PARAMETER = "triton_validator_edit"


def start(start_triton, mode):
    return start_triton(mode, *[LOAD_ALL] * (mode == "explicit"))


@pytest.mark.parametrize("mode", ["explicit", pytest.param("poll", marks=slow)])
def test_the_patch_can_be_committed_and_deployed(repository, tmp_path, start_triton, start_serve, cli, mode):
    put_model(repository, "m", Fault())
    before, upstream = tree(repository), shutil.copytree(repository, tmp_path / "upstream")
    triton = start(start_triton, mode)
    serve = start_serve(triton.address, "--repository", repository, control_mode=mode)
    serve.wait_for(lambda: serve.metric("contained", model="m") and serve.result("m"))
    patch, checks = cli("status", "--patch")[1], serve.metric("checks_total", model="m")
    apply_patch(patch, upstream)
    committed = (upstream / "m/config.pbtxt").read_bytes()

    deploy_file(repository / "m/config.pbtxt", committed)
    if mode == "explicit":
        load(triton)
    wait_until(lambda: "UpdateModelConfig" in triton.log() or serve.metric("checks_total", model="m") > checks)
    assert "UpdateModelConfig" not in triton.log()
    serve.wait_for(lambda: PARAMETER not in served_config(triton).parameters and serve.metric("contained", model="m"))
    assert (limit(triton), (repository / "m/config.pbtxt").read_bytes()) == (1, committed)
    assert (serve.metric("quarantine_reverts_total", model="m"), cli("status", "--patch")[1]) == (0, "")

    assert cli("release", "m", "--force", "--control-mode", mode, triton=triton)[0] == 0
    assert (limit(triton), tree(repository)) == (8, before)


def test_each_later_patch_applies_to_the_last_commit(repository, tmp_path, cli):
    for name in ("m", "n"):
        put_model(repository, name, Fault())
    write_ensemble(repository, "outer", "m")
    before, upstream = tree(repository), shutil.copytree(repository, tmp_path / "upstream")
    for name, cap in (("m", 4), ("n", 2), ("m", 1)):
        assert cli("quarantine", name, "--max-batch-size", cap)[0] == 0
        apply_patch(cli("status", "--patch")[1], upstream)
        assert f"\nmax_batch_size: {cap}\n" in (upstream / name / "config.pbtxt").read_text()
        for path in upstream.glob("*/config.pbtxt"):
            deploy_file(repository / path.relative_to(upstream), path.read_bytes())
        assert cli("quarantine", name, "--max-batch-size", cap)[0] == 0  # It sees the deployment, as `serve` would.
        assert (cli("status", "--patch")[1], tree(repository)) == ("", tree(upstream))
    assert (cli("release", "--all", "--force")[0], tree(repository)) == (0, before)


@slow
@pytest.mark.parametrize("told", ["poll", "auto"])
def test_a_release_that_a_polling_triton_cannot_load_costs_no_request(repository, tmp_path, start_triton, cli, told):
    put_model(repository, "m", Fault())
    write_ensemble(repository, "outer", "m")
    (settings := tmp_path / "settings.yaml").write_text(f"control_mode: {told}\npoll_wait: 4\nload_timeout: 3\n")
    triton = start_triton("poll")
    assert cli("quarantine", "m", "--config", settings, triton=triton)[0] == 0
    replace_plan(repository, "m", profiles=((1, 4),))
    wait_until(lambda: answers_rightly(triton, "outer", rows=1) and triton.log().count("successfully loaded 'm'") > 2)
    with ThreadPoolExecutor() as pool:
        release = pool.submit(cli, "release", "m", "--force", "--config", settings, triton=triton)
        while not release.done():
            assert answers_rightly(triton, "outer", rows=1)
            time.sleep(0.05)
    assert release.result()[0] == 1
    triton.restart()
    assert (limit(triton), limit(triton, "outer")) == (1, 1)


def test_the_patch_of_a_cap_from_older_state_differs_from_what_is_served(tmp_path):
    fixture = DATA / "format-1"
    upstream = shutil.copytree(fixture / "before", tmp_path / "upstream")
    state = shutil.copytree(fixture / "state", tmp_path / "state")
    patch = subprocess.check_output([sys.executable, "-m", "validator", "status", "--patch", "--state-dir", state])
    apply_patch(patch.decode(), upstream)
    ours, theirs = ((root / "member/config.pbtxt").read_text() for root in (fixture / "models", upstream))
    assert PARAMETER not in ours
    assert theirs == f'parameters {{ key: "{PARAMETER}" value {{ string_value: "upstream" }} }}\n{ours}'


def test_no_patch_names_a_file_that_only_we_have(repository, tmp_path, cli):
    put_model(repository, "m", Fault())
    (tmp_path / "source.onnx").write_bytes(toy_onnx())
    (settings := tmp_path / "settings.yaml").write_text("models: {m: {reference: source.onnx}}\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_VALIDATOR_HAS_ONNXRUNTIME_BACKEND", "true")
        assert cli("quarantine", "m", "--action", "fallback", "--config", settings)[0] == 0
    assert "triton-validator-fallback.onnx" in (repository / "m/config.pbtxt").read_text()
    assert cli("status", "--patch")[1] == ""


@slow
def test_a_dry_runs_patch_contains_the_fault_once_it_is_deployed(repository, start_triton, start_serve, cli):
    put_model(repository, "m", Fault())
    triton = start_triton("none")
    serve = start_serve(triton.address, "--repository", repository, "--dry-run")
    apply_patch(serve.wait_for(lambda: serve.state_dir.exists() and cli("status", "--patch")[1]), repository)
    triton.restart()
    serve.wait_for(lambda: serve.metric("contained", model="m"), 30)
    assert serve.metric("quarantine_pending", model="m") == 0


@pytest.mark.parametrize(
    ("mode", "version"),
    [("explicit", "2"), pytest.param("none", "60", marks=slow), pytest.param("poll", "2", marks=slow)],
)
def test_triton_starts_after_the_split_version_is_replaced(repository, start_triton, start_serve, cli, mode, version):
    put_model(repository, "m", Fault())
    write_ensemble(repository, "outer", "m")
    triton, flags = start(start_triton, mode), ("--control-mode", mode)
    assert cli("quarantine", "m", "--action", "split", *flags, triton=triton)[0] == (3 if mode == "none" else 0)
    triton.stop()
    serve = start_serve(triton.address, "--repository", repository, "--dry-run")
    replace_plan(repository, "m")
    (repository / "m/1").rename(repository / "m" / version)

    triton.start()
    assert answers_rightly(triton, "m") and answers_rightly(triton, "outer")
    assert "the split answers with its copy" in serve.wait_for_verdict("m", "inconclusive", version)["reason"]
    assert not serve.json("/gate")["passed"]

    code, output = cli("release", "m", "--force", *flags, triton=triton)
    assert code == (3 if mode == "none" else 0), output
    assert (served_config(triton.restart()).backend, answers_rightly(triton)) == ("tensorrt", True)
    assert sorted(path.name for path in repository.rglob("*") if path.is_dir()) == sorted(["1", version, "m", "outer"])


def test_a_fallback_that_could_stop_triton_needs_evidence_of_its_backend(repository, tmp_path, start_triton, cli):
    put_model(repository, "m", Fault(), reference=True)
    before, triton = tree(repository), start_triton("none")
    fallback = ("quarantine", "m", "--action", "fallback", "--control-mode", "none")
    for where in (triton, None):
        code, output = cli(*fallback, triton=where)
        assert (code, "has_onnxruntime_backend: true" in output, tree(repository)) == (1, True, before)
    (settings := tmp_path / "settings.yaml").write_text("has_onnxruntime_backend: true\n")
    assert cli(*fallback, "--config", settings, triton=triton)[0] == 3


@pytest.mark.parametrize("mode", ["explicit", *(pytest.param(mode, marks=slow) for mode in ("poll", "auto"))])
def test_triton_stays_ready_through_a_split_and_its_release(repository, start_triton, cli, mode):
    put_model(repository, "m", Fault())
    before, triton = tree(repository), start(start_triton, "poll" if mode == "auto" else mode)
    with staying_ready(triton):
        code, output = cli("quarantine", "m", "--action", "split", "--control-mode", mode, triton=triton)
        assert (code, answers_rightly(triton)) == (0, True), output
        assert cli("release", "m", "--force", "--control-mode", mode, triton=triton)[0] == 0
        time.sleep(2 * (mode != "explicit"))  # For the poll that finds the copy gone.
    assert tree(repository) == before


@slow
def test_triton_stays_ready_while_a_private_copy_is_checked(repository, start_triton, start_serve):
    put_model(repository, "m", Fault())
    triton = start_triton("explicit", LOAD_ALL)
    serve = start_serve(triton.address, "--repository", repository, verify_private_copy=True)
    serve.wait_for(lambda: serve.metric("contained", model="m") and serve.result("m"))
    with staying_ready(triton):
        replace_plan(repository, "m")
        load(triton)
        serve.wait_for(lambda: serve.json("/gate")["passed"])
    assert (limit(triton), "a private copy" in serve.log()) == (8, True)
    assert sorted(path.name for path in (repository / "m").iterdir()) == ["1", "config.pbtxt"]


@slow
def test_a_dry_run_and_a_scrape_make_no_load_call(repository, start_triton, start_serve, cli):
    """Any such call reloads an ensemble whose member was last reloaded through another, which resets its statistics."""
    put_model(repository, "m", Fault())
    put_model(repository, "shared")
    for name in ("reloaded", "bystander"):
        write_ensemble(repository, name, "shared")
    triton = start_triton("explicit", LOAD_ALL)
    (repository / "shared/1").touch()
    load(triton, "reloaded")
    send(triton, "bystander", 1)

    assert cli("quarantine", "m", "--dry-run", triton=triton)[0] == 0
    serve = start_serve(triton.address, "--repository", repository, "--dry-run")
    serve.wait_for(lambda: serve.metric("fault_info", model="m") and "would get a cap" in serve.log())
    with client(triton) as connection:
        assert connection.get_inference_statistics("bystander").model_stats[0].inference_count == 1
    assert "RepositoryModelUnload, rpc_ok" not in triton.log()


@slow
def test_a_dry_run_follows_an_override_that_a_command_made(repository, tmp_path, start_triton, start_serve, cli):
    put_model(repository, "m", Fault())
    triton = start_triton("explicit", LOAD_ALL)
    serve = start_serve(triton.address, "--repository", repository, "--dry-run", edit_files=False)
    serve.wait_for_verdict("m", "batch_divergent")
    assert cli("quarantine", "m", "--config", tmp_path / "sidecar/settings.yaml", triton=triton)[0] == 0
    serve.wait_for(lambda: serve.metric("contained", model="m") and serve.result("m"))
    serve.wait_for(lambda: serve.metric("fault_info", model="m", remedy="cap", action="cap"))
    assert json.loads(cli("status", "--json", "-")[1])["quarantines"][0]["pending"] is False


@slow
def test_a_dry_run_prints_the_command_that_puts_a_lost_cap_back(repository, tmp_path, start_triton, start_serve, cli):
    put_model(repository, "m", Fault(from_size=5))
    triton = start_triton("explicit", LOAD_ALL)
    serve = start_serve(triton.address, "--repository", repository, "--dry-run", edit_files=False)
    settings = ("--config", tmp_path / "sidecar/settings.yaml")
    serve.wait_for_verdict("m", "batch_divergent")
    assert cli("quarantine", "m", "--max-batch-size", 4, *settings, triton=triton)[0] == 0
    serve.wait_for(lambda: serve.metric("contained", model="m"))
    triton.restart()
    advice = serve.wait_for(lambda: re.search("run `triton-validator (.*)` to finish", cli("status")[1]))
    assert (cli(*shlex.split(advice[1]), *settings, triton=triton)[0], limit(triton)) == (0, 4)


@slow
@pytest.mark.parametrize(("told", "remedy"), [("auto", "cap"), ("explicit", "cap"), ("poll", "patch")])
def test_a_dry_run_rules_out_a_cap_only_when_told_the_mode(repository, start_triton, start_serve, told, remedy):
    put_model(repository, "m", Fault())
    triton = start_triton("poll") if told == "poll" else start_triton("explicit", LOAD_ALL)
    serve = start_serve(triton.address, "--repository", repository, "--dry-run", edit_files=False, control_mode=told)
    serve.wait_for(lambda: serve.metric("fault_info", model="m"))
    assert serve.metric("fault_info", model="m", remedy=remedy) == 1
