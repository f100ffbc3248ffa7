"""Which files the ONNX Runtime inside Triton refuses. It is older than ours, so loading a file here proves little."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import onnx

from validator.core.tensors import BFLOAT16, VARIABLE, Signature
from validator.repository.config import ModelConfig
from validator.repository.config.signatures import Pair, name_and_type_differences, pairs
from validator.repository.config.traits import backend_shape
from validator.repository.onnx_file import BadOnnx, load_graph, read_signature


@dataclass(frozen=True)
class _Runtime:
    triton: tuple[int, int]
    version: str
    ir_version: int
    opset: int
    ml_opset: int
    takes_bf16: bool


_RUNTIMES = (
    _Runtime((2, 51), "1.19.2", ir_version=10, opset=21, ml_opset=5, takes_bf16=False),
    _Runtime((2, 71), "1.27.0", ir_version=13, opset=26, ml_opset=5, takes_bf16=True),
)


def why_runtime_refuses(path: Path, config: ModelConfig, server_version: str | None) -> str | None:
    """Why Triton would not load the file under this config, which must leave nothing to auto-complete."""
    runtime = _runtime_of(server_version)
    try:
        too_new = next(_too_new(load_graph(path, weights_anywhere=True), runtime), None)
        return too_new or next(_misfits(config, read_signature(path, inferred=True), runtime), None)
    except BadOnnx as error:
        return f"it {error.problem}"


def why_too_new(model: onnx.ModelProto, config: ModelConfig, signature: Signature, server_version: str) -> str | None:
    """The part of `why_runtime_refuses` that depends on the release."""
    runtime = _runtime_of(server_version)
    return next(chain(_too_new(model, runtime), _unknown_types(config, signature, runtime)), None)


def _runtime_of(server_version: str | None) -> _Runtime:
    """Limits only rise, so an older release's are the safe guess."""
    found = re.match(r"(\d+)\.(\d+)", server_version or "")
    release = (int(found[1]), int(found[2])) if found else (0, 0)
    return next((runtime for runtime in reversed(_RUNTIMES) if runtime.triton <= release), _RUNTIMES[0])


def _too_new(model: onnx.ModelProto, runtime: _Runtime) -> Iterator[str]:
    limits = {"": runtime.opset, "ai.onnx": runtime.opset, "ai.onnx.ml": runtime.ml_opset}
    versions = [("IR version", model.ir_version, runtime.ir_version)] + [
        (f"{entry.domain} opset".lstrip(), entry.version, limits[entry.domain])
        for entry in model.opset_import
        if entry.domain in limits
    ]
    for what, version, limit in versions:
        if version > limit:
            yield (
                f"it has {what} {version}, and {_named(runtime)} reads at most {limit}; "
                f"export it with {what} {limit} or lower"
            )


def _misfits(config: ModelConfig, signature: Signature, runtime: _Runtime) -> Iterator[str]:
    yield from name_and_type_differences(config, signature)
    batched = config.max_batch_size > 0
    if batched:
        optional = (tensor.name for tensor in config.input if tensor.optional)
        yield from (f"input {name!r} is optional, which the backend refuses in a batched model" for name in optional)
    scattered = {name for entry in config.batch_output for name in entry.target_name}
    yield from _unknown_types(config, signature, runtime)
    for pair in pairs(config, signature):
        if pair.actual.name not in scattered:
            yield from _shape_misfits(pair, batched)


def _unknown_types(config: ModelConfig, signature: Signature, runtime: _Runtime) -> Iterator[str]:
    for pair in () if runtime.takes_bf16 else pairs(config, signature):
        if pair.actual.dtype == BFLOAT16:
            yield f"{pair} is BF16, which Triton cannot exchange with {_named(runtime)}; export it as FP16 or FP32"


def _shape_misfits(pair: Pair, batched: bool) -> Iterator[str]:
    if getattr(pair.declared, "allow_ragged_batch", False):
        if pair.actual.shape != (VARIABLE,):
            yield f"{pair} is {list(pair.actual.shape)}, and a ragged input must be [-1]"
    elif not pair.actual.shape:
        if any(size != 1 for size in backend_shape(pair.declared)):
            yield pair.shape_difference(batched)
    elif not pair.onnx_backend_accepts(batched, exactly=pair.kind == "output"):
        yield pair.shape_difference(batched)


def _named(runtime: _Runtime) -> str:
    return f"the ONNX Runtime {runtime.version} of Triton {runtime.triton[0]}.{runtime.triton[1]}"
