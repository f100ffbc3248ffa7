"""A real Prometheus with the shipped rules scrapes two real `serve`s, each beside a real Triton.

Both serve a healthy model and one with a simulated batch fault. One `serve` acts, and the other has --dry-run.
Their settings are those of the Kubernetes base, with samples for the healthy model.
"""

import json
import re
from dataclasses import dataclass
from urllib.parse import urlsplit

import numpy as np
import pytest
import tritonclient.grpc
import yaml

from tests.support.loopback import PATIENCE, answers, call, serving
from tests.support.product import client_infer, wait_until
from tests.support.prometheus import Sidecar, run_in, sidecar
from tests.support.tools import DOCKER, alert_rules, prometheus_program, read_yaml
from validator.demo.toy_model import toy_config
from validator.triton.process import free_port

DASHBOARD = json.loads((DOCKER / "grafana/dashboards/triton-validator.json").read_text())
PANELS = {panel["title"]: panel for panel in DASHBOARD["panels"]}


@dataclass(frozen=True)
class Site:
    prometheus: str
    acting: Sidecar
    dry: Sidecar

    def api(self, path, **parameters):
        answer = call("GET", self.prometheus, f"/api/v1/{path}", params=parameters).json()
        assert answer["status"] == "success", answer
        return answer["data"]

    def query(self, expression):
        """With the dashboard's variables at `All`."""
        return self.api("query", query=re.sub(r"\$(instance|model)\b", ".*", expression))["result"]

    def alert(self, name, sidecar, state):
        wanted = {"alertname": name, "instance": sidecar.instance}.items()
        alerts = self.api("alerts")["alerts"]
        return next((alert for alert in alerts if wanted <= alert["labels"].items() and alert["state"] == state), None)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder, program = tmp_path_factory.mktemp("site"), prometheus_program("prometheus")
    with sidecar(folder / "acting") as acting, sidecar(folder / "dry", "--dry-run") as dry:
        job = read_yaml(DOCKER / "prometheus/prometheus.yaml")["scrape_configs"][0]
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(DOCKER / "prometheus/alerts.yaml")],
            "scrape_configs": [{**job, "static_configs": [{"targets": [acting.instance, dry.instance]}]}],
        }
        (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
        site = Site(f"127.0.0.1:{free_port()}", acting, dry)
        flags = ("--config.file=prometheus.yaml", "--storage.tsdb.path=data", f"--web.listen-address={site.prometheus}")
        with serving(site.prometheus, "/-/ready", program, *flags, cwd=folder):
            wait_until(lambda: len(site.query('triton_validator_verdict{verdict="healthy"} == 1')) == 2, PATIENCE)
            wait_until(lambda: site.alert("TritonValidatorFaultContained", acting, "firing"), PATIENCE)
            wait_until(lambda: site.query("triton_validator_quarantine_pending == 1"), PATIENCE)
            yield site


def test_the_faulty_model_alone_alerts(site):
    expected = {
        ("TritonValidatorFaultContained", site.acting.instance, "faulty"),
        ("TritonValidatorBatchDivergence", site.dry.instance, "faulty"),
        ("TritonValidatorQuarantinePending", site.dry.instance, "faulty"),
    }

    def active():
        labels = [alert["labels"] for alert in site.api("alerts")["alerts"]]
        return {(each["alertname"], each.get("instance"), each.get("model")) for each in labels}

    wait_until(lambda: active() == expected)
    assert site.query('count_over_time(ALERTS{model="good"}[1h])') == []
    assert {rule["health"] for group in site.api("rules")["groups"] for rule in group["rules"]} == {"ok"}


def test_an_alert_names_the_instance_the_sizes_and_the_next_command(site):
    text = site.alert("TritonValidatorFaultContained", site.acting, "firing")["annotations"]
    assert f"faulty version 1 on {site.acting.instance}" in text["description"]
    assert "Served batch size 2, safe batch size 2." in text["description"]
    assert re.search(r"Relative error: \d+%\. Ensembles affected: pipeline\.", text["description"])
    assert "faulty" in run_in(site.acting, text["command"])


def test_the_sidecar_serves_the_section_that_an_alert_links_to(site):
    link = urlsplit(site.alert("TritonValidatorFaultContained", site.acting, "firing")["annotations"]["runbook_url"])
    page = call("GET", site.acting.instance, link.path)
    assert page.headers["Content-Type"].startswith("text/html")
    assert f'<h2 id="{link.fragment}">TritonValidatorFaultContained' in page.text


def test_the_kubernetes_settings_cap_without_writing_the_repository(site):
    with tritonclient.grpc.InferenceServerClient(site.acting.triton.address) as client:
        assert client.get_model_config("faulty").config.max_batch_size == 2
    assert (site.acting.triton.repository / "faulty/config.pbtxt").read_text() == toy_config()


def test_the_rules_use_only_metrics_that_serve_exports(site):
    used = {name for rule in alert_rules() for name in re.findall(r"triton_validator_\w+", rule["expr"])}
    assert used <= {*site.api("label/__name__/values"), *site.api("metadata")}  # One may have no series yet.


@pytest.mark.parametrize("title", PANELS)
def test_every_dashboard_query_returns_data(site, title):
    # The probes' share is of traffic that Prometheus has seen, and the first check may have come before it.
    with tritonclient.grpc.InferenceServerClient(site.acting.triton.address) as client:
        client_infer(client, "good", np.ones((1, 64)))
    for target in PANELS[title]["targets"]:
        series = wait_until(lambda target=target: site.query(target["expr"]))
        assert all(np.isfinite(float(each["value"][1])) for each in series)


def test_the_dashboards_variables_have_values(site):
    found = {}
    for variable in DASHBOARD["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        found[variable["name"]] = {series["metric"][label] for series in site.query(selector)}
    assert found == {"instance": {site.acting.instance, site.dry.instance}, "model": {"good", "faulty"}}


@pytest.mark.parametrize(
    ("title", "expected"),
    [
        ("Verdict", {"good": "healthy", "faulty": "batch_divergent"}),
        ("Quarantines", {"good": "none", "faulty": "in effect"}),
    ],
)
def test_the_dashboard_shows_the_right_words(site, title, expected):
    words = PANELS[title]["fieldConfig"]["defaults"]["mappings"][0]["options"]
    series = site.query(PANELS[title]["targets"][0]["expr"].replace("$instance", site.acting.instance))
    assert {each["metric"]["model"]: words[each["value"][1]]["text"] for each in series} == expected


def test_the_dashboard_counts_only_the_fault_that_is_not_contained(site):
    (count,) = site.query(PANELS["Faults not contained"]["targets"][0]["expr"])
    assert count["value"][1] == "1"


def test_the_routes_in_the_manifests_give_the_answers_that_their_callers_need(site):
    argo = read_yaml(DOCKER / "kubernetes/argo-rollouts/analysis-template.yaml")["spec"]["metrics"][0]
    flagger = read_yaml(DOCKER / "kubernetes/flagger/canary.yaml")["spec"]["analysis"]["webhooks"][0]
    acting = read_yaml(DOCKER / "kubernetes/acting/deployment.yaml")["spec"]["template"]["spec"]["containers"][1]
    gate, hook = (re.sub(r"^http://[^/]+", "", url) for url in (argo["provider"]["web"]["url"], flagger["url"]))
    ready = acting["readinessProbe"]["httpGet"]["path"]

    refused = call("GET", site.dry.instance, gate)
    assert (refused.status_code, refused.json()["decided"], refused.json()["passed"]) == (200, True, False)
    assert call("GET", site.dry.instance, gate, params={"model": "good"}).json()["passed"] is True

    event = {"name": "triton", "namespace": "default", "phase": "Progressing", "checksum": "0"}
    assert call("POST", site.dry.instance, hook, json=event).status_code == 412
    assert call("POST", site.dry.instance, hook, json={**event, "metadata": {"model": "good"}}).status_code == 200

    wait_until(lambda: answers(site.acting.instance, ready))
    assert not answers(site.dry.instance, ready)


@pytest.mark.slow
def test_a_dry_run_pages_and_the_suggested_command_ends_the_page(site):
    page = wait_until(lambda: site.alert("TritonValidatorBatchDivergence", site.dry, "firing"), PATIENCE)
    assert page["labels"]["severity"] == "critical"
    assert "Served batch size 8, safe batch size 2." in page["annotations"]["description"]
    run_in(site.dry, page["annotations"]["command"])
    wait_until(lambda: not site.alert("TritonValidatorBatchDivergence", site.dry, "firing"), PATIENCE)
    with tritonclient.grpc.InferenceServerClient(site.dry.triton.address) as client:
        assert client.get_model_config("faulty").config.max_batch_size == 2
