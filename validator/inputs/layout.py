"""How a model's requests divide into rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from validator.core.errors import InferenceError
from validator.core.tensors import VARIABLE, Array, Signature, Tensors, TensorSpec
from validator.inputs.padding import without_padding

_UNDECLARED_LIMIT = 8
"""How far to sweep a leading -1 dimension, whose limit no call reports."""


class NotABatchAxis(Exception):
    """What was guessed to be the batch is something else."""


@dataclass
class Learned:
    """What only replies can tell. A layout's copies share it, so the engine and the reference are read alike."""

    batch_axes: dict[str, Sequence[int]] = field(default_factory=dict)
    """With `max_batch_size: 0`, the axes of each output that have matched every batch so far."""
    uneven: set[str] = field(default_factory=set)
    """Outputs whose length follows the sample. Each is compared up to its own length, so none has padding."""


@dataclass(frozen=True)
class Layout:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    """Both describe one row."""
    smallest: int = 1
    largest: int = 1
    inputs_have_rows: bool = True
    outputs_have_rows: bool = True
    declared: bool = True
    """`max_batch_size` says that axis 0 is a batch. Otherwise that is a guess, and no cap applies to it."""
    instead: "Layout | None" = None
    """What to try if the guess is wrong."""
    hides_batches: bool = False
    """It takes several rows, but its replies cannot be divided among them."""
    lists_entries: bool = False
    """A reply lists the entries of all its rows, such as their detections, one after the other."""
    joins_rows: bool = False
    """The engine takes the rows of one request for one longer row, so only merged requests make a batch."""
    profiles: int = 1
    learned: Learned = field(default_factory=Learned, compare=False)

    @property
    def may_be_whole(self) -> bool:
        """Only a guess says that the other inputs do not follow a shared one's leading dimension."""
        return any(spec.is_shared for spec in self.inputs)

    def listed(self, parts: Sequence[Tensors], reply: Tensors) -> Tensors:
        """What a reply that `lists_entries` should hold, from the answers to its rows alone."""
        return {name: _numbered([part[name] for part in parts], reply[name]) for name in parts[0] if name in reply}

    def join(self, rows: Sequence[Tensors]) -> Tensors:
        if not self.inputs_have_rows:
            return rows[0]
        whole = {spec.name for spec in self.inputs if spec.is_per_request}
        return {name: rows[0][name] if name in whole else np.stack([row[name] for row in rows]) for name in rows[0]}

    def split(self, outputs: Tensors, inputs: Sequence[Tensors]) -> list[Tensors]:
        """The reply to these rows, row by row."""
        for spec in self.outputs:
            if spec.name not in outputs:
                raise InferenceError(f"the reply has no output {spec.name}")
            if self.outputs_have_rows:
                self._find_rows(spec.name, outputs[spec.name], len(inputs))
        if not self.outputs_have_rows:
            return self.specified([{spec.name: outputs[spec.name] for spec in self.outputs}] * len(inputs), inputs)
        first = {spec.name: self.rows_first(spec.name, outputs[spec.name]) for spec in self.outputs}
        rows = [{name: values[row, ...] for name, values in first.items()} for row in range(len(inputs))]
        return self.specified(rows, inputs)

    def batch_axis(self, output: str) -> int:
        return self.learned.batch_axes.get(output, (0,))[0]

    def rows_first(self, output: str, values: Array) -> Array:
        return np.moveaxis(values, axis, 0) if 0 < (axis := self.batch_axis(output)) < values.ndim else values

    def specified(self, outputs: Sequence[Tensors], inputs: Sequence[Tensors]) -> list[Tensors]:
        """The rows of a reply, with zeros where their inputs are padded."""
        even = [spec for spec in self.outputs if spec.name not in self.learned.uneven]
        return [without_padding(*row, even, self.inputs) for row in zip(outputs, inputs, strict=True)]

    def _find_rows(self, name: str, values: Array, size: int) -> None:
        axes = self.learned.batch_axes
        if matching := [axis for axis in axes.get(name, (0,)) if values.shape[axis : axis + 1] == (size,)]:
            axes[name] = matching
            return
        message = f"output {name} has shape {list(values.shape)} for {size} rows"
        # A -1 may as well count detections.
        is_guess = self.instead and self.instead.inputs_have_rows
        raise NotABatchAxis(message) if is_guess else InferenceError(message)


def layout_of(signature: Signature, guess_batch_axis: bool = True) -> Layout:
    inputs = signature.inputs
    outputs = tuple(spec for spec in signature.outputs if not spec.is_shape_tensor)
    plain = partial(Layout, profiles=signature.profiles)
    if signature.max_batch_size > 0:
        return plain(inputs, outputs, largest=signature.max_batch_size, joins_rows=signature.joins_rows)
    guessed = partial(plain, declared=False)
    whole = guessed(inputs, outputs, inputs_have_rows=False, outputs_have_rows=False)
    if any(spec.shape[:1] == (VARIABLE,) and spec.shape[1:] for spec in inputs):
        inputs = tuple(replace(spec, is_shared=VARIABLE not in spec.shape) for spec in inputs)
    data = [spec for spec in inputs if not spec.is_per_request]
    leading = {spec.shape[:1] for spec in data}
    if not (guess_batch_axis and len(leading) == 1 and (first := next(iter(leading)))):
        return whole
    rows, has_rows = tuple(map(_without_axis, inputs)), any(len(spec.shape) > 1 for spec in data)
    one_row = whole
    if has_rows and first[0] in (1, VARIABLE):
        one_row = guessed(rows, outputs, outputs_have_rows=False, hides_batches=first[0] == VARIABLE, instead=whole)
    if first[0] != VARIABLE:
        if has_rows and all(spec.shape[:1] == first for spec in outputs):
            return guessed(rows, tuple(map(_without_axis, outputs)), first[0], first[0], instead=whole)
        return one_row
    axes = {spec.name: _first_variable_axes(spec) for spec in outputs}
    if not all(axes.values()):
        return one_row
    per_row = tuple(_without_axis(spec, axes[spec.name][0]) for spec in outputs)
    is_leading = all(each[0] == 0 for each in axes.values())
    instead = one_row
    if is_leading:
        instead = guessed(
            rows, outputs, 1, _UNDECLARED_LIMIT, outputs_have_rows=False, lists_entries=True, instead=whole
        )
    return guessed(rows, per_row, 1, _UNDECLARED_LIMIT, instead=instead, learned=Learned(axes))


def _numbered(lists: Sequence[Array], found: Array) -> Array:
    """A column that is always 0 alone, and holds numbers of rows in the reply, says whose each entry is."""
    joined = np.concatenate(lists)
    if not (joined.size and found.size and joined.shape[1:] == found.shape[1:]):
        return joined
    is_index = ~joined.any(axis=0) & found.any(axis=0) & np.isin(found, range(len(lists))).all(axis=0)
    rows = np.repeat(range(len(lists)), list(map(len, lists))).reshape(-1, *[1] * (joined.ndim - 1))
    return np.where(is_index, rows, joined).astype(joined.dtype)


def _first_variable_axes(spec: TensorSpec) -> Sequence[int]:
    """The first -1 and those right after it, as in [time, batch, classes]. Without any of them a row looks the same."""
    variable = [axis for axis, size in enumerate(spec.shape) if size == VARIABLE]
    return [axis for number, axis in enumerate(variable) if axis == variable[0] + number]


def _without_axis(spec: TensorSpec, axis: int = 0) -> TensorSpec:
    if spec.is_per_request:
        return spec
    shape, names = spec.shape, spec.dim_names
    return replace(spec, shape=shape[:axis] + shape[axis + 1 :], dim_names=names[:axis] + names[axis + 1 :])
