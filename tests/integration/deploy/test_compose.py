"""The Compose files as Compose itself reads them. No engine is involved."""

import json
import os
import re
from pathlib import Path

import pytest

from tests.support.paths import PROJECT
from tests.support.tools import DOCKER, compose, compose_environment, output_of, read_yaml, run

SECRETS = {"GRAFANA_PASSWORD": "chosen", "TRITON_ADMIN_KEY": "chosen"}


@pytest.fixture
def config(tmp_path):
    def read(*files, runner=output_of, **variables):
        arguments = [argument for file in files for argument in ("--file", file)]
        environment = compose_environment(f"unix://{tmp_path}/no-engine.sock", **variables)
        return runner(*compose(), *arguments, "--env-file", os.devnull, "config", "--format", "json", env=environment)

    return read


@pytest.fixture
def services(config):
    return json.loads(config(PROJECT / "compose.yaml", **SECRETS))["services"]


def mount(service, target):
    return next(volume for volume in service["volumes"] if volume["target"] == target)


@pytest.mark.parametrize("release", ["24.10", "26.07"])
def test_one_variable_picks_the_release_that_builds_and_serves(config, release):
    services = json.loads(config(PROJECT / "compose.yaml", **SECRETS, TRITON_RELEASE=release))["services"]
    assert services["triton"]["image"] == f"nvcr.io/nvidia/tritonserver:{release}-py3"
    assert services["engines"]["build"]["args"]["TRITON_IMAGE"] == services["triton"]["image"]
    assert services["triton"]["depends_on"]["engines"]["condition"] == "service_completed_successfully"


@pytest.mark.parametrize("empty", [False, True], ids=["unset", "empty"])
@pytest.mark.parametrize("name", SECRETS)
def test_there_is_no_default_password(config, name, empty):
    variables = {other: value for other, value in SECRETS.items() if other != name} | ({name: ""} if empty else {})
    refused = config(PROJECT / "compose.yaml", runner=run, **variables)
    assert refused.returncode != 0
    assert name in refused.stderr


def commands_in_the_manual(containing):
    blocks = re.findall(r"```sh\n(.*?)```", (PROJECT / "docs/deployment.md").read_text(), re.DOTALL)
    return next(block for block in blocks if containing in block)


def test_the_manuals_secrets_are_private_and_a_second_paste_keeps_them(tmp_path):
    """Grafana keeps its first password, so a new one would lock its owner out."""
    script = "umask 022; docker() { :; }\n" + commands_in_the_manual("GRAFANA_PASSWORD")
    output_of("sh", "-c", script, cwd=tmp_path)
    first = (tmp_path / ".env").read_text()
    run("sh", "-c", script, cwd=tmp_path)
    assert ((tmp_path / ".env").read_text(), (tmp_path / ".env").stat().st_mode & 0o777) == (first, 0o600)
    assert set(re.findall(r"^(\w+)=[0-9a-f]{32,}$", first, re.MULTILINE)) == set(SECRETS)


@pytest.mark.parametrize("code", [0, 3])
def test_the_manual_deletes_the_state_only_once_it_has_undone_the_caps(tmp_path, code):
    docker = f'docker() {{ echo "$@"; [ "$2" != run ] || return {code}; }}\n'
    pasted = run("sh", "-c", docker + commands_in_the_manual("--volumes"), cwd=tmp_path)
    assert ("--volumes" in pasted.stdout) == (code == 0)


def test_ports_bind_to_loopback(services):
    assert {port.get("host_ip") for service in services.values() for port in service.get("ports", [])} == {"127.0.0.1"}


def test_nothing_outside_the_checkout_is_mounted(services):
    volumes = [volume for service in services.values() for volume in service["volumes"]]
    for source in {volume["source"] for volume in volumes if volume["type"] == "bind"}:
        assert source.startswith(f"{PROJECT}/")
        assert Path(source).is_dir()


def test_engines_are_built_on_the_gpu_that_serves_them(config):
    services = json.loads(config(PROJECT / "compose.yaml", **SECRETS, GPU="3"))["services"]
    for name in ("engines", "triton", "validator"):
        devices = services[name]["deploy"]["resources"]["reservations"]["devices"]
        assert devices == [{"driver": "nvidia", "device_ids": ["3"], "capabilities": ["gpu"]}]


def test_the_example_loads_and_quarantines(services):
    validator, triton = services["validator"], services["triton"]
    assert validator["command"] == ["serve", "--load"]
    assert {"--model-control-mode=explicit", "--strict-readiness=false"} <= set(triton["command"])
    assert mount(validator, "/models")["source"] == mount(triton, "/models")["source"]
    assert not mount(validator, "/models").get("read_only")
    assert mount(validator, "/var/lib/triton-validator")["type"] == "volume"
    assert validator["user"] == services["engines"]["user"]


def test_traces_reach_the_validator_and_need_the_key(services):
    command = services["triton"]["command"]
    assert "--trace-config=triton,file=/traces/trace.json" in command
    assert mount(services["validator"], "/traces")["source"] == mount(services["triton"], "/traces")["source"]
    assert sum("restricted" in flag and ",trace:" in flag for flag in command) == 2


def test_triton_has_shared_memory_for_a_split(services):
    assert int(services["triton"]["shm_size"]) >= 2**30


def test_the_alerts_name_the_validators_container(services):
    (target,) = read_yaml(DOCKER / "prometheus/prometheus.yaml")["scrape_configs"][0]["static_configs"]
    overlay = read_yaml(DOCKER / "compose.overlay.yaml")["services"]
    assert target["labels"]["container"] == services["validator"]["container_name"]
    assert target["labels"]["container"] == overlay["validator"]["container_name"]


def test_the_overlay_joins_another_project_and_changes_nothing(config, tmp_path):
    theirs = tmp_path / "compose.yaml"
    theirs.write_text("services: {triton: {image: their-triton}}")
    services = json.loads(config(theirs, DOCKER / "compose.overlay.yaml", MODEL_REPOSITORY="./models"))["services"]
    validator = services["validator"]
    assert services["triton"]["image"] == "their-triton"
    assert validator["command"] == ["serve", "--dry-run"]
    assert mount(validator, "/models")["source"] == str(tmp_path / "models")
    assert mount(validator, "/models")["read_only"]
    assert [port["host_ip"] for port in validator["ports"]] == ["127.0.0.1"]
