"""Reading samples with the least ceremony."""

import numpy as np
import pytest

from validator.core.errors import SampleError
from validator.core.settings import ModelSettings
from validator.core.tensors import DTYPES, TensorSpec
from validator.inputs.samples.reading import read_samples


def spec(name, shape, dtype="FP32", **more):
    return TensorSpec(name, DTYPES[dtype], tuple(shape), **more)


def read(path, *inputs, outputs=(), limit=64, seed=0, **settings):
    paths = path if isinstance(path, list) else [path]
    return read_samples(paths, inputs, outputs, ModelSettings(**settings), np.random.default_rng(seed), limit)


def refusal(path, *inputs, **options):
    with pytest.raises(SampleError) as caught:
        read(path, *inputs, **options)
    return str(caught.value)


def values(samples, name="x"):
    return [sample.inputs[name].tolist() for sample in samples]
