import os

import pytest

from tests.support.paths import DATA, PROJECT
from tests.support.quarantine import command

NOT_INHERITED = ("TRITON_VALIDATOR_", "AWS_", "AZURE_", "GOOGLE_", "GCE_")
OWN_CONFIGS = DATA / "configs"
SHARED = PROJECT.parent / "shared"


@pytest.fixture(autouse=True)
def isolated_environment(monkeypatch, tmp_path):
    """No test may pick up the developer's settings, state or cloud credentials, or ask a metadata service for some."""
    for name in [name for name in os.environ if name.startswith(NOT_INHERITED)]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "xdg-state"))


@pytest.fixture
def repository(tmp_path):
    (tmp_path / "models").mkdir()
    return tmp_path / "models"


@pytest.fixture
def state(tmp_path):
    """The default state folder, as `isolated_environment` moves it."""
    return tmp_path / "xdg-state/triton-validator"


@pytest.fixture
def offline(repository):
    return lambda verb, *arguments: command(verb, "--offline", "--repository", repository, *arguments)


@pytest.fixture(scope="session", params=["own", "public"])
def configs(request):
    """A collection of configs, laid out as tests/data/configs/README.md says."""
    if request.param == "own":
        return OWN_CONFIGS
    if not (SHARED / "configs").is_dir():
        pytest.skip("the collection of public configs belongs to other people and is not beside this checkout")
    return SHARED / "configs"
