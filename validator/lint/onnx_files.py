"""Rules for an ONNX file: one that Triton serves, and one that is an engine's reference."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import onnx

from validator.buckets.files import readable
from validator.buckets.paths import shown
from validator.catalog.folder import ModelFolder
from validator.catalog.onnx_limits import why_too_new
from validator.catalog.references import reference_file
from validator.catalog.repository import existing_file, shadow_names
from validator.lint.ensemble_members import Models, WithDefaultLimit
from validator.lint.findings import Caution, Error, Problems
from validator.lint.layout import is_lfs_pointer
from validator.lint.onnx_nodes import why_invalid
from validator.lint.releases import SERVER_VERSIONS, refused_by
from validator.modelconfig.signatures import (
    Pair,
    absent_from_config,
    absent_from_file,
    config_type,
    name_and_type_differences,
    pairs,
    shaped_pairs,
)
from validator.modelconfig.traits import backend_shape, uses_tensorrt
from validator.onnx_file import BadOnnx, Flaw, graph_signature, load_graph
from validator.settings import Settings
from validator.tensors import TRITON_NAMES, VARIABLE, Signature, fits

DEFAULT_MAX_BATCH_SIZE = 4
"""Of Triton's `--backend-config=default-max-batch-size`."""


def _read(path: Path) -> tuple[onnx.ModelProto, Signature]:
    graph = load_graph(path, weights_anywhere=True)
    try:
        return graph, graph_signature(graph.graph)
    except LookupError:
        raise BadOnnx(path, Flaw.NOT_ONNX) from None


def check_served_onnx(model: ModelFolder, release: str | None) -> Problems:
    if model.config.backend != "onnxruntime" or model.files_may_change:
        return
    for version in model.versions:
        path = existing_file(model.file(version))
        # ONNX Runtime's own format is not ONNX.
        if path is None or path.suffix == ".ort" or is_lfs_pointer(model.file(version)):
            continue
        name = f"{version}/{model.config.default_model_filename}"
        try:
            graph, signature = _read(path)
        except BadOnnx as error:
            yield Error.BAD_MODEL_FILE, f"{name} {error.problem}"
            continue
        for code, complaint in _against_served(model, signature):
            yield code, f"in {name}, {complaint}"
        config = _completed(model, signature, DEFAULT_MAX_BATCH_SIZE).config
        refusals = {each: why_too_new(graph, config, signature, server) for each, server in SERVER_VERSIONS.items()}
        too_new = {each: f"{name}: {why}" for each, why in refusals.items() if why}
        yield from refused_by(too_new, release, Error.ONNX_VERSION, Caution.NEWER_ONNX)
        # A library or TensorRT's plugins may bring operators that we lack.
        has_more_operators = config.model_operations.op_library_filename or uses_tensorrt(config)
        if not has_more_operators and (why := why_invalid(readable(path), graph)):
            yield Error.ONNX_NODE, f"ONNX Runtime refuses {name}; export it again: {why}"


def _against_served(model: ModelFolder, signature: Signature) -> Problems:
    yield from ((Error.ONNX_MISMATCH, complaint) for complaint in name_and_type_differences(model.config, signature))
    fixed = [spec for spec in (*signature.inputs, *signature.outputs) if spec.shape[:1] != (VARIABLE,)]
    batched = model.config.max_batch_size > 0 or (not model.batch_size_is_final and not fixed)
    # Where the config lists both inputs and outputs, the backend looks at no other tensor.
    listed = {pair.actual.name for pair in shaped_pairs(model.config, signature)}
    if batched and (
        rigid := [spec for spec in fixed if spec.name in listed or (spec.shape and not _lists_both(model))]
    ):
        yield (
            Error.ONNX_MISMATCH,
            (
                f"{rigid[0].name!r} is {list(rigid[0].shape)}, so it cannot be batched; "
                "export it with a variable first axis, or set max_batch_size to 0 and give the whole shape"
            ),
        )
        return
    for pair in shaped_pairs(model.config, signature):
        yield from _check_shape(pair, batched)


def _check_shape(pair: Pair, batched: bool) -> Problems:
    if not pair.onnx_backend_accepts(batched):
        yield Error.ONNX_MISMATCH, pair.shape_difference(batched)
    elif pair.kind == "output" and not pair.onnx_backend_accepts(batched, exactly=True):
        yield (
            Caution.ONNX_SHAPE,
            (f"{pair.shape_difference(batched)}; Triton refuses that unless ONNX Runtime works out the same sizes"),
        )


def completed_from_onnx(model: ModelFolder, default_limit: int) -> ModelFolder:
    """With the tensors that the backend would take from the newest version's file, for an ensemble to be fitted to."""
    if model.config.backend != "onnxruntime" or _lists_both(model) or not model.versions:
        return model
    path = existing_file(model.file(model.versions[-1]))
    try:
        return _completed(model, _read(path)[1], default_limit) if path else model
    except BadOnnx:
        return model


def _lists_both(model: ModelFolder) -> bool:
    return bool(model.config.input and model.config.output)


def _completed(model: ModelFolder, signature: Signature, default_limit: int) -> ModelFolder:
    specs = (*signature.inputs, *signature.outputs)
    if _lists_both(model) or any(not spec.shape or spec.dtype not in TRITON_NAMES for spec in specs):
        return model
    config = copy.deepcopy(model.config)
    batched = all(spec.shape[0] == VARIABLE for spec in specs)
    if batched and not config.max_batch_size:
        config.max_batch_size = default_limit
        model = WithDefaultLimit(model.folder, config, model.config_file, model.text, model.subfolders)
    for tensors, actual in ((config.input, signature.inputs), (config.output, signature.outputs)):
        for spec in () if tensors else actual:
            tensors.add(
                name=spec.name, data_type=config_type(spec), dims=spec.shape[config.max_batch_size > 0 :] or [1]
            )
    return replace(model, written=config)


def check_reference(model: ModelFolder, models: Models, settings: Settings) -> Problems:
    named = settings.for_model(model.name).reference
    if model.config.backend != "tensorrt" or (named and named.model):
        return
    shadows = [shadow for name in shadow_names(model.name) if (shadow := models.get(name))]
    for version in model.versions:
        path = reference_file(settings, model.name, str(version))
        if path is not None:
            for complaint in _against_reference(model, path):
                yield Caution.REFERENCE_MISMATCH, complaint
        elif not any(shadow.config.backend == "onnxruntime" for shadow in shadows):
            yield (
                Caution.NO_REFERENCE,
                (
                    f"version {version} has no ONNX source, so an engine that is wrong at every batch size would pass; "
                    f"put it at {version}/model.onnx, or set `reference`"
                ),
            )


def _against_reference(model: ModelFolder, path: Path) -> Iterator[str]:
    try:
        _, signature = _read(path)
    except BadOnnx as error:
        yield f"its reference {error}"
        return
    # An engine may have more outputs than its source, or fewer. Both at once means that one was renamed.
    renamed = any(absent_from_config(model.config, signature, "output"))
    complaints = (
        *absent_from_file(model.config, signature, "input"),
        *absent_from_config(model.config, signature, "input"),
        *(absent_from_file(model.config, signature, "output") if renamed else ()),
        *(pair.type_difference() for pair in pairs(model.config, signature)),
        *(
            pair.shape_difference(model.config.max_batch_size > 0)
            for pair in shaped_pairs(model.config, signature)
            if not fits(pair.actual.shape[1:], backend_shape(pair.declared))
            and not fits(pair.actual.shape, backend_shape(pair.declared))
        ),
    )
    yield from (f"in its reference {shown(path)}, {complaint}" for complaint in complaints if complaint)
