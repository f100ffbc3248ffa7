"""Read a model's warmup requests."""

import math
from pathlib import Path

import numpy as np

from validator.buckets.files import readable
from validator.errors import BucketError
from validator.modelconfig import ModelConfig
from validator.modelconfig.traits import signature_of
from validator.probe.warmup import Warmup

_MOST_ELEMENTS = 2**22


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
