"""The action comes, is the right one, and changes nothing else."""

import json
import os
import shutil
import time

import pytest

from tests.support.clients import LOAD_ALL, answers_rightly, limit, load, staying_ready
from tests.support.product import run_cli
from tests.support.quarantine import write_ensemble
from tests.support.sidecar import put_model, replace_plan
from validator.demo.standin import Fault, StandIn
from validator.demo.toy_model import compile_graph, toy_config, toy_onnx, write_model

slow = pytest.mark.slow
WRONG_ALONE = Fault(from_size=1, to_size=1)


def test_a_check_says_which_side_is_wrong_or_that_it_cannot_tell(repository, start_triton):
    faults = {
        "garbage_in_batches": (Fault(), "batch_divergent", False),
        "zeros_in_batches": (Fault("zeros"), "batch_divergent", False),
        "later_rows": (Fault("scale", rows="later"), "batch_divergent", False),
        "scaled_in_batches": (Fault("scale"), "batch_divergent", True),
        "garbage_alone": (WRONG_ALONE, "batch_divergent", True),
        "zeros_alone": (Fault("zeros", from_size=1, to_size=1), "wrong", False),
    }
    for name, (fault, *_) in faults.items():
        put_model(repository, name, fault)
    for name, fault in (("worse_than_its_elder", WRONG_ALONE), ("scaled_unlike_its_elder", Fault("scale"))):
        for version, own in enumerate(((), (fault,)), 1):
            put_model(repository, name, *own, version=version, config=toy_config(extra="version_policy { all {} }"))
    expected = {name: tuple(rest) for name, (_, *rest) in faults.items()}
    expected |= {"worse_than_its_elder": ("wrong", False), "scaled_unlike_its_elder": ("batch_divergent", False)}
    models = json.loads(run_cli("check", "--triton", start_triton().address, "--json", "-").stdout)["models"]
    assert {each["name"]: (each["verdict"], each.get("unproven")) for each in models} == expected
    assert [each["unproven"] for each in models] == ["a cap is unproven" in each["reason"] for each in models]


@slow
@pytest.mark.parametrize("fault", [WRONG_ALONE, Fault("scale")], ids=["wrong alone", "wrong in batches"])
def test_an_unproven_cap_contains_nothing_until_a_reference_settles_it(
    repository, start_triton, start_serve, cli, fault
):
    put_model(repository, "m", fault)
    triton = start_triton("explicit", LOAD_ALL)
    serve = start_serve(triton.address, "--repository", repository)
    serve.wait_for(lambda: serve.metric("quarantined", model="m") and serve.result("m"))
    assert (limit(triton), serve.metric("contained", model="m"), serve.request("/readyz")[0]) == (1, 0, 503)
    assert serve.metric("fault_info", model="m", remedy="reference") == 1
    assert "a cap is unproven" in cli("status")[1]
    assert json.loads(cli("incident", "m", "--json", "-")[1])["state"] == "exposed"
    serve.stop()

    (repository / "m/1/model.onnx").write_bytes(toy_onnx())
    serve = start_serve(triton.address, "--repository", repository)
    if fault is WRONG_ALONE:
        serve.wait_for(lambda: limit(triton) == 8 and serve.result("m").get("verdict") == "wrong")
        assert answers_rightly(triton, rows=8)
    else:
        serve.wait_for(lambda: serve.metric("contained", model="m"))
        assert "is unproven" not in serve.result("m")["reason"] + cli("status")[1]


class TestAPlanThatChangedAfterItsConfig:
    @pytest.fixture
    def triton(self, repository, start_triton):
        put_model(repository, "m", Fault())
        write_ensemble(repository, "outer", "m")
        return start_triton("explicit", LOAD_ALL)

    @pytest.mark.parametrize("seed", [1, pytest.param(0, marks=slow)], ids=["another network", "a sound build"])
    def test_a_cap_neither_deploys_nor_blames_it(self, repository, triton, start_serve, cli, seed):
        replace_plan(repository, "m", seed=seed)
        with staying_ready(triton):
            serve = start_serve(triton.address, "--repository", repository)
            serve.wait_for(lambda: "another engine" in serve.log() or limit(triton) == 1)
        assert (limit(triton), answers_rightly(triton, rows=1), answers_rightly(triton, seed=seed)) == (8, True, False)
        serve.wait_for(lambda: json.loads(cli("status", "--json", "-")[1])["findings"][0]["engine_sha256"] is None)
        assert json.loads(cli("status", "--json", "-")[1])["quarantines"][0]["engines_sha256"] == []
        serve.wait_for(lambda: json.loads(cli("incident", "m", "--json", "-")[1])["engine_sha256"] is None, 20)

        load(triton)
        serve.wait_for(lambda: serve.json("/gate")["passed"])
        assert answers_rightly(triton, "outer", seed=seed)

    @slow
    def test_nor_does_one_by_hand_through_an_ensemble(self, repository, start_triton, cli):
        put_model(repository, "m", Fault())
        put_model(repository, "neighbour")
        write_ensemble(repository, "outer", "m", "neighbour")
        triton = start_triton("explicit", LOAD_ALL)
        replace_plan(repository, "neighbour", seed=1)
        code, output = cli("quarantine", "m", triton=triton)
        assert (code, "another engine as neighbour" in output, answers_rightly(triton, "neighbour")) == (1, True, True)

    @slow
    def test_a_dry_run_does_not_hold_the_fault_against_it(self, repository, triton, start_serve):
        replace_plan(repository, "m")
        serve = start_serve(triton.address, "--repository", repository, "--dry-run")
        serve.wait_for_verdict("m", "batch_divergent")
        load(triton)
        serve.wait_for(lambda: serve.json("/gate")["passed"], 20)

    @slow
    @pytest.mark.parametrize("fault", [Fault(), Fault(only_warm=True), Fault(share=0.6)], ids=repr)
    def test_the_same_plan_is_capped(self, repository, start_triton, start_serve, fault):
        put_model(repository, "m", fault)
        time.sleep(0.2)
        replace_plan(repository, "m", fault)
        triton = start_triton("explicit", LOAD_ALL)
        with staying_ready(triton):
            serve = start_serve(triton.address, "--repository", repository)
            serve.wait_for(lambda: serve.metric("contained", model="m"), 60)
        assert "triton-validator-copy-" in triton.log()

    @slow
    @pytest.mark.parametrize("edit_files", [True, False])
    def test_one_that_cannot_be_loaded_leaves_triton_ready(self, repository, tmp_path, triton, cli, edit_files):
        (repository / "m/1/model.plan").write_bytes(b"half a plan")
        (settings := tmp_path / "settings.yaml").write_text(f"edit_files: {edit_files}\n")
        assert cli("quarantine", "m", "--config", settings, triton=triton)[0] == 1
        with staying_ready(triton):
            assert answers_rightly(triton, rows=1)


@pytest.mark.parametrize("action", ["cap", pytest.param("split", marks=slow)])
def test_files_dated_ahead_do_not_hide_our_change_from_a_poll(repository, tmp_path, start_triton, cli, action):
    put_model(repository, "m", Fault())
    write_ensemble(repository, "outer", "m")
    for path in repository.rglob("*"):
        os.utime(path, (later := time.time() + 7200, later))
    triton = start_triton("poll")
    (settings := tmp_path / "settings.yaml").write_text("control_mode: poll\npoll_wait: 5\nload_timeout: 15\n")
    code, output = cli("quarantine", "m", "--action", action, "--config", settings, triton=triton)
    assert code == 0, output
    assert answers_rightly(triton, "outer", rows=1 if action == "cap" else 8)
    assert cli("release", "m", "--force", "--config", settings, triton=triton)[0] == 0
    assert (limit(triton, "outer"), answers_rightly(triton, "outer")) == (8, False)


@slow
def test_a_name_stays_one_word_in_a_command(repository, start_triton, start_serve, cli):
    put_model(repository, "m*", Fault())  # The Python backend hangs on a name with a space.
    serve = start_serve(start_triton().address, "--repository", repository, defaults={"on_batch_divergent": "alert"})
    status = serve.wait_for(lambda: serve.state_dir.exists() and "To act" in (text := cli("status")[1]) and text)
    assert "To act, run `quarantine 'm*'`" in status


def test_no_name_or_comment_sends_an_escape_code_to_the_terminal(repository, cli):
    put_model(repository, name := "m\x1b[2J\x9b", config="# \x1b]0;title\x07\n" + toy_config())
    outputs = [cli(*words)[1] for words in (["quarantine", name], ["status"], ["release", name, "--force"])]
    assert [sorted(set(output) & set("\x1b\x9b\x07")) for output in outputs] == [[], [], []]
    assert '--- "a/m\\033[2J\\302\\233/config.pbtxt"' in outputs[2]


@slow
def test_a_model_without_a_folder_can_be_unloaded_and_forgotten(repository, start_triton, cli):
    put_model(repository, "m", Fault())
    triton = start_triton("explicit", LOAD_ALL)
    shutil.rmtree(repository / "m")
    assert cli("quarantine", "m", "--action", "unload", triton=triton)[0] == 0
    assert cli("release", "m", "--forget", triton=triton)[0] == 0
    assert cli("status")[1] == "Nothing is quarantined.\n"


@slow
def test_a_neighbour_with_random_answers_holds_up_no_cap(repository, start_triton, cli):
    put_model(repository, "m", Fault())
    sampler = compile_graph("sampler (float[batch, 64] x) => (float[batch, 64] y) { y = RandomNormalLike(x) }")
    write_model(repository, "sampler", StandIn(sampler), reference=False)
    write_ensemble(repository, "outer", "m", "sampler")
    triton = start_triton("explicit", LOAD_ALL)
    (repository / "sampler/1/model.plan").touch()
    assert (cli("quarantine", "m", triton=triton)[0], limit(triton)) == (0, 1)
