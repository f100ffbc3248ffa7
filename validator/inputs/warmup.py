"""Read a model's warmup requests, and what they reveal about valid inputs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from validator.core.errors import BucketError
from validator.core.settings import ModelSettings
from validator.core.settings.schema import InputSettings
from validator.core.tensors import Shape, Tensors, is_float
from validator.inputs.roles import is_structural
from validator.repository.buckets.files import readable
from validator.repository.config import ModelConfig
from validator.repository.config.traits import signature_of

_PARAMETER_SIZE = 4
"""An integer input this small is a size or an option rather than data, so only its very value is known to be valid."""

_MOST_ELEMENTS = 2**22


@dataclass(frozen=True)
class Warmup:
    shapes: Mapping[str, Shape]
    values: Tensors
    """Of the inputs whose data is in a file."""


def with_warmup_values(settings: ModelSettings, warmup: Sequence[Warmup]) -> ModelSettings:
    learned = {}
    for request in warmup:
        for name, values in request.values.items():
            if is_structural(name) or not values.size or not np.isfinite(values).all():
                continue
            if not is_float(values.dtype) and values.size <= _PARAMETER_SIZE < max(
                map(np.prod, request.shapes.values())
            ):
                learned[name] = InputSettings(value=tuple(map(float, values.ravel())))
            elif values.min() < values.max():
                learned[name] = InputSettings(range=(float(values.min()), float(values.max())))
    return settings.model_copy(update={"inputs": {**learned, **settings.inputs}})


def read_warmup(config: ModelConfig, folder: Path | None) -> list[Warmup]:
    dtypes = {spec.name: spec.dtype for spec in signature_of(config).inputs if spec.dtype != object}
    requests = []
    for request in config.model_warmup:
        inputs = {name: source for name, source in request.inputs.items() if name in dtypes}
        values = {}
        for name, source in inputs.items():
            if folder and source.input_data_file:
                count = min(math.prod(source.dims), _MOST_ELEMENTS)
                try:
                    file = readable(folder / "warmup" / source.input_data_file)
                    values[name] = np.fromfile(file, dtypes[name], count)
                except (OSError, ValueError, BucketError):
                    continue  # Only a hint: the check runs without it.
        requests.append(Warmup({name: tuple(source.dims) for name, source in inputs.items()}, values))
    return requests
