"""Ask the reference about the engine's samples, across differences in types, batch axes and spare dimensions."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from validator.core.errors import InferenceError, ReferenceUnusable
from validator.core.tensors import VARIABLE, Array, Tensors, TensorSpec, fits
from validator.inputs.layout import Layout
from validator.runners.base import Reference, Reply, Roundable


class ReferenceRefused(InferenceError):
    """The reference works, but not on this input."""


class ReferenceAdapter:
    def __init__(self, reference: Reference, layout: Layout) -> None:
        self._reference, self._layout = reference, layout
        self._inputs = {spec.name: spec for spec in reference.signature.inputs}
        outputs = {spec.name for spec in reference.signature.outputs}
        # No call says which of TensorRT's orders such a tensor has its elements in.
        shuffled = {spec.name for spec in (*layout.inputs, *layout.outputs) if spec.is_non_linear}
        if shuffled and (shuffled & set(self._inputs) or shuffled >= {spec.name for spec in layout.outputs}):
            raise ReferenceUnusable(f"{min(shuffled)} is in a non-linear format, which only the engine knows")
        outputs -= shuffled
        self._outputs = [spec for spec in layout.outputs if spec.name in outputs]
        self.uncovered = [spec.name for spec in layout.outputs if spec.name not in outputs]
        offered = {spec.name for spec in layout.inputs}
        needed = {spec.name for spec in layout.inputs if not spec.optional}
        if not {name for name, spec in self._inputs.items() if not spec.optional} <= offered or needed - set(
            self._inputs
        ):
            raise self._mismatch(f"takes the inputs {sorted(self._inputs)}, but the engine takes {sorted(offered)}")
        if not self._outputs:
            raise self._mismatch(f"gives the outputs {sorted(outputs)}, but the engine gives {self.uncovered}")

    def informed_layout(self) -> Layout:
        """The engine's inputs that the reference takes too, with what the reference knows about them."""
        known = (self._informed(spec) for spec in self._layout.inputs if spec.name in self._inputs)
        return replace(self._layout, inputs=tuple(known))

    def answer(self, sample: Tensors) -> Tensors:
        return self.answers(self._filling_its_batch(sample))[0]

    def rounded(self, sample: Tensors) -> Tensors:
        """The answer under simulated rounding. Empty if there is no graph at hand, or it does not run that way."""
        if isinstance(self._reference, Roundable):
            with suppress(InferenceError, ReferenceUnusable):
                return self._ask(self._reference.infer_rounded, self._filling_its_batch(sample))[0]
        return {}

    def answers(self, rows: Sequence[Tensors]) -> list[Tensors]:
        return self._ask(self._reference.infer, rows)

    def _filling_its_batch(self, sample: Tensors) -> list[Tensors]:
        """A reference with a fixed batch gets the sample in every row."""
        whole = {spec.name for spec in self._layout.inputs if spec.is_per_request}
        return [sample] * max((self._fixed_batch(name, sample[name]) for name in sample.keys() - whole), default=1)

    def _ask(self, infer: Callable[[Tensors], Reply], rows: Sequence[Tensors]) -> list[Tensors]:
        inputs = {name: self._fit_input(self._inputs[name], values) for name, values in self._layout.join(rows).items()}
        try:
            outputs = infer(inputs).outputs
        except InferenceError as error:
            raise ReferenceRefused(f"{self._reference.info.source} fails on the probes: {error}") from None
        answers = [
            {spec.name: self._fit_output(spec, outputs[spec.name], row, len(rows)) for spec in self._outputs}
            for row in range(len(rows))
        ]
        return self._layout.specified(answers, rows)

    def _informed(self, spec: TensorSpec) -> TensorSpec:
        theirs = self._inputs[spec.name]
        skipped = len(theirs.shape) - len(spec.shape)
        if skipped not in (0, 1) or not fits(theirs.shape[skipped:], spec.shape):
            return replace(spec, index_limit=theirs.index_limit)
        shape = tuple(map(max, spec.shape, theirs.shape[skipped:]))
        return replace(spec, shape=shape, dim_names=theirs.dim_names[skipped:], index_limit=theirs.index_limit)

    def _fixed_batch(self, name: str, row: Array) -> int:
        shape = self._inputs[name].shape
        return max(1, shape[0]) if self._layout.inputs_have_rows and len(shape) == row.ndim + 1 else 1

    def _fit_input(self, spec: TensorSpec, values: Array) -> Array:
        """A config's `reshape` adds or drops dimensions, and a reference may have no batch axis at all."""
        forms = [values.shape, values.shape[1:], values.shape[:-1], (1, *values.shape), (*values.shape, 1)]
        forms.append((*values.shape[:1], *spec.shape[1:]))
        for form in forms:
            if (fits(form, spec.shape) or not spec.shape) and VARIABLE not in form and math.prod(form) == values.size:
                return values.reshape(form).astype(spec.dtype, copy=False)
        raise ReferenceRefused(
            f"{self._reference.info.source} takes {spec.name} as {list(spec.shape)}, "
            f"but the engine takes {list(values.shape)}"
        )

    def _fit_output(self, spec: TensorSpec, values: Array, row: int, size: int) -> Array:
        values = self._layout.rows_first(spec.name, values)
        has_rows = self._layout.outputs_have_rows and values.shape[:1] == (size,)
        if has_rows and (size > 1 or fits(values.shape[1:], spec.shape)):
            values = values[row, ...]
        if fits(values.shape, spec.shape):
            return values
        squeezed = [length for length in spec.shape if length != 1]
        if VARIABLE not in spec.shape and values.size == math.prod(spec.shape):
            return values.reshape(spec.shape)
        if fits(np.squeeze(values).shape, squeezed):
            spare = tuple(axis for axis, length in enumerate(spec.shape) if length == 1)
            return np.expand_dims(np.squeeze(values), spare)
        raise self._mismatch(
            f"gives {spec.name} as {list(values.shape)}, but a row of the engine's is {list(spec.shape)}"
        )

    def _mismatch(self, difference: str) -> ReferenceUnusable:
        return ReferenceUnusable(f"{self._reference.info.source} {difference}; is it this engine's source?")
