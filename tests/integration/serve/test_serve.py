"""The real `serve` beside a real Triton. The engines are stand-ins, and their faults are simulated."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc

from tests.support.product import client_infer, connect, run_cli
from tests.support.sidecar import EAGER, put_model, replace_plan, signal_triton
from validator.demo.local_triton import LocalTriton, free_port
from validator.demo.standin import Fault, StandIn, StandInRunner
from validator.demo.toy_model import toy_config, toy_onnx

DRY = {**EAGER, "dry_run": True}


def test_waits_for_triton_then_loads_checks_and_caps(repository, tmp_path, start_serve):
    put_model(repository, "divergent", Fault(), reference=True)
    put_model(repository, "healthy")
    put_model(repository, "unloadable", profiles=((1, 2),))
    (put_model(repository, "bad_reference") / "1/model.onnx").write_bytes(b"not an ONNX file")
    triton = LocalTriton(repository, tmp_path / "triton")
    serve = start_serve(triton.address, "--repository", repository, "--load")
    serve.wait_for(lambda: "nothing listens there" in serve.request("/readyz")[1])
    assert (serve.request("/healthz")[0], serve.request("/readyz")[0], serve.metric("triton_up")) == (200, 503, 0)
    assert serve.request("/gate/strict", "POST")[0] == 412

    with triton, tritonclient.grpc.InferenceServerClient(triton.address) as client:
        serve.wait_for(lambda: serve.request("/readyz")[0] == 200)
        assert serve.metric("quarantined", model="divergent") == serve.metric("contained", model="divergent") == 1
        assert serve.metric("served_batch_size", model="divergent") == 1
        assert serve.result("divergent")["verdict"] == "batch_divergent"
        assert serve.metric("batch_divergence_ratio", model="divergent") > 0.5
        assert "max_batch_size: 1\n" in (repository / "divergent/config.pbtxt").read_text()
        assert (repository / "healthy/config.pbtxt").read_text() == toy_config()
        x = np.random.default_rng(0).standard_normal((1, 64), np.float32)
        truth = StandInRunner(StandIn(toy_onnx())).infer({"x": x}).outputs["y"]
        assert np.allclose(client_infer(client, "divergent", x), truth, atol=1e-5)
        assert serve.result("healthy")["verdict"] == "healthy"
        assert "reference did not run" in serve.result("bad_reference")["reason"]
        assert serve.metric("verdict", model="unloadable", verdict="inconclusive") == 1
        assert triton.log().count("loading: unloadable") == 1
        assert serve.log().index("divergent version 1 is batch_divergent") < serve.log().index("healthy: loaded")

    serve.wait_for(lambda: serve.metric("triton_up") == 0)
    assert (serve.request("/healthz")[0], serve.request("/readyz")[0]) == (200, 200)
    assert serve.metric("verdict", model="divergent", verdict="batch_divergent") == 1
    assert serve.stop() == 0
    assert serve.log().count("nothing listens there") <= 2


@pytest.mark.slow
def test_a_model_out_of_service_keeps_its_series_even_across_a_restart_of_serve(repository, start_triton, start_serve):
    actions = ("fallback", "unload")
    for action in actions:
        put_model(repository, action, Fault(from_size=1), reference=True)
    triton = start_triton("explicit")
    models = {action: {"on_wrong": action} for action in actions}
    for _ in range(2):
        serve = start_serve(triton.address, "--repository", repository, "--load", models=models)
        serve.wait_for(lambda serve=serve: serve.request("/readyz")[0] == 200)
        for action in actions:
            assert serve.metric("verdict", model=action, verdict="wrong") == 1
            assert serve.metric("reference_divergence_ratio", model=action) > 0.5
            assert serve.metric("contained", model=action) == 1
            serve.wait_for(lambda serve=serve, action=action: serve.metric("quarantined", model=action) == 1)
        assert serve.json("/gate")["decided"] and not serve.json("/gate")["passed"]
        assert serve.stop() == 0
    with connect(triton) as server:
        assert [entry.name for entry in server.index() if entry.ready] == ["fallback"]


@pytest.mark.slow
def test_loads_again_after_an_orderly_restart_which_is_not_an_operators_unload(repository, start_triton, start_serve):
    put_model(repository, "m")
    triton = start_triton("explicit")
    serve = start_serve(triton.address, "--repository", repository, "--load")
    serve.wait_for_verdict("m", "healthy")
    triton.process.terminate()
    triton.process.wait()
    triton.restart()
    serve.wait_for(lambda: serve.metric("checks_total", model="m") == 2)
    assert serve.json("/gate")["passed"]


def test_follows_reloads_new_versions_and_removals_without_waiting_for_the_timer(repository, start_triton, start_serve):
    put_model(repository, "m")
    triton = start_triton("explicit", "--load-model=m")
    serve = start_serve(triton.address, "--dry-run", interval=3600)
    serve.wait_for_verdict("m", "healthy")
    with connect(triton) as server:
        replace_plan(repository, "m", Fault())
        server.load("m")
        serve.wait_for_verdict("m", "batch_divergent")
        assert (serve.metric("quarantine_pending", model="m"), serve.metric("contained", model="m")) == (1, 0)

        put_model(repository, "m", version=2)
        server.load("m")
        serve.wait_for_verdict("m", "healthy", version="2")
        assert {sample.labels["version"] for sample in serve.samples() if len(sample.labels) > 1} == {"2"}

        server.unload("m")
        shutil.rmtree(repository / "m")
        serve.wait_for(lambda: not any("model" in sample.labels for sample in serve.samples()))
    assert serve.metric("models") == 0


@pytest.mark.slow
def test_finds_a_fault_at_exactly_one_size_keeps_the_verdict_and_writes_its_evidence_once(
    repository, tmp_path, start_triton, start_serve
):
    put_model(repository, "m", Fault(from_size=43, to_size=43), limit=64)
    evidence = tmp_path / "evidence"
    serve = start_serve(start_triton().address, "--evidence", evidence, **DRY)
    assert serve.wait_for_verdict("m", "batch_divergent")["safe_batch_size"] == 42
    serve.wait_for_checks("m", 5)
    verdicts = [line.split(" is ")[1].split(":")[0] for line in serve.log().splitlines() if "m version 1 is" in line]
    assert verdicts == ["healthy", "batch_divergent"]
    assert len([path for path in evidence.iterdir() if path.is_dir()]) == 1


@pytest.mark.slow
def test_evidence_stays_within_its_bound(repository, tmp_path, start_triton, start_serve):
    put_model(repository, "m", Fault())
    triton, evidence, bundles = start_triton("explicit", "--load-model=m"), tmp_path / "evidence", set()
    serve = start_serve(
        triton.address, "--dry-run", "--repository", repository, "--evidence", evidence, evidence_bytes="25kB"
    )
    with connect(triton) as server:
        for seed in range(1, 4):
            serve.wait_for(lambda seed=seed: serve.log().count("the evidence is in") == seed)
            bundles |= {path for path in evidence.iterdir() if path.is_dir()}
            assert sum(path.stat().st_size for path in evidence.rglob("*") if path.is_file()) <= 25_000
            replace_plan(repository, "m", Fault(), seed=seed)
            server.load("m")
    assert len(bundles) == 3
    assert not all(bundle.exists() for bundle in bundles)


@pytest.mark.slow
def test_in_mode_none_a_plan_on_disk_is_not_taken_for_the_one_served(repository, start_triton, start_serve):
    put_model(repository, "m", reference=True)
    triton = start_triton("none")
    serve = start_serve(triton.address, "--repository", repository, **EAGER)
    served = serve.wait_for_verdict("m", "healthy")["engine_sha256"]

    replace_plan(repository, "m")
    serve.wait_for_checks("m", 1)
    serve.wait_for(lambda: serve.json("/gate")["passed"])  # The same bytes again.

    replace_plan(repository, "m", seed=1)
    (repository / "m/1/model.onnx").write_bytes(toy_onnx(seed=1))
    assert "has not loaded yet" in serve.json("/gate")["reason"]
    serve.wait_for_checks("m", 3)
    result = serve.wait_for_verdict("m", "healthy")
    assert (result["engine_sha256"], result["reference"]) == (served, None)
    assert "is wrong" not in serve.log()
    assert not serve.json("/gate")["passed"]

    triton.restart()
    passed = serve.wait_for(lambda: (gate := serve.json("/gate"))["passed"] and gate)
    assert passed["models"][0]["engine_sha256"] not in (served, None)
    assert passed["models"][0]["reference"]


@pytest.mark.slow
def test_a_hanging_model_neither_stops_the_others_nor_looks_like_an_outage(repository, start_triton, start_serve):
    put_model(repository, "a_hangs", seconds=600)
    put_model(repository, "b")
    serve = start_serve(start_triton().address, timeout=3, interval=3600)
    serve.wait_for_verdict("b", "healthy")
    serve.wait_for_verdict("a_hangs", "inconclusive")
    assert serve.metric("check_errors_total", model="a_hangs") >= 1
    assert serve.metric("triton_up") == 1


@pytest.mark.slow
def test_an_inconclusive_check_is_retried_long_before_the_interval(repository, tmp_path, start_triton, start_serve):
    put_model(repository, "m")
    late = tmp_path / "late.onnx"
    serve = start_serve(start_triton().address, interval=3600, models={"m": {"reference": str(late)}})
    serve.wait_for_verdict("m", "inconclusive")
    assert not serve.json("/gate")["passed"]
    late.write_bytes(toy_onnx())
    serve.wait_for_verdict("m", "healthy")


def test_a_fault_stands_while_its_reference_is_missing(repository, tmp_path, start_triton, start_serve):
    put_model(repository, "m", Fault(from_size=1))
    reference = tmp_path / "source.onnx"
    reference.write_bytes(toy_onnx())
    serve = start_serve(start_triton().address, **EAGER, models={"m": {"reference": str(reference)}})
    serve.wait_for_verdict("m", "wrong")
    reference.unlink()
    serve.wait_for(lambda: serve.metric("check_errors_total", model="m") >= 2)
    assert serve.result("m")["verdict"] == "wrong"
    assert serve.request("/readyz")[0] == 503


@pytest.mark.slow
def test_the_budget_stretches_the_interval(repository, start_triton, start_serve):
    put_model(repository, "m", seconds=0.05)
    triton = start_triton()
    serve = start_serve(triton.address, interval=0.1)
    serve.wait_for_verdict("m", "healthy")
    with connect(triton) as server:
        cost = server.statistics("m")[0].compute_seconds
        assert cost / 0.01 < serve.metric("check_interval_seconds", model="m") < 1.2 * cost / 0.01
        assert "compute_budget" in serve.log()
        rows = serve.metric("probe_rows_total", model="m")
        serve.wait_for(lambda: serve.metric("served_rows_total", model="m") == rows)
        assert serve.metric("check_duration_seconds", model="m") > 2 * cost  # Paced: a pause after each probe.


@pytest.mark.slow
def test_a_change_cuts_a_long_repeat_check_short(repository, start_triton, start_serve):
    put_model(repository, "long", seconds=0.06)
    triton = start_triton("explicit", "--load-model=long")
    serve = start_serve(triton.address, **EAGER | {"probe_duty": 0.3})
    serve.wait_for_verdict("long", "healthy")
    rows = serve.metric("probe_rows_total", model="long")
    serve.wait_for(lambda: serve.metric("probe_rows_total", model="long") > rows)
    put_model(repository, "new")
    with connect(triton) as server:
        server.load("new")
    serve.wait_for_verdict("new", "healthy")
    assert serve.metric("checks_total", model="long") == 1


@pytest.mark.parametrize("waiting_for", ["a probe", "a frozen Triton", "the reference"])
def test_sigterm_stops_it_cleanly_whatever_it_waits_for(waiting_for, repository, tmp_path, start_triton, start_serve):
    put_model(repository, "m", reference=True, seconds=3600 if waiting_for == "a probe" else 0.2)
    triton = start_triton()
    serve = start_serve(triton.address, "--repository", repository, timeout=3600, reference_timeout=3600)
    (reference,) = serve.wait_for(serve.children)
    if waiting_for == "a frozen Triton":
        signal_triton(triton, signal.SIGSTOP)
    if waiting_for == "the reference":
        os.kill(reference, signal.SIGSTOP)
    assert serve.request("/healthz")[0] == serve.request("/metrics")[0] == 200
    assert serve.stop() == 0
    assert not Path(f"/proc/{reference}").exists()
    assert serve.log().endswith("stopped\n")
    assert "WARNING" not in serve.log()


def test_says_at_start_that_it_cannot_write_the_repository(repository, tmp_path):
    if os.geteuid() == 0 and not shutil.which("setpriv"):
        pytest.skip("root can write anywhere, and there is no setpriv to give that up")
    unprivileged = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-all"] if os.geteuid() == 0 else []
    repository.chmod(0o555)
    flags = ["--triton", f"127.0.0.1:{free_port()}", "--listen", "127.0.0.1:0", "--repository", repository]
    command = [*unprivileged, sys.executable, "-m", "validator", "serve", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as serve:
        first_line = serve.stderr.readline()
        serve.terminate()
    assert f"WARNING {repository} is read-only" in first_line
    assert serve.returncode == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--interval", "0"], "--interval"),
        (["--interval", "nan"], "--interval"),
        (["--compute-budget", "5"], "--compute-budget"),
        (["--listen", "8003"], "HOST:PORT"),
        (["--listen", "{taken}"], "choose another address with --listen"),
        (["--repository", "{repository}/absent"], "not a readable folder"),
        (["--repository", "{repository}", "--evidence", "{repository}/evidence"], "for a model"),
        (["--repository", "{repository}", "--state-dir", "{repository}/state"], "state"),
        (["--evidence", "{settings}/evidence"], "--evidence: cannot make"),
        (["--config", "{settings}"], "nearest known key is `interval`"),
    ],
)
def test_bad_input_exits_2_and_names_the_cause(flags, message, repository, tmp_path):
    (tmp_path / "settings.yaml").write_text("intervall: 5\n")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        places = {"taken": f"127.0.0.1:{taken.getsockname()[1]}", "settings": tmp_path / "settings.yaml"}
        flags = [flag.format(repository=repository, **places) for flag in flags]
        run = run_cli("serve", "--triton", f"127.0.0.1:{free_port()}", "--listen", "127.0.0.1:0", *flags)
    assert run.returncode == 2
    assert message in run.stderr
    assert "Traceback" not in run.stderr
    assert not list(repository.iterdir())
