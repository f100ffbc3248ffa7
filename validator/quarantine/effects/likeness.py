"""Tell by their answers whether a served model and a private copy have the same engine."""

import math
import time
from collections.abc import Mapping

import numpy as np

from validator.errors import InferenceError, TritonError, TritonUnreachable
from validator.modelconfig import ModelConfig
from validator.modelconfig.traits import request_shapes
from validator.probe.constraints import is_outside_profiles, profile_ends
from validator.runners.wire import decode, encode
from validator.tensors import Shape, Tensors, TensorSpec, is_float, one_row
from validator.triton.server import TritonServer

_LENGTHS = (1, 16, 64, 224, 512)
"""Tried for each variable dimension, until the engine takes one."""
_ALIKE = 1e-3
_SAME_NETWORK = 0.03
_GARBAGE = 0.1
_SECONDS = 3.0
"""For the copy to show a fault that does not strike at once."""


def answers_alike(
    server: TritonServer, config: ModelConfig, version: str, copy: str, max_bytes: int, fixed_kernels: bool
) -> bool | None:
    """In a full batch, which no client can join. None if the answers cannot tell.

    Without `fixed_kernels`, two loads of one plan may differ in batches, so only another network is told apart.
    """

    def ask(name: str, inputs: Tensors) -> Tensors:
        return decode(server.infer(encode(name, version, inputs)))

    def is_alike(batch: Tensors, served: Tensors) -> bool | None:
        in_batch, rows = ask(copy, batch), range(config.max_batch_size)
        if _distance(in_batch, served) <= _ALIKE:
            return True
        if not rows:
            return False
        row = max(rows, key=lambda row: _distance(one_row(in_batch, row), one_row(served, row)))
        alone = ask(copy, one_row(batch, row))
        if all(_distance(alone, ask(config.name, one_row(batch, row))) > _SAME_NETWORK for _ in range(8)):
            return False
        if _distance(alone, one_row(in_batch, row)) > _GARBAGE:
            return True  # Garbage need not repeat, so it is enough that the copy gives some too.
        return False if fixed_kernels else None

    def compare(shapes: Mapping[TensorSpec, Shape]) -> bool | None:
        """On fresh inputs each time, since a buffer that the engine fails to write may still hold the last answer."""
        deadline = time.monotonic() + _SECONDS
        while True:
            batch = _request(shapes)
            served = ask(config.name, batch)
            try:
                if (found := is_alike(batch, served)) is not False:
                    return found
            except TritonError as error:
                if is_outside_profiles(str(error)):
                    return False
                raise
            if time.monotonic() > deadline:
                is_random = _distance(ask(copy, batch), ask(copy, batch)) > _ALIKE
                return None if is_random else False
            time.sleep(0.1)

    lengths = list(_LENGTHS)
    for length in lengths:
        try:
            if shapes := request_shapes(config, config.max_batch_size, length, max_bytes):
                return compare(shapes)
        except TritonUnreachable:
            raise
        except (TritonError, InferenceError) as error:
            lengths += [end for end in profile_ends(str(error)) if end not in lengths]
    return None


def _request(shapes: Mapping[TensorSpec, Shape]) -> Tensors:
    rng = np.random.default_rng()
    return {
        spec.name: (rng.random(shape) if is_float(spec.dtype) else np.ones(shape)).astype(spec.dtype)
        for spec, shape in shapes.items()
    }


def _distance(one: Tensors, other: Tensors) -> float:
    """Relative, and of the output that differs most."""
    if {name: values.shape for name, values in one.items()} != {name: values.shape for name, values in other.items()}:
        return math.inf
    pairs = ([np.nan_to_num(each[name].astype(np.float32)).astype(np.float64) for each in (one, other)] for name in one)
    return max((float(np.linalg.norm(a - b) / (np.linalg.norm(a) or 1)) for a, b in pairs), default=math.inf)
