"""`on_batch_divergent: split` in the real `serve`, beside clients. Real Triton; the fault is simulated."""

import pytest

from tests.support.product import NO_AUTO_COMPLETE
from tests.support.quarantine import LOAD_ALL, command, is_right, losing_no_request, write_ensemble
from tests.support.sidecar import put_model
from validator.demo.standin import Fault
from validator.demo.toy_model import toy_config


@pytest.mark.slow
def test_the_fault_keeps_its_name_and_nobody_is_refused(repository, start_triton, start_serve, tmp_path):
    secret = 'parameters { key: "token" value { string_value: "hunter2" } }'
    put_model(repository, "m", Fault(), config=toy_config(extra=f"dynamic_batching {{}}\n{secret}"), reference=True)
    write_ensemble(repository, "outer", "m")
    triton = start_triton("explicit", NO_AUTO_COMPLETE, LOAD_ALL)
    with losing_no_request(triton, "outer", rows=8):
        sidecar = start_serve(triton.address, "--repository", repository, defaults={"on_batch_divergent": "split"})
        sidecar.wait_for(lambda: sidecar.metric("contained", model="m") and sidecar.request("/readyz")[0] == 200)
        assert is_right(triton, "outer", 8)
    assert {each.labels["model"] for each in sidecar.samples() if "model" in each.labels} == {"m"}
    assert sidecar.metric("verdict", model="m", verdict="batch_divergent") == 1
    assert sidecar.metric("exposed_rows_total", model="m") > 0
    sidecar.wait_for(lambda: "m is batch_divergent" in sidecar.request("/gate")[1])

    code, page = command("incident", "m", "--state-dir", tmp_path / "sidecar/state")
    assert (code, "split at 1, in effect" in page) == (0, True), page
    assert "--patch" not in page
    assert "hunter2" not in command("incident", "m", "--state-dir", tmp_path / "sidecar/state", "--json", "-")[1]
