"""Load an engine from disk under another name, where no client finds it, and compare it with the served one."""

import math
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import numpy as np

from validator.core.errors import InferenceError, OtherEngine, Rejected, TritonError, TritonUnreachable
from validator.core.memory import request_byte_limit
from validator.core.tensors import Shape, Tensors, TensorSpec, is_float, one_row
from validator.engines.inspection import built_with, is_rtx
from validator.inputs.constraints import is_outside_profiles, profile_ends
from validator.quarantine.effects.triton import TritonControl, hold_place, unload_own
from validator.quarantine.rules.diff import Diff
from validator.quarantine.rules.mitigations import with_mitigation
from validator.repository.buckets.files import readable
from validator.repository.config import ModelConfig
from validator.repository.config.limits import without_cache
from validator.repository.config.marks import COPY_PREFIX, placeholder
from validator.repository.config.traits import request_shapes
from validator.repository.files import engine_files
from validator.state.store import LockedState
from validator.triton.server import TritonServer
from validator.triton.wire import decode, encode

_LENGTHS = (1, 16, 64, 224, 512)
"""Tried for each variable dimension, until the engine takes one."""
_ALIKE = 1e-3
_SAME_NETWORK = 0.03
_GARBAGE = 0.1
_SECONDS = 3.0
"""For the copy to show a fault that does not strike at once."""


@contextmanager
def private_copy(
    locked: LockedState, triton: TritonControl, change: Diff, model: str, config: ModelConfig, version: str
) -> Iterator[str]:
    """Yields a new name each time: given new bytes under a name and config that it has, Triton keeps the old."""
    name, folder, record = COPY_PREFIX + uuid.uuid4().hex[:12], change.seen.files[model].folder, change.record
    files = {
        str(file.relative_to(folder)): readable(file).read_bytes() for file in engine_files(folder, config, version)
    }
    if not files:
        raise Rejected(f"version {version} of {model} has no engine on disk")
    locked.put(locked.saved(record).with_applied(private_copy=name))
    locked.audit(record.model, f"load {name}", f"to try the engine on disk for version {version} of {model}")
    config = _private_config(config)
    try:
        is_held = hold_place(locked, triton, change, name, model, [version])
        try:
            triton.load(name, config, files)
        except Rejected:
            # A failed first load leaves Triton not ready until that name loads. The engine may load under the cap.
            # If it does not, neither will the plan that the placeholder makes Triton read.
            capped = with_mitigation(config, record.mitigation or record.desired.wanted)
            for other in () if is_held else (capped, placeholder(change.seen.served[model].config)):
                with suppress(Rejected):
                    triton.load(name, other, files)
                    break
            raise
        yield name
    finally:
        unload_own(locked, triton, change, name, model)
        locked.put(locked.saved(record).with_applied(private_copy=""))


def require_same_engine(locked: LockedState, triton: TritonControl, change: Diff, model: str, optional: bool) -> None:
    """No call tells which plan Triton has loaded. With `optional`, only a difference that is seen is refused."""
    served, folder = change.seen.served[model], change.seen.files[model].folder
    max_bytes = request_byte_limit(change.settings.max_request_bytes)
    for version in served.versions:
        files = engine_files(folder, served.config, version)
        # TensorRT-RTX compiles kernels while it serves, and a fault may be only in those.
        fixed_kernels = not any(is_rtx(built_with(file)) for file in files)
        try:
            if optional and sum(file.stat().st_size for file in files) > max_bytes:
                raise Rejected(f"the plan of {model} is larger than `max_request_bytes`, so it is not compared")
            with private_copy(locked, triton, change, model, served.config, version) as name:
                is_same = answers_alike(triton.server, served.config, version, name, max_bytes, fixed_kernels)
            if is_same is None:
                raise Rejected(f"{model} may not be served as its files say, and no request showed that it is")
        except Rejected as rejection:
            if not optional:
                raise
            locked.audit(change.model, "carry on", str(rejection))
        else:
            if not is_same:
                raise OtherEngine(model)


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
