"""Load an engine from disk under another name, where no client finds it."""

import math
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from validator.buckets.files import readable
from validator.catalog.engine_files import engine_files
from validator.errors import InferenceError, OtherEngine, Rejected, TritonError, TritonUnreachable
from validator.modelconfig import ModelConfig
from validator.modelconfig.limits import without_cache
from validator.modelconfig.traits import request_shapes
from validator.quarantine.effects.triton import TritonControl
from validator.quarantine.rules.change import Change
from validator.quarantine.rules.measures import with_measure
from validator.quarantine.state.store import LockedState
from validator.runners.wire import decode, encode
from validator.system.memory import request_byte_limit
from validator.tensors import Tensors, is_float

_PREFIX = "triton-validator-copy-"
_LENGTHS = (1, 16, 64, 224, 512)
"""Tried for each variable dimension, until the engine takes one."""
_ALIKE = 1e-3
_GARBAGE = 0.1


def is_copy(name: str) -> bool:
    return name.startswith(_PREFIX)


@contextmanager
def private_copy(
    locked: LockedState, triton: TritonControl, change: Change, model: str, config: ModelConfig, version: str
) -> Iterator[str]:
    """Yields a new name each time: given new bytes under a name and config that it has, Triton keeps the old."""
    name, folder, record = _PREFIX + uuid.uuid4().hex[:12], change.seen.files[model].folder, change.record
    files = {
        str(file.relative_to(folder)): readable(file).read_bytes() for file in engine_files(folder, config, version)
    }
    if not files:
        raise Rejected(f"version {version} of {model} has no engine on disk")
    locked.put(locked.saved(record).with_applied(private_copy=name))
    locked.audit(record.model, f"load {name}", f"to try the engine on disk for version {version} of {model}")
    config = _private_config(config)
    try:
        try:
            triton.load(name, config, files)
        except Rejected:
            # A failed first load leaves Triton not ready until that name loads, as this engine may under the cap.
            with suppress(Rejected):
                triton.load(name, with_measure(config, record.measure or record.desired.wanted), files)
            raise
        yield name
    finally:
        triton.unload(name, change.settings.timeout)
        locked.put(locked.saved(record).with_applied(private_copy=""))


def require_same_engine(locked: LockedState, triton: TritonControl, change: Change, model: str, max_bytes: int) -> None:
    """No call tells a model that was loaded with files of its own from one that was only given a config."""
    served = change.seen.served[model]
    for version in served.versions:
        with private_copy(locked, triton, change, model, served.config, version) as name:
            is_same = _answers_alike(triton, served.config, version, name, request_byte_limit(max_bytes))
        if is_same is None:
            raise Rejected(f"{model} is not served as its files say, and no request showed that it has their engine")
        if not is_same:
            raise OtherEngine(model)


def _answers_alike(triton: TritonControl, config: ModelConfig, version: str, copy: str, max_bytes: int) -> bool | None:
    """In a full batch, which no client's request can join. None if no request was answered."""

    def ask(name: str, inputs: Tensors) -> Tensors:
        return decode(triton.server.infer(encode(name, version, inputs)))

    for batch in _requests(config, max_bytes):
        try:
            in_batch = ask(copy, batch)
            if _distance(in_batch, ask(config.name, batch)) <= _ALIKE:
                return True
            if not config.max_batch_size:
                return False
            # Garbage need not repeat, so an engine that gives it is known by its answer to one row.
            alone = ask(copy, _last_row(batch))
            agrees_alone = any(_distance(alone, ask(config.name, _last_row(batch))) <= _ALIKE for _ in range(8))
            return agrees_alone and _distance(alone, _last_row(in_batch)) > _GARBAGE
        except TritonUnreachable:
            raise
        except (TritonError, InferenceError):
            continue
    return None


def _last_row(tensors: Tensors) -> Tensors:
    return {name: values[-1:] for name, values in tensors.items()}


def _requests(config: ModelConfig, max_bytes: int) -> Iterator[Tensors]:
    rng = np.random.default_rng()
    for length in _LENGTHS:
        if shapes := request_shapes(config, config.max_batch_size, length, max_bytes):
            yield {
                spec.name: (rng.random(shape) if is_float(spec.dtype) else np.ones(shape)).astype(spec.dtype)
                for spec, shape in shapes.items()
            }


def _distance(one: Tensors, other: Tensors) -> float:
    """Relative, and of the output that differs most."""
    if {name: values.shape for name, values in one.items()} != {name: values.shape for name, values in other.items()}:
        return math.inf
    pairs = ([np.nan_to_num(each[name].astype(np.float32)).astype(np.float64) for each in (one, other)] for name in one)
    return max((float(np.linalg.norm(a - b) / (np.linalg.norm(a) or 1)) for a, b in pairs), default=math.inf)


def _private_config(original: ModelConfig) -> ModelConfig:
    config = without_cache(original)
    config.ClearField("version_policy")
    config.ClearField("model_warmup")  # Warmup and labels name files that the copy lacks.
    for output in config.output:
        output.ClearField("label_filename")
    del config.instance_group[1:]
    for group in config.instance_group:
        group.count, group.name = 1, ""
        del group.gpus[1:]
    return config
