"""docs/walkthrough.md, pasted block by block into a shell beside a real Triton and a real Prometheus.

Simulated: the engine and the compiler behind `repair`. Changed: the addresses, canary's image for a local Triton, and
the alerts' waiting times.
"""

import json
import os
import re
import shlex
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from tests.support.canary import local_server
from tests.support.loopback import PATIENCE, alert_saying, call, impatient_prometheus, serving
from tests.support.paths import PROJECT
from tests.support.product import client_infer, run_cli, wait_until
from tests.support.quarantine import write_ensemble
from tests.support.repair_commands import network
from tests.support.simulated_compiler import Bug, build
from tests.support.tools import alert_rules
from validator.demo.standin import StandIn, cpu_session
from validator.demo.toy_model import write_model
from validator.triton.process import free_port

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

PAGE = (PROJECT / "docs/walkthrough.md").read_text()
BATCH = np.random.default_rng(0).standard_normal((8, 64), np.float32)


def outline(text):
    """Without what differs from run to run: numbers, hashes and where lines wrap."""
    return " ".join(re.sub(r"\b[0-9a-f]{12}\b|\d[\d,.]*\d|\d", "N", text).split())


class Reader:
    """Takes the page's blocks in order, so that none can be left out."""

    def __init__(self, folder, replacements):
        self.folder, self._replacements = folder, replacements
        self.blocks = re.findall(r"^```(\w+)\n(.*?)^```", PAGE, re.M | re.S)
        (folder / "bin").mkdir()
        (folder / "bin/triton-validator").write_text(f'#!/bin/sh\nexec {shlex.join(Bug().command())} "$@"\n')
        (folder / "bin/triton-validator").chmod(0o755)
        path = f"{folder / 'bin'}:{os.environ['PATH']}"
        self.options = {"cwd": folder, "env": {**os.environ, "PATH": path, "PYTHONPATH": str(PROJECT), "no_proxy": "*"}}
        self._exports = self._take("sh", self._replacements)

    def _take(self, wanted, replacements):
        language, text = self.blocks.pop(0)
        assert language == wanted
        for written, real in replacements.items():
            text = text.replace(written, real)
        return text

    def next_command(self, prefix=""):
        return ["sh", "-ec", self._exports + prefix + self._take("sh", self._replacements)]

    def run(self, exit_code=0):
        done = subprocess.run(command := self.next_command(), capture_output=True, text=True, **self.options)
        assert done.returncode == exit_code, f"{command[-1]}\n{done.stdout}{done.stderr}"
        return done.stdout

    def sees(self, output):
        for excerpt in self._take("text", {}).split("...\n"):
            assert outline(excerpt) in outline(output)


def test_from_a_first_check_to_the_fixed_engine(repository, tmp_path, start_triton):
    version = write_model(repository, "segmenter", StandIn(network())) / "1"
    build(Bug(), version / "model.onnx", SimpleNamespace(batch_ranges=()), version / "model.plan", None)
    write_ensemble(repository, "pipeline", "segmenter")
    pipeline = (repository / "pipeline/config.pbtxt").read_bytes()
    http, listen = free_port(), f"127.0.0.1:{free_port()}"
    http_flags = ("--allow-http=true", "--http-address=127.0.0.1", f"--http-port={http}")
    triton = start_triton("explicit", "--load-model=*", *http_flags)
    addresses = {"localhost:8001": triton.address, "localhost:8000": f"127.0.0.1:{http}", "127.0.0.1:8003": listen}
    reader = Reader(tmp_path, addresses | {"--image nvcr.io/nvidia/tritonserver:26.07-py3": local_server(tmp_path)})
    (truth,) = cpu_session(network()).run(None, {"x": BATCH})

    def right_rows(rows):
        with tritonclient.grpc.InferenceServerClient(triton.address) as client:
            answer = client_infer(client, "pipeline", BATCH[:rows])
        return int(np.isclose(answer, truth[:rows], atol=1e-4).all(axis=1).sum())

    def shown(name, saying=""):
        alert = alert_saying(alerts, name, saying)
        return "\n".join(
            [name, *(f"{key}: {alert[key]}" for key in ("description", "command", "incident", "runbook_url"))]
        )

    assert [right_rows(1), *(right_rows(8) for _ in range(50))] == [1] + [0] * 50
    reader.sees(reader.run(exit_code=1))
    with (
        serving(listen, "/healthz", *reader.next_command("exec "), **reader.options),
        impatient_prometheus(tmp_path, alert_rules(), listen) as alerts,
    ):
        reader.sees(shown("TritonValidatorBatchDivergence"))

        reader.sees(reader.run())  # The cap.
        assert right_rows(1) == 1
        with pytest.raises(InferenceServerException) as refusal:
            right_rows(8)
        reader.sees(str(refusal.value))
        reader.sees(shown("TritonValidatorFaultContained", "served in parts"))

        reader.sees(reader.run())  # The split.
        assert right_rows(8) == 8
        assert "refuses" not in shown("TritonValidatorFaultContained", "split and answered")

        # The incident. It says "about" if the sidecar saw the command's own request just before a reload.
        reader.sees(reader.run().replace("about ", ""))
        assert "segmenter" in (tmp_path / "incident.html").read_text()
        assert 'exposed_rows_total{model="segmenter",version="1"} 400.0' in call("GET", listen, "/metrics").text

        reader.sees(reader.run())  # repair
        reader.sees(reader.run())  # canary
        reader.run()  # The deployment.
        assert right_rows(8) == 8
        reader.sees(reader.run())  # release
        reader.sees(reader.run())  # check
        assert right_rows(8) == 8
        wait_until(lambda: call("GET", listen, "/gate").json()["passed"] and not alerts(), PATIENCE)

    assert reader.blocks == []
    assert sorted(folder.name for folder in repository.iterdir()) == ["pipeline", "segmenter", "segmenter_plan"]
    assert (repository / "pipeline/config.pbtxt").read_bytes() == pipeline
    story = json.loads(run_cli("incident", "segmenter", "--state-dir", tmp_path / "state", "--json", "-").stdout)
    assert [story[key] for key in ("verdict", "state", "client_rows", "exposed_rows")] == [
        "batch_divergent",
        "over",
        401,
        400,
    ]
