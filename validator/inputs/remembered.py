"""A few probes and an engine's answers, thinned to fit in little room. Field names are the stored format.

The inputs are kept too, so nothing depends on how a release generates its probes.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from validator.core.results import Previous
from validator.core.tensors import Array, Noise, Shape, Tensors

PROBES = 4
BYTES_OF_A_SIDE = 36_000
"""Of one probe's inputs, and again of its outputs."""


@dataclass(frozen=True)
class Thinned:
    tensors: Tensors
    shapes: Mapping[str, Shape]
    """The true shapes of those that were thinned."""

    @property
    def widened(self) -> Tensors:
        """With each value repeated, as in a coarse picture."""
        return {name: resampled(each, self.shapes.get(name, each.shape)) for name, each in self.tensors.items()}

    def like(self, tensors: Tensors) -> Tensors:
        """Those tensors, thinned in the same way. One of another shape stays as it is."""
        return {
            name: resampled(each, self.tensors[name].shape) if each.shape == self.shapes.get(name) else each
            for name, each in tensors.items()
        }


@dataclass(frozen=True)
class Answers:
    inputs: tuple[Thinned, ...]
    outputs: tuple[Thinned, ...]
    noise: Noise
    signals: Mapping[str, float]
    """Of each output before it was thinned. Errors are relative to at least this."""


@dataclass(frozen=True)
class Recall:
    """What a check is to compare an engine with."""

    known: Answers | None
    is_own: bool
    """That engine gave them, and not the one before it."""
    version: str = ""
    """Under which they were given."""
    keep: Callable[[Answers], None] | None = None
    """Asks for its own answers, if they are not known."""

    @property
    def awaited(self) -> Previous | None:
        """Until the comparison with the previous engine has been made."""
        return Previous(self.version, "not_compared") if self.known and not self.is_own else None


def thinned(tensors: Tensors, may_thin: Callable[[str], bool]) -> Thinned:
    """The smallest come first, and leave their spare room to the others. What cannot be made to fit is left out."""
    kept, shapes, room = {}, dict[str, Shape](), BYTES_OF_A_SIDE
    for number, (name, values) in enumerate(sorted(tensors.items(), key=lambda each: each[1].size)):
        share, width, shape = room // (len(tensors) - number), max(4, values.itemsize), [*values.shape]
        while may_thin(name) and width * math.prod(shape) > share and max(shape, default=1) > 1:
            shape[shape.index(max(shape))] -= max(shape) // 2
        if width * math.prod(shape) <= share:
            kept[name], room = resampled(values, tuple(shape)), room - width * math.prod(shape)
            shapes |= {name: values.shape} if kept[name].shape != values.shape else {}
    return Thinned(kept, shapes)


def resampled(values: Array, shape: Shape) -> Array:
    """A copy, with the nearest value at each place."""
    places = (np.arange(new) * old // max(1, new) for old, new in zip(values.shape, shape, strict=True))
    return np.array(values[np.ix_(*places)])
