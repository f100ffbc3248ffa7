"""No verdict, gate, probe or exit code passes while clients get wrong answers."""

import json
import os
import shutil
import subprocess
import sys
import threading
import time

import pytest
from google.protobuf import json_format

from tests.support.clients import LOAD_ALL, answers_rightly, client, limit, load, served_config
from tests.support.product import run_cli
from tests.support.quarantine import CACHE, command, tree, write_ensemble
from tests.support.sidecar import EAGER, put_model, replace_plan
from validator.demo.standin import Fault, StandIn
from validator.demo.toy_model import toy_config, toy_onnx

slow = pytest.mark.slow
NAN = Fault("nan", from_size=1)
CACHED = "response_cache { enable: true }\n"


def test_a_served_model_is_watched_without_its_folder(repository, start_triton, start_serve, cli):
    put_model(repository, "deleted", NAN)
    put_model(repository, "sound")
    triton = start_triton("explicit", LOAD_ALL)
    serve = start_serve(triton.address, "--repository", repository, **EAGER)
    serve.wait_for_verdict("deleted", "wrong")
    serve.wait_for_verdict("sound", "healthy")
    config = served_config(triton, "sound")
    config.name = "sent"
    for name in ("deleted", "sound"):
        shutil.rmtree(repository / name)
    plan = StandIn(toy_onnx(), (NAN,)).to_plan()
    load(triton, "sent", config=json_format.MessageToJson(config), files={"file:1/model.plan": plan})

    serve.wait_for(lambda: serve.metric("verdict", model="sent", verdict="wrong"), 20)
    assert serve.metric("verdict", model="deleted", verdict="wrong") == 1
    gates = [serve.json(f"/gate?model={name}") for name in ("deleted", "sent", "sound")]
    assert [(gate["passed"], gate["decided"]) for gate in gates] == [(False, True), (False, True), (True, True)]
    serve.stop()
    run = run_cli("check", "--triton", triton.address, "--json", "-")
    verdicts = {each["name"]: each["verdict"] for each in json.loads(run.stdout)["models"]}
    assert (run.returncode, verdicts) == (1, {"deleted": "wrong", "sent": "wrong", "sound": "healthy"})


class TestTheResponseCache:
    CONFIG = toy_config(extra="dynamic_batching {}\n" + CACHED)

    @pytest.fixture
    def poisoned(self, repository, start_triton):
        def start(fault, mode="explicit"):
            put_model(repository, "m", fault, reference=True, config=self.CONFIG)
            write_ensemble(repository, "outer", "m", extra=CACHED)
            triton = start_triton(mode, CACHE, *[LOAD_ALL] * (mode == "explicit"))
            assert not (answers_rightly(triton, "m") or answers_rightly(triton, "outer"))
            return triton

        return start

    def fix(self, repository, triton, version=1):
        put_model(repository, "m", reference=True, config=self.CONFIG, version=version)
        if triton.mode == "explicit":
            load(triton)

    @pytest.mark.parametrize(
        ("fault", "mode"),
        [
            (Fault(), "explicit"),
            pytest.param(Fault(), "poll", marks=slow),
            pytest.param(Fault("scale", 0.6, from_size=1), "explicit", marks=slow),
        ],
        ids=["capped", "capped under polling", "only alerted on"],
    )
    def test_it_stays_off_after_a_fix_until_a_release(self, repository, poisoned, start_serve, cli, fault, mode):
        triton = poisoned(fault, mode)
        configs = {name: content for name, content in tree(repository).items() if name.endswith(".pbtxt")}
        serve = start_serve(
            triton.address, "--repository", repository, control_mode=mode, defaults={"precision": "fp32"}
        )
        serve.wait_for(lambda: serve.result("m") and serve.metric("contained", model="m") == (fault.from_size > 1))
        self.fix(repository, triton)
        serve.wait_for(lambda: serve.json("/gate")["passed"])
        assert answers_rightly(triton, "m") and answers_rightly(triton, "outer")
        serve.wait_for(lambda: "The response cache of m and outer is off" in cli("status")[1])
        status = json.loads(cli("status", "--json", "-")[1])
        assert (status["quarantines"], [each["reverts"] for each in status["released"]]) == ([], [0])
        serve.wait_for(lambda: serve.metric("quarantine_pending", model="m") == 0)
        assert serve.metric("quarantined", model="m") == 0

        how = ["--force"] * (fault.from_size > 1)
        assert cli("release", "m", *how, "--control-mode", mode, triton=triton)[0] == 0
        assert configs.items() <= tree(repository).items()
        assert (served_config(triton).response_cache.enable, cli("status")[1]) == (True, "Nothing is quarantined.\n")

    @slow
    def test_a_forced_release_of_the_fix_leaves_it_on(self, repository, poisoned, start_serve, cli):
        triton = poisoned(Fault())
        original = (repository / "m/config.pbtxt").read_bytes()
        serve = start_serve(triton.address, "--repository", repository)
        serve.wait_for(lambda: serve.metric("contained", model="m") and serve.result("m"))
        replace_plan(repository, "m")
        triton.restart()
        serve.wait_for_verdict("m", "inconclusive")
        serve.wait_for(lambda: not json.loads(cli("status", "--json", "-")[1])["findings"])
        assert cli("release", "m", "--force", triton=triton)[0] == 0
        serve.wait_for(lambda: serve.json("/gate")["passed"])
        assert (repository / "m/config.pbtxt").read_bytes() == original

    @slow
    def test_each_comes_back_with_a_new_version_of_its_own_model(self, repository, poisoned, start_serve, cli):
        triton = poisoned(Fault())
        serve = start_serve(triton.address, "--repository", repository)
        serve.wait_for(lambda: serve.metric("contained", model="m") and serve.result("m"))
        self.fix(repository, triton)
        serve.wait_for(lambda: serve.json("/gate")["passed"])
        self.fix(repository, triton, version=2)
        serve.wait_for(
            lambda: "The response cache of outer is off" in cli("status")[1] and serve.json("/gate")["passed"]
        )
        assert served_config(triton).response_cache.enable
        assert answers_rightly(triton, "m") and answers_rightly(triton, "outer")

        (repository / "outer/2").mkdir()
        load(triton, "outer")
        serve.wait_for(lambda: cli("status")[1] == "Nothing is quarantined.\n")
        assert served_config(triton, "outer").response_cache.enable and answers_rightly(triton, "outer")

    @slow
    def test_a_faulty_versions_number_is_remembered_through_a_roll_back(self, repository, start_triton, start_serve):
        put_model(repository, "m", config=self.CONFIG)
        put_model(repository, "m", Fault(), config=self.CONFIG, version=2)
        triton = start_triton("explicit", CACHE, LOAD_ALL)
        assert not answers_rightly(triton)
        serve = start_serve(triton.address, "--repository", repository)
        serve.wait_for(lambda: serve.metric("contained", model="m") and serve.result("m", "2"))
        shutil.rmtree(repository / "m/2")
        self.fix(repository, triton)
        serve.wait_for(lambda: serve.json("/gate")["passed"])
        assert served_config(triton).response_cache.enable
        self.fix(repository, triton, version=2)
        serve.wait_for(lambda: serve.json("/gate")["passed"])
        assert answers_rightly(triton)

    @slow
    def test_an_ensemble_that_was_unloaded_or_is_deployed_again(self, repository, poisoned, start_serve):
        triton = poisoned(Fault())
        serve = start_serve(triton.address, "--repository", repository)
        serve.wait_for(lambda: serve.metric("contained", model="m") and serve.result("m"))
        with client(triton) as connection:
            connection.unload_model("outer")
        self.fix(repository, triton)
        serve.wait_for(lambda: serve.json("/gate")["passed"])
        for _ in range(2):
            load(triton, "outer")
            serve.wait_for(lambda: serve.json("/gate")["passed"])
            assert answers_rightly(triton, "outer")
            write_ensemble(repository, "outer", "m", extra=CACHED)

    @slow
    @pytest.mark.parametrize("is_offline", [False, True])
    def test_a_verified_release_leaves_it_off(self, repository, tmp_path, poisoned, cli, local_server, is_offline):
        triton, report = poisoned(Fault()), tmp_path / "report.json"
        before, server = tree(repository), None if is_offline else triton
        assert cli("quarantine", "m", triton=triton)[0] == 0
        replace_plan(repository, "m")
        canary = ("canary", repository, *local_server, "--model", "m", "--max-batch-size", 8, "--json", report)
        assert run_cli(*canary).returncode == 0
        code, output = cli("release", "m", "--verified", report, triton=server)
        assert (code, "run `release m`" in output) == (0, True), output
        if is_offline:
            load(triton, "outer")
        assert answers_rightly(triton, "m") and answers_rightly(triton, "outer")
        assert cli("release", "m", triton=server)[0] == 0
        assert {name for name, content in tree(repository).items() if content != before[name]} == {"m/1/model.plan"}

    @slow
    def test_a_dry_run_cannot_turn_it_off_and_does_not_pass(self, repository, poisoned, start_serve, cli):
        triton = poisoned(Fault())
        serve = start_serve(triton.address, "--repository", repository, "--dry-run")
        serve.wait_for_verdict("m", "batch_divergent")
        self.fix(repository, triton)
        serve.wait_for(lambda: serve.result("m").get("verdict") in ("healthy", "inconclusive"))
        assert (serve.json("/gate")["passed"], answers_rightly(triton)) == (False, False)
        assert "run `release m`" in serve.result("m")["reason"]
        assert cli("release", "m", triton=triton.restart())[0] == 0
        serve.wait_for(lambda: serve.json("/gate")["passed"])


def test_it_is_not_ready_until_a_lost_override_is_back(repository, start_triton, start_serve):
    put_model(repository, "m", Fault(), reference=True)
    triton = start_triton("explicit", LOAD_ALL)
    serve = start_serve(triton.address, "--repository", repository, edit_files=False)
    routes = ("/readyz", "/readyz?require_reference=true")
    serve.wait_for(lambda: all(serve.request(route)[0] == 200 for route in routes))
    triton.stop()
    assert [serve.request(route)[0] for route in routes] == [503, 503]
    starting = threading.Thread(target=triton.start)
    starting.start()
    try:
        serve.wait_for(lambda: any(serve.request(route)[0] == 200 for route in routes))
        assert limit(triton) == 1
    finally:
        starting.join()


@slow
def test_a_fix_takes_no_readiness(repository, start_triton, start_serve):
    put_model(repository, "m", Fault())
    triton = start_triton("explicit", LOAD_ALL)
    serve, statuses = start_serve(triton.address), set()
    serve.wait_for(lambda: serve.request("/readyz")[0] == 200)
    replace_plan(repository, "m")
    load(triton)
    serve.wait_for(lambda: statuses.add(serve.request("/readyz")[0]) or serve.json("/gate")["passed"])
    assert statuses == {200}


@slow
def test_a_gate_waits_while_a_split_hides_a_new_plan(repository, start_triton, start_serve, cli):
    put_model(repository, "m", reference=True)
    triton = start_triton("explicit", LOAD_ALL)
    assert cli("quarantine", "m", "--action", "split", triton=triton)[0] == 0
    serve = start_serve(triton.address, "--repository", repository)
    serve.wait_for(lambda: serve.json("/gate")["passed"])
    replace_plan(repository, "m", NAN)
    assert "has another plan on disk" in serve.json("/gate")["reason"]


@pytest.fixture
def slow_clock(tmp_path, monkeypatch):
    """Simulated: the clock of every Python that is started from here on is 10 s behind that of the files."""
    (tmp_path / "clock").mkdir()
    (tmp_path / "clock/sitecustomize.py").write_text("import time\nreal = time.time\ntime.time = lambda: real() - 10\n")
    return lambda: monkeypatch.setenv("PYTHONPATH", str(tmp_path / "clock"), prepend=os.pathsep)


@slow
def test_the_source_is_trusted_whatever_the_repositorys_clock_says(repository, start_triton, start_serve, slow_clock):
    put_model(repository, "m", Fault("scale", 3, from_size=1))
    triton = start_triton()
    (repository / "m/1/model.onnx").write_bytes(toy_onnx())
    slow_clock()
    behind = subprocess.check_output([sys.executable, "-c", "import time; print(time.time())"])
    assert time.time() - float(behind) > 9
    serve = start_serve(triton.address, "--repository", repository)
    assert serve.wait_for(lambda: serve.result("m"))["verdict"] == "wrong"


@slow
def test_a_source_that_comes_later_and_disagrees_is_no_pass(repository, start_triton, start_serve):
    put_model(repository, "m", Fault("scale", 3, from_size=1))
    serve = start_serve(start_triton().address, "--repository", repository, **EAGER)
    serve.wait_for_verdict("m", "healthy")
    (repository / "m/1/model.onnx").write_bytes(toy_onnx())
    serve.wait_for_checks("m", 2)
    assert (serve.result("m")["verdict"], serve.json("/gate")["passed"]) == ("inconclusive", False)


@slow
def test_a_model_that_is_named_and_skipped_is_no_pass(repository, tmp_path, start_triton, local_server):
    put_model(repository, "asr", config=toy_config(extra="sequence_batching {}"))
    put_model(repository, "m")
    canary = ("canary", repository, *local_server)
    check = ("check", "--triton", start_triton().address)
    for how in (canary, check):
        run = run_cli(*how, "--model", "asr", "--model", "m", "--junit", tmp_path / "junit.xml")
        assert (run.returncode, "asr was asked for by name" in run.stdout) == (3, True), run.stdout + run.stderr
        assert 'errors="1"' in (tmp_path / "junit.xml").read_text()
        assert run_cli(*how).returncode == 0


def test_a_report_that_ran_one_of_several_plans_releases_nothing(repository, tmp_path, start_triton, cli):
    config = toy_config(extra='cc_model_filenames { key: "8.9" value: "ada.plan" }')
    put_model(repository, "m", config=config)
    (repository / "m/1/ada.plan").write_bytes(StandIn(toy_onnx(), (Fault(),)).to_plan())
    report = tmp_path / "report.json"
    assert command("check", "--triton", start_triton().address, "--repository", repository, "--json", report)[0] == 0
    assert cli("quarantine", "m")[0] == 0
    code, output = cli("release", "m", "--verified", report)
    assert (code, "ada.plan, model.plan" in output) == (1, True), output


@slow
def test_a_merge_fault_is_not_forgotten_by_a_second_cap(repository, start_triton, start_serve, cli):
    merge_fault = Fault("leak", only_merged=True)
    put_model(repository, "m", merge_fault)
    triton = start_triton("explicit", LOAD_ALL)
    serve = start_serve(triton.address, "--repository", repository)
    serve.wait_for(lambda: serve.metric("contained", model="m") and serve.result("m"))
    assert cli("quarantine", "m", triton=triton)[0] == 0

    # With a queue of one, Triton never merges our probes.
    never_merging = toy_config(extra="dynamic_batching { default_queue_policy { max_queue_size: 1 } }")
    put_model(repository, "m", merge_fault, seed=1, config=never_merging)
    load(triton)
    serve.wait_for(lambda: "is over" in serve.log() or (limit(triton) == 1 and serve.metric("quarantined", model="m")))
    assert limit(triton) == 1

    put_model(repository, "m", seed=2)
    load(triton)
    serve.wait_for(lambda: serve.json("/gate")["passed"])
    assert limit(triton) == 8
