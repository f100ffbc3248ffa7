import pytest

from tests.quarantine.rig import SteppedSidecar, command
from validator.core.settings import Settings


@pytest.fixture
def state(tmp_path):
    """The default state folder, as tests/conftest.py moves it."""
    return tmp_path / "xdg-state/triton-validator"


@pytest.fixture
def offline(repository):
    return lambda verb, *arguments: command(verb, "--offline", "--repository", repository, *arguments)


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
