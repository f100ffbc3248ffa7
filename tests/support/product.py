"""Helpers for tests that use the product as its users do."""

import re
import subprocess
import sys
import time

import numpy as np
import tritonclient.grpc

from validator.core.settings import Settings
from validator.demo.local_triton import LocalTriton
from validator.triton.server import TritonServer

NO_AUTO_COMPLETE = "--disable-auto-complete-config"
"""Auto-completion starts one more Python for each load, so only the tests that need it pay for it."""


class WatchedTriton(LocalTriton):
    """An update in place crashes the C++ TensorRT backend. A stand-in survives it, so only the log can tell."""

    def __init__(self, repository, scratch, mode="explicit", arguments=()):
        super().__init__(repository, scratch, mode, [*arguments, "--log-verbose=2"])
        self.updated_in_place = []

    def stop(self):
        was_running = self.process is not None
        super().stop()
        if was_running:
            self.updated_in_place += re.findall(r"UpdateModelConfig\(\) '([^']*)'", self.log())


def run_cli(*arguments, timeout=240, **options):
    command = [sys.executable, "-m", "validator", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, check=False, **options)


def connect(triton):
    return TritonServer(Settings(triton=triton.address))


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.05)
    return value


def client_infer(client, model, x):
    """What a customer's program does, through NVIDIA's own client."""
    request = tritonclient.grpc.InferInput("x", list(x.shape), "FP32")
    request.set_data_from_numpy(x.astype(np.float32))
    return client.infer(model, [request], client_timeout=60).as_numpy("y")
