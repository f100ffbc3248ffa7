import math

import numpy as np
import pytest

from validator.check.arithmetic.distance import mismatch_share, row_error
from validator.core.tensors import BFLOAT16

SIGNAL = np.random.default_rng(0).standard_normal(100_003)


@pytest.mark.parametrize("magnitude", [1e-20, 1e-6, 1, 1e6, 1e30])
@pytest.mark.parametrize("size", [1, 15, 16, 2**15 + 1, SIGNAL.size])
def test_the_error_is_relative_l2_at_any_size_and_magnitude(size, magnitude):
    expected = (SIGNAL[:size] * magnitude).astype(np.float32)
    assert row_error(expected * np.float32(1.25), expected).whole == pytest.approx(0.25, rel=1e-3)


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16, np.float64])
def test_narrow_types_do_not_overflow(dtype):
    assert row_error(np.full(1000, 600, dtype), np.full(1000, 512, dtype)).whole == pytest.approx(88 / 512)


def test_a_small_patch_shows_in_the_part_and_not_the_whole():
    actual = SIGNAL.copy()
    actual[1600:1616] += 3
    error = row_error(actual, SIGNAL)
    assert error.whole < 0.05 < 2 < error.part
    assert error.places == {100}


@pytest.mark.parametrize(("ours", "theirs"), [(-np.inf, -np.inf), (-65504, -3.4e38), (-np.inf, -1e9), (-9984, -1e4)])
def test_masks_neither_drown_the_rest_nor_count_as_error(ours, theirs):
    actual, expected = np.array([ours, ours, 1.5, 3], np.float32), np.array([theirs, theirs, 1, 2], np.float32)
    assert row_error(actual, expected).whole == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("actual", "expected"),
    [([np.nan, 1], [np.nan, 1]), ([-np.inf] * 2, [-np.inf] * 2), ([np.inf, 1], [2, 1]), ([1], [1, 1])],
    ids=["NaN on both sides", "nothing finite", "overflow", "another shape"],
)
def test_what_is_never_agreement(actual, expected):
    assert row_error(np.array(actual), np.array(expected)).whole == math.inf


def test_a_lost_foreground_counts_though_it_is_small():
    mask = np.zeros(10_000, bool)
    mask[:700] = True
    assert mismatch_share(np.zeros_like(mask), mask) == 1


def test_pixels_that_are_off_by_one_are_rounding():
    pixels = np.random.default_rng(0).integers(0, 255, 10_000).astype(np.uint8)
    assert mismatch_share(pixels + 1, pixels) < 0.02
