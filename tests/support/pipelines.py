"""Ensembles that take text and pictures. Triton and its Python steps are real; the engines and faults are simulated."""

import fcntl
import shutil
import subprocess
import sys
import sysconfig
import threading
import venv
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import PIL
import pytest
import tritonclient.grpc
from PIL import Image

from validator.demo.local_triton import cache_folder
from validator.demo.standin import StandIn
from validator.demo.toy_model import compile_graph, write_model

BATCHER = "dynamic_batching {}"
CACHED = "response_cache { enable: true }"
TEXT = {"text": "STRING [1]"}
TOKENS = {"input_ids": "INT64 [-1]", "attention_mask": "INT64 [-1]"}
POOLED, PER_TOKEN, TAGS = {"y": "FP32 [64]"}, {"tokens": "FP32 [-1, 64]"}, {"tags": "FP32 [-1, 5]"}
ENCODER = compile_graph(
    """encoder (int64[batch, n] input_ids, int64[batch, n] attention_mask)
        => (float[batch, 64] y, float[batch, n, 64] tokens, float[batch, n, 5] tags) {
      tokens = Gather(table, input_ids)
      tags = MatMul(tokens, head)
      mask = Cast<to = 1>(attention_mask)
      weights = Unsqueeze(mask, last)
      kept = Mul(tokens, weights)
      total = ReduceSum<keepdims = 0>(kept, along)
      count = ReduceSum<keepdims = 0>(weights, along)
      y = Div(total, count)
    }""",
    table=np.random.default_rng(0).standard_normal((256, 64)).astype(np.float32),
    head=np.random.default_rng(1).standard_normal((64, 5)).astype(np.float32),
    last=np.array([2]),
    along=np.array([1]),
)


def numpy_1_environment():
    """Triton 2.51 hands text to a Python model only under NumPy 1, so the steps get an environment of their own."""
    if sys.version_info >= (3, 13):
        pytest.skip("NumPy 1 does not support this Python")
    folder = cache_folder() / f"numpy-1-python{sysconfig.get_python_version()}"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "installed").exists():
            venv.create(folder, symlinks=True)
            pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
            subprocess.run([*pip, "install", "--quiet", "numpy==1.26.4", f"pillow=={PIL.__version__}"], check=True)
            (folder / "installed").touch()
    return folder


def config(head, inputs, outputs, limit, extra):
    lines = [head, f"max_batch_size: {limit}", extra]
    for side, tensors in (("input", inputs), ("output", outputs)):
        for name, described in tensors.items():
            kind, dims = described.split(" ", 1)
            lines.append(f'{side} {{ name: "{name}" data_type: TYPE_{kind} dims: {dims} }}')
    return "\n".join([*lines, ""])


def write_step(repository, name, step, inputs, outputs, flaw="none", extra=""):
    parameters = {"step": step, "flaw": flaw, "EXECUTION_ENV_PATH": numpy_1_environment()}
    for key, value in parameters.items():
        extra += f'\nparameters {{ key: "{key}" value {{ string_value: "{value}" }} }}'
    (repository / name / "1").mkdir(parents=True, exist_ok=True)
    shutil.copy(Path(__file__).with_name("pipeline_steps.py"), repository / name / "1/model.py")
    (repository / name / "config.pbtxt").write_text(config('backend: "python"', inputs, outputs, 8, extra))


def write_tokenizer(repository, name="tokenizer", flaw="none", extra=""):
    write_step(repository, name, "tokenize", TEXT, TOKENS, flaw, extra)


def write_encoder(repository, *faults, name="encoder", extra=BATCHER, platform="tensorrt_plan", **standin):
    extra += "\ninstance_group { kind: KIND_CPU count: 1 }"
    text = config(f'platform: "{platform}"', TOKENS, POOLED | PER_TOKEN | TAGS, 8, extra)
    write_model(repository, name, StandIn(ENCODER, faults, **standin), text, reference=platform != "tensorrt_plan")


def write_chain(repository, name, tensors, members, limit=8, extra=""):
    """Each member takes one entry of `tensors` and gives the next."""
    steps = ""
    for member, inputs, outputs in zip(members, tensors, tensors[1:], strict=False):
        maps = [f'input_map {{ key: "{key}" value: "{key}" }}' for key in inputs]
        maps += [f'output_map {{ key: "{key}" value: "{key}" }}' for key in outputs]
        steps += f'step {{ model_name: "{member}" model_version: -1 {" ".join(maps)} }}\n'
    (repository / name / "1").mkdir(parents=True, exist_ok=True)
    text = config('platform: "ensemble"', tensors[0], tensors[-1], limit, f"{extra}\nensemble_scheduling {{ {steps} }}")
    (repository / name / "config.pbtxt").write_text(text)


def write_pipeline(repository, name="embed", tokenizer="tokenizer", encoder="encoder", outputs=POOLED, **options):
    write_chain(repository, name, [TEXT, TOKENS, outputs], [tokenizer, encoder], **options)


def sentence(rng, lengths=range(3, 12)):
    return " ".join(f"wört{number}" for number in rng.integers(1000, size=rng.choice(lengths)))


def write_texts(folder, count=16):
    rng = np.random.default_rng(0)
    (folder / "texts.txt").write_text("\n".join(sentence(rng) for _ in range(count)))
    return str(folder / "texts.txt")


def write_pictures(folder, count=10):
    (folder / "pictures").mkdir()
    for number in range(count):
        pixels = np.random.default_rng(number).integers(256, size=(8 + number, 12, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / "pictures" / f"{number}.{'png' if number % 2 else 'jpg'}")
    return str(folder / "pictures")


@contextmanager
def text_traffic(address, model, clients, pause):
    """Texts of one length, above the samples', so that every merge pads ours alike. Yields the failures."""
    stop, failures, started = threading.Event(), [], threading.Semaphore(0)

    def run_client():
        rng, tensor = np.random.default_rng(), tritonclient.grpc.InferInput("text", [1, 1], "BYTES")
        with tritonclient.grpc.InferenceServerClient(address) as client:
            while not stop.wait(pause * rng.uniform(0.5, 1.5)):
                tensor.set_data_from_numpy(np.array([[sentence(rng, range(20, 21)).encode()]], object))
                try:
                    client.infer(model, [tensor], client_timeout=60)
                except tritonclient.grpc.InferenceServerException as error:
                    failures.append(str(error))
                started.release()

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(run_client) for _ in range(clients)]
        try:
            assert all(started.acquire(timeout=60) for _ in running)
            yield failures
        finally:
            stop.set()
    for client in running:
        client.result()
