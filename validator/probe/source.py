"""An endless, reproducible supply of samples of one shape."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from validator.probe.batches import POOL
from validator.probe.constraints import InputConstraints
from validator.probe.padding import padding_of
from validator.probe.values import make_inputs
from validator.probe.variations import vary
from validator.settings import ModelSettings
from validator.tensors import Array, Sample, Shape, TensorSpec


def in_probing_order(real: Sequence[Sample], rng: np.random.Generator) -> list[Sample]:
    """The first few fill a pool, and files are often sorted. Recorded answers lead, and paddings take turns."""
    turns: defaultdict[object, Iterator[int]] = defaultdict(itertools.count)
    shuffled = [real[position] for position in rng.permutation(len(real))]
    return sorted(shuffled, key=lambda sample: (not sample.expected, next(turns[padding_of(sample.inputs)])))


def supply(
    specs: Sequence[TensorSpec],
    shapes: Mapping[str, Shape],
    real: Sequence[Sample],
    constraints: InputConstraints,
    settings: ModelSettings,
    seed: int,
) -> Iterator[Sample]:
    """Real samples come first. With too few for a pool, variations of them follow; with enough, nothing does."""
    sent = [spec for spec in specs if not _left_out(spec, real, constraints, settings)]
    barren, shared = 0, dict[str, Array]()
    for number in range(len(real)) if len(real) >= POOL else itertools.count():
        rng = np.random.default_rng([seed, number])
        given = real[number % len(real)] if real else Sample({})
        if number >= len(real) > 0:
            varied = vary(given.inputs, rng)
            barren = 0 if varied else barren + 1
            if barren >= POOL:
                return
            if not varied:
                continue
            given = Sample(varied, source=f"a variation of {given.source}")
        made = make_inputs(sent, shapes, constraints, settings, rng, besides=given.inputs)
        inputs = {spec.name: {**made, **given.inputs, **shared}[spec.name] for spec in sent}
        shared = {spec.name: inputs[spec.name] for spec in sent if spec.is_per_request}
        yield Sample(inputs, given.expected, given.source)


def _left_out(spec: TensorSpec, real: Sequence[Sample], constraints: InputConstraints, settings: ModelSettings) -> bool:
    if settings.input(spec.name).omit:
        return True
    if not spec.optional or spec.name in settings.inputs:
        return False
    return spec.name not in real[0].inputs if real else constraints.without_optional
