import json
import shlex
import shutil

import pytest

from benchmarks.fleet import scratch_fleet
from tests.support.product import run_cli
from tests.support.quarantine import SteppedSidecar, command
from tests.support.servers import start_serve, start_triton  # noqa: F401 (fixtures)
from tests.support.tls import keys  # noqa: F401 (a fixture)
from validator.core.settings import Settings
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


@pytest.fixture(scope="module")
def fleet():
    """A real Triton with the benchmarks' C backend, whose models load in milliseconds."""
    if not shutil.which("cc"):
        pytest.skip("the tiny backend needs a C compiler")
    with scratch_fleet() as started:
        started.start()
        yield started


@pytest.fixture
def online(repository):
    return lambda triton, verb, *more: command(verb, "--triton", triton.address, "--repository", repository, *more)


@pytest.fixture
def watch(repository):
    """watch(triton, **settings) gives a SteppedSidecar."""
    made = []

    def make(triton, **overrides):
        made.append(SteppedSidecar(Settings(**{"triton": triton.address, "repository": [repository], **overrides})))
        return made[-1]

    yield make
    for sidecar in made:
        sidecar.server.close()
