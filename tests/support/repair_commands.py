"""`locate` and `repair` on a small network, with the simulated compiler."""

import json
import subprocess

import numpy as np

from tests.support.paths import PROJECT
from validator.demo.toy_model import compile_graph

LAYERS = "a = MatMul(x, w)\n b = Tanh(a)\n c = MatMul(b, w)\n y = Softsign(c)"


def network(body=LAYERS, kind="float", width=64):
    weights = np.random.default_rng(0).standard_normal((width, width)) / np.sqrt(width)
    text = f"net ({kind}[batch, {width}] x) => ({kind}[batch, {width}] y) {{ {body} }}"
    return compile_graph(text, w=weights.astype(np.float16 if kind == "float16" else np.float32))


def start(bug, command, source, output, *flags):
    arguments = [command, source, "--max-batch-size", 8, "--output", output, "--json", "-", "--jobs", 1, *flags]
    return subprocess.Popen(
        bug.command(*arguments), cwd=PROJECT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def finish(process):
    stdout, stderr = process.communicate(timeout=280)
    assert "Traceback" not in stderr, stderr
    return process.returncode, json.loads(stdout), stderr


def run(*arguments):
    return finish(start(*arguments))
