"""Tell by their answers whether a served model and a private copy have the same engine."""

import math
import time

import numpy as np

from validator.errors import InferenceError, TritonError, TritonUnreachable
from validator.modelconfig import ModelConfig
from validator.modelconfig.traits import request_shapes
from validator.probe.constraints import is_outside_profiles, profile_ends
from validator.runners.wire import decode, encode
from validator.tensors import Tensors, is_float
from validator.triton.server import TritonServer

_LENGTHS = (1, 16, 64, 224, 512)
"""Tried for each variable dimension, until the engine takes one."""
_ALIKE = 1e-3
_GARBAGE = 0.1


def answers_alike(
    server: TritonServer, config: ModelConfig, version: str, copy: str, max_bytes: int, seconds: float
) -> bool | None:
    """In a full batch, which no client can join. None if no request ran, or the copy's answers are random.

    The copy gets `seconds` to show a fault that does not strike at once.
    """

    def ask(name: str, inputs: Tensors) -> Tensors:
        return decode(server.infer(encode(name, version, inputs)))

    def is_alike(batch: Tensors, served: Tensors) -> bool:
        in_batch = ask(copy, batch)
        if _distance(in_batch, served) <= _ALIKE:
            return True
        if not config.max_batch_size:
            return False
        # Garbage need not repeat, so an engine that gives it is known by its answer to one row.
        alone = ask(copy, _last_row(batch))
        is_garbage = _distance(alone, _last_row(in_batch)) > _GARBAGE
        return is_garbage and any(_distance(alone, ask(config.name, _last_row(batch))) <= _ALIKE for _ in range(8))

    lengths = list(_LENGTHS)
    for length in lengths:
        if (batch := _request(config, length, max_bytes)) is None:
            continue
        try:
            served, deadline = ask(config.name, batch), time.monotonic() + seconds
        except TritonUnreachable:
            raise
        except (TritonError, InferenceError) as error:
            lengths += [end for end in profile_ends(str(error)) if end not in lengths]
            continue
        try:
            while not is_alike(batch, served):
                if time.monotonic() > deadline:
                    return None if _distance(ask(copy, batch), ask(copy, batch)) > _ALIKE else False
                time.sleep(0.1)
                served = ask(config.name, batch)
        except TritonUnreachable:
            raise
        except (TritonError, InferenceError) as error:
            if is_outside_profiles(str(error)):
                return False
            continue
        return True
    return None


def _last_row(tensors: Tensors) -> Tensors:
    return {name: values[-1:] for name, values in tensors.items()}


def _request(config: ModelConfig, length: int, max_bytes: int) -> Tensors | None:
    rng, shapes = np.random.default_rng(), request_shapes(config, config.max_batch_size, length, max_bytes)
    return {
        spec.name: (rng.random(shape) if is_float(spec.dtype) else np.ones(shape)).astype(spec.dtype)
        for spec, shape in (shapes or {}).items()
    } or None


def _distance(one: Tensors, other: Tensors) -> float:
    """Relative, and of the output that differs most."""
    if {name: values.shape for name, values in one.items()} != {name: values.shape for name, values in other.items()}:
        return math.inf
    pairs = ([np.nan_to_num(each[name].astype(np.float32)).astype(np.float64) for each in (one, other)] for name in one)
    return max((float(np.linalg.norm(a - b) / (np.linalg.norm(a) or 1)) for a, b in pairs), default=math.inf)
