"""Start servers on loopback, and ask them."""

import contextlib
import json
import subprocess

import requests
import yaml

from tests.support.product import wait_until
from tests.support.tools import prometheus_program, run
from validator.triton.process import free_port

PATIENCE = 180


def call(method, address, path, **options):
    with requests.Session() as session:
        session.trust_env = False
        return session.request(method, f"http://{address}{path}", timeout=60, **options)


def answers(address, path):
    with contextlib.suppress(requests.ConnectionError):
        return call("GET", address, path).ok
    return False


@contextlib.contextmanager
def serving(address, path, *command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            wait_until(lambda: process.poll() is not None or answers(address, path), PATIENCE)
            assert process.poll() is None, f"{command} has exited"
            yield
        finally:
            process.kill()


@contextlib.contextmanager
def impatient_prometheus(folder, rules, target, labels=None, enter=(), **scraping):
    """Its alerts fire at once. Yields a function that gives their annotations by name.

    `enter` leads into the network namespace from which the target can be reached. `scraping` joins the job.
    """
    job = {"job_name": "triton-validator", "static_configs": [{"targets": [target], "labels": labels or {}}]}
    every = {"scrape_interval": "2s", "evaluation_interval": "1s"}
    group = {"name": "all", "rules": [{**rule, "for": "0s"} for rule in rules]}
    config = {"global": every, "rule_files": ["rules.yaml"], "scrape_configs": [job | scraping]}
    (folder / "rules.yaml").write_text(yaml.safe_dump({"groups": [group]}))
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    flags = ("--config.file=prometheus.yaml", "--storage.tsdb.path=data", f"--web.listen-address={address}")

    def fetch():
        assert prometheus.poll() is None, "Prometheus has exited"
        return run(*enter, "curl", "--fail", "--silent", "--noproxy", "*", f"http://{address}/api/v1/alerts").stdout

    def alerts():
        firing = json.loads(wait_until(fetch, PATIENCE))["data"]["alerts"]
        return {alert["labels"]["alertname"]: alert["annotations"] for alert in firing}

    with subprocess.Popen([*enter, prometheus_program("prometheus"), *flags], cwd=folder) as prometheus:
        try:
            yield alerts
        finally:
            prometheus.kill()


def alert_saying(alerts, name, words=""):
    return wait_until(lambda: (alert := alerts().get(name)) and words in alert["description"] and alert, PATIENCE)
