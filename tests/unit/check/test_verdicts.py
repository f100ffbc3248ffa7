"""The probing loop against simulated engines.

tests/integration/check/test_fault_kinds.py repeats each kind behind the real Triton.
"""

import numpy as np
import pytest

from tests.support import graphs
from tests.support.in_process import TOY, check_standin
from validator.core.errors import InferenceError
from validator.demo.standin import Fault, StandIn, StandInRunner
from validator.demo.toy_model import compile_graph, toy_onnx
from validator.inputs.batches import row_budget

both_ways = pytest.mark.parametrize("reference", [True, False], ids=["reference", "no reference"])
some_seeds = pytest.mark.parametrize("seed", range(5))


def faulty(graph=TOY, **fault):
    return StandIn(graph, (Fault(**fault),), noise=1e-3)


@both_ways
@pytest.mark.parametrize("first_wrong", [2, 3, 6, 9, 33, 40, 64])
def test_the_safe_size_is_exact(first_wrong, reference):
    result = check_standin(faulty(from_size=first_wrong), 64, reference)
    assert (result.verdict, result.safe_batch_size) == ("batch_divergent", first_wrong - 1)
    assert result.evidence.size == first_wrong


@both_ways
@some_seeds
@pytest.mark.parametrize(
    "standin",
    [
        faulty(effect="nan", rows="later"),
        faulty(effect="zeros", rows="last"),
        faulty(effect="leak"),
        faulty(effect="zeros", rows="past_previous_size"),
        faulty(effect="truncate"),
        faulty(first_value_above=0.5),
        faulty(every=2),
        faulty(graphs.WIDE, effect="zeros", patch=32),
        faulty(graphs.MAJOR_AND_MINOR, output="minor"),
        faulty(graphs.ONE_NUMBER),
        faulty(graphs.MASKED, effect="scale"),
        faulty(graphs.class_map(), output="classes", rows="last"),
        faulty(graphs.class_map(), output="positive"),
        faulty(graphs.top_k(), output="indices"),
        faulty(graphs.detector(), effect="scale", amount=0.25, output="det_boxes", rows="later"),
        faulty(graphs.detector(), effect="zeros", output="num_dets", rows="later"),
    ],
    ids=lambda standin: str({k: v for k, v in vars(standin.faults[0]).items() if v != getattr(Fault, k)}),
)
def test_batch_faults_are_capped_at_one(standin, reference, seed):
    result = check_standin(standin, reference=reference, seed=seed)
    assert (result.verdict, result.safe_batch_size) == ("batch_divergent", 1), result.reason


@both_ways
@some_seeds
@pytest.mark.parametrize(
    "standin",
    [
        faulty(effect="nan", from_size=1),
        faulty(effect="nan", from_size=1, first_value_above=0.3),
        faulty(effect="stale", from_size=1),
        faulty(from_size=1, every=2),
    ],
    ids=["nan", "nan for some", "stale", "unstable"],
)
def test_faults_that_no_cap_cures_are_wrong(standin, reference, seed):
    result = check_standin(standin, reference=reference, seed=seed)
    assert (result.verdict, result.safe_batch_size) == ("wrong", None), result.reason


@both_ways
@some_seeds
@pytest.mark.parametrize(
    ("make", "noise"),
    [(graphs.class_map, 0.01), (graphs.top_k, 0.01), (graphs.detector, 0.005)],
    ids=["map", "top", "nms"],
)
def test_ties_order_and_padding_are_no_fault(make, noise, reference, seed):
    result = check_standin(StandIn(make(noise)), reference=reference and make(), seed=seed)
    assert result.verdict == "healthy", result.reason


def test_a_detector_with_other_names_needs_its_count_named():
    engine, truth = (graphs.detector(noise, names=("n", "a", "b")) for noise in (0.005, 0))
    listed = {"valid_count": "n", "unordered": True}
    assert check_standin(StandIn(engine), reference=truth).verdict == "batch_divergent"
    assert (
        check_standin(StandIn(engine), reference=truth, model={"outputs": {"a": listed, "b": listed}}).verdict
        == "healthy"
    )


@both_ways
@pytest.mark.parametrize("graph", [graphs.CONSTANT, graphs.detector(threshold=2)], ids=["constant", "no detections"])
def test_outputs_that_ignore_the_inputs_prove_nothing(graph, reference):
    result = check_standin(StandIn(graph), reference=reference)
    assert result.verdict == "inconclusive"
    assert "samples" in result.reason


def test_a_batch_of_one_with_no_reference_compares_nothing():
    assert check_standin(StandIn(TOY), 1, reference=False).verdict == "inconclusive"
    assert check_standin(StandIn(TOY), 1).verdict == "healthy"


@pytest.mark.parametrize(
    ("amount", "limits", "verdict"),
    [(0.04, {}, "suspect"), (0.04, {"batch": 0.01}, "wrong"), (0.1, {}, "wrong"), (0.5, {}, "wrong")],
)
def test_wrong_only_alone_is_never_capped(amount, limits, verdict):
    result = check_standin(faulty(from_size=1, to_size=1, amount=amount), model={"limits": limits})
    assert (result.verdict, result.cap) == (verdict, None)


def test_a_subtle_fault_is_found_by_the_engines_own_error():
    subtle = StandIn(TOY, (Fault(amount=0.0133),), noise=4e-4)
    assert check_standin(subtle).verdict == "batch_divergent"
    assert check_standin(StandIn(TOY, noise=0.015, batch_noise=0.018)).verdict == "healthy"


def test_an_engine_that_is_exact_alone_gives_no_yardstick():
    assert check_standin(StandIn(TOY, batch_noise=0.018)).verdict == "suspect"


def test_int8_widens_only_the_limit_against_the_reference():
    int8 = {"precision": "int8"}
    assert check_standin(StandIn(TOY, noise=0.22)).verdict == "wrong"
    assert check_standin(StandIn(TOY, noise=0.22), model=int8).verdict == "healthy"
    assert check_standin(StandIn(TOY, (Fault(amount=0.3),), noise=0.22), model=int8).verdict == "batch_divergent"


def test_limits_can_be_overridden_per_model_and_per_output():
    standin = faulty(graphs.MAJOR_AND_MINOR, output="minor", amount=0.05)
    loose = {"limits": {"batch": 0.2}}
    assert check_standin(standin).verdict == "batch_divergent"
    assert check_standin(standin, model=loose).verdict == "healthy"
    assert check_standin(standin, model={"outputs": {"minor": loose}}).verdict == "healthy"
    assert check_standin(standin, model={"outputs": {"major": loose}}).verdict == "batch_divergent"
    assert check_standin(standin, model={"outputs": {"minor": {"ignore": True}}}).verdict == "healthy"
    assert check_standin(StandIn(TOY, noise=0.01), model={"limits": {"reference": 1e-3}}).verdict == "wrong"


def test_a_misspelt_tensor_in_the_settings_is_no_pass():
    result = check_standin(StandIn(TOY), model={"outputs": {"z": {"ignore": True}}})
    assert result.verdict == "inconclusive"
    assert "names z" in result.reason


def test_one_glitch_is_suspect_and_not_a_quarantine():
    class OneGlitch(StandInRunner):
        glitched = False

        def infer(self, inputs):
            reply = super().infer(inputs)
            if len(inputs["x"]) == 3 and not self.glitched:
                self.glitched = True
                reply.outputs["y"][1] = 0
            return reply

    assert check_standin(StandIn(TOY), runner=OneGlitch(StandIn(TOY))).verdict == "suspect"


@both_ways
def test_inputs_outside_a_functions_domain_are_our_mistake(reference):
    assert check_standin(StandIn(graphs.LOGARITHM), reference=reference).verdict == "healthy"


def test_nan_in_the_reference_too_is_not_agreement():
    result = check_standin(StandIn(graphs.LOGARITHM), model={"inputs": {"x": {"range": [-2, -1]}}})
    assert result.verdict == "inconclusive"
    assert "NaN" in result.reason


def test_a_network_that_is_random_by_design_is_not_called_wrong():
    result = check_standin(StandIn(graphs.RANDOM))
    assert result.verdict == "inconclusive"
    assert "random by design" in result.reason


@pytest.mark.parametrize("limit", [2, 8, 9, 16, 33, 64, 130, 256])
def test_a_healthy_check_stays_within_its_rows(limit):
    result = check_standin(StandIn(TOY, noise=1e-3, batch_noise=1e-3), limit)
    assert result.verdict == "healthy"
    assert result.safe_batch_size == limit
    assert {*range(1, min(limit, 8) + 1), limit} <= set(result.sizes_confirmed)
    assert result.rows_sent <= row_budget(limit)


def test_a_fault_at_one_unswept_size_needs_all_sizes():
    standin = faulty(from_size=13, to_size=13)
    assert 13 not in check_standin(standin, 32).sizes_confirmed
    assert check_standin(standin, 32, all_sizes=True).safe_batch_size == 12


@pytest.mark.parametrize("can_contain", [True, False], ids=["serve", "check"])
def test_a_large_limit_is_bisected(can_contain):
    sound = check_standin(StandIn(TOY), 1024)
    result = check_standin(StandIn(TOY, (Fault(from_size=801),)), 1024, can_contain=can_contain)
    assert (result.verdict, result.safe_batch_size) == ("batch_divergent", 800)
    assert 800 in result.sizes_confirmed
    assert result.rows_sent < 10 * sound.rows_sent


@pytest.mark.parametrize("can_contain", [True, False], ids=["serve", "check"])
def test_a_cap_never_covers_a_size_in_doubt(can_contain):
    standin = StandIn(TOY, (Fault("scale", 0.045, to_size=4), Fault(from_size=5)))
    result = check_standin(standin, reference=False, can_contain=can_contain)
    assert (result.verdict, result.safe_batch_size) == ("batch_divergent", 1)
    assert "stays below 2, which is in doubt" in result.reason


def test_a_doubt_at_another_length_lowers_the_cap_too():
    standin = StandIn(graphs.SEQUENCE, (Fault("scale", 0.045, 3, lengths=(37,)), Fault(from_size=7, lengths=(128,))))
    result = check_standin(standin, reference=False)
    assert (result.verdict, result.safe_batch_size) == ("batch_divergent", 2)


def test_the_same_seed_sends_the_same_inputs():
    first, again, other = (check_standin(faulty(), seed=seed).evidence.inputs["x"] for seed in (5, 5, 6))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


class TestOtherLayouts:
    @both_ways
    def test_a_leading_variable_dimension_is_swept_but_cannot_be_capped(self, reference):
        result = check_standin(faulty(from_size=4), 0, reference)
        assert (result.verdict, result.safe_batch_size) == ("batch_divergent", None)
        assert result.summary.endswith("Clients must send at most 3 at a time.")

    def test_a_leading_dimension_that_is_no_batch_is_no_fault(self):
        assert check_standin(StandIn(graphs.MIXES_ROWS), 0).verdict == "healthy"

    @both_ways
    @pytest.mark.parametrize(
        ("profile", "faults", "expected"),
        [
            ((4, 4), (), ("healthy", 4)),
            ((4, 4), (Fault(rows="last"),), ("wrong", None)),
            ((4, 4), (Fault("leak"),), ("wrong", None)),
            ((2, 8), (Fault(from_size=5),), ("batch_divergent", 4)),
        ],
    )
    def test_an_engine_that_takes_no_single_row(self, profile, faults, expected, reference):
        result = check_standin(StandIn(TOY, faults, profiles=(profile,)), profile[1], reference)
        assert (result.verdict, result.safe_batch_size) == expected
        assert 1 not in result.sizes_confirmed

    def test_a_static_batch_inside_the_dimensions(self):
        static = compile_graph("g (float[4, 64] x) => (float[4, 64] y) { y = Tanh(x) }")
        assert check_standin(StandIn(static), 0, reference=False).verdict == "healthy"
        assert check_standin(faulty(static, rows="last"), 0).verdict == "wrong"
        assert check_standin(faulty(static, rows="last"), 0, reference=False).verdict == "suspect"


class TestVariableShapes:
    @pytest.mark.parametrize("length", [16, 37, 128, 512])
    def test_a_fault_at_one_length(self, length):
        result = check_standin(faulty(graphs.SEQUENCE, lengths=(length,), from_size=1))
        assert result.verdict == "wrong"
        assert f"x [{length}]" in result.reason

    def test_the_profile_is_learned_from_refusals(self):
        standin = StandIn(graphs.SEQUENCE, (Fault(lengths=(700,)),), length_range=(600, 700))
        assert check_standin(standin).verdict == "batch_divergent"

    def test_a_shape_that_the_user_chose_is_never_dropped(self):
        result = check_standin(StandIn(graphs.SEQUENCE, length_range=(1, 64)), model={"shapes": {"x": [[8], [99]]}})
        assert result.verdict == "inconclusive"
        assert "between 1 and 64" in result.reason

    @both_ways
    def test_tokens_masks_and_segments_are_valid(self, reference):
        assert check_standin(StandIn(graphs.TEXT), reference=reference).verdict == "healthy"


class TestReferenceTrouble:
    OTHER_NAMES = compile_graph("g (float[n, 64] a) => (float[n, 64] y) { y = Tanh(a) }")
    OTHER_OUTPUT = graphs.ONE_NUMBER

    @pytest.mark.parametrize(
        ("graph", "complaint"),
        [(OTHER_NAMES, "takes the inputs ['a']"), (OTHER_OUTPUT, "gives y as"), (toy_onnx(32), "takes x as [-1, 32]")],
        ids=["names", "output shape", "input shape"],
    )
    def test_the_batch_check_still_runs(self, graph, complaint):
        found = check_standin(StandIn(TOY), reference=graph)
        named = check_standin(StandIn(TOY), reference=graph, model={"reference": "named.onnx"})
        assert (found.verdict, named.verdict) == ("healthy", "inconclusive")
        assert complaint in found.reason
        assert complaint in named.reason
        assert check_standin(faulty(), reference=graph, model={"reference": "named.onnx"}).verdict == "batch_divergent"

    def test_a_required_reference(self):
        assert check_standin(StandIn(TOY), reference=False, require_reference=True).verdict == "inconclusive"

    @pytest.mark.parametrize("shape", ["1, 64", "4, 64", "64"])
    def test_a_fixed_batch_and_other_types_are_bridged(self, shape):
        engine = compile_graph("g (float16[n, 64] x) => (float16[n, 64] y) { y = Tanh(x) }")
        truth = compile_graph(f"g (float[{shape}] x) => (float[{shape}] y) {{ y = Tanh(x) }}")
        result = check_standin(StandIn(engine), reference=truth)
        assert result.verdict == "healthy"
        assert 0 < result.reference_divergence < 1e-3


class TestRequestsThatFail:
    class RefusesFive(StandInRunner):
        def infer(self, inputs):
            if len(inputs["x"]) == 5:
                raise InferenceError("out of memory")
            return super().infer(inputs)

    def test_a_size_that_fails_is_no_pass(self):
        result = check_standin(StandIn(TOY), runner=self.RefusesFive(StandIn(TOY)))
        assert (result.verdict, result.errored) == ("inconclusive", True)
        assert "Batch 5 failed: out of memory" in result.reason

    def test_the_cap_stays_below_a_size_never_seen_right(self):
        standin = faulty(from_size=7)
        assert check_standin(standin, runner=self.RefusesFive(standin)).safe_batch_size == 4

    def test_sizes_past_the_byte_limit_are_named(self):
        result = check_standin(StandIn(TOY), 64, max_request_bytes=256 * 10)
        assert max(result.sizes_confirmed) == 10
        assert "batches above 10" in result.unchecked
        assert check_standin(StandIn(TOY), max_request_bytes=256).verdict == "inconclusive"
        assert "over the limit of 100 bytes" in check_standin(StandIn(TOY), max_request_bytes=100).reason

    def test_a_reply_past_the_byte_limit_is_never_asked_for(self):
        wide = compile_graph("g (float[n, 64] x) => (float[n, 256] y) { y = Concat<axis=1>(x, x, x, x) }")
        assert max(check_standin(StandIn(wide), max_request_bytes=4096).sizes_confirmed) == 4
        too_wide = check_standin(StandIn(wide), max_request_bytes=1000)
        assert (too_wide.verdict, too_wide.rows_sent) == ("inconclusive", 0)


@pytest.mark.parametrize("seed", range(10))
def test_the_tail_of_a_single_numbers_rounding_is_no_fault(seed):
    assert check_standin(StandIn(graphs.ONE_NUMBER, noise=0.11), seed=seed).verdict == "suspect"
    assert (
        check_standin(faulty(graphs.ONE_NUMBER, effect="scale", amount=0.3, from_size=1), seed=seed).verdict == "wrong"
    )
