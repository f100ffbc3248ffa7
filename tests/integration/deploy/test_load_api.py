"""Whatever turns on Triton's load API must lock it. A real Triton and `serve` run with each file's own arguments.

Simulated: the engine, and the kubelet's handling of variables. Only paths and addresses are replaced.
"""

import json
import os
import secrets
import subprocess
import sys

import numpy as np
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from tests.support.loopback import answers, call, serving
from tests.support.paths import PROJECT
from tests.support.product import client_infer, run_cli, wait_until
from tests.support.sidecar import put_model
from tests.support.tools import DOCKER, as_started, compose, compose_environment, kustomized, output_of
from validator.demo.local_triton import TritonDidNotStart
from validator.demo.standin import Fault
from validator.triton.process import free_port

KEY = secrets.token_hex(32)
SECRET = ("triton-admin", "key")


def containers(objects):
    (deployment,) = (item for (kind, _), item in objects.items() if kind == "Deployment")
    return deployment["spec"]["template"]["spec"]["containers"]


def in_kubernetes(scratch):
    """With the user's own settings, which know nothing of the key."""
    (scratch / "own.yaml").write_text("edit_files: false\n")
    settings = {"name": "triton-validator", "behavior": "replace", "files": ["settings.yaml=own.yaml"]}
    objects = kustomized(scratch, "acting", namePrefix="blue-", configMapGenerator=[settings])
    (triton, _), (sidecar, variables) = (as_started(item, {SECRET: KEY}) for item in containers(objects))
    (text,) = (item["data"]["settings.yaml"] for (kind, _), item in objects.items() if kind == "ConfigMap")
    (scratch / "mounted.yaml").write_text(text)
    return triton, sidecar, variables | {"TRITON_VALIDATOR_CONFIG": str(scratch / "mounted.yaml")}


def composed(scratch, file):
    given = {"GRAFANA_PASSWORD": "unused", "TRITON_ADMIN_KEY": KEY, "MODEL_REPOSITORY": "."}
    environment = compose_environment(f"unix://{scratch}/no-engine.sock", **given)
    flags = ("--file", file, "--env-file", os.devnull, "config", "--format", "json")
    return json.loads(output_of(*compose(), *flags, env=environment))["services"]


def under_compose(scratch):
    services = composed(scratch, PROJECT / "compose.yaml")
    return services["triton"]["command"], services["validator"]["command"], services["validator"]["environment"]


@pytest.fixture
def start(start_triton):
    def start(arguments, http_port):
        program, repository, *flags = arguments
        assert (program, repository) == ("tritonserver", "--model-repository=/models")
        return start_triton("none", *flags, "--allow-http=true", "--http-address=127.0.0.1", f"--http-port={http_port}")

    return start


@pytest.mark.parametrize("deployment", [in_kubernetes, under_compose])
def test_only_the_sidecar_can_load(deployment, repository, start, tmp_path):
    put_model(repository, "faulty", Fault())
    arguments, command, variables = deployment(tmp_path)
    triton = start(arguments, port := free_port())
    http, listen = f"127.0.0.1:{port}", f"127.0.0.1:{free_port()}"
    wait_until(lambda: answers(http, "/v2/health/live"))
    here = {"TRITON": triton.address, "REPOSITORY": repository, "LISTEN": listen, "STATE_DIR": tmp_path / "state"}
    environment = os.environ | variables | {f"TRITON_VALIDATOR_{name}": str(value) for name, value in here.items()}

    with tritonclient.grpc.InferenceServerClient(triton.address) as client:
        for verb in ("load", "unload"):
            for guess in ({}, {"admin": ""}, {"admin": "guess"}):
                path = f"/v2/repository/models/faulty/{verb}"
                assert call("POST", http, path, headers=guess).status_code == 403
                with pytest.raises(InferenceServerException, match="restricted"):
                    headers = {f"triton-grpc-protocol-{name}": value for name, value in guess.items()}
                    getattr(client, f"{verb}_model")("faulty", headers=headers)
        assert call("POST", http, "/v2/repository/index", headers={"admin": KEY}).ok

        sidecar = (sys.executable, "-m", "validator", *command)
        with serving(listen, "/readyz", *sidecar, env=environment, stdin=subprocess.DEVNULL):
            assert client.get_model_config("faulty").config.max_batch_size == 1
            assert client_infer(client, "faulty", np.ones((1, 64))).shape[0] == 1
            row = {"name": "x", "shape": [1, 64], "datatype": "FP32", "data": [1.0] * 64}
            assert call("POST", http, "/v2/models/faulty/infer", json={"inputs": [row]}).ok
            assert answers(http, "/v2/health/ready")
        # A command run by `exec` has only the container's variables.
        released = run_cli("release", "--force", "faulty", env=environment)
        assert released.returncode == 0, released.stderr
        assert client.get_model_config("faulty").config.max_batch_size == 8
    assert KEY not in triton.log()


@pytest.mark.parametrize("loss", ["an empty key", "a patch that replaces the variables"])
def test_triton_does_not_start_without_a_key(start, tmp_path, loss):
    triton, _ = containers(kustomized(tmp_path, "acting"))
    if loss != "an empty key":
        del triton["env"]
    with pytest.raises(TritonDidNotStart, match=r"restricted.* format is|unknown restricted"):
        start(as_started(triton, {SECRET: ""})[0], free_port())


@pytest.mark.parametrize("rollout", [(), ("argo-rollouts",), ("flagger",)], ids=["plain", "argo", "flagger"])
def test_both_containers_follow_a_generated_secret_and_none_is_shipped(tmp_path, rollout):
    generator = {"name": SECRET[0], "literals": [f"{SECRET[1]}={KEY}"]}
    objects = kustomized(tmp_path, "acting", *rollout, namePrefix="blue-", secretGenerator=[generator])
    (name,) = (name for kind, name in objects if kind == "Secret")
    assert [KEY in as_started(item, {(name, SECRET[1]): KEY})[1].values() for item in containers(objects)] == [True] * 2


def test_the_overlay_hands_the_key_on_as_the_example_does(tmp_path):
    overlay = composed(tmp_path, DOCKER / "compose.overlay.yaml")["validator"]["environment"]
    assert KEY in overlay.values()
    assert overlay == under_compose(tmp_path)[2]
