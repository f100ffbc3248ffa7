"""Faults that only some inputs show, and sound engines that look faulty. The engines are simulated in this process."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.support import graphs
from tests.support.encoders import PER_TOKEN, encoder
from tests.support.graphs import SEQUENCE, integers, scalar, weights
from tests.support.in_process import TOY, InProcessReference, check_standin
from tests.support.paths import PROJECT
from validator.check.evaluate import WITHOUT_REFERENCE
from validator.core.advice import repair_command
from validator.core.errors import InferenceError
from validator.demo.standin import Fault, StandIn, StandInRunner, add_rounding
from validator.demo.toy_model import compile_graph
from validator.runners.base import Reply

both_ways = pytest.mark.parametrize("reference", [True, False], ids=["reference", "no reference"])
SEEDS = range(4)
PICTURE = compile_graph("g (float[n, 3, height, width] x) => (float[n, 3, height, width] y) { y = Tanh(x) }")
PAIRS = compile_graph(
    """g (int64[n, length] input_ids, int64[n, length] token_type_ids) => (float[n, 16] y) {
    words = Gather(vocabulary, input_ids)
    segments = Gather(kinds, token_type_ids)
    both = Add(words, segments)
    y = ReduceMax<keepdims=0>(both, one) }""",
    vocabulary=weights(64, 16),
    kinds=weights(2, 16, seed=1),
    one=integers(1),
)
EMPTY_FROM_THE_THIRD = compile_graph(
    """g (float[n, 64] x) => (float[n, 64] y) { h = Tanh(x)
    first = Slice(h, zero, two, zero)
    rest = Slice(h, two, end, zero)
    empty = Mul(rest, nothing)
    y = Concat<axis=0>(first, empty) }""",
    zero=integers(0),
    two=integers(2),
    end=integers(99),
    nothing=scalar(0),
)
DETECTIONS = compile_graph(
    """g (float[n, 64] x) => (float[found, 4] boxes) { h = MatMul(x, w)
    candidates = Reshape(h, shape)
    scores = Reshape(x, line)
    is_kept = Greater(scores, threshold)
    boxes = Compress<axis=0>(candidates, is_kept) }""",
    w=weights(64, 256),
    shape=integers(-1, 4),
    line=integers(-1),
    threshold=scalar(0.5),
)
DENOISER = compile_graph(
    """g (float[n, 64] sample, float[1] timestep) => (float[n, 64] y) { h = MatMul(sample, w)
    shift = Sin(timestep)
    y = Add(h, shift) }""",
    w=weights(64, 64),
)


class Spoilt(StandInRunner):
    """Its answers are 50% too large whenever `when` holds for the inputs."""

    def __init__(self, standin, when):
        super().__init__(standin)
        self.when = when

    def infer(self, inputs):
        outputs = super().infer(inputs).outputs
        return Reply({name: values * 1.5 for name, values in outputs.items()} if self.when(**inputs) else outputs)


def check_spoilt(graph, when, **how):
    return check_standin(StandIn(graph), runner=Spoilt(StandIn(graph), when), **how)


def failed(result):
    return {check.name for check in result.checks if check.result == "failed"}


def lengths(result):
    return {each.shape["x"][0] for each in result.covered}


@both_ways
@pytest.mark.parametrize("end", [600, 2048, 5000, 20000])
def test_nan_only_at_the_end_of_a_long_profile(end, reference):
    engine = StandIn(SEQUENCE, (Fault("nan", from_size=1, lengths=(end,)),), length_range=(1, end))
    result = check_standin(engine, reference=reference)
    assert (result.verdict, max(lengths(result))) == ("wrong", end)
    assert "finite" in failed(result)


def test_a_profiles_end_beyond_the_memory_limit_is_a_gap():
    result = check_standin(StandIn(SEQUENCE, length_range=(1, 5000)), max_request_bytes=10_000)
    assert (result.verdict, max(lengths(result))) == ("healthy", 2048)
    assert "the longest inputs" in result.unchecked


@pytest.mark.parametrize(("faults", "verdict"), [((), "healthy"), ((Fault("nan", 1, 1, lengths=(512,)),), "wrong")])
def test_a_length_that_the_reference_refuses_is_still_probed(faults, verdict):
    short = InProcessReference(SEQUENCE, length_range=(1, 128))
    result = check_standin(StandIn(SEQUENCE, faults, length_range=(1, 512)), reference=short)
    assert (result.verdict, max(lengths(result))) == (verdict, 512)
    assert "x [512] against the reference" in result.unchecked


@pytest.mark.parametrize("is_struck", [np.greater, np.less], ids=["tall", "wide"])
def test_a_fault_only_where_height_and_width_differ(is_struck):
    assert check_spoilt(PICTURE, lambda x: is_struck(*x.shape[2:]), limit=2).verdict == "wrong"


def test_a_fault_only_where_segment_ids_are_not_zero():
    assert check_spoilt(PAIRS, lambda input_ids, token_type_ids: token_type_ids.any()).verdict == "wrong"
    in_batches = check_spoilt(PAIRS, lambda input_ids, token_type_ids: token_type_ids[1:].any(), reference=False)
    assert (in_batches.verdict, in_batches.safe_batch_size) == ("batch_divergent", 1)
    assert check_standin(StandIn(PAIRS)).verdict == "healthy"


@both_ways
def test_rows_that_come_back_empty_are_never_by_design(reference):
    result = check_standin(StandIn(EMPTY_FROM_THE_THIRD), 0, reference)
    assert (result.verdict, result.sizes_wrong[0], result.blames_export) == ("batch_divergent", 3, reference)
    assert ("a rebuild will not help" in result.reason) is reference


@both_ways
@pytest.mark.parametrize("graph", [DETECTIONS, DENOISER], ids=["an entry for each detection", "a shared input"])
@pytest.mark.parametrize(("faults", "verdict"), [((), "healthy"), (("in batches",), "batch_divergent")])
def test_a_limit_of_0_needs_no_settings(graph, faults, verdict, reference):
    def in_batches(x=None, sample=None, timestep=None):
        return bool(faults) and len(sample if x is None else x) > 1

    for seed in SEEDS:
        result = check_spoilt(graph, in_batches, limit=0, reference=reference, seed=seed)
        assert (result.verdict, max(result.sizes_confirmed)) == (verdict, 8), result.reason


def record(graph, folder, requests, **rounding):
    folder.mkdir()
    for number, inputs in enumerate(requests):
        np.savez(folder / f"{number}.npz", **inputs, **StandInRunner(StandIn(graph, **rounding)).infer(inputs).outputs)
    return {"samples": str(folder)}


@pytest.mark.parametrize(("off_by", "is_healthy"), [(0.002, True), (0.17, False)])
def test_token_embeddings_of_mixed_lengths_against_their_recorded_answers(off_by, is_healthy, tmp_path):
    graph, rng = encoder(PER_TOKEN), np.random.default_rng(0)
    texts = [{"input_ids": rng.integers(1, 64, (1, n)), "attention_mask": np.ones((1, n), int)} for n in range(5, 25)]
    engine = StandIn(graph, (Fault("scale", off_by, from_size=1),))
    result = check_standin(engine, reference=False, model=record(graph, tmp_path / "samples", texts))
    assert (result.verdict == "healthy") is is_healthy
    assert result.reference_divergence == pytest.approx(off_by, rel=0.1)


@pytest.mark.parametrize("seed", SEEDS)
def test_only_onnx_runtime_may_tighten_the_limit_for_batches(seed, tmp_path):
    engine, rows = StandIn(TOY, noise=0.006, batch_noise=0.015), np.random.default_rng(seed).normal(size=(16, 1, 64))
    recorded = record(TOY, tmp_path / "samples", [{"x": row.astype(np.float32)} for row in rows], noise=0.0061)
    predecessor = InProcessReference(TOY, is_engine=True, noise=0.0061)
    for how in ({"reference": predecessor}, {"reference": False, "model": recorded}):
        result = check_standin(engine, seed=seed, **how)
        assert (result.verdict, result.safe_batch_size) == ("healthy", 8)
        assert result.reference and result.batch_divergence > 0.015
    assert failed(check_standin(StandIn(TOY, noise=1e-4, batch_noise=0.015), seed=seed)) == {"batch_precision"}


@both_ways
def test_top_ten_ids_with_near_ties_are_healthy_on_every_seed(reference):
    engine = StandIn(graphs.top_ten_per_frame(0.003))
    results = (check_standin(engine, reference=reference and graphs.top_ten_per_frame(), seed=n) for n in range(12))
    assert {result.verdict for result in results} == {"healthy"}


def test_samples_take_no_generated_length_away(tmp_path):
    engine = StandIn(SEQUENCE, (Fault(from_size=7, lengths=(512,)),), length_range=(1, 512))
    np.savez(tmp_path / "s.npz", x=np.random.default_rng(0).normal(size=(8, 20)).astype(np.float32))
    given = {"samples": str(tmp_path / "s.npz")}
    result = check_standin(engine, model=given)
    assert (result.verdict, result.safe_batch_size) == ("batch_divergent", 6)
    only_samples = check_standin(engine, model={**given, "generated_inputs": False})
    assert (only_samples.verdict, lengths(only_samples)) == ("healthy", {20})


def test_a_fault_that_the_samples_do_not_show_names_the_setting_that_leaves_it_out(tmp_path):
    np.savez(tmp_path / "s.npz", x=np.random.default_rng(0).uniform(0, 0.1, (8, 64)).astype(np.float32))
    given = {"samples": str(tmp_path / "s.npz")}
    clips = check_spoilt(TOY, lambda x: np.abs(x).max() > 1, model=given)
    assert (clips.verdict, "`generated_inputs: false`" in clips.reason) == ("wrong", True)
    assert (
        check_spoilt(TOY, lambda x: np.abs(x).max() > 1, model={**given, "generated_inputs": False}).verdict
        == "healthy"
    )
    assert "generated_inputs" not in check_spoilt(TOY, lambda x: True, model=given).reason


@both_ways
def test_an_engine_whose_answers_keep_changing_a_little_is_wrong_and_not_capped(reference):
    class Unstable(StandInRunner):
        def infer(self, inputs):
            y = super().infer(inputs).outputs["y"]
            return Reply({"y": y * (1 + 0.04 * np.random.default_rng(self._executions).normal(size=y.shape))})

    result = check_standin(StandIn(TOY), reference=reference, runner=Unstable(StandIn(TOY)))
    assert (result.verdict, result.cap) == ("wrong", None)
    assert "repeatable" in failed(result)


def test_a_nudge_turns_a_steady_error_in_batches_from_a_doubt_into_a_fault():
    steady = check_standin(StandIn(TOY, (Fault("scale", 0.1),), noise=0.001), reference=False)
    assert (steady.verdict, steady.safe_batch_size, steady.batch_limit) == ("batch_divergent", 1, 0.06)
    coarse = check_standin(StandIn(TOY, (Fault("scale", 0.1),), noise=0.02), reference=False)
    assert (coarse.verdict, coarse.batch_limit) == ("suspect", 0.15)


@both_ways
def test_a_batch_may_move_an_answer_as_far_as_a_nudge_does(reference):
    coarse = StandIn(TOY, noise=0.04, batch_noise=0.04)
    assert check_standin(coarse, reference=reference, model={"precision": "bf16"}).verdict == "healthy"


@pytest.mark.parametrize("seed", SEEDS)
def test_a_few_samples_may_be_far_more_sensitive_than_the_rest(seed):
    """As real speech is in Whisper under bf16."""

    class Sensitive(StandInRunner):
        def infer(self, inputs):
            y, is_sensitive = super().infer(inputs).outputs["y"], inputs["x"][:, :1] > 0.8
            return Reply({"y": np.where(is_sensitive, add_rounding(y, 0.03, kernel=len(y) == 4), y)})

    assert check_standin(StandIn(TOY), reference=False, runner=Sensitive(StandIn(TOY)), seed=seed).verdict == "healthy"


def test_a_fault_is_worded_from_its_smallest_size_where_a_doubt_sets_the_cap():
    result = check_standin(StandIn(TOY, (Fault("scale", 0.045, to_size=2), Fault(from_size=3))), reference=False)
    assert result.summary == "Wrong in batches of 3 or more: answers are off by 100%. Safe batch size: 1."


def test_shapes_take_no_generated_length_away_unless_told_to():
    engine, shapes = StandIn(SEQUENCE, length_range=(1, 512)), {"shapes": {"x": [[20]]}}
    assert lengths(check_standin(engine, model=shapes)) > {20, 512}
    assert lengths(check_standin(engine, model={**shapes, "generated_inputs": False})) == {20}


def test_the_manuals_example_of_a_new_check_works(monkeypatch):
    manual = (PROJECT / "docs/architecture.md").read_text()
    exec(re.search(r"# Adding a check.*?```python\n(.*?)```", manual, re.S)[1], example := {})
    monkeypatch.setitem(WITHOUT_REFERENCE, "after_full", example["check"])
    sizes = [0]

    def after_a_full_batch(x):
        sizes.append(len(x))
        return sizes[-2:] == [8, 1]

    assert "after_full" in failed(check_spoilt(TOY, after_a_full_batch))
    assert {check.name: check.result for check in check_standin(StandIn(TOY)).checks}["after_full"] == "passed"


def test_an_engine_with_both_faults_is_wrong_and_still_capped():
    result = check_standin(StandIn(TOY, (Fault("scale", 0.25, from_size=1), Fault(from_size=4))))
    assert (result.verdict, result.safe_batch_size, result.cap) == ("wrong", None, 3)
    assert failed(result) >= {"accuracy", "batch"}


def test_rows_that_barely_affect_each_other_in_the_reference_excuse_no_garbage():
    text = """g (float[n, 64] x) => (float[n, 64] y) { q, step, zero = DynamicQuantizeLinear(x)
    y = DequantizeLinear(q, step, zero) }"""
    result = check_standin(StandIn(compile_graph(text), (Fault(from_size=4, to_size=6),)), 0)
    assert (result.verdict, result.sizes_wrong) == ("batch_divergent", (4, 5, 6))


@pytest.mark.parametrize(("reference", "verdict"), [(True, "healthy"), (False, "inconclusive")])
def test_scores_for_all_pairs_of_rows_are_no_fault(reference, verdict):
    text = "g (float[q, 16] a, float[d, 16] b) => (float[q, d] y) { across = Transpose(b)\n y = MatMul(a, across) }"
    assert check_standin(StandIn(compile_graph(text), profiles=((1, 64),)), 0, reference).verdict == verdict


def test_nan_that_positive_inputs_do_not_cure_costs_no_negative_ones():
    class ClipsInBatches(StandInRunner):
        def infer(self, inputs):
            return super().infer({"x": np.maximum(inputs["x"], 0) if len(inputs["x"]) > 1 else inputs["x"]})

    engine = StandIn(SEQUENCE, (Fault("nan", from_size=1, lengths=(300,)),), length_range=(1, 300))
    result = check_standin(engine, 4, False, {"shapes": {"x": [[300]]}}, ClipsInBatches(engine))
    assert (result.verdict, result.cap, "Negative inputs" in result.reason) == ("wrong", 1, False)


def test_a_decoders_length_is_varied_with_its_mask_and_no_reference():
    graph = compile_graph(
        """g (float[n, a] source, float[n, b] decoder_input, float[n, b] decoder_mask) => (float[n, b] y) {
        memory = ReduceMax(source, one)
        kept = Mul(decoder_input, decoder_mask)
        y = Add(kept, memory) }""",
        one=integers(1),
    )

    def apart(source, decoder_input, decoder_mask):
        return len(source) > 1 and source.shape != decoder_input.shape

    assert check_spoilt(graph, apart, limit=2, reference=False).verdict == "batch_divergent"


def test_a_state_whose_batch_is_its_second_axis_is_not_shared():
    graph = compile_graph("g (float[n, 8] x, float[2, n, 8] state) => (float[2, n, 8] y) { y = Add(x, state) }")
    given = {"shapes": {"x": [[4, 8]], "state": [[2, 4, 8]]}}
    assert check_spoilt(graph, lambda x, state: len(x) == 4, limit=0, model=given).verdict == "wrong"


def test_with_a_limit_of_0_the_batches_past_the_sweep_are_named_unless_the_profile_ends_first():
    assert check_standin(StandIn(TOY), 0).unchecked == ("batches above 8",)
    assert check_standin(StandIn(TOY, profiles=((1, 4),)), 0).unchecked == ()


def test_no_repair_is_advised_that_could_not_keep_a_shared_input():
    result = check_spoilt(DENOISER, lambda sample, timestep: len(sample) > 1, limit=0)
    with_file = replace(result, reference=replace(result.reference, onnx_path=Path("model.onnx")))
    assert (result.verdict, repair_command(with_file, None)) == ("batch_divergent", None)


@both_ways
@pytest.mark.parametrize(
    ("faults", "expected"), [((), ("healthy", 8)), ((Fault(from_size=7),), ("batch_divergent", 6))]
)
def test_one_sensitive_token_of_one_sample_is_no_doubt_and_lowers_no_cap(faults, expected, reference):
    """On an H200, T5 moved such a token by 14% in every batch, and its whole row by 0.45%."""

    class OneToken(StandInRunner):
        sensitive = None

        def infer(self, inputs):
            ids, y = inputs["input_ids"], super().infer(inputs).outputs["y"].copy()
            self.sensitive = ids[0] if self.sensitive is None else self.sensitive
            y[(ids == self.sensitive).all(axis=1) & (len(ids) > 1), 0] *= 1.2
            return Reply({"y": y})

    engine = StandIn(encoder(PER_TOKEN), faults, noise=0.002, length_range=(512, 512))
    result = check_standin(
        engine, reference=reference and InProcessReference(engine.onnx, is_engine=True), runner=OneToken(engine)
    )
    assert (result.verdict, result.safe_batch_size) == expected, result.reason
    assert max(error for each in result.measurements for error in each.row_errors) > 0.005


def test_a_model_with_a_shared_input_that_refuses_everything_is_inconclusive():
    class Refuses:
        def infer(self, inputs):
            raise InferenceError("no")

    text = "g (float[n, 8] x, float[1] step) => (float[1, 8] y) { h = ReduceMax(x, zero)\n y = Add(h, step) }"
    result = check_standin(StandIn(compile_graph(text, zero=integers(0))), 0, reference=False, runner=Refuses())
    assert (result.verdict, result.errored, result.summary) == ("inconclusive", True, "Requests failed: no")
