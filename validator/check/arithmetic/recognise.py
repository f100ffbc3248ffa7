"""Choose how to compare each output, from the settings, the names and what the answers look like."""

import math
import re
import statistics
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from validator.check.arithmetic.distance import signal_level
from validator.check.arithmetic.outputs import (
    BF16_STEP,
    FP16_STEP,
    Items,
    Labels,
    OutputScale,
    Ragged,
    Rule,
    Scores,
    Values,
    as_list,
    compare,
    item_table,
)
from validator.core.settings import ModelSettings
from validator.core.tensors import BFLOAT16, Array, Tensors, is_float

_COUNT_NAME = re.compile(r"(num|valid)_?(dets|detections|boxes|predictions)|keep_?count|BatchedNMS|NMS_1", re.I)
_LISTED_NAME = re.compile(r"^(det_|detection_|nmsed_|BatchedNMS_|NMS$)|box|score|label|class", re.I)
_FP16_UNDERFLOW = 2**-20
"""Sixteen steps of the smallest fp16 number. Below this, an fp16 engine's rounding is no longer relative."""
_SAME_ITEM = {"bf16": 0.2, "int8": 0.35}
_USUALLY_SAME_ITEM = 0.12
"""The relative distance within which two entries of a list are one."""
_BOX_ROWS = ((4,), (5,), (6,), (7,))
"""A box, with or without its score, class and image."""
_SCORE_FLOOR = 1e-3
"""A head's scores on a picture with nothing in it are near zero, where their rounding is no longer relative."""
_AVERAGES_ROUNDING = 64

Group = tuple[tuple[str, ...], str | None]


def choose_rules(
    alone: Sequence[Tensors],
    references: Sequence[Tensors],
    settings: ModelSettings,
    lengths: Sequence[Collection[int]] = (),
) -> tuple[Rule, ...]:
    """The reference's answers show what an output is where there are any, since the engine's may be garbage.

    `lengths` has, for each sample, how many positions of its inputs are not padding.
    """
    seen = [{**answer, **reference} for answer, reference in zip(alone, references, strict=True)]
    names = [name for name in alone[0] if not settings.output(name).ignore]
    rules: list[Rule] = []
    for members, count in _lists(names, seen, settings):
        if members := tuple(name for name in members if name in names):
            reach = _SAME_ITEM.get(settings.precision or "", _USUALLY_SAME_ITEM)
            rules.append(Items(members, count, np.concatenate([_weights(n, count, seen) for n in members]) / reach))
            names = [name for name in names if name not in (*members, count)]
    for name in names:
        count = settings.output(name).valid_count
        is_labels = all(_is_whole(outputs[name]) for outputs in seen)
        if not count and len({outputs[name].shape for outputs in seen}) > 1:
            follows = all({*each[name].shape} & {*own} for each, own in zip(seen, lengths or [()], strict=False))
            rules.append(Ragged(name, is_labels, follows and not is_labels))
        elif is_labels:
            rules.append(Labels(name, count, _axis_of_choices([outputs[name] for outputs in seen], least=3)))
        else:
            referenced = any(name in reference for reference in references)
            scores = None if count else _head_scores([outputs[name] for outputs in seen])
            scale = OutputScale() if count else _scale(name, seen, alone)
            rules.append(Values(name, _typical_signal(name, count, seen, alone), count, referenced, scores, scale))
    return tuple(rules)


def has_nan(outputs: Tensors, settings: ModelSettings) -> bool:
    """Where it counts: not in padding, nor in an output that is ignored."""
    if not any(is_float(values.dtype) and np.isnan(values).any() for values in outputs.values()):
        return False
    return math.inf in compare(choose_rules([outputs], [outputs], settings), outputs, outputs).errors.values()


def _scale(name: str, seen: Sequence[Tensors], alone: Sequence[Tensors]) -> OutputScale:
    """The step is read from the values, since an engine that computes in bf16 often declares fp32."""
    with np.errstate(all="ignore"):
        offset = np.mean([outputs[name].mean(dtype=np.float64) if outputs[name].size else 0 for outputs in seen])
        power = np.mean([signal_level(outputs[name]) ** 2 for outputs in seen])
        variance = 1 - offset**2 / power
        some = np.concatenate([outputs[name].ravel()[:_AVERAGES_ROUNDING] for outputs in alone]).astype(np.float32)
        step = BF16_STEP if np.array_equal(some.astype(BFLOAT16).astype(np.float32), some) else FP16_STEP
    # Masks count in the offset and not in the power, which then says nothing.
    spread = math.sqrt(max(variance, 0)) if variance > -1e-3 else 1.0
    return OutputScale(spread, step, seen[0][name].size >= _AVERAGES_ROUNDING)


def _head_scores(answers: Sequence[Array]) -> Scores | None:
    """A raw YOLO-style head: a table whose first four channels are pixels, and others lie between 0 and 1."""
    shape = answers[0].shape
    if len(shape) != 2 or min(shape) < 5:
        return None
    axis = int(np.argmin(shape))
    lowest = np.min([values.min(axis=1 - axis) for values in answers], axis=0)
    highest = np.max([values.max(axis=1 - axis) for values in answers], axis=0)
    channels = np.flatnonzero((lowest >= 0) & (highest <= 1))
    if not (channels.size and (highest[:4] > 30).all()):
        return None
    typical = statistics.median(signal_level(values.take(channels, axis)) for values in answers)
    return Scores(axis, channels, max(typical, _SCORE_FLOOR))


def _lists(names: Sequence[str], seen: Sequence[Tensors], settings: ModelSettings) -> Iterator[Group]:
    """Candidates, most trusted first. An output joins the first that names it."""
    unordered = [name for name in names if settings.output(name).unordered]
    for count in dict.fromkeys(settings.output(name).valid_count for name in unordered):
        counted = [name for name in names if settings.output(name).valid_count == count]
        members = [name for name in counted if name in unordered or (count and settings.output(name).unordered is None)]
        yield from ((group, count) for group in _by_length(members, count, seen[0]))
    free = [name for name in names if settings.output(name).unordered is None and not settings.output(name).valid_count]
    for count in (name for name in seen[0] if _COUNT_NAME.fullmatch(name) and seen[0][name].size == 1):
        members = [name for name in free if name != count and _LISTED_NAME.search(name)]
        yield from ((group, count) for group in _by_length(members, count, seen[0]))
    for group in _by_length(free, None, seen[0]):
        if _are_queries(group, seen[0]) or any(_is_ranking(name, group, seen) for name in group):
            yield group, None
    for name in free:
        shapes = {outputs[name].shape for outputs in seen}
        is_narrow = len(shapes) > 1 and len({shape[1:] for shape in shapes}) == 1 and min(shapes)[1:] in _BOX_ROWS
        is_box_table = is_narrow and _may_be_boxes(np.concatenate([outputs[name] for outputs in seen]))
        if is_box_table or (seen[0][name].ndim == 1 and _axis_of_choices([each[name] for each in seen], least=5)):
            yield (name,), None


def _may_be_boxes(table: Array) -> bool:
    """A box's far corner or its sizes are positive. Unlike that, each token's logits or probabilities get padded."""
    table = table[np.isfinite(table).all(axis=1)].astype(np.float64)
    are_probabilities = len(table) > 0 and np.allclose(table.sum(axis=1), 1, atol=0.02)
    return (table >= 0).all(axis=0).sum() >= 2 and not are_probabilities


def _axis_of_choices(answers: Sequence[Array], least: int) -> int | None:
    """That of top-k ids, counted from the end: none repeats along it, and each sample picks others."""
    shape = answers[0].shape
    if not all(_is_whole(each) and each.dtype != bool and each.shape == shape for each in answers):
        return None
    for axis in (axis for axis in reversed(range(len(shape))) if shape[axis] >= least):
        ordered = [np.sort(values.astype(np.int64), axis) for values in answers]
        if all(np.diff(each, axis=axis).all() for each in ordered) and len({each.tobytes() for each in ordered}) > 1:
            return axis - len(shape)
    return None


def _by_length(names: Sequence[str], count: str | None, outputs: Tensors) -> list[tuple[str, ...]]:
    lengths = {name: len(as_list(outputs[name], count is not None)) for name in names}
    return [tuple(name for name in names if lengths[name] == length) for length in dict.fromkeys(lengths.values())]


def _are_queries(group: Sequence[str], outputs: Tensors) -> bool:
    """Detectors of the DETR family pick a few hundred queries by top-k, so their order follows scores we never see."""
    has_boxes = any("box" in name.lower() and outputs[name].shape[1:] == (4,) for name in group)
    return has_boxes and len(group) > 1 and 50 <= len(outputs[group[0]]) <= 1000


def _is_ranking(name: str, group: Sequence[str], seen: Sequence[Tensors]) -> bool:
    """Scores or distances in order for every sample: beside their labels or boxes, or as a column of a narrow table."""
    first = seen[0][name]
    if not is_float(first.dtype) or any(outputs[name].shape != first.shape for outputs in seen):
        return False
    has_companion = any(seen[0][other].ndim > 1 or _is_whole(seen[0][other]) for other in group if other != name)
    is_scores = first.ndim == 1 and len(first) >= 3 and has_companion
    is_table = first.ndim == 2 and len(first) >= 8 and first.shape[1] <= 64
    if not (is_scores or is_table):
        return False
    tables = np.stack([outputs[name].reshape(len(first), -1) for outputs in seen]).astype(np.float64)
    with np.errstate(invalid="ignore"):
        steps = np.diff(tables, axis=1)
    falls, rises = (steps < 0).any(axis=(0, 1)), (steps > 0).any(axis=(0, 1))
    # A rising column of a table is more often a coordinate of a grid than a rank.
    ordered = falls != rises if is_scores else falls & ~rises
    return bool((ordered & (tables != tables[0]).any(axis=(0, 1))).any())


def _weights(name: str, count: str | None, seen: Sequence[Tensors]) -> Array:
    width = math.prod(as_list(seen[0][name], count is not None).shape[1:])
    tables = [table for outputs in seen if (table := item_table([name], count, outputs)) is not None]
    table = np.vstack([np.empty((0, width)), *(table for table in tables if table.shape[1] == width)])
    if not len(table):
        return np.ones(width)
    if width > 8:
        return np.full(width, 1 / (signal_level(table) * math.sqrt(width) or 1))
    signal = np.sqrt(np.square(table).mean(axis=0))
    whole = (table == np.round(table)).all(axis=0)
    # Four whole-numbered columns are a box in pixels, not labels.
    is_label = (whole & (whole.sum() <= 2)) | (signal == 0)
    return np.asarray(1 / np.where(is_label, 1, signal * math.sqrt(max(1, width - is_label.sum()))))


def _is_whole(values: Array) -> bool:
    """Integers, booleans, and floats that carry them. A large number of a narrow type is whole whatever it means."""
    if not is_float(values.dtype):
        return True
    with np.errstate(all="ignore"):
        if not all((part == np.round(part)).all() for part in (values.ravel()[:64], values)):
            return False
        largest = np.abs(values).max(initial=0)
        is_narrow = any(np.array_equal(values.astype(narrow), values) for narrow in (np.float16, BFLOAT16))
        return bool(largest < (2**11 if is_narrow else 2**20))


def _typical_signal(name: str, count: str | None, seen: Sequence[Tensors], alone: Sequence[Tensors]) -> float:
    valid = (item_table([name], count, outputs) if count else outputs[name] for outputs in seen)
    typical = statistics.median(0.0 if values is None else signal_level(values) for values in valid)
    if typical < _FP16_UNDERFLOW:
        with np.errstate(over="ignore"):
            if all(np.array_equal(outputs[name].astype(np.float16), outputs[name]) for outputs in alone):
                return _FP16_UNDERFLOW
    return typical
