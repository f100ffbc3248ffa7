"""Any load call makes a real Triton reload an ensemble whose member was last reloaded through another."""

import pytest

from tests.history.rig import send
from tests.quarantine.rig import FAULTY, HEALTHY, LOAD_ALL, write_ensemble
from tests.support import connect
from validator.demo.toy_model import toy_config, write_model
from validator.results import ModelResult, Verdict
from validator.service.http.faults import FaultLabeller
from validator.service.snapshot import ModelView, Snapshot
from validator.settings import Settings


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "rows_kept"), [("explicit", 1), ("auto", 0)])
def test_a_dry_run_and_a_scrape_leave_it_alone_if_told_the_mode(repository, start_triton, online, mode, rows_kept):
    write_model(repository, "m", FAULTY, toy_config())
    write_model(repository, "shared", HEALTHY, toy_config())
    for name in ("reloaded", "bystander"):
        write_ensemble(repository, name, "shared")
    triton = start_triton("explicit", LOAD_ALL)
    faulty = Snapshot(views=(ModelView(ModelResult("m", "1", Verdict.BATCH_DIVERGENT, "")),), triton_error=None)
    with connect(triton) as server:
        (repository / "shared/1").touch()
        server.load("reloaded")

        send(triton, "bystander", 1)
        code, output = online(triton, "quarantine", "m", "--dry-run", "--control-mode", mode)
        assert (code, "+max_batch_size: 1" in output) == (0, True)
        assert server.statistics("bystander")[0].rows == rows_kept

        send(triton, "bystander", 1)
        (labels,) = FaultLabeller(server, Settings(repository=[repository], control_mode=mode))(faulty)
        assert (labels.remedy, server.statistics("bystander")[0].rows) == ("split", 2 * rows_kept)
