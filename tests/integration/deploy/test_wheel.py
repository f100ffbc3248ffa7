"""The built wheel, installed with only its declared dependencies, far from the checkout."""

import os
import subprocess
import sys
import zipfile

import pytest
from uv import find_uv_bin

from tests.support.paths import PROJECT

pytestmark = pytest.mark.timeout(900)


def run(folder, *command):
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The versions are the locked ones, so uv takes them from the cache that `make test` filled."""
    folder, uv = tmp_path_factory.mktemp("installed"), find_uv_bin()
    run(folder, uv, "build", "--wheel", "--python", sys.executable, "--out-dir", "dist", PROJECT)
    run(folder, uv, "venv", "--python", sys.executable, "venv")
    wheel = next(folder.glob("dist/*.whl"))
    run(folder, uv, "pip", "install", "--python", "venv", "--constraint", PROJECT / "requirements/runtime.lock", wheel)
    return folder


def test_the_wheel_holds_every_file_of_the_package(installed):
    files = [path for path in (PROJECT / "validator").rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    with zipfile.ZipFile(next(installed.glob("dist/*.whl"))) as wheel:
        assert {str(path.relative_to(PROJECT)) for path in files} <= set(wheel.namelist())


def test_both_ways_of_starting_it_work(installed):
    python = installed / "venv/bin/python"
    assert run(installed, python, "-c", "import validator; print(validator.__file__)").startswith(str(installed))
    usage = run(installed, installed / "venv/bin/triton-validator", "--help")
    assert usage == run(installed, python, "-m", "validator", "--help")
    assert all(f"\n  {command} " in usage for command in ("check", "serve", "demo"))


@pytest.mark.slow
def test_the_demo_holds_says_what_is_simulated_and_fits_a_screen(installed):
    story = run(installed, installed / "venv/bin/triton-validator", "demo", "--simulate")
    assert "faults are simulated" in story.splitlines()[0]
    assert "+ max_batch_size: 1" in story
    assert 'triton_validator_quarantined{model="segmenter"} 1.0' in story
    assert "The story held" in story
    assert len(story.splitlines()) <= 36
