"""Choose lengths for variable dimensions, and look for those of an engine's further profiles."""

import math
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from validator.core.errors import SampleError
from validator.core.tensors import VARIABLE, Sample, Shape, TensorSpec, fits, is_float
from validator.inputs.constraints import InputConstraints
from validator.inputs.roles import is_structural

_LENGTHS = {0: (1,), 1: (128, 16, 37, 512), 2: (224, 64, 640)}
"""By the number of variable axes: sequences, then images, whose sides most networks need in multiples of 32."""
_VOLUME_LENGTHS = (32, 16, 64)
_LONG_LENGTHS = {1: (2048, 8192, 32768), 2: (1024, 2048)}
_STEP = 32
SECOND_OF_AUDIO = 16000
LAST_RESORT_LENGTHS = (1024, SECOND_OF_AUDIO, 8, 2, 1)
_AUDIO = re.compile(r"audio|wav|pcm|speech|input_values", re.I)
_LARGEST_PROFILE_ROW = 2**22
_MOST_SAMPLE_SHAPES = 4

_MOST_RANGES = 8
_FURTHEST = 8
"""How many times longer than the last range the next is looked for."""
_ROUND_LENGTHS = sorted(base * 2**exponent for base in (2, 3) for exponent in range(2, 20))


@dataclass(frozen=True)
class ShapeChoice:
    """Every variable axis that nothing pins gets `length`, so axes that must match always do."""

    length: int
    pinned: Mapping[str, Shape] = field(default_factory=dict)
    samples: tuple[Sample, ...] = ()
    from_user: bool = False
    """A guess may be dropped when the model refuses it. The user's choice may not."""

    def resolve(self, specs: Sequence[TensorSpec], constraints: InputConstraints) -> dict[str, Shape]:
        named = {
            spec.dim_names[axis]: bounds
            for spec in specs
            for axis in range(len(spec.dim_names))
            if spec.dim_names[axis] and (bounds := constraints.bounds.get((spec.name, axis)))
        }
        return {spec.name: self.pinned.get(spec.name, tuple(self._axes(spec, constraints, named))) for spec in specs}

    def _axes(
        self, spec: TensorSpec, constraints: InputConstraints, named: Mapping[str | None, tuple[int, int]]
    ) -> Iterator[int]:
        for axis, size in enumerate(spec.shape):
            shared = named.get(spec.dim_names[axis]) if spec.dim_names else None
            low, high = constraints.bounds.get((spec.name, axis)) or shared or (1, 2**31)
            wish = 3 if axis == _channel_axis(spec) else self.length
            yield size if size != VARIABLE else min(max(wish, low), high)


def guessed_choices(specs: Sequence[TensorSpec], warmup: Sequence[Mapping[str, Shape]]) -> list[ShapeChoice]:
    variable = _most_lengths(specs)
    by_name = {spec.name: spec for spec in specs}
    warm = [
        {name: shape for name, given in shapes.items() if name in by_name and (shape := _fitted(given, by_name[name]))}
        for shapes in warmup[:2]
    ]
    return [_pinned(specs, shapes) for shapes in warm] + list(map(ShapeChoice, _LENGTHS.get(variable, _VOLUME_LENGTHS)))


def long_lengths(specs: Sequence[TensorSpec]) -> Sequence[int]:
    """Rising, until one is past the end of a profile."""
    return _LONG_LENGTHS.get(_most_lengths(specs), (128, 256))


def one_axis_at_a_time(specs: Sequence[TensorSpec], constraints: InputConstraints) -> list[ShapeChoice]:
    """Axes go together if they have the same place from the end, or if the source gives them one name."""
    axes = [(spec, axis) for spec in specs for axis in _length_axes(spec)]
    if len(axes) < 2:
        return []
    short = min(_LENGTHS.get(_most_lengths(specs), _VOLUME_LENGTHS))
    usual = ShapeChoice(short).resolve(specs, constraints)
    length = max(short, *(usual[spec.name][axis] for spec, axis in axes)) + _STEP
    longer = ShapeChoice(length).resolve(specs, constraints)
    by_place: dict[int, list[tuple[TensorSpec, int]]] = defaultdict(list)
    by_name: dict[str | None, list[tuple[TensorSpec, int]]] = defaultdict(list)
    for spec, axis in axes:
        by_place[_length_axes(spec)[::-1].index(axis)].append((spec, axis))
        by_name[spec.dim_names[axis] if spec.dim_names else None].append((spec, axis))
    # Some exporters name every axis anew, and a mask must not part from what it masks.
    are_named = None not in by_name and all(
        any(not is_structural(spec.name) for spec, _ in each) for each in by_name.values()
    )
    choices = []
    for group in (*by_place.values(), *(by_name.values() if are_named else ()), *_later_inputs(axes)):
        pinned = {
            spec.name: tuple(
                (longer if (spec, axis) in group else usual)[spec.name][axis] for axis in range(len(spec.shape))
            )
            for spec in specs
        }
        choices += [ShapeChoice(short, pinned)] * (len(group) < len(axes))
    return choices


def _later_inputs(axes: Sequence[tuple[TensorSpec, int]]) -> Iterator[list[tuple[TensorSpec, int]]]:
    """The axes of each input after the first, such as a decoder's, with those of the masks that are named like it."""
    data = [*dict.fromkeys(spec.name for spec, _ in axes if not is_structural(spec.name))]
    # Ragged requests of any shape merge, so a refusal of ours would fail clients' too.
    for name in () if any(spec.is_ragged for spec, _ in axes) else data[1:]:
        prefix = name.partition("_")[0]
        own = {name, *(spec.name for spec, _ in axes if is_structural(spec.name) and spec.name.startswith(prefix))}
        yield [(spec, axis) for spec, axis in axes if spec.name in own]


def takes_audio(specs: Sequence[TensorSpec], ran: Collection[Mapping[str, Shape]]) -> bool:
    """A line of floats that is named so, or that is refused at the lengths of a sentence."""
    lines = [spec.name for spec in specs if is_float(spec.dtype) and [n for n in spec.shape if n != 1] == [VARIABLE]]
    return any(_AUDIO.search(name) or all(max(shapes[name]) > _LENGTHS[1][0] for shapes in ran) for name in lines)


def longest_range(constraints: InputConstraints) -> tuple[int, int] | None:
    """Of the profile that refusals revealed."""
    return max(constraints.bounds.values(), key=lambda ends: ends[1], default=None)


def beyond_profile(specs: Sequence[TensorSpec], constraints: InputConstraints, length: int) -> ShapeChoice:
    """Axes with a shorter range than the longest keep to it."""
    longest = longest_range(constraints)
    others = {axis: ends for axis, ends in constraints.bounds.items() if ends != longest}
    return ShapeChoice(length, ShapeChoice(length).resolve(specs, replace(constraints, bounds=others)))


def is_enormous(shapes: Mapping[str, Shape]) -> bool:
    return sum(map(math.prod, shapes.values())) > _LARGEST_PROFILE_ROW


def configured_choices(specs: Sequence[TensorSpec], shapes: Mapping[str, Sequence[Shape]]) -> list[ShapeChoice]:
    """The n-th shapes of all inputs go together. A shorter list repeats its last."""
    choices = []
    for number in range(max(map(len, shapes.values()))):
        pinned = {}
        for spec in (spec for spec in specs if spec.name in shapes):
            given = shapes[spec.name][min(number, len(shapes[spec.name]) - 1)]
            if (shape := _fitted(given, spec)) is None:
                raise SampleError(
                    f"`shapes` gives {spec.name} {list(given)}, but without the batch axis it takes {list(spec.shape)}"
                )
            pinned[spec.name] = shape
        choices.append(_pinned(specs, pinned, from_user=True))
    return choices


def sample_choices(specs: Sequence[TensorSpec], samples: Sequence[Sample]) -> tuple[list[ShapeChoice], int]:
    """Only samples of one shape can share a batch. A spread of the shapes, smallest to largest, and how many exist."""
    groups: dict[object, list[Sample]] = {}
    shared = [spec.name for spec in specs if spec.is_per_request]
    for sample in samples:
        values = tuple(sample.inputs[name].tobytes() for name in shared if name in sample.inputs)
        groups.setdefault((*sorted(_shapes(sample).items()), values), []).append(sample)
    ordered = sorted(groups.values(), key=lambda group: sum(rows.size for rows in group[0].inputs.values()))
    steps = _MOST_SAMPLE_SHAPES - 1
    spread = (
        ordered[at] for at in dict.fromkeys(round(step * (len(ordered) - 1) / steps) for step in range(steps + 1))
    )
    return [_pinned(specs, _shapes(group[0]), tuple(group), from_user=True) for group in spread], len(groups)


def _shapes(sample: Sample) -> dict[str, Shape]:
    return {name: rows.shape for name, rows in sample.inputs.items()}


def describe(specs: Sequence[TensorSpec], shapes: Mapping[str, Shape]) -> str:
    """The variable shapes in words; empty if the model has none."""
    return ", ".join(f"{spec.name} {list(shapes[spec.name])}" for spec in specs if VARIABLE in spec.shape)


def _pinned(
    specs: Sequence[TensorSpec], shapes: Mapping[str, Shape], samples: tuple[Sample, ...] = (), from_user: bool = False
) -> ShapeChoice:
    lengths = [
        size
        for spec in specs
        for size, declared in zip(shapes.get(spec.name, ()), spec.shape, strict=False)
        if declared == VARIABLE
    ]
    return ShapeChoice(lengths[-1] if lengths else _LENGTHS[1][0], shapes, samples, from_user)


def _fitted(shape: Shape, spec: TensorSpec) -> Shape | None:
    return next((tuple(form) for form in (shape, shape[1:]) if fits(form, spec.shape)), None)


def _most_lengths(specs: Sequence[TensorSpec]) -> int:
    return max((len(_length_axes(spec)) for spec in specs), default=0)


def _length_axes(spec: TensorSpec) -> list[int]:
    return [axis for axis, size in enumerate(spec.shape) if size == VARIABLE and axis != _channel_axis(spec)]


def _channel_axis(spec: TensorSpec) -> int | None:
    return 0 if spec.shape == (VARIABLE,) * 3 else None


def further_ranges(low: int, high: int, listed: int, admits: Callable[[int], bool]) -> Iterator[tuple[int, int]]:
    """Ranges that adjoin count as one. Gaps are searched only while the config lists more profiles than were found."""
    found = 1
    if low > 1 and admits(low - 1):
        found += 1
        yield low - 1, low - 1
    while found < _MOST_RANGES:
        usual = {*_ROUND_LENGTHS, *range(2 * high, 5 * high, high)} if found < listed else set()
        starts = [high + 1, *sorted(length for length in usual if high + 1 < length <= _FURTHEST * high)]
        if (start := next(filter(admits, starts), None)) is None:
            break
        found, high = found + 1, _last_admitted(start, admits)
        yield start, high
    shorter = (length for length in reversed(_ROUND_LENGTHS) if length < low - 1)
    for length in filter(admits, shorter if found < listed else ()):
        yield length, length
        if (found := found + 1) >= listed:
            break


def _last_admitted(length: int, admits: Callable[[int], bool]) -> int:
    if not admits(length + 1):
        return length
    while admits(2 * length):
        length *= 2
    return length + bisect_left(range(length + 1, 2 * length), True, key=lambda each: not admits(each))
