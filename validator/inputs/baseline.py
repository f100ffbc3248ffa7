"""A baseline: inputs, the answer to each alone, and how far rounding moves those. Field names are the stored format."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from validator.core.errors import BaselineUnusable
from validator.core.npz import NewerFormat, from_npz
from validator.core.paths import shown
from validator.core.results import BASELINE, ReferenceInfo
from validator.core.settings import ModelSettings
from validator.core.tensors import Noise, Sample, Shape, Tensors, TensorSpec, fits, is_float
from validator.inputs.layout import Layout
from validator.repository.buckets.files import readable

FORMAT = 1
MOST_BYTES = 2**29
"""Of the tensors that are recorded."""


@dataclass(frozen=True)
class Origin:
    """What gave the answers."""

    model: str
    version: str
    recorded_at: float
    engine_sha256: str | None
    """Of the engine that was served meanwhile."""
    reference: str | None
    """None if that engine gave them."""
    is_onnx_runtime: bool
    knows_side: bool
    """As in `ReferenceInfo`."""
    software: Mapping[str, str]


@dataclass(frozen=True)
class Row:
    inputs: Tensors
    outputs: Tensors
    source: str = ""
    """Empty for a generated one."""


@dataclass(frozen=True)
class RecordedCase:
    shapes: Mapping[str, Shape]
    variation: str
    is_unlikely: bool
    rows: tuple[Row, ...]
    noise: Noise

    @property
    def is_real(self) -> bool:
        return bool(self.rows[0].source)


@dataclass(frozen=True)
class Recording:
    outputs: Mapping[str, Shape]
    """Of one row, as the config had them."""
    cases: tuple[RecordedCase, ...]
    left_out: tuple[str, ...]
    """What the check probed, and there was no room or no sure answer for."""


@dataclass(frozen=True)
class Saved:
    """A baseline in figures."""

    origin: Origin
    path: Path
    size: int
    probes: int
    samples: int
    noise: float | None
    """The worst of any whole row. None if none could be measured."""
    left_out: tuple[str, ...]


@dataclass(frozen=True)
class Baseline(Recording):
    origin: Origin

    def __post_init__(self) -> None:
        if not (self.cases and all(case.rows for case in self.cases)):
            raise ValueError("it holds no answers")
        if not all(row.inputs and row.outputs and row.outputs.keys() <= self.outputs.keys() for row in self.rows):
            raise ValueError("its answers are not for its outputs")

    @property
    def rows(self) -> list[Row]:
        return [row for case in self.cases for row in case.rows]

    def saved_at(self, path: Path) -> Saved:
        samples = sum(bool(row.source) for row in self.rows)
        noise = max((whole for case in self.cases for whole, _ in case.noise.values()), default=None)
        return Saved(self.origin, path, path.stat().st_size, len(self.rows) - samples, samples, noise, self.left_out)

    def info(self, path: Path) -> ReferenceInfo:
        origin = self.origin
        source = f"{shown(path)}, recorded from {origin.reference or f'the engine of version {origin.version}'}"
        return ReferenceInfo(
            source,
            BASELINE,
            is_engine=not origin.is_onnx_runtime,
            is_earlier=True,
            knows_side=origin.knows_side,
            baseline_path=path,
        )

    def samples(self) -> Iterator[tuple[RecordedCase, list[Sample]]]:
        """Each probe gets a number, under which its prediction is counted."""
        numbers = itertools.count(1)
        for case in self.cases:
            rows = zip(case.rows, numbers, strict=False)
            yield case, [Sample(row.inputs, row.outputs, row.source, f"probe {at}", case.noise) for row, at in rows]

    def why_unfit(self, layout: Layout, settings: ModelSettings) -> str | None:
        """It fits a model that takes some of its inputs, and still has all its outputs."""
        outputs = {spec.name: spec.shape for spec in layout.outputs}
        for name, shape in self.outputs.items():
            if name not in outputs or not fits(shape, outputs[name]):
                return f"it has the outputs {_listed(self.outputs)}, and the model {_listed(outputs)}"
        if any(as_inputs(row.inputs, layout, settings) for row in self.rows):
            return None
        own = ", ".join(f"{name} {each.dtype} {list(each.shape)}" for name, each in self.rows[0].inputs.items())
        taken = ", ".join(f"{spec.name} {spec.dtype} {list(spec.shape)}" for spec in layout.inputs)
        return f"it has the inputs {own}, and the model {taken}"

    def fitted(self, layout: Layout, settings: ModelSettings) -> "Baseline":
        """In the model's types. Rows of a shape that it no longer takes stay, so that their refusal is reported."""

        def fit(row: Row) -> Row:
            return replace(row, inputs=as_inputs(row.inputs, layout, settings) or row.inputs)

        return replace(self, cases=tuple(replace(case, rows=tuple(map(fit, case.rows))) for case in self.cases))


def as_inputs(inputs: Tensors, layout: Layout, settings: ModelSettings) -> Tensors | None:
    """None if the model takes other ones. A rebuild may change the width of a type, and not its kind."""
    specs = {spec.name: spec for spec in layout.inputs if not settings.input(spec.name).omit}
    needed = {name for name, spec in specs.items() if not spec.optional or name in settings.inputs}
    if not (needed <= inputs.keys() <= specs.keys() and all(_takes(specs[name], inputs) for name in inputs)):
        return None
    return {name: values.astype(specs[name].dtype, copy=False) for name, values in inputs.items()}


def _takes(spec: TensorSpec, inputs: Tensors) -> bool:
    values = inputs[spec.name]
    kinds = {(is_float(dtype), dtype.kind == "O") for dtype in (spec.dtype, values.dtype)}
    return len(kinds) == 1 and fits(values.shape, spec.shape)


def _listed(shapes: Mapping[str, Sequence[int]]) -> str:
    return ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())


def read_baseline(path: Path) -> Baseline:
    try:
        return from_npz(Baseline, readable(path), FORMAT, 2 * MOST_BYTES)
    except OSError as error:
        raise BaselineUnusable(f"The baseline {shown(path)} cannot be read: {error.strerror}") from None
    except NewerFormat as error:
        raise BaselineUnusable(f"The baseline {shown(path)} cannot be used: {error}; upgrade this one") from None
    except ValueError as error:
        raise BaselineUnusable(
            f"{shown(path)} is cut short, damaged or no baseline ({error}). Copy it again, or pull it from Git LFS"
        ) from None
