"""Real engines behind a real Triton."""

import shutil
import time

import numpy as np
import onnx
import tritonclient.grpc

from tests.support.product import client_infer, wait_until
from validator.demo.clients import fresh_samples, is_spoilt
from validator.demo.examples import example_options
from validator.demo.toy_model import toy_config
from validator.engines.isolation import call_isolated
from validator.engines.library import build_plan

LIMIT = 8
LEAST_WARMING_SECONDS = 2
NAME = "segformer.fp32"


def deploy(repository, source):
    model, kind = onnx.load(source), source.stem.split(".")[1].upper()
    row, answer = (
        [dim.dim_value or -1 for dim in value.type.tensor_type.shape.dim[1:]]
        for value in (model.graph.input[0], model.graph.output[0])
    )
    (version := repository / source.stem / "1").mkdir(parents=True)
    config = toy_config().replace("FP32", kind).replace("[64]", str(row), 1).replace("[64]", str(answer), 1)
    (version.parent / "config.pbtxt").write_text(config)
    shutil.copy(source, version / "model.onnx")
    call_isolated(build_plan, source, example_options(model), version / "model.plan", seconds=600)


def samples_of(source, count):
    """Single rows with their right answers, by ONNX Runtime on the CPU."""
    draw, rng = fresh_samples(source.read_bytes()), np.random.default_rng(0)
    return [draw(rng) for _ in range(count)]


def warm(triton, name, samples, seconds=20):
    """Sends every size until the smallest and the largest batch are wrong. Returns the sizes that were wrong last.

    TensorRT-RTX specialises its kernels for each shape in the background, and only the answers show when it is done.
    """
    rows, truths = zip(*(samples[row % len(samples)] for row in range(LIMIT)), strict=True)
    started = time.monotonic()
    with tritonclient.grpc.InferenceServerClient(triton.address) as client:

        def is_wrong(size):
            answers = client_infer(client, name, np.concatenate(rows[:size]))
            return any(map(is_spoilt, np.split(answers, size), truths))

        while True:
            wrong = list(filter(is_wrong, range(1, LIMIT + 1)))
            elapsed = time.monotonic() - started
            if elapsed > seconds or (elapsed > LEAST_WARMING_SECONDS and {2, LIMIT} <= set(wrong)):
                return wrong


def restore(triton, server, pristine, reference):
    """Unloaded first, since an update in place crashes the TensorRT backend."""
    server.unload(NAME)
    wait_until(lambda: all(model.state not in ("READY", "UNLOADING") for model in server.index()))
    shutil.rmtree(folder := triton.repository / NAME, ignore_errors=True)
    shutil.copytree(pristine, folder)
    if not reference:
        (folder / "1/model.onnx").unlink()
    server.load(NAME)
