"""Trained networks as TensorRT builds them. The exports and the plans are kept in the cache folder."""

import fcntl
import importlib.util
import os
import shutil
import sys

import pytest

from tests.support.paths import PROJECT
from tests.support.tools import debian_package, output_of
from validator.demo.local_triton import cache_folder
from validator.engines.facts import BuildOptions, ShapeRange
from validator.engines.isolation import call_isolated
from validator.engines.library import build_plan

LIMIT = 8
LENGTHS = (8, 128, 512)
TOKENS = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), (-1,))
CLASSIFIER = ({"pixel_values": (3, 224, 224)}, {"logits": (1000,)})
TENSORS = {
    "detr": ({"pixel_values": (3, 512, 512)}, {"logits": (100, 92), "pred_boxes": (100, 4)}),
    "reranker": (TOKENS, {"logits": (1,)}),
    "whisper": ({"input_features": (80, 3000)}, {"last_hidden_state": (1500, 384)}),
    "t5": ({"input_ids": (-1,), "attention_mask": (-1,)}, {"last_hidden_state": (-1, 512)}),
    "minilm": (TOKENS, {"embedding": (384,)}),
    **dict.fromkeys(("resnet18", "resnet50", "pvt_v2_b0"), CLASSIFIER),
}
PRECISIONS = ("fp32", "fp16", "bf16")


def made_once(name, make):
    """A folder of the cache, which `make` fills unless it has done so before."""
    (folder := cache_folder() / "trained-networks" / name).mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "done").exists():
            make(folder)
            (folder / "done").touch()
    return folder


def source_of(stem):
    def export(folder):
        if not all(map(importlib.util.find_spec, ("torch", "transformers", "timm", "skimage"))):
            pytest.skip("exporting needs the `gpu-tests` extra")
        # People reading a novel and naming playing cards.
        speech = sorted(debian_package("pocketsphinx-testdata").rglob("data/*/*.wav")) if "whisper" in stem else []
        environment = {**os.environ, "OMP_NUM_THREADS": "2", "CUDA_VISIBLE_DEVICES": ""}
        command = [sys.executable, "-m", "tests.support.trained_networks", folder, stem, *speech]
        output_of(*command, cwd=PROJECT, env=environment)

    return made_once(stem, export) / "model.onnx"


def plan_of(stem, tensorrt):
    def shapes(row):
        rows = [(length,) for length in LENGTHS] if row == (-1,) else [row] * 3
        return ShapeRange(*((size, *row) for size, row in zip((1, LIMIT // 2, LIMIT), rows, strict=True)))

    def build(folder):
        profile = {name: shapes(row) for name, row in TENSORS[stem.split(".")[0]][0].items()}
        options = BuildOptions(profile, strongly_typed=True)
        call_isolated(build_plan, source_of(stem), options, folder / "model.plan", seconds=900)

    return made_once(f"{stem}, {tensorrt.version}, {tensorrt.gpu}", build) / "model.plan"


def deploy(repository, stem, plan, reference=None, limit=LIMIT):
    name = stem.split(".")[0]
    (version := repository / stem / "1").mkdir(parents=True)
    lines = [f'platform: "tensorrt_plan" max_batch_size: {limit} dynamic_batching {{}}']
    lines.append("instance_group [{ kind: KIND_CPU count: 1 }]")
    for side, tensors in zip(("input", "output"), TENSORS[name], strict=True):
        kind = "INT64" if "input_ids" in tensors else "FP32"
        lines += [f'{side} [{{ name: "{key}" data_type: TYPE_{kind} dims: {[*row]} }}]' for key, row in tensors.items()]
    (version.parent / "config.pbtxt").write_text("\n".join(lines))
    shutil.copy2(plan, version / "model.plan")
    if reference:
        shutil.copy2(source_of(f"{name}.{reference}"), version / "model.onnx")
