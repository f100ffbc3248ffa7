"""The real programs that read the deployment files, fetched once into the cache and never installed."""

import fcntl
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import yaml

from tests.support.paths import PROJECT
from validator.demo.local_triton import cache_folder

DOCKER = PROJECT / "docker"


def read_yaml(path):
    return yaml.safe_load(path.read_text())


def alert_rules():
    return [rule for group in read_yaml(DOCKER / "prometheus/alerts.yaml")["groups"] for rule in group["rules"]]


def run(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)


def output_of(*command, **options):
    finished = run(*command, **options)
    assert finished.returncode == 0, finished.stdout[-3000:] + finished.stderr[-3000:]
    return finished.stdout


def prometheus_program(name):
    """`prometheus` or `promtool`."""
    return shutil.which(name) or debian_package("prometheus") / "usr/bin" / name


def debian_package(name):
    return _cached(name, _from_debian)


def conda_program(package, program):
    """The path of a program in a conda-forge package. Skips the test if the package cannot be had."""
    return _cached(package, _from_conda_forge) / "bin" / program


def kustomize():
    return shutil.which("kustomize") or conda_program("kustomize", "kustomize")


def kustomized(scratch, *components, **own):
    """The objects by kind and name, as a user's own kustomization would give them."""
    shutil.copytree(DOCKER / "kubernetes", scratch, dirs_exist_ok=True)
    own = {"namespace": "ml", "resources": ["base"], "components": list(components), **own}
    (scratch / "kustomization.yaml").write_text(yaml.safe_dump(own))
    return by_kind_and_name(output_of(kustomize(), "build", scratch))


def by_kind_and_name(documents):
    return {(item["kind"], item["metadata"]["name"]): item for item in yaml.safe_load_all(documents) if item}


def as_started(container, secrets):
    """A container's arguments and variables, as the kubelet resolves them. `secrets` is by name and key."""
    variables = {}

    def expanded(text):
        return re.sub(r"\$\((\w+)\)", lambda reference: variables.get(reference[1], reference[0]), text)

    for variable in container.get("env", []):
        if "value" in variable:
            variables[variable["name"]] = expanded(variable["value"])
        elif secret := variable["valueFrom"].get("secretKeyRef"):
            assert not secret.get("optional"), "the container would start without it"
            variables[variable["name"]] = secrets[secret["name"], secret["key"]]
    return list(map(expanded, container["args"])), variables


def compose():
    """The words that start a Compose command."""
    if shutil.which("docker") and run("docker", "compose", "version").returncode == 0:
        return ["docker", "compose"]
    return [conda_program("docker-compose", "docker-compose")]


def compose_environment(docker_host, **variables):
    """None of the developer's variables, and no engine but the one named."""
    return {"PATH": os.environ["PATH"], "HOME": str(Path.home()), "DOCKER_HOST": docker_host, **variables}


def _cached(package, fetch):
    unpacked = cache_folder() / package
    unpacked.parent.mkdir(parents=True, exist_ok=True)
    with (unpacked.parent / f"{package}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not unpacked.exists():
            with tempfile.TemporaryDirectory(dir=unpacked.parent) as scratch:
                fetch(package, Path(scratch), Path(scratch, "root"))
                Path(scratch, "root").rename(unpacked)
    return unpacked


def _from_debian(package, scratch, root):
    if not shutil.which("apt-get"):
        pytest.skip(f"needs {package} on PATH, or apt-get to fetch it")
    if run("apt-get", "download", package, cwd=scratch).returncode:
        # A fresh machine has no package lists. These stay in the scratch folder.
        (scratch / "lists/partial").mkdir(parents=True)
        apt = ("apt-get", "-o", f"Dir::State::Lists={scratch / 'lists'}", "-o", f"Dir::Cache={scratch}")
        run(*apt, "update")
        if (download := run(*apt, "download", package, cwd=scratch)).returncode:
            pytest.skip(f"cannot download {package}: {download.stderr.strip()[-300:]}")
    output_of("dpkg", "-x", next(scratch.glob("*.deb")), root)


def _from_conda_forge(package, scratch, root):
    if not shutil.which("micromamba"):
        pytest.skip(f"needs {package}, or micromamba to fetch it")
    create = run("micromamba", "create", "--yes", "--quiet", "--prefix", root, "--channel", "conda-forge", package)
    if create.returncode:
        pytest.skip(f"cannot download {package}: {create.stderr.strip()[-300:]}")
