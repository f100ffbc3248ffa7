"""The gates' own URLs, asked of a real `serve` that has each manifest's settings. The engines are simulated."""

import re
from urllib.parse import urlsplit

import pytest

from tests.support.paths import PROJECT
from tests.support.sidecar import Sidecar, put_model
from tests.support.tools import DOCKER, read_yaml
from validator.core.settings import load_settings
from validator.demo.standin import Fault

KUBERNETES = DOCKER / "kubernetes"
WRONG_AT_EVERY_SIZE = Fault("scale", 0.25, from_size=1)
FLAGGER_BODY = b'{"name": "triton", "namespace": "ml", "phase": "Progressing", "checksum": "0"}'


def sidecar_in(file):
    manifest = read_yaml(DOCKER / file)
    spec = manifest.get("spec", {})
    containers = manifest.get("extraContainers") or spec.get("template", {}).get("spec", spec)["containers"]
    return next(container for container in containers if container["name"] == "validator")


BASE, ACTING = (sidecar_in(f"kubernetes/{folder}/deployment.yaml") for folder in ("base", "acting"))
# Each is whole, so that it can be copied.
COPIES = {
    "kubernetes/kserve/serving-runtime.yaml": ("127.0.0.1:9000", "/mnt/models"),
    "kubernetes/sidecar/volume.yaml": ("127.0.0.1:8001", "/models"),
    "kubernetes/sidecar/bucket.yaml": ("127.0.0.1:8001", "s3://YOUR_BUCKET/model_repository"),
    "helm/values.yaml": ("127.0.0.1:8001", "/models"),
}


def variables(container):
    return {variable["name"]: variable["value"] for variable in container["env"]}


def gate_paths():
    (metric,) = read_yaml(KUBERNETES / "argo-rollouts/analysis-template.yaml")["spec"]["metrics"]
    (hook,) = read_yaml(KUBERNETES / "flagger/canary.yaml")["spec"]["analysis"]["webhooks"]
    urls = (ACTING["readinessProbe"]["httpGet"]["path"], metric["provider"]["web"]["url"], hook["url"])
    return [urlsplit(url)._replace(scheme="", netloc="").geturl() for url in urls]


def test_every_gate_requires_a_reference():
    assert gate_paths() == [f"{route}?require_reference=true" for route in ("/readyz", "/gate", "/gate/strict")]


@pytest.mark.parametrize("file", COPIES)
def test_every_copy_of_the_sidecar_is_the_bases_with_the_gate(file):
    copy = sidecar_in(file)
    for key in ("image", "args", "ports", "livenessProbe", "resources", "securityContext"):
        assert copy[key] == BASE[key]
    probe = copy["readinessProbe"]
    assert probe["httpGet"] == ACTING["readinessProbe"]["httpGet"]
    assert probe["periodSeconds"] * probe["failureThreshold"] >= 60, "a dry run has no cap to lose"
    settings = load_settings(None, environ=variables(copy))
    assert (settings.triton, variables(copy)["TRITON_VALIDATOR_REPOSITORY"]) == COPIES[file]
    assert (settings.reference_provider, settings.edit_files) == ("cpu", False)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("The base", "kubernetes/base/deployment.yaml"),
        ("The patches", "kubernetes/sidecar/volume.yaml"),
        ("The patches", "kubernetes/sidecar/bucket.yaml"),
        ("The Helm values", "helm/values.yaml"),
        ("KServe", "kubernetes/kserve/inference-service.example.yaml"),
    ],
)
def test_the_manual_gives_each_rollout_its_own_deadline(name, file):
    """Kubernetes and KServe both default to 600 s."""
    seconds = read_yaml(DOCKER / file).get("spec", {}).get("progressDeadlineSeconds", 600)
    page = (PROJECT / "docs/kubernetes.md").read_text()
    assert re.findall(rf"^\| {name}\b[^|]*\| (\d+) minutes", page, re.MULTILINE) == [str(seconds // 60)]


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "container"), [("none", BASE), ("explicit", ACTING)], ids=["watching", "acting"])
@pytest.mark.parametrize(
    ("faults", "reference", "verdict", "passes"),
    [
        ([WRONG_AT_EVERY_SIZE], False, "healthy", False),
        ([WRONG_AT_EVERY_SIZE], True, "wrong", False),
        ([], True, "healthy", True),
    ],
    ids=["wrong-with-no-reference", "wrong", "right"],
)
def test_only_an_engine_that_agrees_with_a_reference_passes(
    repository, start_triton, tmp_path, mode, container, faults, reference, verdict, passes
):
    put_model(repository, "neighbour", reference=True)
    put_model(repository, "new", *faults, reference=reference)
    triton = start_triton(mode, *["--load-model=*"] * (mode == "explicit"))
    settings = read_yaml(KUBERNETES / "base/settings.yaml") | {"triton": triton.address, "repository": str(repository)}
    readiness, argo, flagger = gate_paths()
    with Sidecar(triton.address, tmp_path / "sidecar", *container["args"][1:], **settings) as sidecar:
        sidecar.wait_for_verdict("neighbour", "healthy")
        sidecar.wait_for_verdict("new", verdict)
        if verdict == "healthy":
            # The routes' defaults pass it, so only the parameter can be what stops it.
            sidecar.wait_for(lambda: sidecar.request("/readyz")[0] == 200 and sidecar.json("/gate")["passed"])
        answer = sidecar.json(argo)
        assert (answer["passed"], answer["decided"]) == (passes, True), answer["reason"]
        assert reference or ("new" in answer["reason"] and "reference" in answer["reason"])
        assert sidecar.request(readiness)[0] == (200 if passes else 503)
        assert sidecar.request(flagger, "POST", FLAGGER_BODY)[0] == (200 if passes else 412)
