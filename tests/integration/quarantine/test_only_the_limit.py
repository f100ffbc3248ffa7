"""A quarantine changes the limit and nothing else that Triton serves, or says why it cannot."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
import tritonclient.grpc

from tests.support.product import client_infer, connect, wait_until
from tests.support.quarantine import FAULTY, HEALTHY, LOAD_ALL, command, on_disk, result, served, tree, write_ensemble
from validator.core.errors import Refused
from validator.core.results import Verdict
from validator.core.settings import Settings
from validator.demo.standin import Fault, StandIn
from validator.demo.toy_model import compile_graph, toy_config, toy_onnx, write_model
from validator.quarantine.effects.triton import TritonControl
from validator.repository.config import parse_config

OTHER = StandIn(toy_onnx(seed=1))
ROW = np.random.default_rng(0).standard_normal((1, 64))


def versions(server, name="m"):
    return [entry.version for entry in server.index() if entry.ready and entry.name == name]


def answer(triton, name="m"):
    with tritonclient.grpc.InferenceServerClient(triton.address) as client:
        return client_infer(client, name, ROW).tolist()


@pytest.fixture
def triton(repository, start_triton):
    write_model(repository, "m", FAULTY, reference=False)
    write_ensemble(repository, "outer", "m")
    return start_triton("explicit", LOAD_ALL)


def test_a_cap_leaves_only_its_parameter_in_the_served_config(triton, online):
    with connect(triton) as server:
        before = server.config("m")
        assert online(triton, "quarantine", "m")[0] == 0
        before.max_batch_size, before.dynamic_batching.preferred_batch_size[:] = 1, [1]
        before.parameters["triton_validator_edit"].string_value = "1"
        assert str(server.config("m")) == str(before)


@pytest.mark.parametrize("by", ["hand", "serve", "serve with no repository"])
def test_a_version_that_waits_on_disk_is_left_alone(repository, triton, watch, online, by):
    write_model(repository, "m", OTHER, version=2)
    sidecar, before = watch(triton, repository=[repository] * (by != "serve with no repository")), tree(repository)
    if by == "hand":
        assert online(triton, "quarantine", "m")[0] == 0
    else:
        sidecar.check()
    sidecar.look()
    assert (versions(sidecar.server), served(sidecar.server, "m", "outer")) == (["1"], [1, 1])
    assert (sidecar.table.statuses()["m"].in_effect, tree(repository)) == (True, before)
    if by == "serve":
        sidecar.server.load("m")
        assert (versions(sidecar.server), served(sidecar.server, "m")) == (["2"], [8])
        sidecar.look()
        assert (sidecar.check().verdict, served(sidecar.server, "m", "outer")) == (Verdict.HEALTHY, [8, 8])
    if by == "hand":
        assert online(triton, "release", "m", "--force")[0] == 0
        assert (versions(sidecar.server), served(sidecar.server, "m", "outer")) == (["1"], [8, 8])
        sidecar.server.load("m")
        assert versions(sidecar.server) == ["2"]


def test_without_load_calls_a_waiting_version_gets_no_cap_and_the_status_says_so(repository, start_triton, watch):
    write_model(repository, "m", FAULTY, reference=False)
    sidecar = watch(start_triton("none"))
    write_model(repository, "m", OTHER, version=2)
    sidecar.check()
    assert on_disk(repository, "m") == [8]
    assert "version 2 on disk is another engine" in sidecar.table.statuses()["m"].detail


def test_lowering_an_ensemble_neither_deploys_a_neighbour_nor_updates_it_in_place(repository, start_triton, online):
    for name in ("m", "commented", "staged"):
        write_model(repository, name, HEALTHY, reference=False)
    write_ensemble(repository, "outer", "m", "commented", "staged")
    triton = start_triton("explicit", LOAD_ALL)
    (repository / "commented/config.pbtxt").write_text(toy_config() + "# a note\n")
    write_model(repository, "staged", OTHER, toy_config(16), version=2)
    with connect(triton) as server:
        for limit, arguments in ((1, ("quarantine", "m")), (8, ("release", "m", "--force"))):
            assert online(triton, *arguments)[0] == 0
            assert (versions(server, "staged"), served(server, "m", "outer", "staged")) == (["1"], [limit, limit, 8])
        server.load("staged")
        assert (versions(server, "staged"), served(server, "staged")) == (["2"], [16])


def test_with_only_an_address_a_neighbour_of_any_backend_keeps_its_version(repository, start_triton):
    write_model(repository, "m", FAULTY, reference=False)
    write_model(repository, "pre", HEALTHY, toy_config(platform="onnxruntime_onnx"))
    write_ensemble(repository, "outer", "pre", "m")
    triton = start_triton("explicit", LOAD_ALL)
    write_model(repository, "pre", OTHER, toy_config(platform="onnxruntime_onnx"), version=2)
    assert command("quarantine", "m", "--triton", triton.address)[0] == 0
    with connect(triton) as server:
        assert (versions(server, "pre"), served(server, "m", "outer")) == (["1"], [1, 1])


@pytest.mark.parametrize("mounted", [True, False], ids=["with the repository", "with only an address"])
def test_a_config_that_came_through_the_api_is_kept(repository, triton, watch, mounted):
    sidecar = watch(triton, repository=[repository] * mounted)
    tuned = 'dynamic_batching { max_queue_delay_microseconds: 77 } parameters { key: "team" value {} }'
    sidecar.server.load("m", parse_config(f'name: "m"\n{toy_config(16, tuned)}'.encode()))
    before = sidecar.server.config("m")
    sidecar.check()
    sidecar.look()
    capped = sidecar.server.config("m")
    assert (capped.max_batch_size, capped.dynamic_batching.max_queue_delay_microseconds) == (1, 77)
    assert ("team" in capped.parameters, served(sidecar.server, "outer")) == (True, [1])
    flags = ("--triton", triton.address, *("--repository", repository) * mounted)
    assert command("release", "m", "--force", *flags)[0] == 0
    assert sidecar.server.config("m") == before


@pytest.mark.parametrize(
    "engine", [HEALTHY, pytest.param(OTHER, marks=pytest.mark.slow)], ids=["a sound build", "another network"]
)
@pytest.mark.slow
def test_an_engine_that_came_through_the_api_is_not_swapped_for_the_one_on_disk(
    repository, start_triton, watch, online, engine
):
    write_model(repository, "m", engine, reference=False)
    triton = start_triton("explicit", LOAD_ALL)
    sidecar, before = watch(triton), tree(repository)
    config = parse_config(f'name: "m"\n{toy_config()} parameters {{ key: "build" value {{}} }}'.encode())
    sidecar.server.load("m", config, {"1/model.plan": FAULTY.to_plan()})
    answered = answer(triton)
    code, output = online(triton, "quarantine", "m")
    assert (code, "another engine" in output) == (1, True)
    assert sidecar.check().verdict is Verdict.BATCH_DIVERGENT
    assert sidecar.table.statuses()["m"].pending
    assert "another engine" in sidecar.table.statuses()["m"].detail
    assert (answer(triton), served(sidecar.server, "m"), tree(repository)) == (answered, [8], before)

    sidecar.server.load("m")
    assert sidecar.check().verdict is Verdict.HEALTHY, "the engine on disk has not been blamed"
    assert sidecar.table.statuses() == {}


def test_a_plan_that_was_replaced_and_not_loaded_is_not_deployed(repository, start_triton, watch, online):
    write_model(repository, "m", FAULTY, reference=False)
    triton = start_triton("explicit", LOAD_ALL)
    sidecar, answered = watch(triton, defaults={"on_batch_divergent": "alert"}), answer(triton)
    sidecar.check()
    (repository / "m/1/model.plan").write_bytes(OTHER.to_plan())
    assert online(triton, "quarantine", "m")[0] == 1
    sidecar._settings = sidecar.settings.model_copy(update={"defaults": type(sidecar.settings.defaults)()})
    sidecar.check()
    assert "no load can change only the limit" in sidecar.table.statuses()["m"].detail
    assert (answer(triton), on_disk(repository, "m")) == (answered, [8])


def test_a_plan_that_only_the_served_config_names_is_the_one_capped(repository, start_triton, watch):
    (write_model(repository, "m", OTHER, reference=False) / "1/other.plan").write_bytes(FAULTY.to_plan())
    triton = start_triton("explicit", LOAD_ALL)
    sidecar = watch(triton)
    sidecar.server.load("m", parse_config(f'name: "m"\n{toy_config()} default_model_filename: "other.plan"'.encode()))
    answered = answer(triton)
    sidecar.check()
    assert (answer(triton), served(sidecar.server, "m"), on_disk(repository, "m")) == (answered, [1], [8])


def test_a_load_that_could_be_an_update_in_place_is_refused(triton):
    with connect(triton) as server:
        more_instances = server.config("m")
        more_instances.instance_group[0].count = 2
        for config in (None, more_instances):
            with pytest.raises(Refused, match="in place"):
                TritonControl(server, Settings()).load("m", config)


def test_a_polling_triton_is_recognised_and_a_mended_file_is_no_update_in_place(repository, start_triton, watch):
    write_model(repository, "m", FAULTY, reference=False)
    write_model(repository, "n", FAULTY, reference=False)
    sidecar = watch(start_triton("poll"))
    sidecar.observe("m", [result(repository)])
    assert "unless it polls" in sidecar.table.statuses()["m"].detail
    wait_until(lambda: [sidecar.look(), sidecar.table.statuses()["m"].in_effect][1])
    sidecar.look()
    sidecar.observe("n", [result(repository, "n")])
    assert "Waiting for Triton's next poll" in sidecar.table.statuses()["n"].detail

    path, capped = repository / "m/config.pbtxt", (repository / "m/config.pbtxt").read_text()
    path.write_text(toy_config())
    wait_until(lambda: [sidecar.look(), path.read_text() == capped and sidecar.table.statuses()["m"].in_effect][1])


@pytest.mark.slow
def test_a_fallback_keeps_what_triton_had_filled_in(repository, start_triton, online):
    config = 'platform: "tensorrt_plan"\ninstance_group [{ kind: KIND_CPU count: 1 }]\n'
    write_model(repository, "m", StandIn(toy_onnx(), faults=(Fault(),), profiles=((1, 8),)), config)
    write_ensemble(repository, "outer", "m")
    before, triton = tree(repository), start_triton("explicit", LOAD_ALL, auto_complete=True)
    with connect(triton) as server:
        filled = server.config("m")
        assert online(triton, "quarantine", "m", "--action", "fallback")[0] == 0
    with connect(triton.restart()) as server:
        fallen = server.config("m")
        assert (fallen.backend, served(server, "m", "outer")) == ("onnxruntime", [8, 8])
        assert (fallen.input, fallen.output, fallen.HasField("dynamic_batching")) == (filled.input, filled.output, True)
    assert command("release", "m", "--force", "--offline")[0] == 0
    assert tree(repository) == before
    code, output = command("quarantine", "m", "--action", "fallback", "--offline", "--repository", repository)
    assert (code, "for Triton to fill in" in output, tree(repository)) == (1, True, before)


@pytest.mark.parametrize("mode", ["none", pytest.param("explicit", marks=pytest.mark.slow)])
def test_a_fallback_that_tritons_own_runtime_refuses_is_never_written(repository, start_triton, online, mode):
    source = onnx.load_from_string(toy_onnx())
    source.opset_import[0].version = 22
    onnx.save(source, write_model(repository, "m", FAULTY) / "1/model.onnx")
    before, triton = tree(repository), start_triton(mode, *[LOAD_ALL] * (mode == "explicit"))
    code, output = online(triton, "quarantine", "m", "--action", "fallback")
    assert (code, tree(repository)) == (1, before)
    assert "opset" in output.lower()


def test_a_ragged_input_does_not_make_an_engine_look_static(repository, start_triton, online):
    graph = compile_graph("ragged (float[n] x) => (float[n] y) { y = Tanh(x) }")
    config = toy_config().replace("dims: [64] }]\nout", "dims: [-1] allow_ragged_batch: true }]\nout")
    config += 'batch_output { kind: BATCH_SCATTER_WITH_INPUT_SHAPE target_name: "y" source_input: "x" }\n'
    write_model(repository, "m", StandIn(graph, profiles=((16, 512),)), config.replace("[64]", "[-1]"), reference=False)
    code, output = online(start_triton("explicit", LOAD_ALL), "quarantine", "m")
    assert (code, on_disk(repository, "m")) == (0, [1]), output


@pytest.fixture
def untouchable(monkeypatch):
    """Simulates version folders that belong to another user."""
    real_access = os.access
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    monkeypatch.setattr(
        os, "access", lambda path, mode: real_access(path, mode) and (Path(path).name, mode) != ("1", os.W_OK)
    )


def test_no_file_is_written_where_that_would_be_an_update_in_place(repository, triton, watch, untouchable):
    sidecar = watch(triton)
    sidecar.observe("m", [result(repository)])
    (repository / "m/config.pbtxt").write_text(toy_config())
    sidecar.look()
    assert (on_disk(repository, "m"), served(sidecar.server, "m")) == ([8], [1])
    assert "in place" in sidecar.table.statuses()["m"].detail


def test_nor_where_its_undoing_would_be_one(repository, start_triton, online, untouchable):
    write_model(repository, "m", FAULTY, reference=False)
    code, output = online(start_triton("poll"), "quarantine", "m", "--control-mode", "poll")
    assert (code, "in place" in output, on_disk(repository, "m")) == (3, True, [8])
