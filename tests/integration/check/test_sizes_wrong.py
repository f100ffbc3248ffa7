"""What a check hands on to later ones: the sizes seen wrong, and gross errors too rare to confirm."""

from collections import Counter

import numpy as np
import pytest

from tests.support import graphs
from tests.support.graphs import write_served
from tests.support.in_process import TOY, check_standin
from tests.support.product import connect
from validator.check.options import CheckOptions
from validator.check.server import check_model
from validator.core.settings import Settings
from validator.demo.standin import Fault, StandIn, StandInRunner
from validator.demo.toy_model import compile_graph
from validator.runners.base import AsSent, Reply
from validator.triton.served import discover

both_ways = pytest.mark.parametrize("reference", [True, False], ids=["reference", "no reference"])
ONLY_ELEVEN = StandIn(TOY, (Fault(from_size=11, to_size=11),))


class Glitch(StandInRunner):
    """Spoils the last row of the nth request of one size."""

    def __init__(self, size, nth=1, times=0.0, as_sent=AsSent.SURE, clients=0):
        super().__init__(StandIn(TOY))
        self.size, self.left, self.times, self.as_sent, self.clients = size, nth, times, as_sent, clients

    def infer(self, inputs):
        outputs, as_sent = super().infer(inputs).outputs, AsSent.SURE
        self.left -= len(inputs["x"]) == self.size
        if self.left == 0 and len(inputs["x"]) == self.size:
            outputs["y"][-1] *= self.times
            as_sent = self.as_sent
        return Reply(outputs, as_sent, clients=self.clients)


class TipsAThreshold(StandInRunner):
    """A sound network whose first sample lies on a threshold, which the kernels of some sizes round the other way."""

    def __init__(self, sizes, as_sent=AsSent.SURE):
        super().__init__(StandIn(TOY))
        self.sizes, self.as_sent, self.sample, self.turn = sizes, as_sent, None, 0

    def infer(self, inputs):
        x, outputs = inputs["x"], super().infer(inputs).outputs
        self.sample = x[0] if self.sample is None else self.sample
        self.turn += 1
        merged = self.as_sent is AsSent.MERGED and self.turn % 2 and len(x) < 8
        if len(x) in self.sizes or merged:
            outputs["y"][(x == self.sample).all(axis=1)] *= -1
        return Reply(outputs, self.as_sent if merged else AsSent.SURE)


@both_ways
def test_a_fault_at_one_size_lists_that_size(reference):
    result = check_standin(ONLY_ELEVEN, 32, reference, all_sizes=True)
    assert (result.verdict, result.sizes_wrong, result.gross_errors) == ("batch_divergent", (11,), ())


@pytest.mark.parametrize(
    ("standin", "sizes"),
    [
        (StandIn(TOY, (Fault(from_size=6),)), (6, 7, 8)),
        (StandIn(TOY, (Fault(amount=0.02, from_size=6),), noise=4e-4), (6, 7, 8)),
        (StandIn(TOY, (Fault(from_size=3, to_size=3), Fault(from_size=7, to_size=7))), (3, 7)),
        (StandIn(graphs.class_map(), (Fault(output="classes", from_size=7),)), (7, 8)),
        (StandIn(TOY, (Fault(from_size=1),)), (1, 2, 3, 4, 5, 6, 7, 8)),
    ],
    ids=["gross", "subtle", "two faults", "labels", "every size"],
)
def test_every_size_that_showed_the_fault_is_listed(standin, sizes):
    assert check_standin(standin).sizes_wrong == sizes


@both_ways
@pytest.mark.parametrize("times", [0.0, np.nan])
@pytest.mark.parametrize(("size", "nth"), [(3, 1), (8, 2), (1, 10)])
def test_one_glitch_is_one_gross_error(size, nth, times, reference):
    result = check_standin(StandIn(TOY), reference=reference, runner=Glitch(size, nth, times))
    assert (result.verdict, result.gross_errors, result.sizes_wrong) == ("suspect", (size,), (size,))


def test_a_glitch_in_the_answer_that_others_are_compared_with_counts_once():
    assert check_standin(StandIn(TOY), runner=Glitch(1)).gross_errors == (1,)
    assert check_standin(StandIn(TOY), reference=False, runner=Glitch(1)).gross_errors == ()


@pytest.mark.parametrize("doubt", [{"as_sent": AsSent.MERGED}, {"clients": 3}], ids=["merged", "beside clients"])
def test_a_single_row_that_may_have_been_merged_is_not_blamed_on_size_one(doubt):
    result = check_standin(StandIn(TOY), runner=Glitch(1, 10, np.nan, **doubt))
    assert (result.verdict, result.gross_errors) == ("suspect", (2,))


@pytest.mark.parametrize(
    ("share", "verdicts"),
    [
        (0.5, {"batch_divergent": 100}),
        (0.1, {"batch_divergent": 77, "healthy": 23}),
        (0.02, {"batch_divergent": 3, "suspect": 25, "healthy": 72}),
    ],
)
@pytest.mark.slow
def test_the_manuals_figures_for_faults_that_come_at_random(share, verdicts):
    engines = (StandIn(TOY, (Fault(share=share, seed=seed),), noise=1e-3) for seed in range(100))
    assert Counter(check_standin(each, seed=seed).verdict for seed, each in enumerate(engines)) == verdicts


def test_rare_garbage_is_counted_whenever_a_check_meets_it():
    results = [check_standin(StandIn(TOY, (Fault(share=0.02, seed=seed),)), seed=seed) for seed in range(30)]
    assert {result.verdict for result in results} >= {"healthy", "suspect"}
    assert all(bool(result.gross_errors) == (result.verdict == "suspect") for result in results)
    assert not any(1 in result.sizes_wrong for result in results)


@pytest.mark.parametrize(
    ("sizes", "as_sent"),
    [(range(2, 9), AsSent.SURE), (range(1, 9), AsSent.SURE), ((), AsSent.MERGED)],
    ids=["in batches", "against the reference", "when merged"],
)
def test_a_sample_on_a_threshold_is_no_gross_error(sizes, as_sent):
    result = check_standin(StandIn(TOY), runner=TipsAThreshold(sizes, as_sent))
    assert (result.verdict, result.gross_errors, result.sizes_wrong) == ("suspect", (), ())


@pytest.mark.parametrize("spoil", [0.7, np.arange(64) >= 4], ids=["under a half", "one part"])
def test_a_lesser_glitch_is_only_suspect(spoil):
    result = check_standin(StandIn(TOY), runner=Glitch(3, times=spoil))
    assert (result.verdict, result.gross_errors) == ("suspect", ())


def test_a_leading_dimension_that_may_be_no_batch_blames_no_size():
    static = compile_graph("g (float[4, 64] x) => (float[4, 64] y) { y = Softmax<axis=0>(x) }")
    result = check_standin(StandIn(static, (Fault(rows="last"),)), 0, reference=False)
    assert (result.verdict, result.gross_errors, result.sizes_wrong) == ("suspect", (), ())


def test_a_required_size_is_sent_until_it_surely_ran():
    class SeldomSure(StandInRunner):
        elevens = 0

        def infer(self, inputs):
            self.elevens += len(inputs["x"]) == 11
            unsure = len(inputs["x"]) == 11 and self.elevens < 12
            return Reply(super().infer(inputs).outputs, AsSent.POSSIBLY if unsure else AsSent.SURE)

    assert 11 in check_standin(StandIn(TOY), 32, runner=SeldomSure(StandIn(TOY)), also_sizes=[11]).sizes_confirmed


def test_a_check_can_be_told_which_sizes_to_cover(repository, start_triton):
    write_served(repository, "broken", ONLY_ELEVEN, limit=32)
    write_served(repository, "fixed", StandIn(TOY), limit=32)
    triton = start_triton()
    settings = Settings(triton=triton.address)
    with connect(triton) as server:
        broken, fixed = sorted(discover(server, settings).targets, key=lambda model: model.name)
        assert check_model(server, settings, broken).verdict == "healthy"
        assert check_model(server, settings, broken, CheckOptions(also_sizes=frozenset({11}))).sizes_wrong == (11,)
        proof = check_model(server, settings, fixed, CheckOptions(also_sizes=frozenset({11, 33})))
    assert proof.verdict == "healthy"
    assert {11, 33} & set(proof.sizes_confirmed) == {11}
