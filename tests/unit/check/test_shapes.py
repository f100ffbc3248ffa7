"""Padding, profiles and guessed batch axes, on simulated engines in this process."""

import numpy as np
import pytest

from tests.support import graphs
from tests.support.encoders import (
    ATTENTION,
    CONSTANTS,
    CUT_TO_LONGEST,
    JUNK_IN_PADDING,
    MASKS,
    PER_TOKEN,
    POOLED,
    WAVEFORM,
    ZERO_LINES,
    encoder,
    text_lines,
)
from tests.support.in_process import TOY, check_standin
from validator.core.settings import ModelSettings
from validator.core.tensors import Sample, TensorSpec
from validator.demo.standin import Fault, StandIn
from validator.demo.toy_model import compile_graph
from validator.inputs.padding import with_padding, without_padding
from validator.inputs.shapes import further_ranges
from validator.runners.base import Reply

both_ways = pytest.mark.parametrize("reference", [True, False])


def specs(**shapes):
    return [TensorSpec(name, np.dtype(np.int64), shape) for name, shape in shapes.items()]


def padded(inputs, /, **settings):
    declared = specs(**{name: values.shape for name, values in inputs.items()})
    return [each.inputs for each in with_padding([Sample(inputs)] * 8, declared, ModelSettings(**settings))]


class TestPadding:
    IDS, FULL = np.full(20, 7), np.ones(20, int)

    def test_masks_lengths_and_ids_agree(self):
        rows = padded({"ids": self.IDS, "mask": self.FULL, "lengths": np.array([20]), "max_len": np.array([20])})
        assert [row["lengths"].item() for row in rows] == [10, 6, 14, 20, 8, 12, 9, 20]
        for row in rows:
            assert np.array_equal(row["ids"], 7 * row["mask"])
            assert (row["mask"].sum(), row["max_len"]) == (row["lengths"], 20)

    def test_other_masks_and_set_values_stay_full(self):
        pixels = padded({"image": np.ones((3, 32, 32)), "pixel_mask": np.ones((32, 32), int)})
        set_by_hand = padded({"ids": self.IDS, "mask": self.FULL}, inputs={"mask": {"value": 1}})
        assert all(values.all() for row in pixels + set_by_hand for values in row.values())

    @pytest.mark.parametrize(
        ("name", "mask", "kept"),
        [
            ("attention_mask", [0, 1, 1, 1], [0, 1, 1, 1]),
            ("attention_mask", [0, 0, 0, -10000], [1, 1, 1, 0]),
            ("padding_mask", [0, 0, 0, 1], [1, 1, 1, 0]),
            ("padding_mask", [1, 1, 1, 0], [1, 1, 1, 0]),
        ],
    )
    def test_only_axes_of_the_sequence_are_blanked(self, name, mask, kept):
        inputs, outputs = {"ids": np.ones(4), name: np.array(mask)}, {"tokens": np.ones(4), "pooled": np.ones(4)}
        left = without_padding(outputs, inputs, specs(tokens=(-1,), pooled=(4,)), specs(ids=(-1,), **{name: (-1,)}))
        assert (left["tokens"].tolist(), left["pooled"].tolist()) == (kept, [1] * 4)

    def test_subsampled_frames_are_blanked_past_their_stated_length(self):
        inputs = {"features": np.ones((80, 16)), "length": np.array(8)}
        outputs = {"frames": np.ones(4), "encoded_lengths": np.array(2)}
        left = without_padding(outputs, inputs, specs(frames=(-1,)), specs(features=(80, -1), length=()))
        assert left["frames"].tolist() == [1, 1, 0, 0]

    @pytest.mark.parametrize("mask", MASKS)
    def test_junk_in_padding_hides_no_fault(self, mask):
        engine, truth = (encoder(ending, mask) for ending in (JUNK_IN_PADDING, PER_TOKEN))
        assert check_standin(StandIn(engine), reference=truth).verdict == "healthy"
        assert check_standin(StandIn(engine, (Fault("scale", 0.1),)), reference=truth).safe_batch_size == 1

    def test_a_fault_in_the_last_token_shows_on_the_full_samples(self):
        tail = "last = Equal(place, end)\n flag = Unsqueeze(last, two)\n y = Where(flag, nothing, words)"
        engine = encoder(f"end = ReduceMax(place)\n {tail}")
        assert check_standin(StandIn(engine), reference=encoder(PER_TOKEN)).verdict == "wrong"

    def test_an_output_cut_to_the_longest_is_still_judged_closely(self):
        assert check_standin(StandIn(encoder(CUT_TO_LONGEST), (Fault("scale", 0.08),))).safe_batch_size == 1

    @pytest.mark.parametrize(("shift", "verdict", "safe"), [(0.08, "batch_divergent", 1), (0.03, "suspect", 8)])
    def test_with_no_reference_full_rows_get_a_sweep_of_their_own(self, shift, verdict, safe):
        class Reranker:
            """As a real one: only full rows score near 0, and every row but the first is too high."""

            def infer(self, inputs):
                scores = 0.2 * np.sin(inputs["input_ids"].sum(1)) - 0.3 - 12 * (1 - inputs["attention_mask"].mean(1))
                scores[1:] += shift
                return Reply({"y": np.repeat(scores[:, None], 16, 1).astype(np.float32)})

        result = check_standin(StandIn(encoder(POOLED)), reference=False, runner=Reranker())
        assert (result.verdict, result.safe_batch_size) == (verdict, safe)
        assert " and no padding, in output y" in result.details[0]

    def test_a_reference_that_takes_no_padding(self):
        result = check_standin(StandIn(encoder(f"odd = Div(masked, column)\n {POOLED.replace('masked', 'odd')}\n")))
        assert (result.verdict, result.unchecked) == ("healthy", ("the longest inputs", "padded inputs"))


@pytest.mark.parametrize(
    ("ranges", "listed", "found"),
    [
        ([(1, 128)], 1, []),
        ([(1, 128), (129, 384)], 1, [(129, 384)]),
        ([(128, 128), (256, 256), (384, 384)], 3, [(256, 256), (384, 384)]),
        ([(256, 512), (1, 64)], 2, [(64, 64)]),
    ],
)
def test_further_ranges(ranges, listed, found):
    assert list(further_ranges(*ranges[0], listed, lambda n: any(a <= n <= b for a, b in ranges))) == found


class TestGaps:
    def test_lengths_outside_the_profile_are_no_gap(self):
        assert check_standin(StandIn(graphs.SEQUENCE, length_range=(24, 96))).unchecked == ()

    def test_audio_in_a_profile_too_long_to_reach(self):
        standin = StandIn(WAVEFORM, (Fault(lengths=(16000,)),), length_range=(400, 96_000_000))
        result = check_standin(standin)
        assert (result.verdict, result.unchecked) == ("batch_divergent", ("x [96000000]",))

    def test_lengths_that_the_reference_refuses(self):
        short = compile_graph(
            """g (float[n, length] x) => (float[n, length] y) { size = Shape<start=1>(x)
            shift = Gather(table, size)
            moved = Add(x, shift)
            y = Tanh(moved) }""",
            table=np.zeros(200, np.float32),
        )
        result = check_standin(StandIn(graphs.SEQUENCE, length_range=(1, 512)), reference=short)
        assert (result.verdict, result.unchecked) == ("healthy", ("x [512] against the reference",))

    def test_sample_shapes_that_are_left_out(self, tmp_path):
        for length in range(20, 26):
            np.save(tmp_path / f"{length}.npy", np.random.default_rng(length).random(length, np.float32))
        result = check_standin(StandIn(graphs.SEQUENCE, length_range=(1, 64)), model={"samples": str(tmp_path)})
        assert (result.verdict, result.unchecked) == ("healthy", ("2 of 6 sample shapes",))


class TestWithNoLimit:
    POSITIONS = "count = Shape<end=1>(x)\n used = Slice(table, zero, count, zero)\n y = Add(x, used)"

    @pytest.mark.parametrize(
        "body",
        [POSITIONS, "y = Softmax<axis=0>(x)", "faint = Mul(x, little)\n sums = CumSum(faint, zero)\n y = Add(x, sums)"],
        ids=["positions", "softmax", "faint sums"],
    )
    @pytest.mark.parametrize("profiles", [(), ((4, 64),)])
    def test_tokens_are_no_fault(self, body, profiles):
        constants = {"table": 3 * graphs.weights(64, 64), "little": graphs.scalar(0.09), **CONSTANTS}
        graph = compile_graph(f"g (float[tokens, 64] x) => (float[tokens, 64] y) {{ {body} }}", **constants)
        result = check_standin(StandIn(graph, profiles=profiles), 0, reference=False)
        assert (result.verdict, result.unchecked[0]) == ("inconclusive", "all batch sizes"), result.reason

    def test_a_fault_in_a_model_of_tokens(self):
        assert check_standin(StandIn(ATTENTION, (Fault(),)), 0).verdict == "wrong"

    @pytest.mark.parametrize(
        "fault",
        [Fault(same_at_every_size=True), Fault("leak"), Fault("nan"), Fault("zeros", rows="last"), Fault(from_size=8)],
        ids=repr,
    )
    def test_a_batch_fault_needs_no_reference(self, fault):
        assert check_standin(StandIn(TOY, (fault,)), 0, reference=False).verdict == "batch_divergent"

    @both_ways
    def test_the_batch_between_time_and_classes(self, reference):
        result = check_standin(StandIn(text_lines("width"), ZERO_LINES), 0, reference)
        assert result.verdict == "batch_divergent"
        assert result.evidence.outputs["y"].shape[1:] == (result.evidence.size, 37)

    def test_an_inner_variable_axis_that_counts_something_else(self):
        graph = compile_graph(
            """g (float[n, 64] x) => (float[2, found] y) { kept = Greater(x, nothing)
            places = NonZero(kept)
            y = Cast<to=1>(places) }""",
            **CONSTANTS,
        )
        result = check_standin(StandIn(graph), 0)
        assert (result.verdict, result.unchecked) == ("healthy", ("batches above 1",))
