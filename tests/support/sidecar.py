"""Helpers for tests of the real `serve`."""

import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.product import wait_until
from validator.demo.local_sidecar import LocalSidecar
from validator.demo.standin import StandIn
from validator.demo.toy_model import toy_config, toy_onnx, write_model
from validator.serve.stopping import Stop, Stopped
from validator.serve.worker import Worker
from validator.triton.server import TritonServer

EAGER = {"interval": 0.2, "compute_budget": 1, "probe_duty": 1}


class Sidecar(LocalSidecar):
    def __init__(self, address, scratch, *arguments, **settings):
        scratch.mkdir(parents=True, exist_ok=True)
        (scratch / "settings.yaml").write_text(yaml.safe_dump(settings))
        super().__init__(address, scratch, ["--config", scratch / "settings.yaml", *arguments])

    def samples(self):
        families = text_string_to_metric_families(self.request("/metrics")[1])
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        names = (name, f"triton_validator_{name}")
        found = [s.value for s in self.samples() if s.name in names and labels.items() <= s.labels.items()]
        assert len(found) <= 1, found
        return found[0] if found else None

    def result(self, name, version="1"):
        """The current verdict, or {}."""
        models = self.json("/verdicts")["models"]
        return next((m for m in models if (m["name"], m["version"]) == (name, version) and not m["stale"]), {})

    def wait_for_verdict(self, name, verdict, version="1"):
        return self.wait_for(lambda: (result := self.result(name, version)).get("verdict") == verdict and result)

    def wait_for_checks(self, name, more):
        goal = self.wait_for(lambda: self.metric("checks_total", model=name)) + more
        self.wait_for(lambda: self.metric("checks_total", model=name) >= goal)

    def children(self):
        tasks = Path(f"/proc/{self.process.pid}/task").glob("*/children")
        return [int(pid) for task in tasks for pid in task.read_text().split()]


def put_model(repository, name, *faults, limit=8, seed=0, version=1, reference=False, config=None, **standin):
    """Without a reference by default, since each check of one starts a process."""
    engine = StandIn(toy_onnx(seed=seed), faults, **standin)
    return write_model(repository, name, engine, config or toy_config(limit), version, reference)


def replace_plan(repository, name, *faults, seed=0, **standin):
    """As a deploy tool would: by rename, and without touching the config."""
    (repository / "plan.new").write_bytes(StandIn(toy_onnx(seed=seed), faults, **standin).to_plan())
    (repository / "plan.new").replace(repository / name / "1/model.plan")


def signal_triton(triton, number):
    """After SIGSTOP and SIGCONT, its Python backend may take a stub for dead and crash."""
    triton.process.send_signal(number)


@contextmanager
def running(settings):
    stop = Stop()

    def run():
        with suppress(Stopped):
            worker.run()

    with TritonServer(settings) as server:
        worker = Worker(settings, server, stop)
        thread = threading.Thread(target=run)
        thread.start()
        try:
            yield worker
        finally:
            stop.ask()
            thread.join()


def verdicts(worker):
    return {view.result.name: view.result.verdict for view in worker.snapshot.views if not view.stale}


def last_snapshot(settings):
    """Of a worker that found everything healthy, and then noticed nothing more."""
    with running(settings) as worker:
        wait_until(lambda: worker.has_been_ready)
    return worker.snapshot
