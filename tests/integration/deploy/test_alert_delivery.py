"""From a real `serve --dry-run` through a real Prometheus and Alertmanager to a webhook. The fault is simulated."""

import contextlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import yaml

from tests.support.loopback import PATIENCE, alert_saying, call, impatient_prometheus, serving
from tests.support.product import wait_until
from tests.support.prometheus import run_in, sidecar
from tests.support.sidecar import Sidecar, put_model
from tests.support.tools import DOCKER, alert_rules, debian_package, prometheus_program, read_yaml, run
from validator.triton.process import free_port

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

POD_LABELS = {"model": "good", "version": "v2"}


@contextlib.contextmanager
def webhook():
    """Yields its URL and the alerts that it has been sent."""
    received = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            received.extend(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["alerts"])
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/", received
        finally:
            server.shutdown()


@contextlib.contextmanager
def alertmanager(folder, url):
    """Sends critical alerts to `url`, and drops the others."""
    package, address = debian_package("prometheus-alertmanager"), f"127.0.0.1:{free_port()}"
    # Debian's build reads its templates from /usr/share, so it gets a view of that folder of its own.
    mounted = ("unshare", "-rm", "sh", "-c", 'mount --bind "$0" /usr/share && exec "$@"', package / "usr/share")
    if not shutil.which("unshare") or run(*mounted, "true").returncode:
        pytest.skip("Alertmanager's templates need a mount namespace")
    route = {"receiver": "nobody", "group_wait": "0s", "group_interval": "1s"}
    config = {
        "route": route | {"routes": [{"matchers": ["severity=critical"], "receiver": "on-call"}]},
        "receivers": [{"name": "nobody"}, {"name": "on-call", "webhook_configs": [{"url": url}]}],
    }
    (folder / "alertmanager.yaml").write_text(yaml.safe_dump(config))
    flags = ("--config.file=alertmanager.yaml", "--storage.path=sent", "--cluster.listen-address=")
    program = package / "usr/bin/prometheus-alertmanager"
    with serving(address, "/-/ready", *mounted, program, *flags, f"--web.listen-address={address}", cwd=folder):
        yield address


@contextlib.contextmanager
def prometheus(folder, target, alerting):
    """With the shipped rules as they are, waiting times included."""
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(DOCKER / "prometheus/alerts.yaml")],
        "scrape_configs": [{"job_name": "triton-validator", "static_configs": [{"targets": [target]}]}],
        "alerting": {"alertmanagers": [{"static_configs": [{"targets": [alerting]}]}]},
    }
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    flags = ("--config.file=prometheus.yaml", "--storage.tsdb.path=data", f"--web.listen-address={address}")
    with serving(address, "/-/ready", prometheus_program("prometheus"), *flags, cwd=folder):
        yield


def test_the_critical_alert_is_delivered_and_its_command_resolves_it(tmp_path):
    with (
        sidecar(tmp_path / "dry", "--dry-run") as dry,
        webhook() as (url, received),
        alertmanager(tmp_path, url) as alerting,
        prometheus(tmp_path, dry.instance, alerting),
    ):
        (page,) = wait_until(lambda: received, PATIENCE)
        named = {"alertname": "TritonValidatorBatchDivergence", "model": "faulty", "instance": dry.instance}
        assert (page["status"], named.items() <= page["labels"].items()) == ("firing", True)
        assert "Served batch size 8, safe batch size 2." in page["annotations"]["description"]

        run_in(dry, page["annotations"]["command"])
        wait_until(lambda: received[-1]["status"] == "resolved", PATIENCE)
        assert {alert["fingerprint"] for alert in received} == {page["fingerprint"]}


@pytest.fixture(scope="module")
def dry(tmp_path_factory):
    with sidecar(tmp_path_factory.mktemp("dry"), "--dry-run") as started:
        wait_until(lambda: 'pending{model="faulty"} 1' in call("GET", started.instance, "/metrics").text, PATIENCE)
        yield started


def pod_monitor_relabelings():
    (endpoint,) = read_yaml(DOCKER / "kubernetes/base/pod-monitor.yaml")["spec"]["podMetricsEndpoints"]
    renamed = {"sourceLabels": "source_labels", "targetLabel": "target_label"}
    return [{renamed.get(key, key): value for key, value in step.items()} for step in endpoint["relabelings"]]


@pytest.mark.parametrize(
    ("labels", "scraping"),
    [
        (POD_LABELS, {}),
        (POD_LABELS, {"honor_labels": True}),
        (
            POD_LABELS | {"verdict": "x", "error": "x", "remedy": "patch"},
            {"relabel_configs": pod_monitor_relabelings()},
        ),
    ],
    ids=["copied", "copied and honoured", "the PodMonitor"],
)
def test_a_pods_labels_do_not_change_which_model_an_alert_names(dry, tmp_path, labels, scraping):
    with impatient_prometheus(tmp_path, alert_rules(), dry.instance, labels, **scraping) as alerts:
        page = alert_saying(alerts, "TritonValidatorBatchDivergence")
        pending = alert_saying(alerts, "TritonValidatorQuarantinePending")
    assert page["command"] == "triton-validator quarantine --max-batch-size 2 -- 'faulty'"
    assert page["description"].startswith("faulty version 1 on")
    assert pending["description"].startswith("The quarantine of faulty on")
    assert pending["description"].endswith("Served batch size 8, safe batch size 2.")


def test_the_model_with_no_reference_is_named(repository, start_triton, tmp_path):
    put_model(repository, "with", reference=True)
    put_model(repository, "without")
    with Sidecar(start_triton().address, tmp_path / "sidecar", "--dry-run", "--repository", repository) as serve:
        serve.wait_for(lambda: serve.metric("models") == 2)
        with impatient_prometheus(tmp_path, alert_rules(), serve.address) as alerts:
            assert alert_saying(alerts, "TritonValidatorNoReference")["command"].endswith("check --model='without'")
