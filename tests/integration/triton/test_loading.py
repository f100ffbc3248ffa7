import shutil
import signal

import pytest

from tests.support.product import connect, wait_until
from tests.support.sidecar import put_model, signal_triton
from validator.core.errors import TritonUnreachable
from validator.core.results import Verdict
from validator.core.settings import Settings
from validator.demo.local_triton import LocalTriton
from validator.demo.toy_model import toy_config, toy_onnx
from validator.triton.loading import Loader
from validator.triton.served import discover
from validator.triton.server import TritonServer


@pytest.fixture
def triton(start_triton):
    return start_triton("explicit")


@pytest.fixture
def server(triton):
    with connect(triton) as connection:
        yield connection


def put_onnx(repository, name):
    (repository / name / "1").mkdir(parents=True)
    (repository / name / "1/model.onnx").write_bytes(toy_onnx())
    (repository / name / "config.pbtxt").write_text(toy_config(extra="", platform="onnxruntime_onnx"))


def loader_for(server, repository, **settings):
    return Loader(server, Settings(triton=server.address, repository=repository, **settings))


def ready(server):
    return {entry.name for entry in server.index() if entry.ready}


def test_loads_engines_and_their_shadows_and_nothing_else(server, repository):
    for name in ("net_trt", "excluded", "quarantined"):
        put_model(repository, name)
    for name in ("net_shadow", "excluded_shadow", "unrelated"):
        put_onnx(repository, name)
    loader = loader_for(server, repository, exclude=["excluded"])
    assert loader.load_new(server.index(), lambda name: name == "quarantined") == ()
    assert ready(server) == {"net_trt", "net_shadow"}


def test_a_config_that_names_no_backend_is_completed_as_triton_completes_it(server, repository):
    unnamed = toy_config().replace('platform: "tensorrt_plan"', "")
    put_model(repository, "plan", config=unnamed)
    put_model(repository, "onnx_beside_a_plan", config=unnamed + 'default_model_filename: "model.onnx"')
    put_model(repository, "untold", config=unnamed)
    (repository / "untold/0-notes").mkdir()
    settings = Settings(triton=server.address, repository=repository)

    assert [result.name for result in discover(server, settings).settled] == ["plan", "untold"]
    assert [result.name for result in Loader(server, settings).load_new(server.index())] == ["untold"]
    assert ready(server) == {"plan"}


def test_loads_one_at_a_time_with_the_shadow_that_the_settings_name(server, repository):
    put_model(repository, "a")
    put_model(repository, "b")
    put_onnx(repository, "truth")
    loader = loader_for(server, repository, models={"a": {"reference": {"model": "truth"}}})
    loader.load_new(server.index(), at_most=1)
    assert (ready(server), loader.has_more) == ({"a", "truth"}, True)
    loader.load_new(server.index(), at_most=1)
    assert (ready(server), loader.has_more) == ({"a", "b", "truth"}, False)


def test_without_a_repository_loads_only_what_is_named(server, repository, caplog):
    put_model(repository, "a")
    put_model(repository, "b")
    loader_for(server, ()).load_new(server.index())
    assert not ready(server)
    assert "give --repository or --model" in caplog.text
    loader_for(server, (), model=["b"]).load_new(server.index())
    assert ready(server) == {"b"}


def test_an_operators_unload_stands_even_after_a_restart(triton, server, repository):
    put_model(repository, "m")
    loader = loader_for(server, repository)
    loader.load_new(server.index())
    server.unload("m")
    wait_until(lambda: server.index()[0].reason == "unloaded")
    loader.load_new(server.index())
    assert not ready(server)
    triton.restart()
    with connect(triton) as fresh:
        wait_until(lambda: _answers(server))
        loader.load_new(fresh.index())
        assert not ready(fresh)


def test_a_failed_load_waits_for_its_files_to_change(triton, server, repository):
    put_model(repository, "bad_plan", profiles=((1, 2),))
    put_model(repository, "bad_config", config=toy_config() + "no_such_field: 1\n")
    put_model(repository, "good")
    loader = loader_for(server, repository)
    failed = {result.name: result for result in loader.load_new(server.index())}
    assert {name: result.verdict for name, result in failed.items()} == dict.fromkeys(
        ("bad_plan", "bad_config"), Verdict.INCONCLUSIVE
    )
    assert "only supports max-batch 2" in failed["bad_plan"].reason
    assert ready(server) == {"good"}

    loads = triton.log().count("RepositoryModelLoad")
    assert set(loader.load_new(server.index())) == set(failed.values())
    restarted_sidecar = loader_for(server, repository, model=["bad_plan"])
    assert [result.name for result in restarted_sidecar.load_new(server.index())] == ["bad_plan"]
    assert triton.log().count("RepositoryModelLoad") == loads > 0

    put_model(repository, "bad_plan")
    shutil.rmtree(repository / "bad_config")
    assert loader.load_new(server.index()) == ()
    assert ready(server) == {"good", "bad_plan"}


def test_a_load_that_twice_goes_unanswered_is_not_tried_again(triton, server, repository):
    put_model(repository, "m")
    index = server.index()
    settings = Settings(triton=triton.address, repository=repository, load_timeout=0.1)
    signal_triton(triton, signal.SIGSTOP)
    with TritonServer(settings) as impatient:
        loader = Loader(impatient, settings)
        for _ in range(2):
            with pytest.raises(TritonUnreachable):
                loader.load_new(index)
        assert "stopped answering" in loader.load_new(index)[0].reason


def test_outside_explicit_mode_it_says_so_once(repository, tmp_path, caplog):
    with LocalTriton(repository, tmp_path / "triton", "none") as triton, connect(triton) as server:
        put_model(repository, "a")
        put_model(repository, "b")
        loader = loader_for(server, repository)
        for _ in range(2):
            assert loader.load_new(server.index(), at_most=1) == ()
            assert not loader.has_more
    assert caplog.text.count("--model-control-mode=explicit") == 1


def _answers(server):
    try:
        return server.version()
    except TritonUnreachable:
        return None
