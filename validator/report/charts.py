"""The page's drawings: two charts, which the template turns into SVG, and pictures of where an output differs."""

import base64
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from validator.core.results import Evidence
from validator.core.tensors import Array, Shape
from validator.report.wording import AtSize, figure

LEFT, RIGHT, TOP, BOTTOM = 52, 510, 12, 232
"""The plotting area, in a view box 520 wide."""
_BAND = 22
"""Room above and below the logarithmic scale, for infinity and zero."""
_MOST_DECADES = 9
_MOST_LABELS = 14
_COLUMNS_AN_OCTAVE = 8
_SHADES = (0.01, 0.1, 0.5, 1, 4)
"""The shares of the limit at which the map's colour changes."""
_LARGEST_SIDE = 256
_SMALLEST_SIDE = 8
_MOST_COLOURS = 4
_VALUES_LISTED = 5
_GREYS = np.array([(20, 24, 32), (245, 245, 245)])
_HEAT = np.array([(20, 24, 32), (150, 30, 45), (240, 110, 30), (255, 240, 170)])
_NOT_FINITE = (255, 0, 255)


@dataclass(frozen=True)
class Tick:
    at: float
    text: str


@dataclass(frozen=True)
class Column:
    """One batch size in the error chart."""

    x: float
    label: str
    y: float
    limit_y: float
    others: tuple[float, ...]
    over_limit: bool
    against_reference: bool
    hint: str


@dataclass(frozen=True)
class ErrorChart:
    columns: tuple[Column, ...]
    column_width: float
    ticks: tuple[Tick, ...]
    limit_text: str
    cap_x: float | None


@dataclass(frozen=True)
class Cell:
    x: float
    y: float
    shade: int
    hint: str


@dataclass(frozen=True)
class RowMap:
    cells: tuple[Cell, ...]
    cell_width: float
    cell_height: float
    sizes: tuple[Tick, ...]
    rows: tuple[Tick, ...]


def error_chart(sizes: Sequence[AtSize], cap: int | None) -> ErrorChart:
    """Sizes are evenly spaced, since those that matter are 1 to 8 and each side of a power of two."""
    figures = [value for at in sizes for value in (at.error, at.worst.limit) if 0 < value < math.inf]
    high = math.ceil(math.log10(max(figures, default=1)) + 0.2)
    lowest_limit = math.floor(math.log10(min(at.worst.limit for at in sizes)))
    low = min(max(math.floor(math.log10(min(figures, default=1))), high - _MOST_DECADES), lowest_limit - 1)

    def height(error: float) -> float:
        if error == 0 or math.isinf(error):
            return TOP + 6 if error else BOTTOM - 6
        share = min(max((math.log10(error) - low) / (high - low), 0), 1)
        return round(BOTTOM - _BAND - share * (BOTTOM - TOP - 2 * _BAND), 1)

    width = (RIGHT - LEFT) / len(sizes)
    labelled = _labelled(len(sizes))
    columns = tuple(
        Column(
            x=round(LEFT + (number + 0.5) * width, 1),
            label=("ref" if at.against_reference else str(at.size)) if number in labelled else "",
            y=height(at.error),
            limit_y=height(at.worst.limit),
            others=tuple(sorted({height(max(m.row_errors)) for m in at.measurements if m.limit == at.worst.limit})),
            over_limit=at.over_limit,
            against_reference=at.against_reference,
            hint=f"{at.label}, output {at.worst.output}: {figure(at.error)}, limit {figure(at.worst.limit)}",
        )
        for number, at in enumerate(sizes)
    )
    decades = range(high, low - 1, -math.ceil((high - low) / _MOST_DECADES))
    ticks = [Tick(height(10.0**power), _decade(power + 2)) for power in decades]
    ticks.append(Tick(height(0), "0"))
    if any(math.isinf(at.error) for at in sizes):
        ticks.append(Tick(height(math.inf), "NaN"))
    safe = sum(at.against_reference or at.size <= cap for at in sizes) if cap else len(sizes)
    cap_x = round(LEFT + safe * width, 1) if safe < len(sizes) else None
    return ErrorChart(columns, round(width, 2), tuple(ticks), figure(sizes[-1].worst.limit), cap_x)


def _decade(power: int) -> str:
    """Of percent. The margin holds six characters."""
    return f"{10.0**power:g}%" if -4 < power < 5 else f"1e{power}%"


def row_map(sizes: Sequence[AtSize]) -> RowMap | None:
    """A line for each size and a cell for each row. Far into a large batch, a cell shows the worst of several rows."""
    batches = [at for at in sizes if not at.against_reference]
    widest = max((len(m.row_errors) for at in batches for m in at.measurements), default=0)
    if widest < 2:
        return None
    spans = _row_spans(widest)
    width, height = (RIGHT - LEFT) / len(spans), (BOTTOM - TOP) / len(batches)
    cells = []
    for line, at in enumerate(batches):
        count = max(len(measurement.row_errors) for measurement in at.measurements)
        for column, span in enumerate(span for span in spans if span.start < count):
            start, end = span.start, min(span.stop, count)
            share, error = max((e / m.limit, e) for m in at.measurements for e in m.row_errors[start:end])
            rows = f"row {start}" if end - start == 1 else f"rows {start} to {end - 1}"
            x, y = round(LEFT + column * width, 2), round(TOP + line * height, 2)
            cells.append(Cell(x, y, sum(share > edge for edge in _SHADES), f"{at.label}, {rows}: {figure(error)}"))
    named = range(0, len(spans), _COLUMNS_AN_OCTAVE) if widest > 2 * _COLUMNS_AN_OCTAVE else range(widest)
    return RowMap(
        tuple(cells),
        round(width, 2),
        round(height, 2),
        tuple(Tick(round(TOP + (line + 0.5) * height, 1), str(batches[line].size)) for line in _labelled(len(batches))),
        tuple(Tick(round(LEFT + (column + 0.5) * width, 1), str(spans[column].start)) for column in named),
    )


def _row_spans(count: int) -> list[range]:
    """Single rows at first, then ever more to a column, so that a batch of 2 stays visible beside one of 1,024."""
    spans = [range(1)]
    while (start := spans[-1].stop) < count:
        spans.append(range(start, start + max(1, 2 ** (start.bit_length() - 1) // _COLUMNS_AN_OCTAVE)))
    return spans


def _labelled(count: int) -> list[int]:
    """Evenly spread positions, the first and the last among them."""
    step = math.ceil(count / (_MOST_LABELS if count > 20 else 20))
    return sorted({*range(0, count - step, step), 0, count - 1})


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
