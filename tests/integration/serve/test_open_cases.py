"""The unlikely cases that one check of `serve` has no time for are tried in later ones."""

import pytest

from tests.support.graphs import write_served
from tests.support.product import wait_until
from tests.support.quarantine import LOAD_ALL, SteppedSidecar
from validator.core.results import GapKind
from validator.core.settings import Settings
from validator.demo.standin import Fault, StandIn
from validator.demo.toy_model import compile_graph
from validator.serve import model_check
from validator.serve.schedule import Job

PLANE = compile_graph("g (float[n, height, width] x) => (float[n, height, width] y) { y = Tanh(x) }")


@pytest.fixture
def checks(repository, start_triton, monkeypatch):
    """checks(*faults) gives the sidecar, and a function that checks once. Each check has time for one unlikely case."""
    monkeypatch.setattr(model_check, "_SECONDS_FOR_UNLIKELY_CASES", 0)
    sidecars = []

    def start(*faults):
        write_served(repository, "m", StandIn(PLANE, faults, length_range=(1, 700)), reference=False, limit=2, extra="")
        triton = start_triton("explicit", LOAD_ALL)
        sidecars.append(sidecar := SteppedSidecar(Settings(triton=triton.address, repository=[repository])))

        def check():
            sidecar.look()
            check.can_wait.append(sidecar.take(Job("m", routine=True)))
            return sidecar.table.describe("m", [sidecar.verdicts.histories["m", "1"].checked])[0]

        check.can_wait = []
        return sidecar, check

    yield start
    for sidecar in sidecars:
        sidecar.server.close()


def still_open(result):
    return {gap.what for gap in result.gaps if gap.kind is GapKind.OPEN}


def shapes(result):
    return {each.shape["x"] for each in result.covered}


def test_each_check_closes_a_case_and_names_the_rest_until_the_next_load(checks):
    sidecar, check = checks()
    first, second, third = check(), check(), check()
    assert [still_open(each) for each in (first, second, third)] == [
        {"x [64, 96]", "the longest inputs"},
        {"the longest inputs"},
        set(),
    ]
    assert check.can_wait == [False, False, True]
    assert [(64, 96) in shapes(each) for each in (first, second)] == [False, True]
    assert (first.verdict, "Not checked: x [64, 96]" in first.reason) == ("healthy", True)
    sidecar.server.unload("m")
    wait_until(lambda: not sidecar.server.versions("m"))
    sidecar.server.load("m")
    assert still_open(check()) == still_open(first)


def test_a_later_check_finds_the_fault_in_one(checks):
    sidecar, check = checks(Fault(lengths=(700,)))
    assert [check().verdict for _ in range(3)] == ["healthy", "healthy", "batch_divergent"]
    assert sidecar.server.config("m").max_batch_size == 1
