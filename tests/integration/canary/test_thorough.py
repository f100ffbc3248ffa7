"""What canary finds unasked and one check may not, on the real Triton. The faults are simulated."""

import pytest

from validator.demo.standin import Fault, StandIn
from validator.demo.toy_model import toy_config, toy_onnx, write_model


@pytest.mark.slow
def test_it_finds_a_fault_at_one_size_only_once_warm_or_only_when_merged(repository, canary):
    faults = {
        "one_size": Fault(from_size=43, to_size=43),
        "once_warm": Fault(from_size=21, to_size=21, only_warm=True),
        "merged": Fault("leak", only_merged=True),
    }
    for name, fault in faults.items():
        standin = StandIn(toy_onnx(), (fault,), seconds=0.002, profiles=((1, 64),))
        write_model(repository, name, standin, toy_config(64), reference=False)
    finished, models = canary()
    assert finished.returncode == 1
    assert {name: (model["verdict"], model["safe_batch_size"]) for name, model in models.items()} == {
        "one_size": ("batch_divergent", 42),
        "once_warm": ("batch_divergent", 20),
        "merged": ("batch_divergent", 1),
    }
