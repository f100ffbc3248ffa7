"""Every manifest on a real API server, in a namespace that enforces the `restricted` Pod Security level.

Real: etcd, the API server, the Deployment and ReplicaSet controllers, kubectl, Kustomize and Helm. Simulated: a pod's
readiness, which no kubelet reports, the other projects' resource definitions, and the Deployment that KServe makes.
"""

import itertools
import json
import re

import pytest
import yaml

from tests.support.kubernetes import STRICT, control_plane, own_definitions
from tests.support.loopback import PATIENCE
from tests.support.paths import DATA, PROJECT
from tests.support.product import wait_until
from tests.support.tools import DOCKER, by_kind_and_name, conda_program, kustomized, run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

CHART = DATA / "chart"
PATCHES = DOCKER / "kubernetes/sidecar"
REVISION = "triton-validator/model-revision"
TWO = [{"name": "triton", "count": 2}]


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.define(own_definitions())
        yield cluster


@pytest.fixture
def cluster(running):
    running.enter_restricted_namespace()
    return running


@pytest.fixture
def build(cluster, tmp_path):
    return lambda *components, **own: kustomized(tmp_path, *components, **own | {"namespace": cluster.namespace})


@pytest.fixture
def helm(cluster, tmp_path):
    program = conda_program("kubernetes-helm", "helm")
    environment = cluster.environment | {"HOME": str(tmp_path)}
    return lambda *arguments: run(program, "--namespace", cluster.namespace, *arguments, env=environment)


def succeeded(finished):
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def admitted_sidecar(cluster):
    """Pod Security only warns about a Deployment. It is the pod that gets refused."""

    def with_sidecar():
        refusals = cluster.get("events", "--field-selector=reason=FailedCreate")
        assert [event["message"] for event in refusals] == []
        return cluster.get("pods", "--selector=triton-validator=sidecar")

    containers = {item["name"]: item for item in wait_until(with_sidecar, PATIENCE)[0]["spec"]["containers"]}
    assert len(containers) == 2
    return containers["validator"]


def report_ready(cluster, deployment, count):
    ready = json.dumps({"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}})
    for pod in cluster.get("pods"):
        cluster.kubectl("patch", "pod", pod["metadata"]["name"], "--subresource=status", "--patch", ready)
    wait_until(lambda: cluster.get("deployment", deployment)["status"].get("availableReplicas") == count, PATIENCE)


@pytest.mark.parametrize("rollout", [(), ("argo-rollouts",), ("flagger",)], ids=["plain", "argo", "flagger"])
@pytest.mark.parametrize("acting", [(), ("acting",)], ids=["watching", "acting"])
def test_the_base_and_its_components_apply(cluster, build, acting, rollout):
    cluster.apply(*build(*acting, *rollout, replicas=TWO, namePrefix="blue-").values())
    assert ("--dry-run" in admitted_sidecar(cluster)["args"]) == (not acting)


def test_the_kustomization_in_the_manual_applies(cluster, build):
    example = re.search(r"```yaml\n(.*?)```", (PROJECT / "docs/kubernetes.md").read_text(), re.DOTALL)[1]
    own = yaml.safe_load(example.replace("docker/kubernetes/", ""))
    cluster.apply(*build(*own.pop("components"), **own).values())
    assert admitted_sidecar(cluster)["image"] == "YOUR_REGISTRY/triton-validator:YOUR_TAG"


def test_a_pod_below_the_level_is_refused(cluster, build):
    deployment = build()["Deployment", "triton"]
    del deployment["spec"]["template"]["spec"]["containers"][0]["securityContext"]
    succeeded(cluster.attempt("apply", "--filename=-", objects=[deployment]))
    with pytest.raises(AssertionError, match="violates PodSecurity"):
        admitted_sidecar(cluster)


@pytest.mark.parametrize("kind", ["Deployment", "Rollout"])
def test_a_misspelt_field_is_refused(cluster, build, kind):
    misspelt = build("argo-rollouts", replicas=TWO)[kind, "triton"]
    misspelt["spec"]["progressDeadlineSecond"] = 1
    assert "progressDeadlineSecond" in cluster.attempt("apply", STRICT, "--filename=-", objects=[misspelt]).stderr
    assert cluster.get(kind) == []


def test_a_rollout_with_no_count_is_refused_and_the_fleet_stays(cluster, build):
    cluster.apply(*build().values())
    cluster.kubectl("scale", "deployment/triton", "--replicas=3")
    refused = cluster.attempt("apply", "--filename=-", objects=build("argo-rollouts").values())
    assert "spec.replicas" in refused.stderr
    assert cluster.get("rollouts") == []
    assert cluster.get("deployment/triton")["spec"]["replicas"] == 3


def test_a_new_revision_rolls_out_only_when_ready_and_an_undo_brings_back_the_old(cluster, build):
    def deploy(revision):
        own = {"replicas": [{"name": "triton", "count": 4}], "commonAnnotations": {REVISION: revision}}
        cluster.apply(*build("acting", **own).values())

    def wait_for_pods(*revisions):
        def served():
            return sorted(pod["metadata"]["annotations"][REVISION] for pod in cluster.get("pods"))

        wait_until(lambda: served() == list(revisions), PATIENCE)

    deploy("r1")
    wait_for_pods(*["r1"] * 4)
    report_ready(cluster, "triton", 4)
    old = {pod["metadata"]["name"] for pod in cluster.get("pods")}

    deploy("r2")
    wait_for_pods(*["r1"] * 4, "r2")
    assert len(cluster.get("replicasets")) == 2

    cluster.kubectl("rollout", "undo", "deployment/triton")
    wait_for_pods(*["r1"] * 4)
    assert {pod["metadata"]["name"] for pod in cluster.get("pods")} == old
    assert cluster.get("deployment/triton")["spec"]["template"]["metadata"]["annotations"][REVISION] == "r1"

    deploy("r3")
    wait_for_pods(*["r1"] * 4, "r3")
    report_ready(cluster, "triton", 4)
    wait_for_pods(*["r1"] * 3, "r3", "r3")


@pytest.mark.parametrize("folder", ["kserve", "kserve-pvc"])
def test_kserve(cluster, build, folder):
    objects = build(resources=[folder, f"{folder}/inference-service.example.yaml"], namePrefix="blue-")
    cluster.apply(*objects.values())
    service = objects["InferenceService", "blue-models"]
    predictor = service["spec"]["predictor"]
    runtime = objects["ServingRuntime", predictor["model"]["runtime"]]["spec"]
    pod = {
        "containers": runtime["containers"],
        "tolerations": runtime["tolerations"],
        "volumes": runtime["volumes"] + predictor.get("volumes", []),
        "securityContext": predictor["securityContext"],
    }
    metadata = {"labels": runtime["labels"], "annotations": service["metadata"]["annotations"]}
    spec = {
        "selector": {"matchLabels": runtime["labels"]},
        "strategy": predictor["deploymentStrategy"],
        "template": {"metadata": metadata, "spec": pod},
    }
    cluster.apply({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "predictor"}, "spec": spec})
    assert "/mnt/models" in [mount["mountPath"] for mount in admitted_sidecar(cluster)["volumeMounts"]]


@pytest.mark.parametrize(("patch", "claim"), [("volume.yaml", "models"), ("bucket.yaml", "")])
def test_a_patch_adds_the_sidecar_once_and_leaves_triton_alone(cluster, helm, patch, claim):
    def containers():
        return cluster.get("deployment/ours-server")["spec"]["template"]["spec"]["containers"]

    cluster.apply(*by_kind_and_name(succeeded(helm("template", "ours", CHART, f"--set=claim={claim}"))).values())
    (triton,) = containers()
    for _ in range(2):
        cluster.kubectl("patch", "deployment", "ours-server", "--patch-file", PATCHES / patch)
    assert triton in containers()
    assert admitted_sidecar(cluster)["args"] == ["serve", "--dry-run"]


@pytest.mark.parametrize(
    ("how", "strategy"),
    [
        *itertools.product(["volume.yaml", "bucket.yaml", "post-renderer"], ["RollingUpdate", "Recreate"]),
        ("values", "Recreate"),
    ],
)
def test_adding_a_gate_that_holds_new_pods_back_stops_no_old_pod(cluster, helm, how, strategy):
    release = ("ours", CHART, "--set=replicas=4")
    own = f"--set=strategy.type={strategy}"
    succeeded(helm("install", *release, own))
    wait_until(lambda: len(cluster.get("pods")) == 4, PATIENCE)
    report_ready(cluster, "ours-server", 4)
    old = {pod["metadata"]["name"] for pod in cluster.get("pods")}
    if how == "values":
        succeeded(helm("upgrade", *release, "--values", DOCKER / "helm/values.yaml"))
    elif how == "post-renderer":
        succeeded(helm("upgrade", *release, own, *post_rendering(helm, "ours-server", PATCHES / "volume.yaml")))
    else:
        cluster.kubectl("patch", "deployment", "ours-server", "--patch-file", PATCHES / how)
    admitted_sidecar(cluster)
    assert old <= {pod["metadata"]["name"] for pod in cluster.get("pods")}


def test_the_values_add_the_sidecar(cluster, helm):
    arguments = ("ours", CHART, "--values", DOCKER / "helm/values.yaml")
    rendered = by_kind_and_name(succeeded(helm("template", *arguments)))
    cluster.kubectl("apply", STRICT, "--dry-run=server", "--filename=-", objects=rendered.values())
    succeeded(helm("install", *arguments))
    assert admitted_sidecar(cluster)["args"] == ["serve", "--dry-run"]


def post_rendering(helm, *arguments):
    succeeded(helm("plugin", "install", DOCKER / "helm/post-renderer"))
    return ("--post-renderer=triton-validator", *(f"--post-renderer-args={argument}" for argument in arguments))


@pytest.mark.parametrize(("patch", "claim"), [("volume.yaml", "models"), ("bucket.yaml", "")])
def test_the_post_renderer_adds_the_sidecar_to_a_release(cluster, helm, patch, claim):
    release = ("ours", CHART, f"--set=claim={claim}")
    succeeded(helm("install", *release))
    flags = post_rendering(helm, "ours-server", PATCHES / patch)
    # `kubectl patch` drops a misspelt field with only a warning, so this is the patches' strict test.
    rendered = by_kind_and_name(succeeded(helm("template", *release, *flags)))
    cluster.kubectl("apply", STRICT, "--dry-run=server", "--filename=-", objects=rendered.values())
    succeeded(helm("upgrade", *release, *flags))
    assert admitted_sidecar(cluster)["args"] == ["serve", "--dry-run"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("ours", PATCHES / "volume.yaml"), "a Deployment named 'ours'?"),
        ((PATCHES / "volume.yaml", "ours-server"), "the name comes first"),
        (("ours-server",), "give --post-renderer-args twice"),
        (("ours-server", "missing.yaml"), "missing.yaml"),
    ],
)
def test_the_post_renderer_stops_a_release_that_would_lack_the_sidecar(cluster, helm, arguments, message):
    assert "post render" in helm("install", "ours", CHART, *post_rendering(helm, *arguments)).stderr
    assert cluster.get("deployments") == []
    # Helm 4 hides what the script says, so the manual has the user run it.
    script, chart = DOCKER / "helm/post-renderer/add-sidecar", succeeded(helm("template", "ours", CHART))
    assert message in run(script, *arguments, input=chart, env=cluster.environment).stderr
