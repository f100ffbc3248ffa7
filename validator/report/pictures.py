"""Where, within the failing row, an output differs."""

import base64
import io
import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from validator.core.results import Evidence
from validator.core.tensors import Array, Shape

_LARGEST_SIDE = 256
_SMALLEST_SIDE = 8
_MOST_COLOURS = 4
_VALUES_LISTED = 5
_GREYS = np.array([(20, 24, 32), (245, 245, 245)])
_HEAT = np.array([(20, 24, 32), (150, 30, 45), (240, 110, 30), (255, 240, 170)])
_NOT_FINITE = (255, 0, 255)


@dataclass(frozen=True)
class Pictures:
    """Each picture is a PNG in a data URL."""

    expected: str
    served: str
    difference: str
    height: int
    width: int
    channel: int | None
    """Of several, the one shown: that which differs most."""
    brightest: float


@dataclass(frozen=True)
class Value:
    index: Shape
    expected: float
    served: float


@dataclass(frozen=True)
class CloseUp:
    expected_shape: Shape
    served_shape: Shape
    worst: tuple[Value, ...] = ()
    pictures: Pictures | None = None
    not_finite: int = 0


def close_up(evidence: Evidence) -> CloseUp | None:
    if evidence.output not in evidence.outputs or evidence.output not in evidence.expected:
        return None
    row = evidence.row if evidence.has_batch_axis else ...
    served, expected = (
        np.atleast_1d(tensors[evidence.output][row]).astype(np.float64)
        for tensors in (evidence.outputs, evidence.expected)
    )
    if served.shape != expected.shape or not served.size:
        return CloseUp(expected.shape, served.shape)
    with np.errstate(all="ignore"):
        # Equal infinities are masks. NaN is at fault even when both sides have it.
        gap = np.where(served == expected, 0, np.abs(served - expected))
        gap[np.isnan(gap)] = np.inf
        pictures = _pictures(expected, served, gap)
    flat = gap.ravel()
    largest = np.argpartition(-flat, min(_VALUES_LISTED, flat.size) - 1)[:_VALUES_LISTED]
    worst = tuple(
        Value(tuple(map(int, np.unravel_index(at, gap.shape))), float(expected.flat[at]), float(served.flat[at]))
        for at in sorted(largest, key=lambda at: (-flat[at], at))
        if flat[at]
    )
    return CloseUp(expected.shape, served.shape, worst, pictures, int(np.isinf(gap).sum()))


def _pictures(expected: Array, served: Array, gap: Array) -> Pictures | None:
    wanted, found, gaps = (_planes(values) for values in (expected, served, gap))
    channels, height, width = gaps.shape
    if min(height, width) < _SMALLEST_SIDE:
        return None
    channel = int(gaps.sum(axis=(1, 2)).argmax())
    finite = wanted[channel][np.isfinite(wanted[channel])]
    low, high = np.percentile(finite, [1, 99]) if finite.size else (0, 1)
    brightest = float(np.max(gaps, initial=0, where=np.isfinite(gaps)))
    return Pictures(
        expected=_png((wanted[channel] - low) / (high - low or 1), _GREYS),
        served=_png((found[channel] - low) / (high - low or 1), _GREYS),
        difference=_png(gaps.max(axis=0) / (brightest or 1), _HEAT),
        height=height,
        width=width,
        channel=channel if channels > 1 else None,
        brightest=brightest,
    )


def _planes(values: Array) -> Array:
    """Channels by height by width."""
    values = np.atleast_2d(np.squeeze(values))
    if values.ndim == 3:
        first, middle, last = values.shape
        if last <= _MOST_COLOURS < first or first == middle != last:
            values = np.moveaxis(values, -1, 0)
    return values.reshape(-1, *values.shape[-2:])


def _png(plane: Array, colours: Array) -> str:
    """Shrinks by the maximum, so that a fault in a few elements stays visible."""
    for axis, side in enumerate(plane.shape):
        plane = np.maximum.reduceat(plane, np.arange(0, side, math.ceil(side / _LARGEST_SIDE)), axis=axis)
    levels = np.where(np.isfinite(plane), np.clip(plane, 0, 1) * 254, 255).round().astype(np.uint8)
    ramp = [np.interp(np.linspace(0, 1, 255), np.linspace(0, 1, len(colours)), band) for band in colours.T]
    picture = Image.fromarray(np.ascontiguousarray(levels))
    picture.putpalette(np.vstack([np.transpose(ramp), _NOT_FINITE]).astype(np.uint8).tobytes())
    picture.save(file := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
