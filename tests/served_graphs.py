"""Serve any test graph behind the real Triton."""

import json

from tests.in_process import served_signature
from validator.core.tensors import TRITON_NAMES
from validator.demo.toy_model import write_model


def config_for(graph, limit=8, extra="dynamic_batching {}", instances=1, platform="tensorrt_plan"):
    signature = served_signature(graph, limit)
    lines = [f'platform: "{platform}"', f"max_batch_size: {limit}"]
    for kind, specs in (("input", signature.inputs), ("output", signature.outputs)):
        lines += [
            f"{kind} {{ name: {json.dumps(spec.name)} data_type: TYPE_{TRITON_NAMES[spec.dtype]} "
            f"dims: {list(spec.shape)} }}"
            for spec in specs
        ]
    return "\n".join([*lines, f"instance_group {{ kind: KIND_CPU count: {instances} }}", extra if limit else "", ""])


def write_served(repository, name, standin, truth=None, reference=True, version=1, **config):
    """`truth` is the reference's graph where the stand-in's own has simulated rounding."""
    folder = write_model(repository, name, standin, config_for(standin.onnx, **config), version, reference)
    if truth:
        (folder / str(version) / "model.onnx").write_bytes(truth)
    return folder


def write_shadow(repository, name, graph, version=1, extra="", limit=8):
    (repository / name / str(version)).mkdir(parents=True, exist_ok=True)
    (repository / name / str(version) / "model.onnx").write_bytes(graph)
    (repository / name / "config.pbtxt").write_text(config_for(graph, limit, extra, platform="onnxruntime_onnx"))


def accelerated(**parameters):
    listed = " ".join(f'parameters {{ key: "{key}" value: "{value}" }}' for key, value in parameters.items())
    return f'optimization {{ execution_accelerators {{ gpu_execution_accelerator {{ name: "tensorrt" {listed} }} }} }}'
