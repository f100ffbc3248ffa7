"""An engine that slips now and then, against sound ones that have several answers. All are simulated."""

import numpy as np
import pytest

from tests.support.in_process import TOY, InProcessReference, check_standin, served_signature
from tests.support.simulated_batcher import Busy, Load
from validator.check.engine import check_engine
from validator.check.options import CheckOptions
from validator.core.settings import Settings
from validator.demo.standin import StandIn, StandInRunner, add_rounding
from validator.runners.base import AsSent, Reply

FIRST_REPEAT = 9
"""Of the single rows, after each sample of the pool."""


class Changing(StandInRunner):
    """`kernel` says how the nth single row is computed. Any but kernel 0 moves it by `error`."""

    def __init__(self, kernel, error):
        super().__init__(StandIn(TOY))
        self.kernel, self.error, self.singles = kernel, error, 0

    def infer(self, inputs):
        y = super().infer(inputs).outputs["y"]
        self.singles += len(y) == 1
        kernel = self.kernel(self.singles) if len(y) == 1 else 0
        return Reply({"y": add_rounding(y, self.error * bool(kernel), kernel)})


def repeatable(result):
    return next(check.result for check in result.checks if check.name == "repeatable")


@pytest.mark.parametrize("reference", [True, False], ids=["reference", "no reference"])
@pytest.mark.parametrize("error", [0.06, 0.25])
@pytest.mark.parametrize("period", [21, 51, 151])
def test_an_engine_that_rarely_slips_is_wrong(period, error, reference):
    """As ResNet-50 in the recording `resnet50.trt-tf32`, whose rows are either far off or exactly those of a batch."""
    engine = Changing(lambda n: n * (n % period == FIRST_REPEAT), error)
    result = check_standin(StandIn(TOY), reference=reference, runner=engine)
    assert (result.verdict, result.cap, repeatable(result)) == ("wrong", None, "failed")


def test_one_slip_is_only_a_doubt():
    engine = Changing(lambda n: int(n == FIRST_REPEAT), 0.25)
    assert check_standin(StandIn(TOY), reference=False, runner=engine).verdict == "suspect"


@pytest.mark.parametrize("swap", range(2, 20))
def test_a_swap_of_kernels_is_not_unstable(swap):
    engine = Changing(lambda n: int(n >= swap), 0.06)
    assert repeatable(check_standin(StandIn(TOY), reference=False, runner=engine)) != "failed"


@pytest.mark.parametrize("seed", range(8))
def test_nor_are_two_instances_that_each_swap(seed):
    rng = np.random.default_rng(seed)
    swaps = rng.integers(2, 60, 2)
    engine = Changing(lambda n: 2 * (instance := int(rng.integers(2))) + int(n >= swaps[instance]), 0.06)
    reference, options = InProcessReference(TOY), CheckOptions(instances=2)
    result = check_engine("m", "1", served_signature(TOY, 8), engine, reference, Settings(seed=seed), options)
    assert repeatable(result) != "failed"


@pytest.mark.parametrize("seed", range(8))
def test_nor_is_a_merged_probe_that_passes_as_alone(seed):
    chances = {(AsSent.SURE, False): 90, (AsSent.SURE, True): 10}
    engine = Busy(standin := StandIn(TOY, batch_noise=0.06), Load(1, chances, chances), seed)
    assert repeatable(check_standin(standin, reference=False, runner=engine, seed=seed)) != "failed"
