import shutil

import pytest

from benchmarks.fleet import scratch_fleet


@pytest.fixture(scope="module")
def fleet():
    """A real Triton with the benchmarks' C backend, whose models load in milliseconds."""
    if not shutil.which("cc"):
        pytest.skip("the tiny backend needs a C compiler")
    with scratch_fleet() as started:
        started.start()
        yield started
