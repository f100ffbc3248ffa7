"""Rules for the accelerators of an ONNX model. The backend hands ONNX Runtime only the TensorRT options it knows."""

import difflib
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from validator.lint.findings import Caution, Error, Problems
from validator.lint.releases import refused_by
from validator.repository.folder import ModelFolder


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
_PRECISION_KEYS = {f"trt_{mode.lower()}_enable": mode for mode in ("FP16", "BF16", "INT8")}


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
