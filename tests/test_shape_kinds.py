"""Faults that show only with padding, at other lengths or along other axes, simulated behind the real Triton."""

from dataclasses import dataclass, field

import numpy as np
import pytest

from tests.graphs import SEQUENCE, integers, scalar, weights
from tests.in_process import TOY
from tests.served_graphs import write_served
from tests.support import NO_AUTO_COMPLETE
from validator import check_triton
from validator.demo.local_triton import LocalTriton
from validator.demo.standin import Fault, StandIn
from validator.demo.toy_model import compile_graph

CONSTANTS = {"zero": integers(0), "one": integers(1), "two": integers(2), "nothing": scalar(0)}
MASKS = {
    "attention_mask": ("int64[n, length]", "valid = Cast<to=1>(given)"),
    "padding_mask": ("bool[n, length]", "kept = Not(given)\n valid = Cast<to=1>(kept)"),
    "lengths": ("int64[n, 1]", "kept = Less(place, given)\n valid = Cast<to=1>(kept)"),
}
POOLED = "sum = ReduceSum<keepdims=0>(masked, one)\n count = ReduceSum(valid, one)\n y = Div(sum, count)"
UNMASKED = "y = ReduceMean<keepdims=0>(words, one)"
PER_TOKEN = "y = Identity(words)"
# As in fused attention. It differs from the reference, and with the batch size.
JUNK_IN_PADDING = """rows = Shape<end=1>(words)
    size = Cast<to=1>(rows)
    junk = Div(size, nothing)
    keep = Cast<to=9>(column)
    y = Where(keep, words, junk)"""
CUT_TO_LONGEST = """counts = ReduceSum<keepdims=0>(valid, one)
    most = ReduceMax(counts)
    end = Cast<to=7>(most)
    y = Slice(words, zero, end, one)"""


def encoder(ending, mask="attention_mask", first_row_only=False):
    kind, to_valid = MASKS[mask]
    given = f"Slice({mask}, zero, one, zero)" if first_row_only else f"Identity({mask})"
    shape = "n, 16" if "keepdims=0>(words" in ending or "Div(sum" in ending else "n, tokens, 16"
    return compile_graph(
        f"""g (int64[n, length] input_ids, {kind} {mask}) => (float[{shape}] y) {{
        words = Gather(vocabulary, input_ids)
        ones = Equal(input_ids, input_ids)
        steps = Cast<to=7>(ones)
        place = CumSum<exclusive=1>(steps, one)
        given = {given}
        {to_valid}
        column = Unsqueeze(valid, two)
        masked = Mul(words, column)
        {ending} }}""",
        vocabulary=weights(64, 16),
        **CONSTANTS,
    )


def text_lines(width):
    """A text recogniser, which answers [time, batch, classes]."""
    return compile_graph(
        f"""g (float[n, 1, 32, {width}] x) => (float[{16 if width == 64 else "time"}, n, 37] y) {{
        strips = AveragePool<kernel_shape=[1, 4], strides=[1, 4]>(x)
        flat = Squeeze(strips, one)
        columns = Transpose<perm=[2, 0, 1]>(flat)
        y = MatMul(columns, w) }}""",
        w=weights(32, 37),
        **CONSTANTS,
    )


ATTENTION = compile_graph(
    """g (float[tokens, 64] x) => (float[tokens, 64] y) { keys = MatMul(x, w)
    across = Transpose(keys)
    scores = MatMul(x, across)
    shares = Softmax(scores)
    y = MatMul(shares, x) }""",
    w=weights(64, 64) / 8,
)
WAVEFORM = compile_graph(
    """g (float[n, samples] x) => (float[n, 4, frames] y) { line = Unsqueeze(x, one)
    y = Conv<strides=[320]>(line, w) }""",
    w=weights(400, 4).reshape(4, 1, 400),
    **CONSTANTS,
)
ZERO_LINES = (Fault("zeros", rows="later", batch_axis=1),)
TWO_RANGES = ((1, 128), (129, 384))


@dataclass
class Case:
    standin: StandIn
    verdict: str
    safe: int | None = None
    config: dict = field(default_factory=dict)
    profiles: int = 1
    unchecked: tuple = ()
    without_reference: str | None = None
    """The verdict, if it is checked that way too."""


def first_row(mask):
    standin = StandIn(encoder(POOLED, mask, first_row_only=True))
    return Case(standin, "batch_divergent", 1, {"truth": encoder(POOLED, mask)}, without_reference="batch_divergent")


def no_limit(standin, verdict, safe=None, without_reference=None):
    return Case(standin, verdict, safe, {"limit": 0}, without_reference=without_reference or verdict)


CASES = {
    "ignores_the_mask": Case(StandIn(encoder(UNMASKED)), "wrong", config={"truth": encoder(POOLED)}),
    **{f"first_row_{mask}": first_row(mask) for mask in MASKS},
    "junk_in_padding": Case(
        StandIn(encoder(JUNK_IN_PADDING)), "healthy", 8, {"truth": encoder(PER_TOKEN)}, without_reference="healthy"
    ),
    "cut_to_longest": Case(StandIn(encoder(CUT_TO_LONGEST)), "healthy", 8, without_reference="healthy"),
    "crash": Case(
        StandIn(SEQUENCE, (Fault("crash", from_size=1, lengths=(512,)),), length_range=(1, 512)),
        "inconclusive",
        8,
        unchecked=("x [512]",),
    ),
    "second_profile": Case(
        StandIn(SEQUENCE, (Fault(lengths=(384,)),), length_ranges=TWO_RANGES), "batch_divergent", 1, profiles=2
    ),
    "second_profile_of_smaller_batches": Case(
        StandIn(SEQUENCE, profiles=((1, 8), (1, 2)), length_ranges=TWO_RANGES),
        "healthy",
        8,
        profiles=2,
        unchecked=("merged requests of x [129]", "merged requests of x [384]"),
    ),
    "unreached_profile": Case(
        StandIn(SEQUENCE, length_ranges=((1, 128), (300, 310))),
        "healthy",
        8,
        profiles=2,
        unchecked=("1 of 2 profiles",),
    ),
    "later_lines": no_limit(StandIn(text_lines(64), ZERO_LINES), "batch_divergent"),
    "sound_lines_of_any_width": no_limit(StandIn(text_lines("width")), "healthy", 0),
    "tokens": no_limit(StandIn(ATTENTION), "healthy", 0, "inconclusive"),
    "leading_batch": no_limit(StandIn(TOY, (Fault(rows="later", same_at_every_size=True),)), "batch_divergent"),
    "long_audio": Case(
        StandIn(WAVEFORM, (Fault(lengths=(16000,)),)),
        "batch_divergent",
        1,
        unchecked=("x [128]", "x [16]", "x [37]"),
    ),
}
QUICK = {
    "ignores_the_mask",
    "first_row_attention_mask",
    "junk_in_padding",
    "crash",
    "second_profile",
    "later_lines",
    "tokens",
    "long_audio",
}


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    for name, case in CASES.items():
        config = write_served(folder / "models", name, case.standin, **case.config) / "config.pbtxt"
        listed = [str(number) for number in range(case.profiles)]
        config.write_text(config.read_text().replace("KIND_CPU", f"KIND_CPU profile: {listed}"))
    arguments = ["--backend-config=python,shm-default-byte-size=4000000", NO_AUTO_COMPLETE]
    with LocalTriton(folder / "models", folder, "none", arguments) as started:
        yield started


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in CASES]
)
def test_kind(triton, name):
    case = CASES[name]
    result = check_triton(triton.address, repository=triton.repository, model=name, seed=3)[name]
    assert (result.verdict, result.safe_batch_size) == (case.verdict, case.safe), result.reason
    assert result.reference.provider.endswith("ExecutionProvider")
    # With no profile, no refusal shows where the lengths end.
    has_lengths = name not in ("later_lines", "leading_batch")
    is_unbounded = has_lengths and not (case.standin.length_range or case.standin.length_ranges)
    open_ends = ("batches above 8",) * (case.config.get("limit") == 0 and name != "tokens")
    open_ends += ("the longest inputs",) * is_unbounded
    assert result.unchecked == case.unchecked + open_ends
    assert all(phrase in result.reason for phrase in case.unchecked)
    if case.without_reference:
        blind = check_triton(triton.address, model=name, seed=3)[name]
        assert (blind.verdict, blind.safe_batch_size) == (case.without_reference, case.safe), blind.reason
        assert blind.reference is None


@pytest.mark.parametrize(
    ("short", "verdict", "unchecked"), [((5, 9, 14), "batch_divergent", ()), ((), "healthy", ("mixed padding",))]
)
def test_the_few_padded_samples_are_probed_or_their_lack_is_named(triton, tmp_path, short, verdict, unchecked):
    mask = np.arange(24) < np.array([24] * 60 + [*short])[:, None]
    ids = np.random.default_rng(0).integers(1, 64, mask.shape)
    np.savez(tmp_path / "texts.npz", input_ids=ids * mask, attention_mask=mask.astype(np.int64))
    name, settings = "first_row_attention_mask", {"samples": str(tmp_path / "texts.npz")}

    def check(**more):
        return check_triton(triton.address, repository=triton.repository, model=name, defaults=settings | more)[name]

    result = check(generated_inputs=False)
    assert (result.verdict, result.unchecked) == (verdict, unchecked), result.reason
    assert check().verdict == "batch_divergent", "generated inputs bring their own padding"


def test_the_padding_of_real_samples_is_not_compared(triton, tmp_path):
    mask = np.arange(24) < np.arange(4, 20, 2)[:, None]
    ids = np.random.default_rng(0).integers(1, 64, mask.shape)
    np.savez(tmp_path / "texts.npz", input_ids=ids * mask, attention_mask=mask.astype(np.int64))
    name, settings = "junk_in_padding", {"samples": str(tmp_path / "texts.npz")}
    result = check_triton(triton.address, repository=triton.repository, model=name, models={name: settings})[name]
    assert (result.verdict, result.reference_divergence) == ("healthy", 0), result.reason
