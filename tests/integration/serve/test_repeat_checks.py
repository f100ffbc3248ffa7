"""Which repeat checks get the same inputs again, and so start no ONNX Runtime."""

import logging
from dataclasses import replace

from tests.support.quarantine import CACHE, LOAD_ALL, SteppedSidecar
from tests.support.sidecar import put_model
from validator.check import server
from validator.core.results import Verdict
from validator.core.settings import Settings
from validator.demo.standin import StandIn
from validator.demo.toy_model import compile_graph, toy_config, toy_onnx, write_model
from validator.runners import onnx
from validator.serve.schedule import Job

CACHED = toy_config(extra="response_cache { enable: true }")
ROOM_FOR_ONE = 5000


class Checks:
    def __init__(self, triton, monkeypatch, **settings):
        self.sidecar = SteppedSidecar(Settings(triton=triton.address, repository=triton.repository, **settings))
        self.histories, self.children, start = self.sidecar.verdicts.histories, [], onnx.start_python

        def spy(*arguments, **options):
            self.children.append(start(*arguments, **options))
            return self.children[-1]

        monkeypatch.setattr(onnx, "start_python", spy)

    def run(self, name):
        """The seed, and the number of children started."""
        sidecar = self.sidecar
        self.children.clear()
        sidecar.look()
        sidecar.take(Job(name, routine=True))
        result = self.histories[name, "1"].checked
        assert (result.verdict, result.reference.provider[-8:]) == ("healthy", "Provider"), result.reason
        assert all(child.poll() is not None for child in self.children)
        return result.seed, len(self.children)


def test_answers_are_kept_for_the_served_models_that_fit(repository, start_triton, monkeypatch):
    put_model(repository, "a", reference=True, config=CACHED)
    put_model(repository, "b", reference=True)
    checks = Checks(start_triton("explicit", LOAD_ALL, CACHE), monkeypatch, reference_cache_bytes=ROOM_FOR_ONE)
    (a, _), (b, _) = checks.run("a"), checks.run("b")
    assert checks.run("a") == (a, 0)

    checks.sidecar.server.unload("a")
    seed, children = checks.run("b")
    assert (seed != b, children) == (True, 1)
    assert checks.run("b") == (seed, 0)

    (repository / "b/1/model.onnx").write_bytes(toy_onnx())
    assert checks.run("b")[1] == 1


def test_integers_behind_a_response_cache_are_fresh_at_every_check(repository, start_triton, monkeypatch):
    graph = compile_graph("g (int64[n, 64] x) => (float[n, 64] y) { y = Cast<to=1>(x) }")
    write_model(repository, "m", StandIn(graph), CACHED.replace("FP32", "INT64", 1))
    checks = Checks(start_triton("none", CACHE), monkeypatch)
    assert checks.run("m")[0] != checks.run("m")[0]
    assert checks.histories["m", "1"].answers.size == 0


def test_only_a_long_check_logs_its_progress(repository, start_triton, monkeypatch, caplog):
    put_model(repository, "m", reference=True)
    checks = Checks(start_triton(), monkeypatch)
    caplog.set_level(logging.INFO)
    for seconds in (3600, 0):
        monkeypatch.setattr(server, "_PROGRESS_SECONDS", seconds)
        checks.run("m")
        assert ("m v1: batch 1, 1 rows sent" in caplog.text) == (seconds == 0)


def test_a_doubt_brings_other_inputs_unless_the_user_chose_them(repository, start_triton, monkeypatch):
    put_model(repository, "m", reference=True)
    triton = start_triton()
    for given in (None, 0):
        checks = Checks(triton, monkeypatch, seed=given)
        seed, _ = checks.run("m")
        assert given in (None, seed)
        assert checks.run("m") == (seed, 0)
        history, engine = checks.histories["m", "1"], checks.sidecar.loads.engine(("m", "1"))
        history.record(replace(history.checked, verdict=Verdict.SUSPECT), engine, rotated=False)
        assert history.answers.size == 0
        assert (history.choose_seed(engine, given, ROOM_FOR_ONE) == seed) == (given is not None)
