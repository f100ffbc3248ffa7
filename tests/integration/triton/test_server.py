"""The connection's calls and typed errors, against a real Triton."""

import shutil
from unittest import mock

import numpy as np
import pytest

from tests.support.product import connect, wait_until
from validator.core.errors import NoListener, NotExplicit, NotServed, TritonTimeout
from validator.core.settings import Settings
from validator.triton.process import free_port
from validator.triton.server import TritonServer
from validator.triton.wire import encode


def request(name, rows=1):
    return encode(name, "1", {"x": np.ones((rows, 64), np.float32)})


def by_name(items):
    return {each.name: each for each in items}


def test_a_look_is_two_calls_and_finds_a_hidden_model(fleet):
    shutil.rmtree(fleet.triton.repository / (name := fleet.deploy("sound")))
    with mock.patch.object(fleet.server, "_call", wraps=fleet.server._call) as call:
        entries, statistics = fleet.server.look()
    assert [each.args[0] for each in call.call_args_list] == ["RepositoryIndex", "ModelStatistics"]
    assert by_name(entries)[name].hidden
    assert name in by_name(statistics)


def test_only_a_model_that_has_run_gets_new_statistics(fleet):
    idle, busy = fleet.deploy("sound"), fleet.deploy("sound")
    before = by_name(fleet.server.statistics())
    fleet.server.infer(request(busy))
    wait_until(lambda: fleet.server.statistics(busy)[0].rows)
    after = by_name(fleet.server.statistics())
    assert after[idle] is before[idle]
    assert (before[busy].rows, after[busy].rows) == (0, 1)


def test_every_call_about_an_absent_model_says_that_it_is_not_served(fleet):
    server, unloaded = fleet.server, fleet.deploy("sound")
    server.unload(unloaded)
    wait_until(lambda: by_name(server.index())[unloaded].unloaded)
    for name in (unloaded, "absent"):
        for call in (server.config, server.statistics, lambda name: server.infer(request(name))):
            with pytest.raises(NotServed):
                call(name)
        with pytest.raises(NotServed):
            list(server.infer_in_order([request(name)]))
    for call in (server.config, server.statistics):
        with pytest.raises(NotServed):
            call(fleet.deploy("sound"), "2")


def test_a_silent_model_is_a_timeout_and_a_closed_port_is_not(fleet):
    with pytest.raises(TritonTimeout):
        fleet.server.infer(request(fleet.deploy("silent")), timeout=0.05)
    with TritonServer(Settings(triton=f"127.0.0.1:{free_port()}")) as server, pytest.raises(NoListener):
        server.version()


def test_a_triton_in_another_mode_refuses_loads(start_triton):
    with connect(start_triton("none")) as server, pytest.raises(NotExplicit):
        server.load("m")
