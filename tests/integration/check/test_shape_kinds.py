"""Faults that show only with padding, at other lengths or along other axes, simulated behind the real Triton."""

from dataclasses import dataclass, field

import numpy as np
import pytest

from tests.support.encoders import (
    ATTENTION,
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
from tests.support.graphs import SEQUENCE, write_served
from tests.support.in_process import TOY
from tests.support.product import NO_AUTO_COMPLETE
from validator import check_triton
from validator.demo.local_triton import LocalTriton
from validator.demo.standin import Fault, StandIn

UNMASKED = "y = ReduceMean<keepdims=0>(words, one)"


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
