"""What clients and operators do to a real Triton, through NVIDIA's own client and the files."""

import subprocess
import threading
import time
from contextlib import contextmanager

import numpy as np
import tritonclient.grpc

from tests.support.product import client_infer
from validator.demo.standin import cpu_session
from validator.demo.toy_model import toy_onnx

LOAD_ALL = "--load-model=*"
ROWS = np.random.default_rng(0).standard_normal((8, 64), np.float32)


def client(triton):
    return tritonclient.grpc.InferenceServerClient(triton.address)


def load(triton, name="m", **how):
    with client(triton) as connection:
        connection.load_model(name, **how)


def served_config(triton, name="m"):
    with client(triton) as connection:
        return connection.get_model_config(name).config


def limit(triton, name="m"):
    return served_config(triton, name).max_batch_size


def answers_rightly(triton, name="m", rows=8, seed=0):
    """By the network with these weights. The inputs are always the same, so a cache can answer."""
    right = cpu_session(toy_onnx(seed=seed)).run(None, {"x": ROWS[:rows]})[0]
    with client(triton) as connection:
        return np.allclose(client_infer(connection, name, ROWS[:rows]), right, atol=1e-4)


def apply_patch(patch, folder):
    subprocess.run(["git", "apply"], input=patch, text=True, cwd=folder, check=True)


def deploy_file(path, content):
    (staged := path.parents[2] / "staged").write_bytes(content)
    staged.replace(path)


@contextmanager
def staying_ready(triton):
    """An ensemble's own first load or unload takes about a millisecond, which one poll may meet."""
    stop, polls = threading.Event(), []

    def poll():
        with client(triton) as connection:
            while not stop.wait(0.03):
                polls.append("." if connection.is_server_ready() else "x")

    thread = threading.Thread(target=poll)
    thread.start()
    try:
        yield
        time.sleep(0.2)
    finally:
        stop.set()
        thread.join()
    assert polls and "xx" not in "".join(polls), f"{polls.count('x')} of {len(polls)} polls found it not ready"
