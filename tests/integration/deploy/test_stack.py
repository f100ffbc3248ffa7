"""compose.yaml and the Dockerfiles, run by the real Compose on a real Docker engine.

Simulated: the base images are stand-ins, the engines are CPU stand-ins, and there is no GPU and no Grafana.
"""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.compose import ADDRESSES, OWNER, checked_out
from tests.support.product import wait_until
from tests.support.tools import run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with checked_out(tmp_path_factory.mktemp("stack")) as started:
        yield started


def test_the_engine_step_builds_and_says_what_it_lacks(stack):
    stack.compose("build", "engines")
    step = stack.compose("run", "--rm", "engines", runner=run)
    assert step.returncode == 3, step.stderr
    assert "trtexec" in step.stderr


def test_from_a_checkout_to_an_alert(stack):
    stack.compose("build", "validator")
    started = stack.compose("up", "--wait", "--no-deps", "--pull=never", *ADDRESSES, runner=run)
    assert started.returncode == 0, started.stderr + stack.compose("logs")

    wait_until(lambda: stack.firing() == [("TritonValidatorFaultContained", "faulty")], 300)
    assert (stack.served_limit("faulty"), stack.served_limit("good")) == (1, 8)
    config = stack.checkout / "model_repository/faulty/config.pbtxt"
    assert "max_batch_size: 1" in config.read_text()
    assert config.stat().st_uid == OWNER

    # Triton's root writes the traces, and the validator's user deletes them.
    row = json.dumps({"inputs": [{"name": "x", "shape": [1, 64], "datatype": "FP32", "data": [1.5] * 64}]})
    flags = ("--trace-dir=/traces", "--output=/var/lib/triton-validator/samples", "--count=2", "--allow-crash-risk")
    with ThreadPoolExecutor(1) as pool:
        capture = pool.submit(stack.compose, "exec", "-T", "validator", "triton-validator", "capture", "good", *flags)
        while not capture.done():
            stack.get(8000, "/v2/models/good/infer", f"--post-data={row}")
    assert "/var/lib/triton-validator/samples" in capture.result()
    assert stack.compose("exec", "-T", "validator", "sh", "-c", "echo /traces/*").strip() == "/traces/*"

    # New containers: the validator loads the models again, and its state volume still knows of the quarantine.
    stack.compose("up", "--wait", "--no-deps", "--force-recreate", "triton", "validator")
    wait_until(lambda: stack.served_limit("faulty") == 1, 300)
    assert "faulty" in stack.compose("exec", "-T", "validator", "triton-validator", "status")

    stack.compose("stop", "validator")
    stack.compose("run", "--rm", "--no-deps", "validator", "release", "--all", "--force", "--offline")
    assert "max_batch_size: 8" in config.read_text()
