"""The main job on real miscompiles: `serve` behind the real Triton, with the CUDA provider as the reference."""

import json
import subprocess
import sys
import time
import urllib.request

import numpy as np
import onnxruntime
import pytest
import tritonclient.grpc

from benchmarks.settling import is_settled, served_limit
from tests.support.product import client_infer, connect, wait_until
from tests.support.real_engines import LIMIT, deploy, samples_of, warm
from validator.demo.examples import LOCAL_TRITON_ARGUMENTS
from validator.triton.process import free_port

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("faulty_compiler")]
EXPECTED = {
    "encoder_block.fp32": ("batch_divergent", 1),
    "window_attention.fp16": ("wrong", 8),
    "window_attention.fp32": ("healthy", 8),
    "perceptron.fp32": ("batch_divergent", 1),
}
RIGHT_AT_FIRST = "perceptron.fp32"
"""Wrong in batches only once TensorRT-RTX has specialised its kernels, so it is warmed before `serve` starts."""


def verdicts(address):
    try:
        with urllib.request.urlopen(f"http://{address}/verdicts", timeout=10) as reply:
            results = json.load(reply)["models"]
    except OSError:
        return {}
    return {result["name"]: result for result in results if result["reference"]}


def test_serve_caps_the_engines_that_are_wrong_in_batches_and_not_the_one_that_is_always_wrong(
    exported, repository, start_triton, tmp_path, tensorrt
):
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("this ONNX Runtime has no CUDA provider")
    for stem in EXPECTED:
        deploy(repository, exported(stem))
    triton = start_triton("explicit", "--load-model=*", *LOCAL_TRITON_ARGUMENTS, auto_complete=True)
    wrong = warm(triton, RIGHT_AT_FIRST, samples_of(exported(RIGHT_AT_FIRST), LIMIT))
    print(f"{RIGHT_AT_FIRST}, once warm, is wrong at sizes {wrong}")
    listen = f"127.0.0.1:{free_port()}"
    flags = ["--triton", triton.address, "--repository", repository, "--listen", listen, "--state-dir", tmp_path / "s"]
    start = time.monotonic()
    serve = subprocess.Popen([sys.executable, "-m", "validator", "serve", *flags])
    with tritonclient.grpc.InferenceServerClient(triton.address) as client, connect(triton) as server:

        def all_settled():
            found = verdicts(listen)
            return all(is_settled(found.get(name), served_limit(server, name), LIMIT) for name in EXPECTED) and found

        try:
            wait_until(lambda: served_limit(server, "encoder_block.fp32") == 1, 120)
            capped_after = time.monotonic() - start
            results = wait_until(all_settled, 120)
            print(f"{tensorrt}: capped after {capped_after:.1f} s, all judged after {time.monotonic() - start:.1f} s")
        finally:
            serve.terminate()
            code = serve.wait(60)
        for name, result in results.items():
            seconds = result["finished_at"] - result["started_at"]
            print(f"serve {name}: {result['verdict']}, {result['rows_sent']} rows, {seconds:.1f} s: {result['reason']}")
        found = {name: (results[name]["verdict"], served_limit(server, name)) for name in EXPECTED}
        # Which sizes have their faulty kernels by now differs from run to run.
        assert found in [EXPECTED | {RIGHT_AT_FIRST: ("batch_divergent", cap)} for cap in range(1, min(wrong))]
        assert {result["reference"]["provider"] for result in results.values()} == {"CUDAExecutionProvider"}
        assert code == 0
        with pytest.raises(tritonclient.grpc.InferenceServerException, match="batch-size must be <= 1"):
            client_infer(client, "encoder_block.fp32", np.zeros((2, 4096, 128)))
