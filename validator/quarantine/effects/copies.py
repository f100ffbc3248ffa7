"""Load an engine from disk under another name, where no client finds it."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from validator.buckets.files import readable
from validator.catalog.engine_files import engine_files
from validator.engines.header import built_with, is_rtx
from validator.errors import OtherEngine, Rejected
from validator.modelconfig import ModelConfig
from validator.modelconfig.limits import without_cache
from validator.modelconfig.placeholder import COPY_PREFIX, placeholder
from validator.quarantine.effects.likeness import answers_alike
from validator.quarantine.effects.placeholders import hold_place, unload_own
from validator.quarantine.effects.triton import TritonControl
from validator.quarantine.rules.change import Change
from validator.quarantine.rules.measures import with_measure
from validator.quarantine.state.store import LockedState
from validator.system.memory import request_byte_limit


@contextmanager
def private_copy(
    locked: LockedState, triton: TritonControl, change: Change, model: str, config: ModelConfig, version: str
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
            capped = with_measure(config, record.measure or record.desired.wanted)
            for other in () if is_held else (capped, placeholder(change.seen.served[model].config)):
                with suppress(Rejected):
                    triton.load(name, other, files)
                    break
            raise
        yield name
    finally:
        unload_own(locked, triton, change, name, model)
        locked.put(locked.saved(record).with_applied(private_copy=""))


def require_same_engine(locked: LockedState, triton: TritonControl, change: Change, model: str, optional: bool) -> None:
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
