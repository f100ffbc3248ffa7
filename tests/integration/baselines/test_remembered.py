"""The real `serve` remembers answers by itself. The engines are stand-ins, and the change of driver is simulated."""

import json

import pytest

from tests.support.product import NO_AUTO_COMPLETE, WatchedTriton, connect
from tests.support.quarantine import LOAD_ALL, command
from tests.support.sidecar import EAGER, put_model, replace_plan
from validator.demo.standin import Fault

OFF = Fault("scale", 0.3, from_size=1)


class DriftingTriton(WatchedTriton):
    """While its scratch folder has a file `driver`, every answer is 30% too large."""

    def command(self):
        command = super().command()
        with (self.scratch / "backends/tensorrt/model.py").open("a") as backend:
            backend.write(
                "import os\nfrom validator.demo import standin\n"
                f"standin.add_rounding = lambda y, *_, **__: y * (1.3 if os.path.exists({str(self.driver)!r}) else 1)\n"
            )
        return command

    @property
    def driver(self):
        return self.scratch / "driver"


@pytest.fixture
def triton(repository, tmp_path):
    put_model(repository, "m")
    with DriftingTriton(repository, tmp_path / "triton", "explicit", [NO_AUTO_COMPLETE, LOAD_ALL]) as started:
        yield started


def load(triton):
    with connect(triton) as server:
        server.load("m")


def decision(serve, query="same_answers=true"):
    return serve.wait_for(lambda: (answer := serve.json(f"/gate?{query}"))["decided"] and answer)


@pytest.mark.slow
def test_the_same_engine_with_other_answers_is_wrong_until_they_are_accepted(triton, repository, start_serve):
    flags = "--triton", triton.address, "--repository", repository
    serve = start_serve(*flags[1:], **EAGER)
    serve.wait_for_verdict("m", "healthy")
    serve.stop()
    triton.driver.touch()
    triton.restart()
    serve, flags = start_serve(*flags[1:], **EAGER), (*flags, "--state-dir", serve.state_dir)
    result = serve.wait_for_verdict("m", "wrong")
    assert (result["checks"][-1]["name"], result["checks"][-1]["result"]) == ("unchanged", "failed")
    assert serve.metric("fault_info", error="30%") == 1
    # As its alert advises. The sidecar's probes may join these, which leaves the difference in doubt.
    assert "against what the same engine gave before, answers are off by 30%" in command("check", *flags)[1]
    assert command("release", "m", "--forget", *flags)[0] == 0
    serve.wait_for_verdict("m", "healthy")
    serve.wait_for_checks("m", 2)
    assert (serve.result("m")["verdict"], command("check", *flags)[0]) == ("healthy", 0)
    triton.driver.unlink()
    serve.wait_for_verdict("m", "wrong")


def test_a_new_engine_with_other_answers_is_news_everywhere_and_no_fault(triton, repository, start_serve):
    serve = start_serve(triton.address, "--repository", repository, **EAGER)
    first = decision(serve)
    assert (first["passed"], "no previous engine's answers are known for m" in first["reason"]) == (True, True)
    put_model(repository, "m", version=2, noise=0.005)
    load(triton)
    assert serve.wait_for_verdict("m", "healthy", "2")["previous"]["answers"] == "same"
    assert (decision(serve)["passed"], serve.metric("answers_changed_timestamp_seconds")) == (True, None)
    put_model(repository, "m", OFF, version=3)
    load(triton)
    assert (decision(serve)["passed"], decision(serve, "")["passed"]) == (False, True)
    serve.stop()
    serve = start_serve(triton.address, "--repository", repository, **EAGER)
    serve.wait_for_checks("m", 1)
    result = serve.result("m", "3")
    assert (result["verdict"], result["previous"]["version"], decision(serve)["passed"]) == ("healthy", "2", False)
    assert serve.metric("baseline_divergence_ratio") == result["baseline_divergence"] == pytest.approx(0.3, rel=0.05)
    assert serve.metric("answers_changed_timestamp_seconds") == result["previous"]["compared_at"]
    assert (
        "from those of the previous engine (version 2)" in command("incident", "m", "--state-dir", serve.state_dir)[1]
    )
    flagger = json.dumps({"metadata": {"model": "m", "same_answers": "true"}}).encode()
    assert serve.request("/gate/strict", "POST", flagger)[0] == 412
    assert "expected same_answers=true" in decision(serve, "same_answers=yes")["reason"]
    assert command("release", "m", "--forget", "--triton", triton.address, "--state-dir", serve.state_dir)[0] == 0
    serve.wait_for(lambda: decision(serve)["passed"])


def test_with_no_hash_a_reload_is_a_new_engine(triton, repository, start_serve):
    serve = start_serve(triton.address, **EAGER)
    serve.wait_for_verdict("m", "healthy")
    replace_plan(repository, "m", OFF)
    load(triton)
    result = serve.wait_for(lambda: (result := serve.result("m")).get("previous") and result)
    assert (result["verdict"], result["previous"]["answers"]) == ("healthy", "changed")
    triton.driver.touch()
    serve.wait_for_verdict("m", "wrong")


def test_a_damaged_file_costs_only_the_memory(triton, start_serve):
    serve = start_serve(triton.address, **EAGER)
    serve.wait_for_verdict("m", "healthy")
    (path,) = (serve.state_dir / "answers").iterdir()
    path.write_bytes(path.read_bytes()[:500])
    serve.wait_for_checks("m", 3)
    assert (serve.result("m")["checks"][-1]["result"], "cannot be read" in serve.log()) == ("passed", True)
