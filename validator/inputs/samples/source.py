"""What the readers of all formats share, and how a file's contents are fitted to a model's tensors."""

import difflib
import math
import warnings
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np

from validator.core.errors import SampleError
from validator.core.settings import ModelSettings
from validator.core.strings import as_labels, string_tensor
from validator.core.tensors import TRITON_NAMES, Array, Sample, Shape, TensorSpec, fits, is_float
from validator.inputs.samples import limits

Samples = Generator[Sample, None, None]


@dataclass(frozen=True)
class Source:
    """Samples that are counted and not yet decoded."""

    count: int
    read: Callable[[Sequence[int]], Samples]
    """Takes positions in rising order."""


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Wraps calls into decoders. On damaged bytes zipfile, NumPy and Pillow raise a dozen unrelated exceptions."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except SampleError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.filename:
            raise SampleError(f"cannot read {error.filename}: {error.strerror}; check the `samples` path") from None
        raise SampleError(f"{path} {_diagnosis(path, kind, error)}") from None


def _diagnosis(path: Path, kind: str, error: Exception) -> str:
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError:
        return f"cannot be read: {error}"
    if not start:
        return "is empty; save it again"
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the file itself; run `git lfs pull`"
    if start[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"):
        return "is a pickle, which could run code and is never loaded; save plain arrays with numpy.savez"
    return f"cannot be read as {kind} ({str(error)[:120] or type(error).__name__}); save it again"


@dataclass(frozen=True)
class Target:
    """The model that samples are for."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    settings: ModelSettings

    @property
    def sent(self) -> list[TensorSpec]:
        return [spec for spec in self.inputs if not self.settings.input(spec.name).omit]

    @property
    def needed(self) -> list[TensorSpec]:
        """The inputs that only a file can supply."""
        return [
            spec
            for spec in self.sent
            if not spec.optional and (given := self.settings.input(spec.name)).value is None and not given.range
        ]

    def string_input(self, holding: str) -> TensorSpec | None:
        """The BYTES input for a file that names none."""
        strings = [spec for spec in self.needed if spec.dtype == object] or [
            spec for spec in self.sent if spec.dtype == object
        ]
        if strings[1:]:
            raise SampleError(
                f"{holding} for one input, but {_listed([spec.name for spec in strings])} all take BYTES; "
                "give each by name in a .json or .npz file"
            )
        return next((spec for spec in strings if fits((1,) * len(spec.shape), spec.shape)), None)

    def match(self, names: Collection[str], where: str) -> dict[str, TensorSpec]:
        """The tensor that each stored name stands for. Other names, such as labels, are left out."""
        known = {spec.name: spec for spec in (*self.outputs, *self.inputs)}
        sole = self.needed or self.sent
        if len(names) == len(sole) == 1 and (only := next(iter(names))) not in known:
            return {only: sole[0]}
        matched = {spec.name: spec for spec in (*self.outputs, *self.sent) if spec.name in names}
        lacking = [spec.name for spec in self.needed if spec.name not in matched]
        if lacking or not any(spec.name in matched for spec in self.sent):
            raise SampleError(
                f"{where} lacks input {_listed(lacking or [spec.name for spec in sole])} and holds {_listed(names)}; "
                "name each tensor as the model does, or give the input a `value` or `range` under `inputs`"
            )
        refuse_misspelt(names, known, where)
        return matched

    def sample(self, inputs: Mapping[str, Array], expected: Mapping[str, Array], where: str) -> Sample:
        """From tensors that already have the model's names and shapes. `where` becomes its source."""
        for spec in self.sent:
            given = self.settings.input(spec.name)
            if spec.name in inputs and not inputs[spec.name].size:
                raise SampleError(f"{where}: {spec.name} has no values; remove that sample")
            if expected and spec.name not in inputs and given.range and given.value is None:
                raise SampleError(
                    f"{where} records outputs, which cannot hold for random values of {spec.name}; "
                    "store that input too, or give it a `value`"
                )
        return Sample(
            {spec.name: cast(inputs[spec.name], spec, where) for spec in self.sent if spec.name in inputs},
            {
                spec.name: cast(expected[spec.name], spec, where, is_output=True)
                for spec in self.outputs
                if spec.name in expected
            },
            where,
        )


def refuse_misspelt(names: Collection[str], known: Collection[str], where: str) -> None:
    """Ignoring `Logits` beside an output `logits` would silently drop the reference."""
    absent = {name.lower(): name for name in known if name not in names}
    for name in names:
        if name not in known and (near := difflib.get_close_matches(name.lower(), absent, n=1, cutoff=0.85)):
            raise SampleError(f"{where} holds the unknown name `{name}`; rename it to `{absent[near[0]]}`")


def row_shape(stored: Shape, spec: TensorSpec) -> Shape | None:
    """The shape as the model takes it, allowing for a leading axis of 1 too many or too few."""
    forms = [stored, stored[1:] if stored[:1] == (1,) else stored, (1, *stored) if spec.shape[:1] == (1,) else stored]
    return next((form for form in forms if fits(form, spec.shape)), None)


def misfit(stored: Shape, spec: TensorSpec, where: str) -> SampleError:
    last, wanted = stored[-3:], spec.shape[-3:]
    moved = len(last) == 3 and (fits((last[2], *last[:2]), wanted) or fits((*last[1:], last[0]), wanted))
    hint = "its channels are at the other end, so transpose it" if moved else "check that it was made for this model"
    return SampleError(
        f"{where}: {spec.name} has shape {list(stored)}, but one sample of it must be {list(spec.shape)}; {hint}"
    )


def refuse_oversized(shape: Shape, itemsize: int, spec: TensorSpec, where: str) -> None:
    if math.prod(shape) * max(itemsize, spec.dtype.itemsize) > limits.TENSOR_BYTES:
        raise SampleError(
            f"{where}: {spec.name} of shape {list(shape)} is over the limit of "
            f"{limits.TENSOR_BYTES // limits.MIB} MiB for one tensor; use smaller samples"
        )


def cast(values: Array, spec: TensorSpec, where: str, is_output: bool = False) -> Array:
    """Rounds floats to floats and changes nothing else: a spoiled input could make a healthy engine look wrong."""
    if spec.dtype == object:
        return _strings(values, spec, where, is_output)
    with np.errstate(all="ignore"):
        if is_float(values.dtype) and np.isnan(values).any():
            raise SampleError(f"{where}: {spec.name} holds NaN, which nothing can be compared on; remove that sample")
        # Masks hold minus infinity, but an input of plus infinity only makes NaN.
        if not is_output and (values == np.inf).any():
            raise SampleError(f"{where}: {spec.name} holds infinity; remove that sample")
        result = values.astype(spec.dtype, order="C")
        if is_float(spec.dtype):
            spoiled = np.isinf(result) & ~np.isinf(values) & (not is_output)
            room = f"numbers up to {float(ml_dtypes.finfo(spec.dtype).max):.5g}"  # type: ignore[no-untyped-call]
        else:
            low, high = (0, 1) if spec.dtype == bool else (np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max)
            spoiled = (result != values) | ((result < 0) != (values < 0))
            room = f"whole numbers from {low} to {high}"
    if spoiled.any():
        raise SampleError(
            f"{where}: {spec.name} does not fit at {np.argwhere(spoiled)[0].tolist()}: its type "
            f"{TRITON_NAMES[spec.dtype]} takes {room}; store the values as the model receives them"
        )
    return result


def _strings(values: Array, spec: TensorSpec, where: str, is_output: bool) -> Array:
    if values.dtype.kind not in "OSU":
        raise SampleError(f"{where}: {spec.name} holds numbers, but its type is BYTES; store text")
    try:
        strings = [each.encode() if isinstance(each, str) else each for each in values.ravel().tolist()]
    except (UnicodeError, SystemError):
        raise SampleError(f"{where}: {spec.name} holds a character that UTF-8 lacks; remove that sample") from None
    encoded = string_tensor(strings, values.shape)
    return as_labels(encoded) if is_output else encoded


def _listed(names: Collection[str]) -> str:
    shown = ", ".join(f"`{name[:80]}`" for name in list(names)[:8])
    return (shown or "nothing") + (" and more" if len(names) > 8 else "")
