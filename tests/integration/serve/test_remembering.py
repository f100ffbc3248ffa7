"""A verdict is about the engine, so no cap, restart or lucky check hides it. Real `serve`, real Triton."""

import json
import shutil
import subprocess

import onnx
import pytest

from tests.support.product import connect, run_cli
from tests.support.quarantine import LOAD_ALL, command, on_disk, served, tree, write_ensemble
from tests.support.sidecar import EAGER, put_model, replace_plan
from validator import check_triton
from validator.demo.standin import Fault, StandIn
from validator.demo.toy_model import compile_graph, toy_config, toy_onnx, write_model


@pytest.fixture
def state(tmp_path):
    return ("--state-dir", tmp_path / "state")


def is_shut(serve):
    gate = serve.wait_for(lambda: (gate := serve.json("/gate"))["decided"] and gate)
    return not gate["passed"]


@pytest.mark.slow
@pytest.mark.parametrize("action", ["cap", "fallback"])
def test_a_dry_run_then_a_quarantine_by_hand_then_a_fix(repository, tmp_path, start_triton, start_serve, state, action):
    put_model(repository, "m", Fault(), reference=True)
    upstream, triton = shutil.copytree(repository, tmp_path / "upstream"), start_triton("explicit", LOAD_ALL)
    serve = start_serve(triton.address, "--repository", repository, "--dry-run", *state, interval=3600)
    serve.wait_for(lambda: serve.metric("quarantine_pending", model="m") == 1)
    status = serve.wait_for(lambda: "This is a dry run" in (text := command("status", *state)[1]) and text)
    assert status.startswith("m version 1 is batch_divergent; cap PENDING\n")
    subprocess.run(["git", "apply"], input=command("status", "--patch", *state)[1], text=True, cwd=upstream, check=True)
    assert (on_disk(upstream, "m"), on_disk(repository, "m")) == ([1], [8])

    flags = ("--triton", triton.address, "--repository", repository, *state)
    assert command("quarantine", "m", "--action", action, *flags)[0] == 0
    for restarted in (False, True):
        if restarted:
            serve.stop()
            serve = start_serve(triton.address, "--repository", repository, "--dry-run", *state, interval=3600)
        serve.wait_for(lambda serve=serve: serve.metric("quarantined", model="m") == 1 and serve.result("m"))
        assert is_shut(serve)
        assert serve.result("m")["verdict"] == "batch_divergent"
        serve.wait_for(lambda serve=serve: serve.metric("contained", model="m") == 1)
        assert serve.metric("quarantine_pending", model="m") == 0

    put_model(repository, "m", reference=True)
    with connect(triton) as server:
        server.load("m")
    serve.wait_for(lambda: serve.json("/gate")["passed"])
    serve.wait_for(lambda: command("status", *state)[1] == "Nothing is quarantined.\n")


def test_status_shows_a_wrong_engine_that_is_only_alerted_on(repository, start_triton, start_serve, state):
    name = "y\x1b[2J\nforged"
    graph = compile_graph("toy (float[batch, 64] x) => (float[batch, 64] y) { y = Tanh(x) }")
    model = onnx.load_from_string(graph)
    model.graph.output[0].name = model.graph.node[0].output[0] = name
    config = toy_config().replace('"y"', '"y\\033[2J\\nforged"')
    write_model(repository, "m", StandIn(model.SerializeToString(), faults=(Fault(from_size=1),)), config)
    serve = start_serve(start_triton("none").address, "--repository", repository, *state)
    serve.wait_for_verdict("m", "wrong")
    status = serve.wait_for(lambda: "on_wrong" in (run := run_cli("status", *state)).stdout and run)
    assert (status.stdout.splitlines()[0], status.stderr) == ("m version 1 is wrong", "")
    (finding,) = json.loads(command("status", "--json", "-", *state)[1])["findings"]
    assert (finding["model"], finding["verdict"], finding["pending"]) == ("m", "wrong", None)
    for text in (status.stdout, serve.log()):
        assert "y\\x1b[2J\\nforged" in text
        assert "\x1b" not in text
        assert "\nforged" not in text


def test_check_says_that_an_engine_is_capped(repository, tmp_path, start_triton, state):
    put_model(repository, "m", Fault(), reference=True)
    triton = start_triton("explicit", LOAD_ALL)
    assert command("quarantine", "m", "--triton", triton.address, "--repository", repository, *state)[0] == 0
    by_comment, by_state = check_triton(triton.address, repository=repository)["m"], tmp_path / "report.json"
    assert (by_comment.verdict, by_comment.capped_from) == ("healthy", 8)
    assert "batches above 1 (a quarantine lowered its limit from 8 to a cap of 1)" in by_comment.reason
    assert "cap of 1" in " ".join(command("check", "--triton", triton.address, *state, "--json", by_state)[1].split())
    assert json.loads(by_state.read_text())["models"][0]["capped_from"] == 8

    assert command("release", "m", "--force", "--triton", triton.address, *state)[0] == 0
    assert check_triton(triton.address, state_dir=state[1])["m"].capped_from is None
    assert command("quarantine", "m", "--triton", triton.address, "--state-dir", tmp_path / "other")[0] == 0
    assert check_triton(triton.address)["m"].capped_from == 8


@pytest.mark.slow
def test_a_quarantine_follows_a_repointed_link(repository, tmp_path, start_triton, start_serve, state):
    put_model(repository, "m", Fault())
    write_ensemble(repository, "outer", "m")
    link, second = tmp_path / "current", shutil.copytree(repository, tmp_path / "second")
    link.symlink_to(repository)
    before, triton = tree(second), start_triton("explicit", LOAD_ALL, repository=link)
    serve = start_serve(triton.address, "--repository", link, *state, interval=3600)
    serve.wait_for(lambda: serve.request("/readyz")[0] == 200)
    assert serve.metric("checks_total", model="m") == 2, "the check under the cap counts"
    (tmp_path / "next").symlink_to(second)
    (tmp_path / "next").replace(link)
    shutil.rmtree(repository)
    serve.wait_for(lambda: on_disk(second, "m", "outer") == [1, 1])
    serve.wait_for(lambda: serve.metric("quarantine_reverts_total", model="m") == 1)
    assert is_shut(serve)
    assert len(json.loads(command("status", "--json", "-", *state)[1])["quarantines"]) == 1
    with connect(triton) as server:
        server.load("outer")
        assert served(server, "m", "outer") == [1, 1]
    assert command("release", "m", "--force", "--triton", triton.address, "--repository", second, *state)[0] == 0
    assert tree(second) == before


@pytest.mark.slow
@pytest.mark.parametrize("every", [50, 250], ids=["2% of batches", "too rare for one check"])
def test_rare_garbage_adds_up_to_a_cap_at_1(repository, start_triton, start_serve, state, every):
    put_model(repository, "m", Fault(every=every))
    triton = start_triton("explicit", LOAD_ALL)
    serve = start_serve(triton.address, "--repository", repository, *state, **EAGER | {"interval": 0.05})
    # Garbage in only part of a merge makes one check suspect, but is no gross error and is not remembered.
    first = serve.wait_for(lambda: (result := serve.result("m")) and result["sizes_wrong"] and result)
    before = len(serve.log())
    serve.wait_for(lambda: serve.metric("served_batch_size", model="m") == 1)
    assert "INFO m version 1 is healthy" not in serve.log()[before:]
    assert every == 50 or first["verdict"] == "suspect"
    assert (on_disk(repository, "m"), is_shut(serve), serve.result("m")["verdict"]) == ([1], True, "batch_divergent")


def test_a_source_newer_than_the_load_is_not_trusted(repository, start_triton, start_serve, state):
    put_model(repository, "m", reference=True)
    triton = start_triton("explicit", LOAD_ALL)
    serve = start_serve(triton.address, "--repository", repository, *state, defaults={"on_wrong": "unload"}, **EAGER)
    serve.wait_for_verdict("m", "healthy")
    (repository / "m/1/model.onnx").write_bytes(toy_onnx(seed=1))
    serve.wait_for(lambda: "not trusted" in serve.result("m").get("reason", ""))
    assert command("quarantine", "m", "--max-batch-size", 4, "--triton", triton.address, *state)[0] == 0
    capped = serve.wait_for(lambda: (result := serve.result("m")).get("max_batch_size") == 4 and result)
    assert (capped["verdict"], capped["reference"], "1 is wrong" in serve.log()) == ("inconclusive", None, False)


@pytest.mark.slow
def test_proof_covers_the_one_size_that_was_wrong(repository, tmp_path, start_triton, start_serve, state):
    only_11 = Fault(from_size=11, to_size=11)
    put_model(repository, "m", only_11, limit=32)
    triton = start_triton("explicit", LOAD_ALL)
    flags = ("--repository", repository, *state)
    serve = start_serve(triton.address, *flags, verify_private_copy=True, **EAGER)
    serve.wait_for(lambda: serve.metric("contained", model="m") == 1)
    old = serve.wait_for_verdict("m", "batch_divergent")["engine_sha256"]
    replace_plan(repository, "m", only_11, seed=1)
    with connect(triton) as server:
        server.load("m")
        serve.wait_for(lambda: (result := serve.result("m")).get("engine_sha256", old) != old and result["contained"])
        assert served(server, "m") == [10], "the private copy was tried at 11"
    serve.stop()

    replace_plan(repository, "m", seed=2)
    put_model(tmp_path / "candidate", "m", limit=32, seed=2)
    candidate = start_triton("none", repository=tmp_path / "candidate")
    check = ("check", "--triton", candidate.address, "--repository", tmp_path / "candidate", "--json", tmp_path / "r")
    release = ("release", "m", "--verified", tmp_path / "r", "--triton", triton.address, *flags)
    assert command(*check)[0] == 0
    code, output = command(*release)
    assert (code, "at batch 11" in output, on_disk(repository, "m")) == (1, True, [10])
    assert command(*check, "--all-sizes")[0] == command(*release)[0] == 0
    assert on_disk(repository, "m") == [32]


def test_the_gate_and_the_hash_follow_the_files_that_triton_reads(repository, start_triton, start_serve, state):
    folder = put_model(repository, "m", config=toy_config(extra='cc_model_filenames { key: "9.0" value: "h.plan" }'))
    shutil.copy(folder / "1/model.plan", folder / "1/h.plan")
    shutil.copytree(folder / "1", folder / "02")
    triton = start_triton("explicit", LOAD_ALL)
    serve = start_serve(triton.address, "--repository", repository, *state)
    first = serve.wait_for(lambda: (gate := serve.json("/gate"))["passed"] and gate)["models"][0]["engine_sha256"]
    (folder / "1/h.plan").write_bytes(StandIn(toy_onnx(seed=1)).to_plan())
    assert "has not loaded yet" in serve.json("/gate")["reason"]
    with connect(triton) as server:
        server.load("m")
    second = serve.wait_for(lambda: (gate := serve.json("/gate"))["passed"] and gate)["models"][0]["engine_sha256"]
    assert len({None, first, second}) == 3
