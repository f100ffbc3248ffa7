"""What `serve` records. Real Triton and real clients; the faults are simulated."""

import shlex
import shutil
import time

import numpy as np
import pytest

from tests.support.in_process import TOY
from tests.support.incidents import counts, incident, send
from tests.support.product import connect
from tests.support.quarantine import LOAD_ALL, command, write_ensemble
from tests.support.sidecar import EAGER, put_model, replace_plan
from validator.demo.clients import fresh_samples, traffic
from validator.demo.standin import Fault
from validator.demo.toy_model import toy_config

SLOW_TO_CAP = """
import json, pathlib, time
import numpy as np
import triton_python_backend_utils as pb

class TritonPythonModel:
    def initialize(self, arguments):
        if json.loads(arguments["model_config"])["max_batch_size"] == 1:
            pathlib.Path({folder!r}, "loading").touch()
            while not pathlib.Path({folder!r}, "go on").exists():
                time.sleep(0.02)

    def execute(self, requests):
        inputs = [np.from_dlpack(request.inputs()[0]) for request in requests]
        return [pb.InferenceResponse([pb.Tensor.from_dlpack("y", x * len(x))]) for x in inputs]
"""


def contained(serve):
    serve.wait_for(lambda: serve.result("m").get("contained"))
    return serve.wait_for(lambda: (found := incident(serve.state_dir)).get("state") == "contained" and found)


def exposed(serve):
    return serve.metric("exposed_rows_total", model="m", version="1")


def wait_for_counts(serve, client_rows, exposed_rows):
    serve.wait_for(lambda: (counts(serve.state_dir)[0] or 0) >= client_rows)
    assert counts(serve.state_dir) == (client_rows, exposed_rows)
    serve.wait_for(lambda: (exposed(serve) or 0) >= exposed_rows)
    assert exposed(serve) == exposed_rows


def test_rows_are_counted_exactly_up_to_the_cap_and_stay_so_without_triton(repository, start_triton, start_serve):
    put_model(repository, "m", Fault())
    write_ensemble(repository, "outer", "m")
    triton, began = start_triton("explicit", LOAD_ALL), time.time()
    send(triton, "m", *[1] * 7, 2, 2, 3)
    send(triton, "outer", 1, 8, 8)
    serve = start_serve(triton.address, "--repository", repository)
    contained(serve)
    send(triton, "outer", 1, 1)
    assert exposed(serve) == 23
    serve.stop()
    triton.stop()
    found = incident(serve.state_dir)
    assert (found["client_rows"], found["exposed_rows"], found["uncertain_rows"]) == (31, 23, 0)
    assert found["rows_by_batch_size"] == {"1": 8, "2": 4, "3": 3, "8": 16}
    assert (found["verdict"], found["loaded_at"], found["last_healthy_at"]) == ("batch_divergent", None, None)
    assert began < found["first_seen_at"] < found["detected_at"] < found["contained_at"] < time.time()
    assert [change["what"] for change in found["changes"][:3]] == [
        "quarantine: cap at 1",
        "override outer",
        "override m",
    ]
    assert (found["cost"]["action"], found["cost"]["after"]["batch_size"]) == ("cap at 1", 1)
    edit = '+parameters { key: "triton_validator_edit" value { string_value: "1" } }\n'
    assert edit + "-max_batch_size: 8\n+max_batch_size: 1" in [change["diff"] for change in found["changes"]]
    assert sum(change["diff"].endswith("-max_batch_size: 8\n+max_batch_size: 1") for change in found["changes"]) == 2
    assert (found["rows_per_request"], "--action split" in found["next_step"]) == (2.38, True)
    assert "Clients of outer send 5.67 rows a request on average, and 94% of their 17 rows" in serve.log()


@pytest.mark.slow
def test_a_dry_run_counts_through_restarts_and_its_next_command_contains(repository, start_triton, start_serve):
    put_model(repository, "m", Fault(from_size=3), config=toy_config(extra=""))
    triton = start_triton("explicit", LOAD_ALL)
    flags = "--repository", repository, "--dry-run"
    serve = start_serve(triton.address, *flags, **EAGER)
    serve.wait_for_verdict("m", "batch_divergent")
    assert exposed(serve) == 0
    serve.wait_for(lambda: "dry run" in serve.log() and "whom a cap hits is not known" in serve.log())
    send(triton, "m", 1, 1, 2, 2, 4, 8)  # Beside repeat checks.
    wait_for_counts(serve, 18, 12)
    assert (incident(serve.state_dir)["contained_at"], incident(serve.state_dir)["changes"]) == (None, [])
    serve.stop()

    send(triton, "m", 1, 3)
    serve = start_serve(triton.address, *flags)
    assert serve.wait_for(lambda: exposed(serve)) >= 12
    wait_for_counts(serve, 22, 15)
    serve.wait_for_verdict("m", "batch_divergent")
    checks = serve.metric("checks_total", model="m")
    triton.stop()
    triton.start()
    serve.wait_for(lambda: serve.metric("checks_total", model="m") > checks)
    send(triton, "m", 2, 2, 5)
    wait_for_counts(serve, 31, 20)

    split, cap = (each["command"] for each in incident(serve.state_dir)["next_steps"])
    assert "--action split --max-batch-size 2" in split
    assert command(*shlex.split(cap)[1:])[0] == 0
    contained(serve)
    serve.wait_for(lambda: counts(serve.state_dir) == (31, 20))  # Once it has heard of that command's one request.
    assert exposed(serve) == 20


@pytest.mark.slow
def test_rows_that_nobody_saw_before_a_restart_are_said_to_be_missing(repository, start_triton, start_serve):
    put_model(repository, "m", Fault())
    triton = start_triton()
    send(triton, "m", 1, 4)
    serve = start_serve(triton.address, "--dry-run")
    wait_for_counts(serve, 5, 4)
    serve.wait_for_verdict("m", "batch_divergent")
    serve.process.kill()
    send(triton, "m", 8)
    triton.stop()
    triton.start()
    send(triton, "m", 2)
    serve = start_serve(triton.address, "--dry-run")
    wait_for_counts(serve, 7, 6)
    found = incident(serve.state_dir)
    assert not found["exact"]
    assert any("Rows between that reading and the reset are not counted" in each for each in found["unknown"])


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["explicit", "poll"])
def test_the_old_model_is_counted_while_the_capped_one_loads(repository, start_triton, start_serve, tmp_path, mode):
    (repository / "m/1").mkdir(parents=True)
    (repository / "m/1/__pycache__").touch()  # Or Python would make it, and a poll take that for a deployment.
    (repository / "m/1/model.py").write_text(SLOW_TO_CAP.format(folder=str(tmp_path)))
    (repository / "m/config.pbtxt").write_text(toy_config().replace('platform: "tensorrt_plan"', 'backend: "python"'))
    triton = start_triton(mode, *[LOAD_ALL] * (mode == "explicit"))
    send(triton, "m", 1, 2)
    serve = start_serve(triton.address, "--repository", repository, "--model", "m")
    try:
        serve.wait_for((tmp_path / "loading").exists)
        send(triton, "m", 1, 1, 8)
        serve.wait_for(lambda: counts(serve.state_dir) == (13, 10))
    finally:
        (tmp_path / "go on").touch()
    contained(serve)
    wait_for_counts(serve, 13, 10)


@pytest.mark.slow
def test_beside_merged_clients_the_count_is_near_the_answers_they_saw_spoilt(repository, start_triton, start_serve):
    put_model(repository, "m", Fault(), reference=True, seconds=0.002)
    triton = start_triton()
    with traffic(triton.address, "m", fresh_samples(TOY), clients=6, pause=0.01) as clients:
        serve = start_serve(triton.address, "--repository", repository, "--dry-run")
        serve.wait_for_verdict("m", "batch_divergent")
    serve.wait_for(lambda: counts(serve.state_dir)[0] >= clients.answered)
    found = incident(serve.state_dir)
    assert found["client_rows"] == clients.answered
    assert abs(found["exposed_rows"] - clients.spoilt) <= found["uncertain_rows"]


@pytest.mark.slow
def test_probes_through_a_pipeline_are_no_clients_of_its_member(repository, start_triton, start_serve):
    put_model(repository, "m", Fault())
    write_ensemble(repository, "outer", "m")
    triton = start_triton()
    send(triton, "outer", 1, 4)
    serve = start_serve(triton.address, "--dry-run", "--model", "m", "--model", "outer")
    serve.wait_for_verdict("outer", "batch_divergent")
    serve.stop()
    assert (counts(serve.state_dir), counts(serve.state_dir, "outer")) == ((5, 4), (5, None))
    assert incident(serve.state_dir, "outer")["next_step"].endswith(" m")


@pytest.mark.slow
def test_each_engine_has_its_own_count_and_a_fix_leaves_the_incident(repository, start_triton, start_serve):
    put_model(repository, "m")
    triton = start_triton("explicit", LOAD_ALL)
    serve = start_serve(triton.address, "--repository", repository, "--dry-run")
    serve.wait_for_verdict("m", "healthy")
    send(triton, "m", 8, 8)
    assert (incident(serve.state_dir)["state"], exposed(serve)) == ("no_fault", None)

    def deploy(verdict, *faults):
        replace_plan(repository, "m", *faults, seed=1)
        with connect(triton) as server:
            server.load("m")
        serve.wait_for_verdict("m", verdict)

    deployed = time.time()
    deploy("batch_divergent", Fault())
    send(triton, "m", 1, 2)
    wait_for_counts(serve, 3, 2)
    deploy("healthy")
    send(triton, "m", 8)
    serve.stop()
    found = incident(serve.state_dir)
    assert (found["state"], found["verdict"], counts(serve.state_dir)) == ("over", "batch_divergent", (3, 2))
    assert deployed < found["loaded_at"] < found["detected_at"] < found["ended_at"]


@pytest.mark.slow
def test_an_engine_that_the_sidecar_loads_has_a_known_load_time(repository, start_triton, start_serve):
    put_model(repository, "m", Fault())
    triton, began = start_triton("explicit"), time.time()
    found = contained(start_serve(triton.address, "--repository", repository, "--load"))
    assert began < found["loaded_at"] < found["detected_at"]
    assert (found["client_rows"], found["exposed_rows"], found["exact"]) == (0, 0, True)


@pytest.mark.slow
def test_a_split_ends_the_count_though_clients_go_on_sending_batches(repository, start_triton, start_serve):
    put_model(repository, "m", Fault(), reference=True)
    triton = start_triton("explicit", LOAD_ALL)
    send(triton, "m", 1, 8)
    serve = start_serve(triton.address, "--repository", repository, defaults={"on_batch_divergent": "split"})
    contained(serve)
    send(triton, "m", 8, 8)
    serve.stop()
    serve = start_serve(triton.address, "--repository", repository, defaults={"on_batch_divergent": "split"})
    found = contained(serve)
    assert (counts(serve.state_dir), exposed(serve), found["cost"]["after"]["batch_size"]) == ((9, 8), 8, 1)


@pytest.mark.slow
def test_after_its_history_is_lost_the_sidecar_claims_no_counts(repository, start_triton, start_serve):
    put_model(repository, "m", Fault())
    triton = start_triton("explicit", LOAD_ALL)
    send(triton, "m", 1, 8)
    serve = start_serve(triton.address, "--repository", repository)
    before = contained(serve)
    serve.stop()
    shutil.rmtree(serve.state_dir / "history")
    since = incident(serve.state_dir)["detected_at"]
    serve = start_serve(triton.address, "--repository", repository)
    serve.wait_for(lambda: exposed(serve) is not None)
    found = contained(serve)
    assert (before["partial"], found["partial"], found["exact"], found["detected_at"]) == (False, True, False, since)
    assert (found["contained_at"], counts(serve.state_dir)) == (None, (None, None))


@pytest.mark.slow
def test_it_says_what_the_fault_does_to_predictions(repository, start_triton, start_serve, tmp_path):
    put_model(repository, "m", Fault(), reference=True)
    np.save(tmp_path / "samples.npy", np.random.default_rng(0).standard_normal((16, 64), np.float32))
    triton = start_triton("explicit", LOAD_ALL)
    serve = start_serve(
        triton.address, "--repository", repository, models={"m": {"samples": str(tmp_path / "samples.npy")}}
    )
    contained(serve)
    serve.stop()
    text = command("incident", "m", "--state-dir", serve.state_dir)[1]
    agreement = incident(serve.state_dir)["agreement"]
    assert agreement["agreed"] < agreement["of"]
    assert f"{agreement['agreed']} of {agreement['of']}" in text


@pytest.mark.slow
def test_clients_that_go_on_through_the_cap_are_counted_up_to_it(repository, start_triton, start_serve):
    put_model(repository, "m", Fault(), reference=True, seconds=0.002)
    triton = start_triton("explicit", LOAD_ALL)
    with traffic(triton.address, "m", fresh_samples(TOY), clients=6, pause=0.01) as clients:
        found = contained(start_serve(triton.address, "--repository", repository))
    before_cap = clients.between(0, found["contained_at"])
    assert clients.between(0, found["detected_at"]).answered < found["client_rows"] <= before_cap.answered
    assert 0 < found["exposed_rows"] <= clients.spoilt + found["uncertain_rows"]


@pytest.mark.slow
def test_a_wrong_engine_exposes_every_row_and_its_fallback_none(repository, start_triton, start_serve):
    put_model(repository, "m", Fault(from_size=1), reference=True)
    triton = start_triton("explicit", LOAD_ALL)
    send(triton, "m", 1, 1, 4)
    serve = start_serve(triton.address, "--repository", repository, defaults={"on_wrong": "fallback"})
    contained(serve)
    send(triton, "m", 8)
    serve.wait_for(lambda: incident(serve.state_dir)["cost"])
    assert exposed(serve) == 6
    serve.stop()
    found = incident(serve.state_dir)
    assert (found["verdict"], counts(serve.state_dir), found["cost"]["action"]) == ("wrong", (6, 6), "fallback")


@pytest.mark.slow
@pytest.mark.parametrize("is_loaded", [True, False])
def test_a_revert_while_no_sidecar_ran_is_an_exposure_if_triton_loaded_it(
    repository, start_triton, start_serve, is_loaded
):
    put_model(repository, "m", Fault())
    triton = start_triton("explicit", LOAD_ALL)
    send(triton, "m", 1, 8)
    serve = start_serve(triton.address, "--repository", repository)
    contained(serve)
    serve.stop()
    (repository / "m/config.pbtxt").write_text(toy_config())
    if is_loaded:
        triton.stop()
        triton.start()
        send(triton, "m", 1, 8, 8)
    serve = start_serve(triton.address, "--repository", repository)
    serve.wait_for(lambda: serve.metric("quarantine_reverts_total", model="m"))
    found = contained(serve)
    assert (len(found["exposed_again"]), counts(serve.state_dir)) == ((1, (26, 24)) if is_loaded else (0, (9, 8)))
    assert any("may have begun" in each for each in found["unknown"]) == is_loaded
