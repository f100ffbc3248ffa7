"""How far one row is from another, relative to the signal."""

import math
from dataclasses import dataclass

import numpy as np

from validator.core.tensors import Array, Tensors, is_float

BLOCK = 16
"""Neighbouring elements that make one part: few enough to see a small patch, enough to average rounding."""
_PIECE = 2**15
"""Elements handled at a time, so that the temporaries stay in the processor's cache."""
_MASK_BELOW = -9e3
"""Attention masks are -1e4, a type's lowest number or -inf, depending on the exporter and the precision."""
_GARBAGE = 0.3
_ONES = np.ones(BLOCK, np.float32)
_LABEL_TOLERANCE = 1e-3
_QUANTITY_SPREAD = 16
_LEAST_FOREGROUND = 64
"""A speck of a few pixels lies near its threshold, and may come and go."""


@dataclass(frozen=True)
class RowError:
    whole: float
    """The root mean square of the difference over that of the signal. Infinite for NaN or another shape."""
    part: float
    """The same for the worst block, against the row's signal or the block's own if that is larger."""
    places: frozenset[int] = frozenset()
    """The blocks that are grossly off."""


UNCOMPARABLE = RowError(math.inf, math.inf)


def row_error(actual: Array, expected: Array, least_signal: float = 0.0) -> RowError:
    """`least_signal` keeps a row that happens to be near zero from magnifying its rounding."""
    if actual.shape != expected.shape:
        return UNCOMPARABLE
    energies = _energies(actual.ravel(), expected.ravel())
    if energies is None:
        return UNCOMPARABLE
    error, signal, count = energies
    if not error.any():
        return RowError(0.0, 0.0)
    power = max(float(signal.sum()) / count, least_signal**2, float(np.finfo(signal.dtype).tiny))
    whole = math.sqrt(float(error.sum()) / count / power)
    with np.errstate(over="ignore"):
        np.divide(error, np.maximum(signal, power * min(BLOCK, count), out=signal), out=error)
    part = math.sqrt(min(float(error.max()), 1e38))
    places = frozenset(np.flatnonzero(error > _GARBAGE**2)[:4096].tolist()) if part > _GARBAGE else frozenset()
    return RowError(whole, part, places)


def rough_distance(actual: Tensors, expected: Tensors) -> float:
    """For choosing among answers; verdicts use the outputs' own rules."""
    errors = (row_error(actual[name], values).whole for name, values in expected.items() if name in actual)
    return sum(error if math.isfinite(error) else 1e6 for error in errors)


def signal_level(values: Array) -> float:
    """The root mean square, masks aside; 0 if it has none."""
    energies = _energies(values.ravel(), values.ravel())
    return math.sqrt(float(energies[1].sum()) / max(1, energies[2])) if energies else 0.0


def mismatch_share(actual: Array, expected: Array) -> float:
    """For labels, where a tie flips a value outright: the share that differs, of those that are not background."""
    if actual.shape != expected.shape:
        return math.inf
    if np.array_equal(actual, expected) and bool(np.isfinite(actual).all()):
        return 0.0
    found, wanted = (values.astype(np.float64).ravel() for values in (actual, expected))
    if not (np.isfinite(found).all() and np.isfinite(wanted).all()):
        return math.inf
    background = np.median(wanted[:: max(1, wanted.size // 4096)])
    foreground = int(np.count_nonzero((found != background) | (wanted != background)))
    share = int(np.count_nonzero(np.abs(found - wanted) > _LABEL_TOLERANCE)) / max(
        foreground, min(wanted.size / 16, _LEAST_FOREGROUND)
    )
    # Pixels, audio samples and rounded floats are quantities, where being off by one is rounding.
    spread = float(wanted.std())
    if spread > _QUANTITY_SPREAD and (is_float(expected.dtype) or expected.itemsize <= 2):
        return min(share, math.sqrt(np.mean((found - wanted) ** 2)) / spread)
    return share


def missing_share(actual: Array, expected: Array) -> float:
    """For lists of ids along the last axis: the share that is not in its list at all."""
    lists = np.arange(expected.size).reshape(expected.shape) // expected.shape[-1]
    # As complex numbers, an id and the number of its list make one key.
    return 1 - float(np.isin(lists + 1j * expected.astype(np.float64), lists + 1j * actual.astype(np.float64)).mean())


def _energies(actual: Array, expected: Array) -> tuple[Array, Array, int] | None:
    """Sums of squares per block, of the difference and of the signal, and the number of elements in them."""
    with np.errstate(all="ignore"):
        error, signal = _block_sums(actual, expected, np.float32)
        peak = float(signal.max(initial=0))
        if math.isfinite(error.sum()) and 1e-24 < peak < _MASK_BELOW**2:
            return error, signal, actual.size
        return _energies_with_care(actual.astype(np.float64), expected.astype(np.float64))


def _energies_with_care(actual: Array, expected: Array) -> tuple[Array, Array, int] | None:
    """Leaves out masks that both sides have: they would drown the rest, or make it NaN."""
    masked = np.isinf(expected) & (actual == expected)
    lowest = (expected == expected.min(initial=0)) & (expected < _MASK_BELOW) & (actual < _MASK_BELOW)
    if np.count_nonzero(lowest) > 1 or np.isinf(actual[lowest]).any():
        masked |= lowest & ~lowest.all()
    actual[masked] = expected[masked] = 0
    count = actual.size - np.count_nonzero(masked)
    if (actual.size and not count) or not (np.isfinite(actual).all() and np.isfinite(expected).all()):
        return None
    return *_block_sums(actual, expected, np.float64), int(count)


def _block_sums(actual: Array, expected: Array, dtype: type[np.floating]) -> tuple[Array, Array]:
    blocks = -(-actual.size // BLOCK)
    error, signal = np.empty(blocks, dtype), np.empty(blocks, dtype)
    scratch = np.empty(min(_PIECE, blocks * BLOCK), dtype)
    for start in range(0, actual.size, _PIECE):
        wanted = expected[start : start + _PIECE].astype(dtype, copy=False)
        here = slice(start // BLOCK, (start + _PIECE) // BLOCK)
        squares, table = scratch[: wanted.size], scratch[: len(error[here]) * BLOCK].reshape(-1, BLOCK)
        scratch[wanted.size :] = 0
        np.subtract(actual[start : start + _PIECE].astype(dtype, copy=False), wanted, out=squares)
        np.square(squares, out=squares)
        np.matmul(table, _ONES, out=error[here])
        np.square(wanted, out=squares)
        np.matmul(table, _ONES, out=signal[here])
    return error, signal
