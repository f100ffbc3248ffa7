"""Each alert's commands, as a real Prometheus prints them, pasted into a shell on the host of each deployment.

Simulated, besides the images and the engines: there is no kubelet, so a pod is its containers on Docker, made from
what Kustomize builds, and `kubectl` is a script that hands `exec` and `logs` to Docker.
"""

import contextlib
import os
import re
import secrets
import shutil

import pytest
import yaml

from tests.support.compose import ADDRESSES, OWNER, checked_out
from tests.support.loopback import alert_saying, impatient_prometheus
from tests.support.quarantine import write_ensemble
from tests.support.tools import DOCKER, alert_rules, as_started, kustomized, read_yaml, run
from validator.demo.local_triton import cache_folder
from validator.demo.standin import Fault, StandIn
from validator.demo.toy_model import toy_onnx, write_model

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

IMAGE = "triton-validator:cpu"
FAULT_ALERTS = ("TritonValidatorBatchDivergence", "TritonValidatorWrongEngine", "TritonValidatorFaultContained")
KUBECTL = """#!/bin/sh
verb=$1 container=$3.$4.$6
[ "$2 $5" = "--namespace --container" ] || exit 64
shift 6
[ "$1" = -- ] && shift
exec docker "$verb" "$container" "$@"
"""
# For each command, its exit code and words that it prints only if it has the sidecar's settings.
ANSWERS = {
    r" logs ": (0, "watching Triton"),
    r" status$": (0, "faulty version 1 is batch_divergent"),
    r" status --patch$": (0, "+max_batch_size: 1"),
    r" check$": (1, "good"),
    r" check --model='good'$": (0, "healthy"),
    r" check --model='wrong'$": (1, "model.onnx"),
    r" incident -- 'good'$": (0, "no fault is known"),
    r" incident -- 'faulty'$": (0, "batch_divergent"),
    r" incident -- 'wrong'$": (0, "wrong"),
    r" quarantine --max-batch-size 1 -- 'faulty'$": (0, "done"),
    r" quarantine --action split -- 'faulty'$": (0, "done"),
}


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with checked_out(tmp_path_factory.mktemp("stack")) as started:
        started.compose("build", "validator")
        started.rig.client.images.get("triton-validator-validator").tag(IMAGE)
        yield started


@pytest.fixture
def models(stack):
    repository = stack.checkout / "model_repository"
    shutil.rmtree(repository)
    for name, faults in {"good": (), "faulty": (Fault(),), "wrong": (Fault(from_size=1),)}.items():
        write_model(repository, name, StandIn(toy_onnx(), faults))
    write_ensemble(repository, "pipeline", "faulty")
    for path in (repository, *repository.rglob("*")):
        os.chown(path, OWNER, OWNER)
    yield repository
    for container in stack.rig.client.containers.list(all=True):
        print(container.name, container.logs(tail=30).decode())
        container.remove(force=True)
    stack.rig.client.volumes.prune()
    stack.rig.client.networks.prune()


class OnCall:
    """Someone with a shell on the host, in no particular folder, and a Prometheus."""

    def __init__(self, stack, folder):
        self._stack, self._folder = stack, folder
        (folder / "kubectl").write_text(KUBECTL)
        (folder / "kubectl").chmod(0o755)
        (folder / "docker").symlink_to(cache_folder() / "docker-engine/usr/bin/docker")

    @contextlib.contextmanager
    def watching(self, address, labels, rules):
        """The faults' alerts fire as they would, but at once. The others are made to, about the healthy model."""
        forced = {"expr": 'triton_validator_safe_batch_size{model="good"}'}
        rules = [rule if rule["alert"] in FAULT_ALERTS else rule | forced for rule in rules]
        with impatient_prometheus(
            self._folder, rules, f"{address}:8003", labels, self._stack.rig.enter
        ) as self._alerts:
            yield

    def alert(self, name, saying=""):
        return alert_saying(self._alerts, name, saying)

    def paste(self, command):
        environment = {"PATH": f"{self._folder}:/usr/bin:/bin", "DOCKER_HOST": self._stack.rig.host}
        done = run("sh", "-c", command, cwd=self._folder, env=environment)
        return done.returncode, done.stdout + done.stderr

    def follow(self, *alerts):
        for command in dict.fromkeys(alert[key] for alert in alerts for key in ("incident", "command") if key in alert):
            ((code, words),) = (answer for pattern, answer in ANSWERS.items() if re.search(pattern, command))
            exit_code, output = self.paste(command)
            assert (exit_code, words in output) == (code, True), f"{command}\n{output}"

    def follow_the_others(self):
        others = [rule["alert"] for rule in alert_rules() if rule["alert"] not in FAULT_ALERTS]
        self.follow(self.alert("TritonValidatorWrongEngine", "Relative error"), *map(self.alert, others))

    def follow_a_watching_sidecar(self):
        """It does not know Triton's mode, so it advises the cap. That cannot be written, and names the patch."""
        page = self.alert("TritonValidatorBatchDivergence", "Ensembles affected: pipeline.")
        self.follow_the_others()
        self.follow({"incident": page["incident"]})
        exit_code, output = self.paste(page["command"])
        assert (exit_code, "`triton-validator status --patch`" in output) == (3, True), output
        self.follow({"command": page["command"].partition(" quarantine ")[0] + " status --patch"})

    def follow_an_acting_sidecar(self):
        """A forced release brings on the page that acting sidecars spare you."""
        contained = self.alert("TritonValidatorFaultContained", "Ensembles affected: pipeline.")
        self.follow_the_others()
        assert self.paste(contained["incident"].replace(" incident ", " release --force "))[0] == 0
        page = self.alert("TritonValidatorBatchDivergence", "Served batch size 8")
        assert " quarantine " in page["command"]
        self.follow(page)


@pytest.fixture
def on_call(stack, tmp_path):
    return OnCall(stack, tmp_path)


def compose_target():
    (target,) = read_yaml(DOCKER / "prometheus/prometheus.yaml")["scrape_configs"][0]["static_configs"]
    return ADDRESSES["validator"], target["labels"], alert_rules()


def test_the_example(stack, models, on_call, tmp_path):
    # The validator loads engines, and leaves ensembles to their owners.
    command = [*read_yaml(stack.checkout / "compose.yaml")["services"]["triton"]["command"], "--load-model=pipeline"]
    (tmp_path / "ours.yaml").write_text(yaml.safe_dump({"services": {"triton": {"command": command}}}))
    files = (f"--file={file}" for file in ("compose.yaml", "compose.override.yaml", tmp_path / "ours.yaml"))
    stack.compose(*files, "up", "--wait", "--no-deps", "--pull=never", "triton", "validator")
    with on_call.watching(*compose_target()):
        on_call.follow_an_acting_sidecar()
        on_call.follow(on_call.alert("TritonValidatorFaultContained", "served in parts"))
        on_call.follow(on_call.alert("TritonValidatorFaultContained", "split and answered"))
    assert stack.served_limit("faulty") == 8


def test_the_overlay_beside_a_triton_with_default_flags(stack, models, on_call, tmp_path):
    rigged = yaml.safe_load((stack.checkout / "compose.override.yaml").read_text().replace("!reset", ""))
    ours, triton = rigged["services"]["validator"], rigged["services"]["triton"]
    theirs = {
        "image": stack.rig.triton_image(),
        "command": ["tritonserver", "--model-repository=/models"],
        "volumes": [*triton["volumes"], f"{models}:/models:ro"],
        "networks": triton["networks"],
        "shm_size": "1gb",
    }
    (tmp_path / "theirs.yaml").write_text(yaml.safe_dump({"services": {"triton": theirs}}))
    del ours["deploy"]
    (tmp_path / "rig.yaml").write_text(yaml.safe_dump({**rigged, "services": {"validator": ours}}))
    (tmp_path / "variables").write_text(f"MODEL_REPOSITORY={models}\n")
    files = (tmp_path / "theirs.yaml", DOCKER / "compose.overlay.yaml", tmp_path / "rig.yaml")
    stack.compose(*(f"--file={file}" for file in files), f"--env-file={tmp_path / 'variables'}", "up", "--wait")
    with on_call.watching(*compose_target()):
        on_call.follow_a_watching_sidecar()


def start_pod(rig, objects, models, scratch):
    """Returns the address, the target's labels as the Prometheus Operator gives them, and the rules."""
    spec, sources, first = objects["Deployment", "triton"]["spec"]["template"]["spec"], {}, None
    for volume in spec["volumes"]:
        sources[volume["name"]] = folder = models if "persistentVolumeClaim" in volume else scratch / volume["name"]
        if folder != models:
            folder.mkdir()
            folder.chmod(0o777)
        for name, text in (
            objects["ConfigMap", volume["configMap"]["name"]]["data"].items() if "configMap" in volume else ()
        ):
            (folder / name).write_text(text)
    secret = {("triton-admin", "key"): secrets.token_hex(32)}
    for container in spec["containers"]:
        arguments, variables = as_started(container, secret)
        mounts = [
            f"{sources[mount['name']]}:{mount['mountPath']}:{'ro' if mount.get('readOnly') else 'rw'}"
            for mount in container["volumeMounts"]
        ]
        started = rig.client.containers.run(
            rig.client.images.get(container["image"]),
            arguments,
            name=f"ml.triton-0.{container['name']}",
            environment=variables,
            volumes=mounts + (rig.mounts if container["name"] == "triton" else []),
            read_only=container.get("securityContext", {}).get("readOnlyRootFilesystem", False),
            network_mode=f"container:{first.id}" if first else "bridge",
            detach=True,
        )
        first = first or started
    first.reload()
    labels = {"namespace": "ml", "pod": "triton-0", "container": "validator"}
    rules = objects["PrometheusRule", "triton-validator"]["spec"]["groups"][0]["rules"]
    return first.attrs["NetworkSettings"]["IPAddress"], labels, rules


@pytest.mark.parametrize("components", [(), ("acting",)], ids=["base", "acting"])
def test_kubernetes(stack, models, on_call, tmp_path, components):
    objects = kustomized(tmp_path / "manifests", *components)
    for rollout in ("argo-rollouts", "flagger"):
        rolled = kustomized(tmp_path / "manifests", *components, rollout)
        for same in (("Deployment", "triton"), ("PrometheusRule", "triton-validator")):
            assert rolled[same] == objects[same], "or this test would not speak for that component"
    with on_call.watching(*start_pod(stack.rig, objects, models, tmp_path)):
        if components:
            on_call.follow_an_acting_sidecar()
            on_call.follow(on_call.alert("TritonValidatorFaultContained"))
        else:
            on_call.follow_a_watching_sidecar()
