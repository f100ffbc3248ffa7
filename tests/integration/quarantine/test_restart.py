"""Mode none in a container, on a real Docker daemon."""

from types import SimpleNamespace

import pytest

from tests.support.docker_engine import private_docker
from tests.support.product import wait_until
from tests.support.quarantine import FAULTY, on_disk, result, served
from validator.core.errors import TritonUnreachable
from validator.demo.local_triton import free_port
from validator.demo.standin import StandIn
from validator.demo.toy_model import toy_config, toy_onnx, write_model
from validator.serve.sidecar import startup_problems


def is_up(server):
    try:
        return server.is_ready()
    except TritonUnreachable:
        return False


@pytest.mark.timeout(900)
@pytest.mark.slow
def test_a_restart_applies_the_cap_is_rate_limited_and_undoes_a_failed_start(repository, watch):
    for name in "ab":
        write_model(repository, name, FAULTY)
    fussy = toy_config().replace("count: 1", 'count: 1 profile: "1"')
    write_model(repository, "fussy", StandIn(toy_onnx(), profiles=((1, 8), (2, 8))), fussy)
    port = free_port()
    arguments = ["--model-repository=/models", "--grpc-address=127.0.0.1", f"--grpc-port={port}"]
    triton = SimpleNamespace(address=f"127.0.0.1:{port}")
    with private_docker() as rig:
        container = rig.client.containers.run(
            rig.triton_image(),
            ["tritonserver", *arguments, "--allow-http=false", "--allow-metrics=false"],
            volumes=[*rig.mounts, f"{repository}:/models:ro"],
            network_mode="host",
            detach=True,
        )
        try:
            settings = {"docker_host": rig.host, "restart_container": container.name, "control_mode": "none"}
            sidecar = watch(triton, **settings)
            wait_until(lambda: is_up(sidecar.server), 180)
            assert startup_problems(sidecar.settings) == []
            misnamed = watch(triton, **settings | {"restart_container": "x-y"})
            assert "No such container" in startup_problems(misnamed.settings)[0]

            for name in "ab":
                sidecar.observe(name, [result(repository, name)])
            assert (served(sidecar.server, "a", "b"), sidecar.table.statuses()["a"].in_effect) == ([1, 8], True)
            assert "will not be restarted again before" in sidecar.table.statuses()["b"].detail

            eager = watch(triton, **settings, restart_interval=0)
            eager.observe("fussy", [result(repository, "fussy")])
            assert "did not start" in eager.table.statuses()["fussy"].detail
            assert (on_disk(repository, "fussy"), served(eager.server, "b", "fussy")) == ([8], [1, 8])
        finally:
            container.remove(force=True)
