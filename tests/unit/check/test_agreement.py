"""Predictions on real samples, and `min_agreement`, on simulated engines in this process."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.support import graphs
from tests.support.in_process import check_standin
from tests.support.predicting import ROUNDED, TIES, TRUTH, write_samples
from tests.support.simulated_batcher import LOADS, STEADY, Busy
from validator.core.results_json import result_from_json, result_json
from validator.demo.standin import Fault, StandIn, StandInRunner
from validator.demo.toy_model import compile_graph


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    return write_samples(tmp_path_factory.mktemp("samples"))


@pytest.fixture
def check(samples):
    def check(graph, *faults, minimum=None, load=None, reference=TRUTH, model=None, seed=1, **how):
        standin = StandIn(graph, faults)
        check.runner = load and Busy(standin, load, seed)
        model = {"samples": samples, "min_agreement": minimum, **(model or {})}
        return check_standin(standin, reference=reference, model=model, runner=check.runner, seed=seed, **how)

    return check


def counts(result):
    return result.verdict, result.agreement.agreed, result.agreement.of, result.agreement.batch_size


def test_every_sample_is_counted_and_those_that_differ_are_named(check):
    result = check(ROUNDED)
    assert counts(result) == ("healthy", 24, 28, 1)
    assert [int(Path(source).name[:2]) for source in result.agreement.differing] == list(TIES)
    assert "Alone, top-1 agrees on 24 of 28 predictions (output logits)." in result.details
    assert (result.unchecked, result.failing_sample) == ((), None)


def test_without_samples_there_is_none():
    assert result_json(check_standin(StandIn(TRUTH)))["agreement"] is None


def test_recorded_outputs_serve_as_the_reference(check, tmp_path):
    result = check(ROUNDED, minimum=0.9, reference=False, model={"samples": write_samples(tmp_path, recorded=True)})
    assert counts(result) == ("wrong", 24, 28, 1)


def test_at_the_minimum_it_is_healthy(check):
    assert check(ROUNDED, minimum=round(24 / 28, 12)).verdict == "healthy"


def test_below_the_minimum_it_is_wrong_with_evidence_that_survives_json(check):
    result = check(ROUNDED, minimum=0.995)
    assert (*counts(result), result.safe_batch_size, result.sizes_wrong) == ("wrong", 24, 28, 1, None, (1,))
    assert "alone, top-1 agrees on 24 of 28 predictions (output logits), below the `min_ag" in result.summary
    assert "99.5%" in result.reason
    assert "09.npz" in result.failing_sample
    assert result.failing_sample in result.reason
    assert (result.evidence.outputs["logits"].argmax(), result.evidence.expected["logits"].argmax()) == (1, 0)
    fields = json.loads(json.dumps(result_json(result)))
    assert fields["agreement"] == {"kind": "top1", "agreed": 24, "of": 28}
    assert result_from_json(fields) == replace(result, measurements=())


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ({"model": {"samples": []}}, "it needs real `samples`"),
        ({"reference": False}, "it needs a `reference`"),
        ({"reference": graphs.SEQUENCE}, "the reference did not run"),
        ({"model": {"outputs": {"logits": {"agreement": "none"}}}}, "no output has predictions to count"),
    ],
)
def test_a_minimum_that_cannot_be_applied_is_never_healthy(check, how, words):
    result = check(TRUTH, minimum=0.9, **how)
    assert (result.verdict, result.agreement, "min_agreement" in result.unchecked) == ("inconclusive", None, True)
    assert result.reason.startswith("`min_agreement` could not be applied")
    assert words in result.reason


def test_a_batch_fault_is_counted_in_batches_and_keeps_its_cap(check):
    result = check(TRUTH, Fault("leak", from_size=3), minimum=1)
    # Every row gets the first one's answer, which is right for 4 of them and, by chance, for a few others.
    assert (*counts(result), result.safe_batch_size) == ("batch_divergent", pytest.approx(6, abs=2), 28, 8, 2)
    assert (result.unchecked, result.failing_sample[-4:] in result.reason) == ((), True)
    assert result.failing_sample == result.evidence.sources[result.evidence.row]


def test_a_fault_at_one_size_is_counted_at_that_size(check):
    assert counts(check(TRUTH, Fault("nan", from_size=6, to_size=6))) == ("batch_divergent", 0, 28, 6)


def test_no_cap_lifts_an_engine_that_is_below_the_minimum_alone(check):
    assert counts(check(ROUNDED, Fault("nan"), minimum=0.9)) == ("wrong", 24, 28, 1)


def test_a_waiting_cap_costs_no_further_probe(check):
    silent = {"outputs": {"logits": {"agreement": "none"}}}
    result, without = (check(TRUTH, Fault("nan"), minimum=1, can_contain=True, model=each) for each in (None, silent))
    assert counts(result) == ("batch_divergent", 0, 3, 8)
    assert result.rows_sent == without.rows_sent
    assert result.unchecked[:2] == ("min_agreement", "predictions on 25 of 28 samples")


@pytest.mark.parametrize("load", LOADS)
def test_beside_clients_a_batch_fault_is_never_wrong_and_only_full_batches_are_added(check, load):
    for seed in range(3):
        check(TRUTH, Fault("nan"), load=LOADS[load], seed=seed, model={"outputs": {"logits": {"agreement": "none"}}})
        before = len(check.runner.sent)
        result = check(TRUTH, Fault("nan"), load=LOADS[load], seed=seed, minimum=1)
        assert counts(result) == ("batch_divergent", 0, 28, 8)
        assert set(check.runner.sent[before:]) <= {8}
        assert len(check.runner.sent) <= before + 4


def test_beside_clients_a_wrong_size_that_they_could_join_is_not_sent_again(check):
    fault = Fault("nan", from_size=2, to_size=7)
    without = check(TRUTH, fault, load=STEADY, model={"outputs": {"logits": {"agreement": "none"}}})
    result = check(TRUTH, fault, load=STEADY)
    assert (result.verdict, result.agreement.agreed, result.rows_sent) == ("batch_divergent", 0, without.rows_sent)
    assert "predictions on 23 of 28 samples" in result.unchecked


@pytest.mark.parametrize("load", LOADS)
def test_the_minimum_holds_beside_clients(check, load):
    assert counts(check(ROUNDED, minimum=0.99, load=LOADS[load])) == ("wrong", 24, 28, 1)


def test_a_prediction_that_flips_only_in_some_merges_is_not_held_against_single_rows(samples):
    class RoundsWhenMerged(Busy):
        def infer(self, inputs, apart=False):
            merges, reply = len(self.merged_at), super().infer(inputs, apart)
            if self.merged_at[merges:] == [2]:
                flipped.extend(rounding.infer(inputs).outputs["logits"].argmax(1) != reply.outputs["logits"].argmax(1))
                return replace(reply, outputs=rounding.infer(inputs).outputs)
            return reply

    standin, rounding, flipped = StandIn(TRUTH), StandInRunner(StandIn(ROUNDED)), []
    for seed in range(4):
        runner = RoundsWhenMerged(standin, STEADY, seed)
        result = check_standin(standin, model={"samples": samples, "min_agreement": 1}, runner=runner, seed=seed)
        assert counts(result) == ("healthy", 28, 28, 1)
    assert any(flipped)


def test_samples_of_shapes_that_the_sweep_left_out_are_counted(tmp_path):
    for length in range(4, 14):
        np.savez(tmp_path / f"{length}.npz", x=np.random.default_rng(length).random((1, length), np.float32))
    standin = StandIn(graphs.SEQUENCE, (Fault("nan", from_size=1, lengths=(5,)),))
    result = check_standin(standin, limit=2, model={"samples": str(tmp_path), "min_agreement": 1})
    assert counts(result) == ("wrong", 9, 10, 1)
    assert "5.npz" in result.failing_sample


def test_what_the_reference_does_not_cover_is_said():
    both = compile_graph("g (float[n, 64] x) => (float[n, 64] y, float[n, 64] z) { y = Tanh(x)\n z = Sin(x) }")
    lacking = check_standin(StandIn(both), reference=graphs.SEQUENCE)
    assert lacking.unchecked == ("output z against the reference",)
    for faults, reference, words in (
        ((), False, "there is no reference"),
        ((Fault(),), False, "there is no reference"),
        ((), TRUTH, "the reference did not run"),
    ):
        result = check_standin(StandIn(both, faults), reference=reference)
        assert (result.unchecked, words in result.reason) == (("answers against a reference",), True)


def test_a_cap_of_ours_names_the_batches_that_it_hides():
    result = check_standin(StandIn(TRUTH), limit=2).under_cap(8).under_cap(8)
    assert (result.unchecked, result.reason.count("cap of 2")) == (("batches above 2",), 1)
