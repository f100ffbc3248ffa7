"""`serve` and `canary` on pipelines. Real Triton; the engines and all faults are simulated."""

import random

import pytest
import yaml

from tests.support.pipelines import text_traffic, write_encoder, write_pipeline, write_tokenizer
from tests.support.product import connect
from tests.support.quarantine import LOAD_ALL, command, served, tree
from tests.support.sidecar import EAGER
from validator.demo.standin import Fault
from validator.serve.schedule import CheckQueue

UNMASKED = "does not mask its padding"


def write_all(repository, *faults, flaw="none"):
    write_tokenizer(repository, flaw=flaw)
    write_encoder(repository, *faults)
    write_pipeline(repository)


@pytest.mark.slow
def test_a_faulty_pipeline_alerts_unedited_until_a_member_is_mended(repository, start_triton, start_serve, texts):
    write_all(repository, flaw=UNMASKED)
    triton = start_triton("explicit", LOAD_ALL)
    before, models = tree(repository), {"embed": {"samples": texts}, "embedd": {"samples": texts}}
    acting = {"on_batch_divergent": "unload"}
    serve = start_serve(triton.address, "--repository", repository, models=models, defaults=acting, interval=3600)
    result = serve.wait_for_verdict("embed", "batch_divergent")
    assert (result["at_fault"], result["contained"]) == (["embed"], False)
    assert serve.result("embedd", "")["verdict"] == "skipped"
    assert serve.metric("verdict", model="embed", verdict="batch_divergent") == 1
    assert [serve.metric(name, model="embed") for name in ("safe_batch_size", "quarantine_pending")] == [0, 0]
    gate = serve.json("/gate")
    assert (gate["passed"], gate["decided"], serve.request("/readyz")[0]) == (False, True, 503)
    assert "The fault is in the pipeline" in serve.log()
    with connect(triton) as server:
        assert (served(server, "embed", "encoder", "tokenizer"), tree(repository)) == ([8, 8, 8], before)
        assert command("status", "--state-dir", serve.state_dir)[1].strip() == "Nothing is quarantined."
        write_tokenizer(repository)
        server.load("tokenizer")
    serve.wait_for_verdict("embed", "healthy")
    assert serve.json("/gate")["passed"]


@pytest.mark.slow
@pytest.mark.parametrize("mode", [("explicit", LOAD_ALL), ("poll",)], ids=["explicit", "poll"])
def test_a_faulty_member_is_capped_and_the_pipeline_checked_under_it(
    repository, start_triton, start_serve, texts, mode
):
    write_all(repository, Fault(from_size=3))
    triton = start_triton(*mode)
    serve = start_serve(triton.address, "--repository", repository, models={"embed": {"samples": texts}}, interval=3600)
    result = serve.wait_for_verdict("embed", "healthy")
    assert (result["max_batch_size"], result["capped_from"]) == (2, 8)
    assert "batches above 2" in result["unchecked"]
    assert serve.wait_for(lambda: serve.result("encoder").get("contained"))
    assert [serve.metric("quarantined", model=name) for name in ("encoder", "embed")] == [1, 0]


@pytest.mark.slow
def test_under_a_cap_of_1_a_pipeline_with_no_reference_is_undecided(repository, start_triton, start_serve, texts):
    write_all(repository, Fault())
    triton = start_triton("explicit", LOAD_ALL)
    with text_traffic(triton.address, "embed", clients=3, pause=0.02) as failures:
        serve = start_serve(triton.address, "--repository", repository, models={"embed": {"samples": texts}})
        assert serve.wait_for_verdict("embed", "inconclusive")["capped_from"] == 8
        serve.wait_for(lambda: serve.request("/readyz")[0] == 200)
    assert ("embed version 1 is batch_divergent" in serve.log(), failures) == (False, [])


def test_a_pipeline_waits_for_the_engines_that_changed_with_it():
    queue = CheckQueue(300, 0.01, 0, random.Random(0))
    queue.follow({"a_pipeline": 1, "engine": 1}, 0, last={"a_pipeline"})
    assert queue.next_job(5).name == "engine"


@pytest.mark.slow
def test_a_dry_run_names_the_member_and_spares_clients_more_probes(repository, start_triton, start_serve, texts):
    write_all(repository, Fault())
    triton = start_triton()
    with text_traffic(triton.address, "embed", clients=2, pause=0.02):
        serve = start_serve(triton.address, "--dry-run", models={"embed": {"samples": texts}}, **EAGER)
        assert serve.wait_for_verdict("embed", "batch_divergent")["at_fault"] == ["encoder"]
        rows = serve.metric("probe_rows_total", model="embed")
        serve.wait_for_checks("embed", 3)
        assert serve.metric("probe_rows_total", model="embed") == rows
        assert serve.result("embed")["verdict"] == "batch_divergent"


@pytest.mark.slow
def test_a_pipelines_gate_waits_for_a_members_new_plan(repository, start_triton, start_serve, texts):
    write_all(repository)
    triton = start_triton("explicit", LOAD_ALL)
    serve = start_serve(triton.address, "--repository", repository, models={"embed": {"samples": texts}}, interval=3600)
    serve.wait_for(lambda: serve.json("/gate?model=embed")["passed"])
    write_encoder(repository, Fault())
    gate = serve.json("/gate?model=embed")
    assert (gate["decided"], "encoder version 1 has another plan on disk" in gate["reason"]) == (False, True)


@pytest.mark.slow
@pytest.mark.parametrize(("flaw", "code", "verdict"), [(UNMASKED, 1, "batch_divergent"), ("none", 0, "healthy")])
def test_canary_checks_the_pipelines_that_have_samples(repository, canary, tmp_path, texts, flaw, code, verdict):
    write_all(repository, flaw=flaw)
    write_pipeline(repository, "unasked")
    models = {"embed": {"samples": texts}, "unasked": {"precision": "fp16"}, "gone": {"samples": texts}}
    (tmp_path / "settings.yaml").write_text(yaml.safe_dump({"models": models}))
    finished, results = canary("--config", tmp_path / "settings.yaml")
    assert finished.returncode == code, finished.stderr
    verdicts = {name: result["verdict"] for name, result in results.items()}
    assert verdicts == {"embed": verdict, "encoder": "healthy", "unasked": "skipped", "gone": "skipped"}
