"""`serve` beside clients. Real Triton and real clients; the faults are simulated."""

import time
from dataclasses import replace

import pytest

from tests.support.in_process import TOY
from tests.support.product import connect, wait_until
from tests.support.quarantine import (
    CACHE,
    LOAD_ALL,
    SteppedSidecar,
    command,
    on_disk,
    result,
    served,
    tree,
    write_ensemble,
)
from tests.support.sidecar import EAGER, put_model
from validator.core.results import Verdict
from validator.core.settings import Settings
from validator.demo.clients import fresh_samples, traffic
from validator.demo.standin import Fault
from validator.demo.toy_model import toy_config


def stepped(triton, folder):
    settings = Settings(triton=triton.address, repository=(triton.repository,), state_dir=folder / "state")
    sidecar = SteppedSidecar(settings)
    sidecar.look()
    return sidecar


def contained(serve):
    verdict = serve.wait_for(lambda: (seen := serve.result("m")).get("contained") and not seen["provisional"] and seen)
    return verdict["verdict"], verdict["safe_batch_size"]


@pytest.mark.parametrize(
    ("batcher", "called"),
    [
        ("dynamic_batching { preferred_batch_size: [4, 8] }", "outer"),
        pytest.param("dynamic_batching {} response_cache { enable: true }", "m", marks=pytest.mark.slow),
    ],
    ids=["nested ensembles", "response cache"],
)
def test_a_batch_fault_is_capped_beside_six_clients(repository, start_triton, start_serve, batcher, called):
    put_model(repository, "m", Fault(), reference=True, config=toy_config(extra=batcher), seconds=0.002)
    write_ensemble(repository, "inner", "m")
    write_ensemble(repository, "outer", "inner")
    triton = start_triton("explicit", LOAD_ALL, CACHE)
    with traffic(triton.address, called, fresh_samples(TOY), clients=6, pause=0.01) as clients:
        serve = start_serve(triton.address, "--repository", repository)
        assert contained(serve) == ("batch_divergent", 1)
        since = time.time()
        serve.wait_for(lambda: clients.between(since).answered > 50)
    with connect(triton) as server:
        assert served(server, "m", "inner", "outer") == [1, 1, 1]
    assert (clients.errors, clients.between(since).spoilt) == ({}, 0)
    assert clients.spoilt
    assert "is wrong" not in serve.log()


def test_a_lone_client_loses_at_most_three_answers_to_a_dry_run(repository, start_triton, start_serve):
    waiting = toy_config(extra="dynamic_batching { max_queue_delay_microseconds: 20000 }")
    put_model(repository, "m", Fault(), reference=True, config=waiting)
    triton = start_triton()
    with traffic(triton.address, "m", fresh_samples(TOY), clients=1) as client:
        serve = start_serve(triton.address, "--repository", repository, "--dry-run", **EAGER)
        assert serve.wait_for_verdict("m", "batch_divergent")["safe_batch_size"] == 1
        since, rows = time.time(), serve.metric("probe_rows_total", model="m")
        serve.wait_for_checks("m", 4)
        assert serve.metric("probe_rows_total", model="m") == rows
        assert serve.result("m")["verdict"] == "batch_divergent"
    assert client.spoilt <= 3, [request.sent - since for request in client.requests if request.spoilt]
    assert (client.between(since).spoilt, client.errors) == (0, {})
    serve.wait_for(lambda: serve.metric("probe_rows_total", model="m") > rows)


@pytest.mark.parametrize(
    ("fault", "verdict", "limit"),
    [(Fault(), "batch_divergent", 1), (Fault("scale", 0.25, from_size=1), "wrong", 8)],
    ids=["stands", "is undone"],
)
def test_a_cap_that_was_an_experiment(repository, start_triton, tmp_path, fault, verdict, limit):
    put_model(repository, "m", fault, reference=True)
    triton, original = start_triton("explicit", LOAD_ALL), tree(repository)
    never_alone = replace(result(repository), provisional=True)
    first = stepped(triton, tmp_path)
    first.observe("m", [never_alone])
    assert served(first.server, "m") == [1]

    restarted = stepped(triton, tmp_path)
    settled = restarted.check()
    assert (settled.verdict, settled.provisional) == (verdict, False)
    assert served(first.server, "m") == on_disk(repository, "m") == [limit]
    assert (tree(repository) == original) == (limit == 8)

    restarted.look()
    (again,) = restarted.observe("m", [never_alone])
    assert (again.verdict, again.provisional, served(first.server, "m")) == (verdict, False, [limit])


@pytest.mark.slow
def test_a_mended_engine_is_released_though_its_largest_batches_may_not_be_sent(repository, start_triton, tmp_path):
    config = toy_config(64, "dynamic_batching { default_queue_policy { default_timeout_microseconds: 700000 } }")
    put_model(repository, "m", Fault(), config=config)
    triton = start_triton("explicit", LOAD_ALL)
    sidecar = stepped(triton, tmp_path)
    sidecar.check()
    assert served(sidecar.server, "m") == [1]
    put_model(repository, "m", config=config, seconds=0.004, seconds_per_row=0.012)
    sidecar.server.load("m")
    with traffic(triton.address, "m", fresh_samples(TOY), clients=1, pause=0.05):
        sidecar.look()
        mended = sidecar.check()
    assert mended.verdict == "healthy"
    assert any(gap.endswith(" to 64") for gap in mended.unchecked), mended.unchecked
    assert (served(sidecar.server, "m"), sidecar.table.is_quarantined("m")) == ([64], False)


@pytest.mark.slow
def test_an_experiment_is_undone_though_its_cap_fills_the_queue(repository, start_triton, tmp_path):
    config = toy_config(extra="dynamic_batching { default_queue_policy { max_queue_size: 4 } }")
    put_model(repository, "m", Fault("scale", 0.25, from_size=1), reference=True, config=config, seconds=0.02)
    triton = start_triton("explicit", LOAD_ALL)
    sidecar = stepped(triton, tmp_path)
    sidecar.observe("m", [replace(result(repository), provisional=True)])
    with traffic(triton.address, "m", fresh_samples(TOY), clients=6) as clients:
        wait_until(lambda: clients.failed)
        assert sidecar.check().verdict == "wrong"
    assert served(sidecar.server, "m") == [8]


def test_a_finding_that_is_forgotten_during_a_check_stays_forgotten(repository, start_triton, tmp_path):
    put_model(repository, "m", Fault())
    triton = start_triton("explicit", LOAD_ALL)
    sidecar = stepped(triton, tmp_path)
    sidecar.observe("m", [replace(result(repository), provisional=True)])
    under_the_cap = [result(repository, verdict=Verdict.HEALTHY, limit=1)]
    sidecar.add_check("m", under_the_cap)
    flags = ["--triton", triton.address, "--repository", repository, "--state-dir", tmp_path / "state"]
    assert command("release", "m", "--forget", *flags)[0] == 0
    sidecar.sync("m")
    assert (served(sidecar.server, "m"), sidecar.table.engines.current("m")) == ([8], [])
