"""The manifests as Kustomize builds them. No cluster is involved."""

import re

import pytest

from tests.support.tools import DOCKER, alert_rules, kustomized
from validator.core.settings import load_settings

REVISION = "triton-validator/model-revision"


@pytest.fixture
def build(tmp_path):
    return lambda *components, **own: kustomized(tmp_path, *components, **own)


def pod(objects):
    return objects["Deployment", "triton"]["spec"]["template"]


def container(objects, name):
    return next(item for item in pod(objects)["spec"]["containers"] if item["name"] == name)


def test_the_base_only_watches(build):
    validator = container(build(), "validator")
    assert validator["args"] == ["serve", "--dry-run"]
    assert "readinessProbe" not in validator, "a dry run contains nothing, so a fault would keep every new pod out"
    assert "nvidia.com/gpu" not in validator["resources"]["limits"]


def test_the_pod_monitor_finds_the_sidecar_and_the_rules_are_the_same(build):
    objects = build()
    monitor = objects["PodMonitor", "triton-validator"]["spec"]
    assert monitor["selector"]["matchLabels"].items() <= pod(objects)["metadata"]["labels"].items()
    assert monitor["podMetricsEndpoints"][0]["port"] == container(objects, "validator")["ports"][0]["name"]
    rules, source = objects["PrometheusRule", "triton-validator"]["spec"]["groups"][0]["rules"], alert_rules()
    # With no target to name, the last alert lists the pods where the source would ask Docker.
    (selector,) = re.findall(r"kubectl get pods .*--selector (\S+)=(\w+)", rules[-1]["annotations"].pop("command"))
    assert selector in pod(objects)["metadata"]["labels"].items()
    del source[-1]["annotations"]["command"]
    assert rules == source


def test_triton_has_shared_memory_for_python_models(build):
    objects = build("acting")
    mounts = {mount["mountPath"]: mount["name"] for mount in container(objects, "triton")["volumeMounts"]}
    assert {"name": mounts["/dev/shm"], "emptyDir": {"medium": "Memory"}} in pod(objects)["spec"]["volumes"]


def test_the_sidecars_settings_load_and_point_at_its_own_triton(build):
    objects = build()
    settings = load_settings(DOCKER / "kubernetes/base/settings.yaml", environ={})
    grpc = next(port for port in container(objects, "triton")["ports"] if port["name"] == "grpc")
    mounts = {mount["name"]: mount["mountPath"] for mount in container(objects, "validator")["volumeMounts"]}
    assert settings.triton == f"127.0.0.1:{grpc['containerPort']}"
    assert list(map(str, settings.repository)) == [mounts["models"]]
    assert container(objects, "validator")["env"][0]["value"] == f"{mounts['validator-settings']}/settings.yaml"


def test_acting_caps_and_holds_new_pods_back(build):
    objects = build("acting")
    validator = container(objects, "validator")
    assert validator["args"] == ["serve"]
    assert validator["readinessProbe"]["httpGet"]["path"] == "/readyz?require_reference=true"
    assert validator["livenessProbe"]["httpGet"]["path"] == "/healthz"
    assert "--model-control-mode=explicit" in container(objects, "triton")["args"]


def test_a_restarted_triton_is_not_ready_before_the_sidecars_probe_has_failed(build):
    objects = build("acting")
    triton, sidecar = (container(objects, name)["readinessProbe"] for name in ("triton", "validator"))
    assert (sidecar["periodSeconds"], sidecar["failureThreshold"]) == (1, 1)
    assert sidecar["timeoutSeconds"] >= 10, "one slow answer drains the pod"
    # A late 200 from before the restart, and then a probe that gets no answer.
    assert triton["initialDelaySeconds"] > 2 * sidecar["timeoutSeconds"] + sidecar["periodSeconds"]
    assert triton["httpGet"]["path"] == "/v2/health/ready"


@pytest.mark.parametrize("others", [(), ("acting",)])
def test_argo_asks_the_new_pods(build, others):
    objects = build(*others, "argo-rollouts")
    strategy = objects["Rollout", "triton"]["spec"]["strategy"]["blueGreen"]
    analysis = strategy["prePromotionAnalysis"]
    template = objects["AnalysisTemplate", analysis["templates"][0]["templateName"]]["spec"]
    (metric,) = template["metrics"]
    (port,) = objects["Service", strategy["previewService"]]["spec"]["ports"]
    assert [given["name"] for given in analysis["args"]] == [wanted["name"] for wanted in template["args"]]
    assert analysis["args"][0]["value"] == strategy["previewService"]
    assert metric["provider"]["web"]["url"].endswith(f":{port['port']}/gate?require_reference=true")
    assert metric["inconclusiveLimit"] < metric["count"], "or Argo before 1.8 would pass a run with no verdict"


@pytest.mark.parametrize("others", [(), ("acting",)])
def test_flagger_asks_the_new_pods_before_any_traffic(build, others):
    objects = build(*others, "flagger")
    canary = objects["Canary", "triton"]["spec"]
    (hook,) = canary["analysis"]["webhooks"]
    assert ("Service", "triton") not in objects, "it would select the new pods, and Flagger makes its own"
    assert canary["service"]["portDiscovery"]
    assert hook["type"] == "pre-rollout"
    assert hook["url"] == "http://triton-canary.ml:8003/gate/strict?require_reference=true"


def test_a_prefix_and_labels_keep_argos_references(build):
    labels = [{"pairs": {"app.kubernetes.io/name": "blue"}, "includeSelectors": True}]
    objects = build("acting", "argo-rollouts", namePrefix="blue-", nameSuffix="-eu", labels=labels)
    rollout = objects["Rollout", "blue-triton-eu"]["spec"]
    strategy = rollout["strategy"]["blueGreen"]
    analysis = strategy["prePromotionAnalysis"]
    assert rollout["selector"] == objects["Deployment", rollout["workloadRef"]["name"]]["spec"]["selector"]
    assert ("AnalysisTemplate", analysis["templates"][0]["templateName"]) in objects
    assert {("Service", strategy["activeService"]), ("Service", strategy["previewService"])} <= objects.keys()
    assert analysis["args"][0]["value"] == strategy["previewService"]


def test_a_prefix_and_labels_keep_flaggers_references_and_its_pods_selected(build):
    labels = [{"pairs": {"app.kubernetes.io/name": "blue"}, "includeSelectors": True}]
    objects = build("acting", "flagger", namePrefix="blue-", namespace="vision", labels=labels)
    canary = objects["Canary", "blue-triton"]["spec"]
    assert canary["analysis"]["webhooks"][0]["url"].startswith("http://blue-triton-canary.vision:8003/")
    template = objects["Deployment", canary["targetRef"]["name"]]["spec"]["template"]
    promoted = template["metadata"]["labels"] | {"app.kubernetes.io/name": "blue-primary"}
    assert objects["PodMonitor", "blue-triton-validator"]["spec"]["selector"]["matchLabels"].items() <= promoted.items()
    selector = objects["NetworkPolicy", "blue-triton"]["spec"]["podSelector"]
    assert list(selector) == ["matchExpressions"]
    assert selector["matchExpressions"][0]["key"] in promoted


@pytest.mark.parametrize(("transformers", "left"), [([], 4), (["argo-rollouts/idle-deployment"], 0)])
def test_the_rollout_gets_the_fleets_count(build, transformers, left):
    own = {"replicas": [{"name": "triton", "count": 4}], "transformers": transformers, "namePrefix": "blue-"}
    objects = build("argo-rollouts", **own)
    assert [objects[kind, "blue-triton"]["spec"]["replicas"] for kind in ("Rollout", "Deployment")] == [4, left]


def assert_both_mount_the_revision(containers):
    field = {"fieldRef": {"fieldPath": f"metadata.annotations['{REVISION}']"}}
    assert len(containers) == 2
    for item in containers:
        (mount,) = (mount for mount in item["volumeMounts"] if mount["mountPath"].endswith("/models"))
        assert (mount["subPathExpr"], mount["readOnly"]) == ("$(MODEL_REVISION)", True)
        assert {"name": "MODEL_REVISION", "valueFrom": field} in item["env"]


@pytest.mark.parametrize(("own", "folder"), [({}, "."), ({"commonAnnotations": {REVISION: "42"}}, "42")])
def test_the_pod_template_names_the_folder_that_both_containers_mount(build, own, folder):
    template = pod(build("acting", **own))
    assert template["metadata"]["annotations"][REVISION] == folder
    assert_both_mount_the_revision(template["spec"]["containers"])


def test_kserve_on_a_claim_mounts_one_folder_in_both_containers(build):
    runtime = build(resources=["kserve-pvc"])["ServingRuntime", "triton-validator-pvc"]["spec"]
    assert_both_mount_the_revision(runtime["containers"])


def test_the_kserve_sidecar_points_at_its_own_triton(build):
    triton, validator = build(resources=["kserve"])["ServingRuntime", "triton-validator"]["spec"]["containers"]
    settings = load_settings(None, environ={variable["name"]: variable["value"] for variable in validator["env"]})
    assert f"--grpc-port={settings.triton.removeprefix('127.0.0.1:')}" in triton["args"]
    assert f"--model-repository={settings.repository[0]}" in triton["args"]


def test_every_deadline_outlasts_tritons_start(build):
    objects = build("argo-rollouts") | build("flagger")
    start = container(objects, "triton")["startupProbe"]
    for kind in ("Deployment", "Rollout", "Canary"):
        assert (
            objects[kind, "triton"]["spec"]["progressDeadlineSeconds"]
            > start["periodSeconds"] * start["failureThreshold"]
        )


def test_pods_can_be_placed_on_gpu_nodes(build):
    spec = pod(build())["spec"]
    assert [toleration["key"] for toleration in spec["tolerations"]] == ["nvidia.com/gpu"]
    assert [sorted(item["resources"]["requests"]) for item in spec["containers"]] == [["cpu", "memory"]] * 2


def test_acting_opens_only_metrics_and_gates_to_everyone(build):
    objects = build("acting")
    limited, unlimited = objects["NetworkPolicy", "triton"]["spec"]["ingress"]
    assert limited["from"]
    assert [port["port"] for port in unlimited["ports"]] == ["metrics", "validator"]
    named = [port["name"] for item in pod(objects)["spec"]["containers"] for port in item["ports"]]
    assert sorted(port["port"] for port in limited["ports"] + unlimited["ports"]) == sorted(named)
