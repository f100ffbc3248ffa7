"""How often `serve` makes a real Triton list its bucket. The engines are simulated."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.support.product import connect, wait_until
from tests.support.quarantine import HEALTHY, LOAD_ALL
from tests.support.s3 import lose_bucket
from tests.support.sidecar import EAGER, Sidecar
from validator.core.settings import Settings
from validator.demo.toy_model import toy_config, write_model
from validator.repository.files import open_repositories
from validator.triton import buckets as bucket_triton
from validator.triton.buckets import BucketTriton, brought_up_to_date
from validator.triton.server import IndexEntry

WAITS_FOR_A_FILE = """
import os, time

class TritonPythonModel:
    def initialize(self, _):
        while not os.path.exists({path!r}):
            time.sleep(0.1)

    def execute(self, requests):
        return []
"""


def ready(name, version="1"):
    return IndexEntry(name, version, "READY", "")


def test_an_old_index_follows_what_is_ready():
    broken = IndexEntry("broken", "1", "UNAVAILABLE", "no such file")
    index = [ready("stays"), ready("goes"), IndexEntry("comes", "", "", ""), broken]
    then = {("stays", "1"), ("goes", "1"), ("hidden", "1"), ("hidden_and_gone", "1")}
    now = {("stays", "1"), ("comes", "2"), ("hidden", "1")}

    assert brought_up_to_date(index, then, then) == index
    assert brought_up_to_date(index, then, now) == [
        ready("stays"),
        broken,
        ready("comes", "2"),
        IndexEntry("goes", "1", "UNLOADING", ""),
    ]


@pytest.fixture
def followed(bucket, tritons_relay, repository, start_triton, tmp_path, monkeypatch):
    monkeypatch.setattr(bucket_triton, "_SECONDS", 3600)
    for name in "ab":
        write_model(repository, name, HEALTHY, reference=False)
    bucket.upload()
    triton = start_triton("explicit", "--load-model=a", repository=bucket.through(tritons_relay))
    settings = Settings(triton=triton.address, repository=bucket.url, state_dir=tmp_path / "state")
    open_repositories(settings)
    with connect(triton) as plain, BucketTriton(settings) as server:
        yield plain, server


@pytest.mark.slow
def test_triton_lists_its_bucket_only_when_what_it_serves_changes(followed, tritons_relay):
    plain, server = followed
    first = server.index()
    assert first == plain.index()

    tritons_relay.requests.clear()
    assert [server.index() for _ in range(5)] == [first] * 5
    assert not tritons_relay.requests

    plain.load("b")
    assert server.index() == [ready("a"), ready("b")]


@pytest.mark.slow
def test_a_triton_that_has_lost_its_bucket_is_asked_once(followed, tritons_relay, caplog):
    plain, server = followed
    plain.load("b")
    tritons_relay.is_cut = True

    assert server.index() == [ready("a"), ready("b")]
    plain.unload("b")
    wait_until(lambda: server.index() == [ready("a")])

    assert caplog.text.count("Triton cannot list its bucket") == 1


@pytest.mark.slow
def test_when_both_lose_the_bucket_triton_is_left_free_to_answer(
    bucket, relay, tritons_relay, repository, start_triton, tmp_path
):
    write_model(repository, "remote", HEALTHY, reference=False)
    bucket.upload()
    write_model(disk := tmp_path / "disk", "m", HEALTHY, reference=False)
    triton = start_triton("explicit", LOAD_ALL, f"--model-repository={disk}", repository=bucket.through(tritons_relay))
    flags = "--repository", bucket.url, "--repository", disk

    with Sidecar(triton.address, tmp_path, *flags, **EAGER) as serve:
        serve.wait_for(lambda: serve.json("/gate")["passed"])
        lose_bucket(relay, serve)
        serve.wait_for_verdict("remote", "inconclusive")
        tritons_relay.hangs = True
        tritons_relay.requests.clear()

        serve.wait_for_checks("m", 5)

        assert not tritons_relay.requests
        assert (serve.result("m")["verdict"], serve.metric("triton_up")) == ("healthy", 1)


@pytest.mark.slow
def test_load_brings_back_what_a_restart_dropped_during_an_outage(bucket, relay, repository, start_triton, tmp_path):
    for name in "ab":
        write_model(repository, name, HEALTHY, reference=False)
    bucket.upload()
    triton = start_triton("explicit", "--load-model=a", repository=bucket.for_triton)

    with connect(triton) as server, Sidecar(triton.address, tmp_path, "--repository", bucket.url, "--load") as serve:
        serve.wait_for_verdict("b", "healthy")
        lose_bucket(relay, serve)
        triton.restart()
        serve.wait_for(
            lambda: any(m["name"] == "b" and m["verdict"] == "skipped" for m in serve.json("/verdicts")["models"])
        )

        relay.is_cut = False
        serve.wait_for(lambda: server.index() == [ready("a"), ready("b")])


@pytest.mark.slow
def test_it_is_not_ready_while_a_load_that_began_after_the_last_index_lasts(bucket, repository, start_triton, tmp_path):
    write_model(repository, "m", replace(HEALTHY, seconds=0.04), reference=False)  # Its check takes many seconds.
    bucket.upload()
    bucket.put("late/config.pbtxt", ('backend: "python"\n' + "".join(toy_config().splitlines(True)[1:4])).encode())
    bucket.put("late/1/model.py", WAITS_FOR_A_FILE.format(path=str(go := tmp_path / "go")).encode())
    triton = start_triton("explicit", "--load-model=m", repository=bucket.for_triton)

    with (
        connect(triton) as server,
        ThreadPoolExecutor() as pool,
        Sidecar(triton.address, tmp_path, "--repository", bucket.url) as serve,
    ):
        try:
            serve.wait_for(lambda: "still being checked" in serve.request("/readyz")[1])
            pool.submit(server.load, "late")
            serve.wait_for_verdict("m", "healthy")
            assert serve.request("/readyz") == (503, "not ready: models are still being loaded\n")
        finally:
            go.touch()
        serve.wait_for(lambda: serve.request("/readyz")[0] == 200)
