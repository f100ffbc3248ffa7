"""canary through a real Docker engine and the real Triton. The TensorRT engines are simulated."""

import json
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.support.canary import snapshot, write_slow_model
from tests.support.docker_engine import private_docker
from tests.support.product import run_cli, wait_until
from validator.canary.container import _Running
from validator.core.processes import exit_on_signals
from validator.demo.standin import Fault, StandIn
from validator.demo.toy_model import toy_config, toy_onnx, write_model


@pytest.fixture(scope="module")
def host_only():
    with private_docker() as rig:
        yield rig


@pytest.fixture(scope="module")
def bridged():
    with private_docker(bridge=True) as rig:
        yield rig


def start(rig, repository, *flags):
    volumes = [f"--volume={mount}" for mount in rig.mounts]
    arguments = ["canary", repository, "--image", rig.triton_image(), "--gpus=none", "--json=-", *volumes, *flags]
    return subprocess.Popen(
        [*rig.enter, sys.executable, "-m", "validator", *arguments],
        env={**os.environ, "DOCKER_HOST": rig.host},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(rig, process):
    stdout, stderr = process.communicate(timeout=240)
    assert rig.client.containers.list(all=True) == []
    assert "Traceback" not in stderr
    return process.returncode, json.loads(stdout) if stdout else None


def test_passes_a_healthy_repository_with_host_networking(host_only, repository):
    write_model(repository, "m", StandIn(toy_onnx(), noise=1e-3))
    code, report = finish(host_only, start(host_only, repository))
    assert (code, [model["verdict"] for model in report["models"]]) == (0, ["healthy"])
    assert report["versions"]["image"] == host_only.triton_image()


def test_fails_a_faulty_repository_on_a_bridge(bridged, repository):
    write_model(repository, "faulty", StandIn(toy_onnx(), (Fault(),)), toy_config(1))
    write_model(repository, "too_small", StandIn(toy_onnx(), profiles=((1, 4),)))
    write_model(
        repository, "refused", StandIn(toy_onnx()), toy_config(8, "dynamic_batching { preferred_batch_size: 9 }")
    )
    before = snapshot(repository)
    code, report = finish(bridged, start(bridged, repository, "--max-batch-size=8", "--no-lint"))
    faulty, refused, too_small = report["models"]
    assert (code, faulty["verdict"], faulty["safe_batch_size"]) == (1, "batch_divergent", 1)
    assert too_small["reason"].endswith("only supports max-batch 4")
    assert "preferred size must be <= max batch size" in refused["reason"], "only the container's log says so"
    assert snapshot(repository) == before


@pytest.mark.parametrize("call", ["address", "log", "why_ended"])
def test_a_stop_waits_for_the_end_of_a_docker_call(call):
    """The container is simulated, since a real call cannot be made to meet the signal."""
    ended = []

    def answer():
        signal.raise_signal(signal.SIGTERM)
        ended.append(call)
        return b""

    with pytest.raises(SystemExit) as exit_, exit_on_signals():
        getattr(_Running(SimpleNamespace(reload=answer, logs=answer), None), call)()
    assert (exit_.value.code, ended) == (128 + signal.SIGTERM, [call])


@pytest.mark.parametrize(("engine", "stop"), [("host_only", signal.SIGINT), ("bridged", signal.SIGTERM)])
def test_is_confined_and_removed_when_stopped(request, repository, engine, stop):
    rig = request.getfixturevalue(engine)
    write_slow_model(repository)
    process = start(rig, repository, "--env=PLUGIN=a b", "--server-arg=--log-warning=true")
    try:
        (container,) = wait_until(rig.client.containers.list)
    finally:
        process.send_signal(stop)
    assert finish(rig, process) == (128 + stop, None)
    attributes = container.attrs
    assert {mount["RW"] for mount in attributes["Mounts"]} == {False}
    assert "PLUGIN=a b" in attributes["Config"]["Env"] and "--log-warning=true" in attributes["Args"]
    if engine == "bridged":
        assert [binding["HostIp"] for bindings in container.ports.values() for binding in bindings] == ["127.0.0.1"]
    else:
        assert "--grpc-address=127.0.0.1" in attributes["Args"]


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--gpus=all", "NVIDIA Container Toolkit"), ("--server-arg=--no-such-flag", "unrecognized option")],
)
def test_a_container_that_does_not_start_is_explained_and_removed(host_only, repository, flag, message):
    write_model(repository, "m", StandIn(toy_onnx()))
    code, report = finish(host_only, start(host_only, repository, flag))
    assert code == 3 and message in report["error"]


@pytest.mark.slow
def test_an_image_whose_entry_point_is_triton_itself(host_only, repository):
    write_model(repository, "m", StandIn(toy_onnx()), reference=False)
    base = host_only.client.containers.create(host_only.triton_image(), "true", network_mode="none")
    base.commit("triton-validator-test/derived", "1", changes='ENTRYPOINT ["tritonserver", "--model-repository=/x"]')
    base.remove()
    code, _ = finish(host_only, start(host_only, repository, "--image=triton-validator-test/derived:1"))
    assert code == 0


def test_no_docker_is_explained(repository, tmp_path):
    write_model(repository, "m", StandIn(toy_onnx()))
    environment = {**os.environ, "DOCKER_HOST": f"unix://{tmp_path}/absent.sock"}
    finished = run_cli("canary", repository, "--image=any", env=environment)
    assert finished.returncode == 3 and "cannot reach Docker" in finished.stderr
