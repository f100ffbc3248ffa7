"""The fixtures that start servers. Unit tests do not get them."""

import pytest

from tests.support.product import NO_AUTO_COMPLETE, WatchedTriton
from tests.support.sidecar import Sidecar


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


@pytest.fixture
def start_serve(tmp_path):
    """start_serve(address, *flags, **settings) starts the real `serve`. No test may leave a traceback in its log."""
    started = []

    def start(address, *arguments, **settings):
        started.append(Sidecar(address, tmp_path / "sidecar", *arguments, **settings))
        return started[-1]

    yield start
    for sidecar in started:
        sidecar.stop()
        print(sidecar.log())
        assert "Traceback" not in sidecar.log()
