"""Two models of a real Triton play the served engine and its private copy."""

import pytest

from tests.support.product import connect
from tests.support.sidecar import put_model, replace_plan
from validator.demo.standin import Fault
from validator.quarantine.effects.copies import answers_alike


@pytest.mark.slow
def test_where_kernels_change_at_run_time_only_another_network_is_told_apart(repository, start_triton):
    for name in ("served", "same", "retrained"):
        put_model(repository, name, Fault())
    put_model(repository, "right_so_far")
    replace_plan(repository, "retrained", Fault(), seed=1)
    with connect(start_triton()) as server:
        config = server.config("served")
        found = {
            copy: [answers_alike(server, config, "1", copy, 2**20, fixed_kernels) for fixed_kernels in (True, False)]
            for copy in ("same", "right_so_far", "retrained")
        }
    assert found == {"same": [True, True], "right_so_far": [False, None], "retrained": [False, False]}
