"""The worker in this process, so that bugs can be planted in it and its snapshot held still."""

import shutil
import threading
import time

import pytest

from tests.support.product import NO_AUTO_COMPLETE, connect, wait_until
from tests.support.sidecar import EAGER, last_snapshot, put_model, replace_plan, running, verdicts
from validator.core.settings import Settings
from validator.demo.local_triton import LocalTriton
from validator.demo.standin import Fault
from validator.serve import model_check
from validator.serve.controller import QuarantineController
from validator.serve.http.gate import Gate, Question
from validator.serve.stopping import Stop
from validator.serve.worker import Worker
from validator.triton.server import TritonServer


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    put_model(repository, "a")
    put_model(repository, "b")
    with LocalTriton(
        repository, tmp_path_factory.mktemp("triton"), "explicit", ["--load-model=*", NO_AUTO_COMPLETE]
    ) as started:
        yield started


def test_a_bug_in_one_models_check_costs_only_that_model(triton, monkeypatch, caplog):
    real = model_check.check_model
    monkeypatch.setattr(
        model_check, "check_model", lambda *given, **more: 1 / 0 if given[2].name == "a" else real(*given, **more)
    )
    with running(Settings(triton=triton.address, **EAGER)) as worker:
        wait_until(lambda: verdicts(worker) == {"a": "inconclusive", "b": "healthy"})
        assert "a bug in triton-validator (ZeroDivisionError" in worker.snapshot.views[0].result.reason
        wait_until(lambda: worker.snapshot.views[0].totals.errors > 2)
        assert sum(bool(record.exc_info) for record in caplog.records) == 1
        monkeypatch.undo()
        wait_until(lambda: verdicts(worker) == {"a": "healthy", "b": "healthy"})


@pytest.mark.parametrize("method", ["add_check", "sync", "sync_changed"])
def test_a_bug_in_quarantine_stops_no_check_and_is_logged_once(method, triton, monkeypatch, caplog):
    monkeypatch.setattr(QuarantineController, method, lambda *_: 1 / 0)
    with running(Settings(triton=triton.address, model=["a"], **EAGER)) as worker:
        wait_until(lambda: verdicts(worker) == {"a": "healthy"} and worker.snapshot.views[0].totals.checks > 2)
    assert caplog.text.count("a bug in triton-validator") == 1


def test_only_one_probe_is_in_flight(triton, monkeypatch):
    real, in_flight, overlaps = TritonServer.infer, threading.Lock(), []

    def infer(self, request):
        overlaps.append(in_flight.locked())
        with in_flight:
            return real(self, request)

    monkeypatch.setattr(TritonServer, "infer", infer)
    last_snapshot(Settings(triton=triton.address, **EAGER))
    assert set(overlaps) == {False}


def test_a_worker_that_outlasts_every_deadline_is_not_alive(triton):
    settings = Settings(triton=triton.address, timeout=0.01, load_timeout=0.01, reference_timeout=0.01)
    with TritonServer(settings) as server:
        never_run = Worker(settings, server, Stop())
    time.sleep(0.2)
    assert not never_run.is_alive()


@pytest.mark.parametrize("mounted", [True, False], ids=["with the repository", "with only an address"])
def test_the_gate_never_passes_on_a_verdict_older_than_the_engine(mounted, repository, start_triton):
    put_model(repository, "m")
    put_model(repository, "other")
    triton = start_triton("explicit", "--load-model=*")
    settings = Settings(triton=triton.address, repository=[repository] * mounted, **EAGER | {"interval": 3600})
    snapshot = last_snapshot(settings)

    def ask(*names):
        decision = gate.ask(Question(names), time.monotonic())
        return "passed" if decision.passed else "failed" if decision.decided else decision.reason

    with connect(triton) as server:
        gate = Gate(lambda: snapshot, server, settings)
        assert ask() == ask("m") == "passed"
        assert "absent" in ask("m", "absent")

        put_model(repository, "added")
        server.load("added")
        assert (ask(), ask("m")) == ("added version 1 has not been checked yet", "passed")

        replace_plan(repository, "m", Fault())
        assert ("has not loaded yet" in ask("m")) == mounted
        server.load("m")
        assert (ask("m"), ask("other")) == ("m version 1 was reloaded after its last check", "passed")

        put_model(repository, "other", version=2)
        assert ("older than version 2 on disk" in ask("other")) == mounted
        server.load("other")
        assert ask("other") == "other version 2 has not been checked yet"

        snapshot = last_snapshot(settings)
        shutil.rmtree(repository / "other/2")
        assert ("newer than version 1 on disk" in ask("other")) == mounted

        triton.stop()
        assert "cannot reach Triton" in ask("other")


def test_a_verdict_is_published_before_it_is_acted_on(repository, start_triton, monkeypatch):
    put_model(repository, "m", Fault())
    seen, started = [], threading.Event()
    monkeypatch.setattr(QuarantineController, "sync", lambda *_: started.wait() and seen.append(verdicts(worker)))
    with running(Settings(triton=start_triton().address, **EAGER)) as worker:
        started.set()
        assert wait_until(lambda: seen)[0] == {"m": "batch_divergent"}
