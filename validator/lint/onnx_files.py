"""Rules for an ONNX file, served or used as an engine's reference, and for the accelerators that it is served with.

ONNX's checker is quick, but refuses graphs that ONNX Runtime loads, such as unsorted ones and those with its own
operators. So the checker only raises the doubt, and ONNX Runtime settles it.
"""

import copy
import difflib
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import onnx

from validator.core.paths import shown
from validator.core.settings import Settings
from validator.core.tensors import TRITON_NAMES, VARIABLE, Signature, fits
from validator.engines.isolation import ChildFailed, call_isolated
from validator.lint.ensembles import Models, WithDefaultLimit
from validator.lint.findings import Caution, Error, Problems
from validator.lint.layout import is_lfs_pointer
from validator.lint.releases import SERVER_VERSIONS, refused_by
from validator.repository.baselines import has_baseline
from validator.repository.buckets.files import readable
from validator.repository.config.signatures import (
    Pair,
    absent_from_config,
    absent_from_file,
    config_type,
    name_and_type_differences,
    pairs,
    shaped_pairs,
)
from validator.repository.config.traits import backend_shape, uses_tensorrt
from validator.repository.files import existing_file, reference_file, shadow_names
from validator.repository.folder import ModelFolder
from validator.repository.onnx_file import BadOnnx, Flaw, graph_signature, graphs_in, load_graph
from validator.repository.onnx_limits import why_too_new

_BUILT_IN = ("", "ai.onnx", "ai.onnx.ml")
_LOAD_SECONDS = 120
_NOT_ABOUT_NODES = ("ir version", "under development", "external data")
"""On these our ONNX Runtime may differ from Triton's."""

DEFAULT_MAX_BATCH_SIZE = 4
"""Of Triton's `--backend-config=default-max-batch-size`."""
_PRECISION_KEYS = {f"trt_{mode.lower()}_enable": mode for mode in ("FP16", "BF16", "INT8")}


def why_invalid(path: Path, model: onnx.ModelProto) -> str | None:
    if _passes_checker(path) and not _has_custom_node(model):
        return None
    try:
        return call_isolated(_refusal, path.absolute(), seconds=_LOAD_SECONDS)
    except ChildFailed:  # This machine may lack the memory that the server has.
        return None


def _passes_checker(path: Path) -> bool:
    try:
        onnx.checker.check_model(path, full_check=True)
    except Exception:  # Its C++ exceptions arrive as several unrelated classes.
        return False
    return True


def _has_custom_node(model: onnx.ModelProto) -> bool:
    """The checker passes over these."""
    functions = {(function.domain, function.name) for function in model.functions}
    nodes = (node for graph in graphs_in(model.graph) for node in graph.node)
    return any(node.domain not in _BUILT_IN and (node.domain, node.op_type) not in functions for node in nodes)


def _refusal(path: Path) -> str | None:
    """Only from reading the graph. A kernel that this CPU lacks may exist for the server's GPU."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    except Exception as error:  # They share no base class.
        cause = " ".join(str(error).partition(f"Load model from {path} failed:")[2].split())
        if cause and not any(words in cause.lower() for words in _NOT_ABOUT_NODES):
            return cause[:500]
    return None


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
    if model.config.backend != "tensorrt" or (named and not named.path):
        return
    shadows = [shadow for name in shadow_names(model.name) if (shadow := models.get(name))]
    has_shadow = any(shadow.config.backend == "onnxruntime" for shadow in shadows)
    for version in model.versions:
        path = reference_file(settings, model.name, str(version))
        if path is not None:
            for complaint in _against_reference(model, path):
                yield Caution.REFERENCE_MISMATCH, complaint
        elif not (has_shadow or has_baseline(settings, model.name, str(version))):
            yield (
                Caution.NO_REFERENCE,
                (
                    f"version {version} has no ONNX source, so an engine that is wrong at every batch size would pass; "
                    f"put it at {version}/model.onnx, set `reference`, or `record` a baseline"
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


class _Values(NamedTuple):
    pattern: str
    described: str


# Both the backend and ONNX Runtime parse a value, so these are the spellings that both take.
_TRUTH = _Values("[01]|[Tt]rue|[Ff]alse", "true or false")
_INTEGER = _Values("[+-]?[0-9]+", "a whole number")
_TEXT = _Values("(?s).*", "any text")
_CUDA = dict.fromkeys(("do_copy_in_default_stream", "use_ep_level_unified_stream"), _TRUTH)
"""Its other keys go to ONNX Runtime unread."""
_TENSORRT = {
    "precision_mode": _Values("FP32|FP16|BF16|INT8", "FP32, FP16, INT8 or, after 24.10, BF16"),
    "max_workspace_size_bytes": _Values(r"\+?[0-9]+", "a number of bytes"),
    "int8_calibration_table_name": _TEXT,
    "int8_use_native_calibration_table": _TRUTH,
    "trt_auxiliary_streams": _INTEGER,
    "trt_build_heuristics_enable": _TRUTH,
    "trt_builder_optimization_level": _INTEGER,
    "trt_context_memory_sharing_enable": _TRUTH,
    "trt_cuda_graph_enable": _TRUTH,
    "trt_detailed_build_log": _TRUTH,
    "trt_dla_core": _INTEGER,
    "trt_dla_enable": _TRUTH,
    "trt_dump_ep_context_model": _TRUTH,
    "trt_dump_subgraphs": _TRUTH,
    "trt_engine_cache_enable": _TRUTH,
    "trt_engine_cache_path": _TEXT,
    "trt_engine_cache_prefix": _TEXT,
    "trt_ep_context_embed_mode": _INTEGER,
    "trt_ep_context_file_path": _TEXT,
    "trt_extra_plugin_lib_paths": _TEXT,
    "trt_force_sequential_engine_build": _TRUTH,
    "trt_force_timing_cache": _TRUTH,
    "trt_layer_norm_fp32_fallback": _TRUTH,
    "trt_max_partition_iterations": _INTEGER,
    "trt_min_subgraph_size": _INTEGER,
    "trt_profile_max_shapes": _TEXT,
    "trt_profile_min_shapes": _TEXT,
    "trt_profile_opt_shapes": _TEXT,
    "trt_sparsity_enable": _TRUTH,
    "trt_tactic_sources": _TEXT,
    "trt_timing_cache_enable": _TRUTH,
    "trt_timing_cache_path": _TEXT,
}


def check_accelerators(model: ModelFolder, release: str | None) -> Problems:
    config = model.config
    if config.backend != "onnxruntime":
        return
    accelerators, groups = config.optimization.execution_accelerators, config.instance_group
    for each in accelerators.cpu_execution_accelerator:
        if each.name != "openvino":
            yield Error.ACCELERATOR, f"there is no CPU accelerator {each.name!r}, only 'openvino'"
    on_gpu = not groups or any(group.kind in (group.KIND_AUTO, group.KIND_GPU) for group in groups)
    for each in accelerators.gpu_execution_accelerator if on_gpu else ():
        yield from ((Error.ACCELERATOR, text) for text in _refusals(each.name, each.parameters))
        if each.name == "tensorrt" and each.parameters.get("precision_mode") == "BF16":
            complaint = "Triton 24.10 refuses the accelerator's `precision_mode: BF16`; use FP16 or FP32"
            yield from refused_by({"24.10": complaint}, release, Error.ACCELERATOR, Caution.NEWER_FIELD)


def _refusals(name: str, parameters: Mapping[str, str]) -> Iterator[str]:
    if (known := {"tensorrt": _TENSORRT, "cuda": _CUDA}.get(name)) is None:
        yield f"there is no GPU accelerator {name!r}; use 'tensorrt' or 'cuda'"
        return
    for key, value in sorted(parameters.items()):
        if key in known and not re.fullmatch(known[key].pattern, value):
            yield f"the {name} accelerator's `{key}` is {value!r}; give {known[key].described}"
        elif key not in known and name == "tensorrt":
            yield f"the tensorrt accelerator has no parameter {key!r}; {_instead_of(key)}"


def _instead_of(key: str) -> str:
    if key in _PRECISION_KEYS:
        return f"write `precision_mode: {_PRECISION_KEYS[key]}`"
    nearest = difflib.get_close_matches(key, _TENSORRT, n=1)
    return f"the nearest is `{nearest[0]}`" if nearest else "remove it"
