"""What one model costs, or does, is not felt by the others."""

import shutil
import time
from collections import Counter

import numpy as np
import pytest

from benchmarks.fleet import CountedSidecar, scratch_fleet
from tests.support.product import connect, wait_until
from tests.support.quarantine import LOAD_ALL, SteppedSidecar, ensemble_config, on_disk, result, served, write_ensemble
from tests.support.sidecar import put_model, replace_plan, running, verdicts
from validator.core.errors import Refused
from validator.core.settings import Settings
from validator.demo.standin import Fault
from validator.demo.toy_model import toy_config
from validator.quarantine import repositories
from validator.repository.config import ConfigError, parse_config
from validator.serve import model_check
from validator.triton.wire import encode

BYSTANDERS = [f"bystander{number}" for number in range(40)]


@pytest.mark.slow
def test_a_model_that_never_answers_holds_up_no_cap(repository, start_triton, start_serve):
    put_model(repository, "silent", seconds=3600)
    triton = start_triton("explicit", LOAD_ALL)
    serve = start_serve(triton.address, "--repository", repository, timeout=3600)
    serve.wait_for(lambda: serve.json("/verdicts")["waiting"])
    with connect(triton) as server:
        for name in ("first", "second"):
            put_model(repository, name, Fault())
            server.load(name)
            serve.wait_for(lambda name=name: serve.metric("contained", model=name))
    assert serve.json("/verdicts")["waiting"] == [{"name": "silent", "version": "1"}]
    assert serve.request("/healthz")[0] == 200


def test_a_load_that_never_ran_is_told_from_its_successor_though_clients_come_first(repository, sidecar):
    replace_plan(repository, "m", Fault(), seed=1)
    sidecar.server.load("m")
    sidecar.server.infer(encode("m", "1", {"x": np.ones((2, 64), np.float32)}))
    wait_until(lambda: sidecar.server.statistics("m")[0].executions_by_size)
    assert sidecar.check().engine_sha256 == result(repository).engine_sha256
    assert served(sidecar.server, "m") == [1]


@pytest.mark.skipif(not shutil.which("cc"), reason="the tiny backend needs a C compiler")
def test_a_check_that_hangs_on_an_earlier_load_does_not_hold_up_the_next():
    with scratch_fleet() as fleet:
        fleet.write("silent", "m")
        fleet.start()
        with CountedSidecar(fleet, "--timeout=3600") as serve:
            serve.wait_for(lambda: serve.calls()["infer"])
            time.sleep(0.5)  # For that probe to reach the engine.
            fleet.deploy("divergent", "m")
            assert serve.wait_for(lambda: fleet.is_capped("m"))


def test_only_the_first_of_two_open_checks_may_use_the_gpu(repository, start_triton, monkeypatch):
    put_model(repository, "a_silent", seconds=3600)
    put_model(repository, "b_sound")
    write_ensemble(repository, "above", "a_silent")
    providers, check_model = {}, model_check.check_model

    def spy(server, settings, model, *given, **more):
        providers.setdefault(model.name, settings.reference_provider)
        return check_model(server, settings, model, *given, **more)

    monkeypatch.setattr(model_check, "check_model", spy)
    address = start_triton("explicit", LOAD_ALL).address
    with running(Settings(triton=address, model=["a_silent", "b_sound", "above"], timeout=3600)) as worker:
        wait_until(lambda: verdicts(worker).get("b_sound") == "healthy")
        time.sleep(0.5)
    assert providers == {"a_silent": "auto", "b_sound": "cpu"}, "and a pipeline waits for its member"


@pytest.fixture
def sidecar(repository, start_triton):
    """Beside m, and many ensembles that do not hold it."""
    put_model(repository, "m", Fault())
    put_model(repository, "other")
    for name in BYSTANDERS:
        write_ensemble(repository, name, "other")
    sidecar = SteppedSidecar(Settings(triton=start_triton("explicit", LOAD_ALL).address, repository=[repository]))
    with sidecar.server:
        sidecar.look()
        yield sidecar


def test_keeping_a_cap_in_effect_reads_no_other_models_config(repository, sidecar, monkeypatch):
    sidecar.observe("m", [result(repository)])
    sidecar.look()
    asked, read, config, read_content = Counter(), set(), sidecar.server.config, repositories.read_content
    monkeypatch.setattr(sidecar.server, "config", lambda name, *a, **k: asked.update([name]) or config(name, *a, **k))
    monkeypatch.setattr(repositories, "read_content", lambda path: read.add(path.parent.name) or read_content(path))

    sidecar.sync_changed(sidecar.server.index())
    assert (asked, read) == ({"m": 1}, set())

    (repository / "m/config.pbtxt").write_text(toy_config())
    sidecar.sync_changed(sidecar.server.index())
    assert (on_disk(repository, "m"), sidecar.table.statuses()["m"].reverts) == ([1], 1)
    assert (asked.keys(), read) == ({"m"}, {"m"})


def test_a_config_that_could_not_be_read_once_is_read_again(repository, monkeypatch):
    def failing(path):
        raise ConfigError("cannot be read: Input/output error")

    put_model(repository, "m")
    write_ensemble(repository, "outer", "m")
    with monkeypatch.context() as patch:
        patch.setattr(repositories, "read_content", failing)
        with pytest.raises(Refused, match="Input/output error"):
            repositories.Repositories([repository], None).around("m")
    assert repositories.Repositories([repository], None).around("m").keys() == {"m", "outer"}


def test_an_ensemble_that_took_the_model_in_unseen_is_lowered_with_it(repository, sidecar):
    """It never ran, so its reload shows neither in the index nor in the statistics, nor on disk."""
    ensemble = BYSTANDERS[-1]
    sidecar.server.load(ensemble, parse_config(f'name: "{ensemble}"\n{ensemble_config("m")}'.encode()))
    sidecar.observe("m", [result(repository)])
    assert served(sidecar.server, "m", ensemble) == [1, 1]
