"""Faults that only a few of the user's samples show, on simulated engines in this process."""

import numpy as np
import pytest

from tests.support.in_process import check_standin
from tests.support.predicting import TRUTH
from tests.support.simulated_batcher import LOADS, Busy
from validator.core.errors import InferenceError
from validator.demo.standin import Fault, StandIn, StandInRunner

SEEDS = range(6)


def samples(folder, odd, are_alike=False):
    """64 files, of which the last few start with a value that sets off the fault."""
    rows = np.random.default_rng(0).uniform(-2, 2, (64, 64)).astype(np.float32)
    rows[-odd:, 0] = 5
    if are_alike:
        rows[-odd:] = rows[-1]
    for number, row in enumerate(rows):
        np.savez(folder / f"{'odd' if row[0] == 5 else 'good'}-{number}.npz", x=row[None])
    return {"samples": str(folder)}


def engine(effect, from_size=1):
    return StandIn(TRUTH, (Fault(effect, amount=2, from_size=from_size, first_value_above=4.5),))


@pytest.mark.parametrize("agreement", [{}, {"agreement": "none"}], ids=["counted", "not counted"])
@pytest.mark.parametrize(
    ("effect", "odd", "are_alike", "verdict"),
    [
        ("garbage", 3, False, "wrong"),
        ("nan", 1, False, "wrong"),
        ("garbage", 1, False, "suspect"),
        ("garbage", 3, True, "suspect"),
    ],
)
def test_the_verdict_does_not_depend_on_which_samples_the_pool_drew(
    tmp_path, effect, odd, are_alike, verdict, agreement
):
    model = {**samples(tmp_path, odd, are_alike), "outputs": {"logits": agreement}}
    for seed in SEEDS:
        result = check_standin(engine(effect), model=model, seed=seed)
        assert (result.verdict, "/odd-" in result.failing_sample) == (verdict, True), result.reason
        assert result.reference_divergence > 1
        assert result.evidence.inputs["x"][0, 0] == 5


@pytest.mark.parametrize("load", LOADS)
def test_beside_clients_a_fault_that_needs_a_batch_is_not_called_wrong(tmp_path, load):
    model, standin = samples(tmp_path, 4), engine("nan", from_size=2)
    for seed in SEEDS:
        result = check_standin(standin, model=model, runner=Busy(standin, LOADS[load], seed), seed=seed)
        assert result.verdict != "wrong", result.reason


@pytest.mark.parametrize("odd", [1, 64], ids=["beyond the pool", "in the pool"])
def test_a_sample_that_is_refused_is_named(tmp_path, odd):
    class Refusing(StandInRunner):
        def infer(self, inputs, apart=False):
            if (inputs["x"][:, 0] == 5).any():
                raise InferenceError("index out of range")
            return super().infer(inputs, apart)

    model = {**samples(tmp_path, odd), "outputs": {"logits": {"agreement": "none"}}}
    result = check_standin(StandIn(TRUTH), model=model, runner=Refusing(StandIn(TRUTH)))
    assert result.verdict == ("healthy" if odd == 1 else "inconclusive")
    assert f"index out of range; the sample was {tmp_path}/odd-" in result.reason
