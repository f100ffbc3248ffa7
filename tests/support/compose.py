"""A copy of the checkout on a private Docker engine that has stand-ins for the public images."""

import contextlib
import json
import os
import secrets
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

from tests.support.docker_engine import DockerRig, private_docker
from tests.support.paths import PROJECT
from tests.support.stand_in_images import import_prometheus, import_python
from tests.support.tools import compose, compose_environment, output_of
from validator.demo.standin import Fault, StandIn
from validator.demo.toy_model import toy_onnx, write_model

OWNER = 4321
"""No image has this user."""
PYTHON_IMAGE = "python:3.12-slim-bookworm"
ADDRESSES = {"triton": "172.30.0.2", "validator": "172.30.0.3", "prometheus": "172.30.0.4"}


@dataclass(frozen=True)
class Stack:
    rig: DockerRig
    checkout: Path

    def compose(self, *arguments, runner=output_of):
        return runner(*compose(), *arguments, cwd=self.checkout, env=compose_environment(self.rig.host))

    def get(self, port, path, *flags):
        """Through a published port."""
        return output_of(*self.rig.enter, "wget", "-q", "-Y", "off", "-O-", *flags, f"http://127.0.0.1:{port}{path}")

    def firing(self):
        alerts = json.loads(self.get(9090, "/api/v1/alerts"))["data"]["alerts"]
        return [
            (each["labels"]["alertname"], each["labels"].get("model")) for each in alerts if each["state"] == "firing"
        ]

    def served_limit(self, model):
        try:
            return json.loads(self.get(8000, f"/v2/models/{model}/config"))["max_batch_size"]
        except AssertionError:
            return None


def override(rig):
    """All that differs from the shipped file. The test engine has no GPU, no init program and no name server."""
    services = {
        name: {
            "deploy": "!reset",
            "init": False,
            "extra_hosts": ADDRESSES,
            "networks": {"default": {"ipv4_address": address}},
        }
        for name, address in ADDRESSES.items()
    }
    services["triton"] |= {"volumes": rig.mounts, "ulimits": "!reset"}
    services["engines"] = {"deploy": "!reset", "build": {"args": {"TRITON_IMAGE": PYTHON_IMAGE}}}
    networks = {"default": {"ipam": {"config": [{"subnet": "172.30.0.0/24"}]}}}
    return yaml.safe_dump({"services": services, "networks": networks}).replace("'!reset'", "!reset null")


def write_checkout(checkout, rig):
    for name in ("docker", "requirements", "validator"):
        shutil.copytree(PROJECT / name, checkout / name)
    for name in ("compose.yaml", ".dockerignore", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(PROJECT / name, checkout)
    (checkout / "compose.override.yaml").write_text(override(rig))
    (checkout / ".env").write_text(
        f"REPOSITORY_OWNER={OWNER}:{OWNER}\nGRAFANA_PASSWORD=unused\nVALIDATOR_TARGET=cpu\n"
        f"TRITON_ADMIN_KEY={secrets.token_hex(32)}\n"
    )
    repository = checkout / "model_repository"
    write_model(repository, "good", StandIn(toy_onnx()))
    write_model(repository, "faulty", StandIn(toy_onnx(), (Fault(),)))
    for path in (repository, *repository.rglob("*")):
        os.chown(path, OWNER, OWNER)


@contextlib.contextmanager
def checked_out(scratch):
    if not shutil.which("curl"):
        pytest.skip("the stand-in for the Triton image needs curl")
    shipped = yaml.safe_load((PROJECT / "compose.yaml").read_text())
    with private_docker(bridge=True) as rig:
        import_prometheus(rig.client, shipped["services"]["prometheus"]["image"], scratch)
        import_python(rig.client, PYTHON_IMAGE, scratch)
        rig.client.images.get(rig.triton_image()).tag("nvcr.io/nvidia/tritonserver", "26.07-py3")
        write_checkout(scratch / "checkout", rig)
        yield Stack(rig, scratch / "checkout")
