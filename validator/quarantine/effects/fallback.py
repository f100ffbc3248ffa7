"""The ONNX files that a fallback serves."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from validator.core.errors import InferenceError, ReferenceUnusable, Refused, Rejected
from validator.core.settings import Settings
from validator.core.tensors import VARIABLE, Signature, TensorSpec, fits
from validator.quarantine.effects.triton import TritonControl
from validator.quarantine.rules.backends import require_onnxruntime
from validator.quarantine.rules.diff import Diff
from validator.quarantine.rules.mitigations import filled_in, with_mitigation
from validator.repository.config import ModelConfig
from validator.repository.config.traits import is_onnx, model_file_name, signature_of
from validator.repository.files import reference_file
from validator.repository.onnx_file import BadOnnx, self_contained
from validator.repository.onnx_limits import why_runtime_refuses
from validator.runners.onnx import OnnxReference
from validator.state.journal import put_file, remove_temporaries
from validator.state.record import COPY_NAME, Mitigation, Quarantine
from validator.state.store import LockedState


def fallback_for(change: Diff, triton: TritonControl | None, config: ModelConfig, limit: int) -> Mitigation:
    """Once ONNX Runtime has shown that it can stand in for every version."""
    if change.file is None:
        raise Refused("a fallback needs the model's ONNX source; pass --repository")
    folder, sources = change.file.folder, _sources(change, change.file.folder, config)
    own_name = model_file_name(config) if is_onnx(config) else "model.onnx"
    in_place = all(source.resolve().is_relative_to((folder / v / own_name).resolve()) for v, source in sources.items())
    if change.obstacle and not in_place:
        raise Refused(f"the ONNX source cannot be copied in: {change.obstacle}. Put it beside the plan as model.onnx")
    served = change.served.config if change.served else None
    mitigation = Mitigation("fallback", onnx_name=own_name if in_place else COPY_NAME)
    mitigation = replace(mitigation, filled_in=filled_in(config, served, limit))
    target = with_mitigation(config, mitigation)
    # Only an explicit-mode Triton tries the change before it is written.
    is_tried = change.seen.mode == "explicit" and change.model in change.lagging
    for source in set(sources.values()):
        _require_drop_in(change.settings, source, signature_of(target))
        if not is_tried and (why := why_runtime_refuses(source, target, triton.server.version() if triton else None)):
            raise Refused(f"Triton could not start with {source} in the engine's place: {why}")
    require_onnxruntime(change)
    return mitigation


def add_copies(locked: LockedState, change: Diff) -> None:
    record, file = change.record, change.file
    if file is None or record.mitigation is None or record.mitigation.onnx_name != COPY_NAME:
        raise Rejected(
            f"version {min(set(change.protected_versions) - change.seen.with_onnx)} has no ONNX file to serve"
        )
    try:
        for version, source in _sources(change, file.folder, file.source.original).items():
            path = file.folder / version / COPY_NAME
            if not path.resolve().is_relative_to(file.folder.parent.resolve()):
                raise Refused(f"{path.parent} is a link that leaves the repository; put the source there as model.onnx")
            content = self_contained(source)
            record = locked.put(record.with_applied(copies=tuple(sorted({*record.applied.copies, str(path)}))))
            put_file(locked, path, content, file.folder.parent)
            locked.audit(record.model, f"copy {source} to {path}", record.desired.reason)
    except BadOnnx as error:
        raise Rejected(
            f"the source cannot be copied as one file ({error}); put it beside the plan as model.onnx"
        ) from None
    except Refused as refusal:
        raise Rejected(str(refusal)) from None


def remove_copies(locked: LockedState, record: Quarantine) -> None:
    for path in map(Path, record.applied.copies):
        remove_temporaries(locked, path, path.parents[2])
        put_file(locked, path, None, path.parents[2])
        locked.audit(record.model, f"remove {path}", "the fallback is over")
    locked.put(record.with_applied(copies=()))


def _sources(change: Diff, folder: Path, config: ModelConfig) -> dict[str, Path]:
    sources = {}
    for version in change.protected_versions:
        source = folder / version / model_file_name(config) if is_onnx(config) else None
        source = source if source and source.is_file() else reference_file(change.settings, folder.name, version)
        if source is None or not os.access(source, os.R_OK):
            raise Refused(f"version {version} has no ONNX source; put model.onnx beside the plan, or set `reference`")
        sources[version] = source
    if not sources:
        raise Refused(f"{folder} has no version to serve")
    return sources


def _require_drop_in(settings: Settings, source: Path, served: Signature) -> None:
    """Triton casts nothing, so names, types and shapes must all agree."""
    try:
        with OnnxReference(source, settings.model_copy(update={"reference_provider": "cpu"})) as reference:
            offered = reference.signature
            problem = _mismatch(served, offered)
            if not problem and served.inputs and all(VARIABLE not in spec.shape for spec in served.inputs):
                batch = (min(2, served.max_batch_size),) if served.max_batch_size else ()
                whole = {spec.name: spec.shape for spec in offered.inputs}
                reference.infer(
                    {
                        spec.name: np.ones(batch + spec.shape, spec.dtype)
                        for spec in served.inputs
                        if len(batch + spec.shape) == len(whole[spec.name])
                    }
                )
    except (ReferenceUnusable, InferenceError) as error:
        problem = str(error)
    if problem:
        raise Refused(f"ONNX Runtime cannot serve {source} in the engine's place: {problem}")


def _mismatch(served: Signature, offered: Signature) -> str | None:
    batch = (VARIABLE,) if served.max_batch_size else ()
    needed = {spec.name for spec in offered.inputs if not spec.optional} - {spec.name for spec in served.inputs}
    if needed and served.inputs:
        return f"it also needs the input {min(needed)}"
    for ours, theirs in ((served.inputs, offered.inputs), (served.outputs, offered.outputs)):
        by_name: Mapping[str, TensorSpec] = {spec.name: spec for spec in theirs}
        for spec in ours:
            if (other := by_name.get(spec.name)) is None:
                return f"it has no tensor {spec.name}"
            if other.dtype != spec.dtype:
                return f"{spec.name} is {other.dtype} there and {spec.dtype} in the config"
            if not fits(batch + spec.shape, other.shape) or other.shape[: len(batch)] != batch:
                return f"{spec.name} is {list(other.shape)} there and {list(batch + spec.shape)} in the config"
    return None
