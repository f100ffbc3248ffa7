"""Pad sequences as clients do, and leave out what a model answers at padded positions, which is unspecified."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from validator.core.settings import ModelSettings
from validator.core.tensors import VARIABLE, Array, Sample, Tensors, TensorSpec
from validator.inputs.roles import INVERTED_MASK, LENGTH, MASK, is_structural

_VALID_SHARES = (0.5, 0.3, 0.7, 1, 0.4, 0.6, 0.45, 1)
"""A fault needs three failing samples, the first three if it is to show early, and labels need two thirds."""
_SHORTEST = 4
_OPTION = re.compile(r"max|min|out|new|target|total|past|cache|beam|penalty|scale", re.I)
"""Such a length is no property of a row, and a sound model may read it from the first alone."""


def with_padding(samples: Iterable[Sample], specs: Sequence[TensorSpec], settings: ModelSettings) -> Iterator[Sample]:
    """Generated samples, which are full, cut to several lengths. What the settings say of an input stands."""
    free = {spec.name for spec in specs if (wish := settings.input(spec.name)).value is None and not wish.range}
    for sample, share in zip(samples, itertools.cycle(_VALID_SHARES)):
        inputs = dict(sample.inputs)
        masks, lengths = _masks(inputs), _lengths(inputs)
        if free >= {*masks, *lengths}:
            sizes = {inputs[name].size for name in masks} | {inputs[name].item() for name in lengths}
            for name in lengths:
                inputs[name] = np.full_like(inputs[name], _valid(inputs[name].item(), share))
            for name in masks:
                inputs[name] = _with_tail(inputs[name], share, bool(INVERTED_MASK.search(name)))
            for name, values in sample.inputs.items():
                is_ids = values.dtype.kind in "iu" and _is_line(values) and not is_structural(name)
                if is_ids and values.size in sizes and name in free:
                    inputs[name] = _with_tail(values, share, 0)
        yield replace(sample, inputs=inputs)


def is_padded(inputs: Tensors) -> bool:
    return any(padding_of(inputs))


def padding_of(inputs: Tensors) -> tuple[int, ...]:
    """How many positions each mask or length leaves out. Empty if there is neither."""
    return tuple(int(padded.sum()) for padded in _padded_positions(inputs, ()))


def lengths_of(inputs: Tensors) -> set[int]:
    """How many positions each mask or length leaves in."""
    return {int((~padded).sum()) for padded in _padded_positions(inputs, ())}


def are_padded_alike(samples: Iterable[Sample]) -> bool:
    """Then a mask that is taken from another row changes nothing."""
    amounts = {padding_of(sample.inputs) for sample in samples}
    return len(amounts) == 1 and amounts != {()}


def without_padding(
    outputs: Tensors, inputs: Tensors, output_specs: Sequence[TensorSpec], input_specs: Sequence[TensorSpec]
) -> Tensors:
    """Of one row, with zeros at the padded positions of each output in `output_specs`."""
    padding = [padded for padded in _padded_positions(inputs, input_specs) if padded.any()]
    if not padding:
        return outputs
    # An output that keeps its size while the sequence changes matches its length only by chance.
    fixed = {
        size
        for spec in input_specs
        if VARIABLE not in spec.shape and spec.name in inputs
        for size in inputs[spec.name].shape
    }
    # A model that subsamples says how much of its output is valid.
    stated = [values.item() for name, values in outputs.items() if _is_length(name, values)]
    blanked = dict(outputs)
    for spec in (spec for spec in output_specs if spec.name in outputs):
        values = blanked[spec.name] = np.array(outputs[spec.name])
        for axis, (size, declared) in enumerate(zip(values.shape, spec.shape, strict=False)):
            if declared == VARIABLE or size in fixed:
                same = [padded for padded in padding if padded.size == size]
                for padded in same or [np.arange(size) >= max(1, valid) for valid in stated if declared == VARIABLE]:
                    np.moveaxis(values, axis, 0)[padded] = 0
    return blanked


def _padded_positions(inputs: Tensors, specs: Sequence[TensorSpec]) -> Iterator[Array]:
    """For each mask, and for each axis that a length may describe."""
    for name in _masks(inputs):
        mask = inputs[name].ravel().astype(np.float32)
        is_additive = mask.min() < 0
        # Keras's `padding_mask` marks the tokens, and PyTorch's the padding.
        is_inverted = INVERTED_MASK.search(name) and not (mask[0] and not mask[-1])
        if not (padded := mask != 0 if is_additive or is_inverted else mask == 0).all():
            yield padded
    if lengths := _lengths(inputs):
        name = max(_subjects(inputs), key=lambda name: inputs[name].size)
        shape, declared = inputs[name].shape, next((spec.shape for spec in specs if spec.name == name), ())
        variable = [size for size, given in zip(shape, declared, strict=False) if given == VARIABLE]
        for length, size in itertools.product(lengths, variable or shape):
            yield np.arange(size) >= inputs[length].item()


def _masks(inputs: Tensors) -> list[str]:
    """Those that run along a sequence, unlike a mask of pixels or of pairs of tokens."""
    sizes = {size for name in _subjects(inputs) for size in inputs[name].shape}
    return [name for name, values in inputs.items() if MASK.search(name) and _is_line(values) and values.size in sizes]


def _lengths(inputs: Tensors) -> list[str]:
    longest = max((size for name in _subjects(inputs) for size in inputs[name].shape), default=0)
    lengths = (name for name, values in inputs.items() if _is_length(name, values) and not _OPTION.search(name))
    return [name for name in lengths if longest >= _SHORTEST and 0 < inputs[name].item() <= longest]


def _subjects(inputs: Tensors) -> list[str]:
    return [name for name, values in inputs.items() if not is_structural(name) and values.dtype != object]


def _is_length(name: str, values: Array) -> bool:
    return values.size == 1 and values.dtype.kind in "iu" and LENGTH.search(name) is not None


def _is_line(values: Array) -> bool:
    return values.dtype != object and values.size >= _SHORTEST and values.size in values.shape


def _valid(size: int, share: float) -> int:
    return max(2, round(share * size))


def _with_tail(values: Array, share: float, filler: int) -> Array:
    filled = values.copy()
    filled.reshape(-1)[_valid(values.size, share) :] = filler
    return filled
