"""The example workflow. Simulated: there is no runner, so bash runs its steps with the variables that one would set."""

import json
import os
import re
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.canary import local_server
from tests.support.paths import PROJECT
from tests.support.sidecar import put_model
from tests.support.tools import DOCKER, conda_program, output_of, read_yaml, run
from validator.demo.standin import Fault

FILE = DOCKER / "github-actions.example.yaml"
WORKFLOW = read_yaml(FILE)
(JOB,) = WORKFLOW["jobs"].values()


def script(words):
    (text,) = (step["run"] for step in JOB["steps"] if words in step.get("name", ""))
    return text


def run_step(text, folder, python=Path(sys.executable), **variables):
    (folder / "temp").mkdir(exist_ok=True)
    runner = {"RUNNER_TEMP": str(folder / "temp"), "GITHUB_PATH": str(folder / "path")}
    environment = {**os.environ, "PATH": f"{python.parent}:{os.environ['PATH']}", **WORKFLOW["env"], **runner}
    return run("bash", "-e", "-c", text, cwd=folder, env=environment | variables)


def write_wheel(path, build):
    """A stand-in for the project, whose version does not change from commit to commit either."""
    info = "triton_validator-0.1.0.dist-info"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr("stand_in.py", f"def main(): print({build!r})")
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: triton-validator\nVersion: 0.1.0\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/entry_points.txt", "[console_scripts]\ntriton-validator = stand_in:main\n")
        wheel.writestr(f"{info}/RECORD", "")


def test_a_fork_fails_the_check_before_its_files_arrive(tmp_path):
    first, *rest = JOB["steps"]
    assert first["if"] == "github.event.pull_request.head.repo.full_name != github.repository"
    refused = run_step(first["run"], tmp_path)
    assert (refused.returncode, refused.stdout.startswith("::error::")) == (1, True)
    assert "if" not in JOB, "a skipped job passes"
    assert [step["uses"] for step in rest if "if" in step] == ["actions/upload-artifact@v4"]


def test_the_extra_is_that_of_the_images_release():
    year, month = re.search(r":(\d+)\.(\d+)-py3$", WORKFLOW["env"]["TRITON_IMAGE"]).groups()
    assert WORKFLOW["env"]["EXTRA"] == f"triton-{year}-{month}"
    assert f"\n{WORKFLOW['env']['EXTRA']} = [" in (PROJECT / "pyproject.toml").read_text()


def test_a_missing_source_is_named(tmp_path):
    refused = run_step(script("Install"), tmp_path, SOURCE="")
    assert (refused.returncode, "TRITON_VALIDATOR_SOURCE" in refused.stderr) == (1, True)


@pytest.mark.slow
def test_actionlint_accepts_it():
    output_of(conda_program("actionlint", "actionlint"), FILE)


@pytest.mark.slow
def test_a_second_job_on_the_same_runner_gets_the_new_build(tmp_path):
    output_of(sys.executable, "-m", "venv", tmp_path / "runner")
    python, wheel = tmp_path / "runner/bin/python", tmp_path / "triton_validator-0.1.0-py3-none-any.whl"
    for build in ("first", "second"):
        write_wheel(wheel, build)
        (tmp_path / "path").write_text("")
        installed = run_step(script("Install"), tmp_path, python, SOURCE=wheel.as_uri(), PIP_NO_INDEX="1")
        assert installed.returncode == 0, installed.stderr
        path = ":".join([*(tmp_path / "path").read_text().splitlines(), str(python.parent)])
        assert output_of("triton-validator", env={"PATH": path}) == f"{build}\n"


@pytest.mark.slow
@pytest.mark.parametrize(("reference", "exit_code", "verdict"), [(False, 3, "inconclusive"), (True, 1, "wrong")])
def test_an_engine_that_is_wrong_at_every_size_fails(tmp_path, reference, exit_code, verdict):
    """A local Triton takes the image's place, and the fault is simulated."""
    put_model(tmp_path / "model_repository", "m", Fault(from_size=1), reference=reference)
    text, replaced = re.subn(r"--image \S+", lambda _: local_server(tmp_path), script("Check every engine"))
    assert replaced == 1
    checked = run_step(text, tmp_path)
    assert checked.returncode == exit_code, checked.stdout + checked.stderr
    uploaded = Path(JOB["steps"][-1]["with"]["path"].replace("${{ runner.temp }}", str(tmp_path / "temp")))
    assert [model["verdict"] for model in json.loads((uploaded / "canary.json").read_text())["models"]] == [verdict]
