"""One real `serve --dry-run` beside one real Triton, with a simulated fault."""

import http.client
import json
import re
import socket
from contextlib import closing

import numpy as np
import pytest

from tests.support.paths import PROJECT
from tests.support.product import NO_AUTO_COMPLETE, connect, run_cli
from tests.support.quarantine import write_ensemble
from tests.support.sidecar import Sidecar, put_model
from validator.core.text import percent
from validator.demo.local_triton import LocalTriton
from validator.demo.standin import Fault
from validator.demo.toy_model import toy_config
from validator.serve.http.listener import MAX_BODY_BYTES

PAGE = (PROJECT / "docs/metrics.md").read_text()
ODD_NAME = "net,v2+"


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    put_model(repository, "healthy", reference=True)
    put_model(repository, "divergent", Fault())
    put_model(repository, "sequence", config=toy_config(extra="sequence_batching {}"))
    put_model(repository, ODD_NAME)
    write_ensemble(repository, "outer", "inner")
    write_ensemble(repository, "inner", "divergent")
    with LocalTriton(repository, tmp_path_factory.mktemp("triton"), "none", [NO_AUTO_COMPLETE]) as started:
        yield started


@pytest.fixture(scope="module")
def serve(triton, tmp_path_factory):
    flags = ["--dry-run", "--repository", triton.repository, "--interval", "3600"]
    samples = (scratch := tmp_path_factory.mktemp("sidecar")) / "x.npz"
    np.savez(samples, x=np.random.default_rng(0).standard_normal((12, 64), np.float32))
    with Sidecar(triton.address, scratch, *flags, models={"healthy": {"samples": str(samples)}}) as sidecar:
        sidecar.wait_for(lambda: sidecar.metric("models") == 3)
        sidecar.wait_for(lambda: sidecar.metric("exposed_rows_total") is not None)
        yield sidecar
    assert "Traceback" not in sidecar.log()


def flagger(serve, models):
    body = {"name": "triton", "namespace": "default", "phase": "Progressing", "metadata": {"model": models}}
    return serve.request("/gate/strict", "POST", json.dumps(body).encode())[0]


def test_metrics_tell_the_models_apart(serve):
    verdicts = {
        (s.labels["model"], s.labels["verdict"]) for s in serve.samples() if "verdict" in s.labels and s.value == 1
    }
    assert verdicts == {
        ("healthy", "healthy"),
        ("divergent", "batch_divergent"),
        ("sequence", "skipped"),
        (ODD_NAME, "healthy"),
    }
    names = ("safe_batch_size", "served_batch_size", "quarantined", "quarantine_pending", "contained", "checks_total")
    assert [serve.metric(name, model="divergent") for name in names] == [1, 8, 0, 1, 0, 1]
    assert [serve.metric(name, model="healthy") for name in names] == [8, 8, 0, 0, 0, 1]
    assert serve.metric("reference_info", model="divergent", provider="none") == 1
    assert serve.metric("reference_divergence_ratio", model="healthy") < 1e-4
    assert serve.metric("reference_divergence_ratio", model="divergent") is None
    assert [serve.metric("agreement_ratio", model=name) for name in ("healthy", "divergent")] == [1, None]


def test_a_dry_run_tells_the_alerts_the_error_and_the_ensembles(serve):
    error = percent(serve.metric("batch_divergence_ratio", model="divergent"))
    facts = {"error": error, "ensembles": "inner, outer", "action": "", "remedy": "cap"}
    faults = [s.labels for s in serve.samples() if s.name == "triton_validator_fault_info"]
    assert faults == [{"model": "divergent", "version": "1", **facts}]
    assert [serve.metric("exposed_rows_total", model=name) for name in ("divergent", "healthy")] == [0, None]


def test_the_page_lists_exactly_the_metrics_and_labels_that_are_exported(serve):
    exported = {s.name: set(s.labels) for s in serve.samples() if s.name.startswith("triton_validator_")}
    # These need a second engine, and are in the tests of remembered answers.
    for name in ("baseline_divergence_ratio", "answers_changed_timestamp_seconds"):
        assert f"# TYPE triton_validator_{name} " in serve.request("/metrics")[1]
        exported[f"triton_validator_{name}"] = {"model", "version"}
    rows = re.findall(r"^\| `(triton_validator_\w+)` \|([^|]*)\|", PAGE, re.MULTILINE)
    assert {name: set(re.findall(r"`(\w+)`", labels)) for name, labels in rows} == exported


def test_the_page_lists_exactly_the_routes_and_their_fields(serve):
    status, body = serve.request("/nowhere")
    assert status == 404
    assert set(re.findall(r"^\| `(/[\w/]+)`", PAGE, re.MULTILINE)) == set(re.findall(r"/\S+", body))
    verdicts = serve.json("/verdicts")
    for field in (*serve.json("/gate"), *verdicts.keys() - {"schema"}, *verdicts["quarantines"][0]):
        assert f"`{field}`" in PAGE


def test_an_uncontained_fault_holds_readiness_back(serve):
    assert serve.request("/readyz") == (
        503,
        "not ready: divergent is batch_divergent, and no quarantine contains that\n",
    )


@pytest.mark.parametrize(
    ("query", "status"),
    [("require_reference=true", 503), ("require-reference=true", 400), ("require_reference", 400), ("verbose", 503)],
)
def test_readiness_refuses_only_a_near_miss_of_its_parameter(serve, query, status):
    assert serve.request(f"/readyz?{query}")[0] == status


@pytest.mark.parametrize(
    ("query", "passed", "decided"),
    [
        ("", False, True),
        ("?model=", False, True),
        ("?model=healthy", True, True),
        ("?model=healthy&model=net%2Cv2%2B", True, True),
        ("?model=healthy&model=divergent", False, True),
        ("?model=healthy&model=sequence", False, True),
        ("?model=healthy&model=absent", False, False),
        ("?model=healthy&models=divergent", False, True),
        ("?model=healthy&require_reference=true", True, True),
        ("?model=healthy&model=net%2Cv2%2B&require_reference=true", False, True),
        ("?model=net%2Cv2%2B&require_reference=false", True, True),
        ("?model=healthy&require_reference", False, True),
        ("?model=healthy&require_reference=ture", False, True),
        ("?model=healthy&require-reference=true", False, True),
    ],
)
def test_argo_always_gets_200_and_flagger_only_on_a_pass(serve, query, passed, decided):
    status, body = serve.request("/gate" + query)
    assert (status, json.loads(body)["passed"], json.loads(body)["decided"]) == (200, passed, decided)
    assert serve.request("/gate/strict" + query, "POST")[0] == (200 if passed else 412)


def test_the_reason_names_the_models_that_had_no_reference(serve):
    both = "/gate?model=healthy&model=net%2Cv2%2B"
    assert serve.json("/gate?model=healthy")["reason"] == "healthy: healthy"
    assert f"healthy, {ODD_NAME}; there was no reference for {ODD_NAME}, so" in serve.json(both)["reason"]
    assert f"there was none for {ODD_NAME}; put the ONNX" in serve.json(both + "&require_reference=true")["reason"]
    assert serve.json("/gate?require_reference=true")["reason"].startswith("divergent is batch_divergent")


@pytest.mark.parametrize(("required", "status"), [("true", 412), (True, 412), ("false", 200), (None, 412)])
def test_flagger_can_require_a_reference_in_its_metadata(serve, required, status):
    body = json.dumps({"metadata": {"require_reference": required, "requiredBy": "ml"}}).encode()
    assert serve.request("/gate/strict?model=net%2Cv2%2B", "POST", body)[0] == status


def test_flagger_names_models_in_its_metadata(serve):
    assert [flagger(serve, models) for models in ("healthy", "healthy, divergent", "")] == [200, 412, 412]


@pytest.mark.parametrize("body", [b"{", b"[]", b"\xff", b'{"metadata": {"model": 7}}', b'{"metadata": "healthy"}'])
def test_a_body_that_cannot_be_read_never_passes(serve, body):
    status, answer = serve.request("/gate/strict?model=healthy", "POST", body)
    assert (status, "the body must be" in answer) == (412, True)


def test_requests_change_nothing(serve, triton):
    def state():
        files = [*triton.repository.rglob("*"), *serve.state_dir.rglob("*")]
        with connect(triton) as server:
            return server.index(), server.statistics(), {path: path.stat().st_ctime_ns for path in files}

    before = state()
    for path in ("/metrics", "/healthz", "/readyz", "/verdicts", "/gate", "/gate/strict", "/runbook"):
        assert serve.request(path, "HEAD") == (serve.request(path)[0], "")
        assert serve.request(path, "POST")[0] == (412 if path == "/gate/strict" else 405)
        assert serve.request(path, "DELETE")[0] == 405
    assert state() == before


def test_a_silent_client_and_an_oversized_body_hold_nobody_up(serve):
    host, port = serve.address.split(":")
    with socket.create_connection((host, port)), socket.create_connection((host, port)) as talker:
        talker.sendall(f"POST /gate/strict HTTP/1.1\r\nContent-Length: {MAX_BODY_BYTES + 1}\r\n\r\n".encode())
        assert b" 413 " in talker.recv(1000)
        assert serve.request("/healthz")[0] == 200


@pytest.mark.parametrize(
    ("method", "path", "headers", "status", "allowed"),
    [
        ("GET", "/healthz", {}, 200, None),
        ("GET", "//healthz", {}, 200, None),
        ("HEAD", "/nowhere", {}, 404, None),
        ("PUT", "/gate/strict", {}, 405, "GET, POST"),
        ("POST", "/gate/strict", {"Transfer-Encoding": "chunked"}, 411, None),
        ("POST", "/gate/strict", {"Content-Length": "-1"}, 411, None),
        ("POST", "/gate/strict", {"Content-Length": "9" * 5000}, 413, None),
    ],
)
def test_every_answer_is_uncached_text_and_ends_its_connection(serve, method, path, headers, status, allowed):
    with closing(http.client.HTTPConnection(serve.address, timeout=60)) as connection:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
    said = map(response.getheader, ("Allow", "Cache-Control", "X-Content-Type-Options", "Content-Type"))
    assert (response.status, *said) == (status, allowed, "no-store", "nosniff", "text/plain; charset=utf-8")
    assert (response.getheader("Server").strip(), response.will_close) == ("triton-validator", True)
    assert response.getheader("Date").endswith(" GMT")


def test_a_method_that_no_route_could_have_is_not_implemented(serve):
    assert serve.request("/healthz", "TRACE")[0] == 501


@pytest.mark.parametrize("flags", [["--model", "sequence"], ["--model", "absent"]])
def test_nothing_checked_never_passes(triton, start_serve, flags):
    idle = start_serve(triton.address, "--dry-run", *flags)
    idle.wait_for(lambda: idle.metric("triton_up"))
    assert not idle.json("/gate")["passed"]
    assert "no model has been checked" in idle.request("/readyz")[1]


@pytest.mark.slow
def test_the_incident_that_an_alert_points_to_is_there_for_a_pipeline_too(triton, start_serve):
    watching = start_serve(triton.address, "--dry-run", "--model", "inner")
    watching.wait_for(lambda: watching.metric("fault_info", model="inner", ensembles="outer"))
    watching.wait_for(lambda: run_cli("incident", "--state-dir", watching.state_dir, "--", "inner").returncode == 0)
