import os
from pathlib import Path

import pytest

from tests.support import NO_AUTO_COMPLETE, WatchedTriton

OWN_CONFIGS = Path(__file__).parent / "configs"
SHARED = Path(__file__).parents[2] / "shared"


@pytest.fixture(autouse=True)
def isolated_environment(monkeypatch, tmp_path):
    """No test may pick up the developer's settings or state."""
    for name in [name for name in os.environ if name.startswith("TRITON_VALIDATOR_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "xdg-state"))


@pytest.fixture
def repository(tmp_path):
    (tmp_path / "models").mkdir()
    return tmp_path / "models"


@pytest.fixture
def start_triton(repository, tmp_path):
    """start_triton(mode, *arguments) starts a real Triton on `repository`. An update in place fails the test."""
    started = []

    def start(mode="none", *arguments, repository=repository, auto_complete=False):
        arguments += (NO_AUTO_COMPLETE,) * (not auto_complete)
        started.append(WatchedTriton(repository, tmp_path / f"triton-{len(started)}", mode, arguments))
        return started[-1].start()

    yield start
    for triton in started:
        triton.stop()
    assert [name for triton in started for name in triton.updated_in_place] == []


@pytest.fixture(scope="session", params=["own", "public"])
def configs(request):
    """A collection of configs, laid out as tests/configs/README.md says."""
    if request.param == "own":
        return OWN_CONFIGS
    if not (SHARED / "configs").is_dir():
        pytest.skip("the collection of public configs belongs to other people and is not beside this checkout")
    return SHARED / "configs"
