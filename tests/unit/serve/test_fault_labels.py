"""The labels that alerts take from a snapshot. tests/integration/serve/test_http.py has them from a real `serve`."""

import math
from dataclasses import replace

import pytest

from validator.core.results import ModelResult, Verdict
from validator.core.settings import Settings
from validator.repository.config import parse_config
from validator.serve.http.metrics import FaultLabeller
from validator.serve.loads import LoadedModel
from validator.serve.snapshot import ModelView, Snapshot
from validator.triton.served import ServedModel

FAULT = ModelResult("m", "1", Verdict.BATCH_DIVERGENT, "", batch_limit=0.01, reference_limit=0.05)


@pytest.fixture
def error_of():
    labeller = FaultLabeller(Settings())

    def error(load=1, **mitigations):
        view = ModelView(replace(FAULT, **mitigations), LoadedModel(ServedModel("m", "1", parse_config(b"")), load, {}))
        (labels,) = labeller(Snapshot(views=(view,)))
        return labels.error

    return error


@pytest.mark.parametrize(
    ("batch", "reference", "error"),
    [
        (0.931, None, "93%"),
        (0.02, 0.04, "2%"),
        (0.001, 0.25, "25%"),
        (math.inf, 0.25, "unbounded"),
        (0.001, 0.04, ""),
        (None, None, ""),
    ],
)
def test_the_error_is_the_worst_that_broke_its_limit(error_of, batch, reference, error):
    assert error_of(batch_divergence=batch, reference_divergence=reference) == error


def test_a_later_check_of_the_same_load_does_not_start_a_new_alert(error_of):
    checks = [(1, 0.9), (1, 1.2), (2, 0.5)]
    assert [error_of(load, batch_divergence=error) for load, error in checks] == ["90%", "90%", "50%"]
