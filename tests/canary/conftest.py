import json
import shlex

import pytest

from tests.support import run_cli
from validator.demo.local_triton import triton_environment, triton_home, write_backends


@pytest.fixture(scope="session")
def local_server(tmp_path_factory):
    """The flags that make canary start the real Triton, with the stand-in backends."""
    home = triton_home()
    command = [
        str(home / "bin/tritonserver"),
        f"--backend-directory={write_backends(tmp_path_factory.mktemp('canary') / 'backends')}",
        "--backend-config=python,stub-timeout-seconds=120",
    ]
    variables = [f"--env={name}={triton_environment(home)[name]}" for name in ("LD_LIBRARY_PATH", "PATH")]
    return ["--server-command", shlex.join(command), *variables, "--env=OPENBLAS_NUM_THREADS=1", "--gpus=none"]


@pytest.fixture
def canary(repository, local_server):
    """canary(*flags) gives the finished process and the results by model name."""

    def run(*flags, **options):
        finished = run_cli("canary", repository, *local_server, "--json", "-", *flags, **options)
        assert finished.stdout, finished.stderr
        return finished, {model["name"]: model for model in json.loads(finished.stdout)["models"]}

    return run
