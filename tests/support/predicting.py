"""A small classifier, samples for it, and simulated engines whose rounding flips a known number of them."""

import numpy as np

from validator.demo.toy_model import compile_graph

SAMPLES, TIES = 28, (9, 15, 20, 26)


def classifier(nudge=0.0):
    """Its scores are the first ten inputs. The nudge is as small as fp16's rounding, and favours class 1."""
    bias = np.zeros(10, np.float32)
    bias[1] = nudge
    text = "g (float[n, 64] x) => (float[n, 10] logits) { h = MatMul(x, w)\n logits = Add(h, bias) }"
    return compile_graph(text, w=np.eye(64, 10, dtype=np.float32), bias=bias)


TRUTH, ROUNDED = classifier(), classifier(nudge=1e-3)


def write_samples(folder, recorded=False):
    """One file each. In `TIES`, class 0 only just beats class 1."""
    folder.mkdir(exist_ok=True)
    rows = np.random.default_rng(0).uniform(-2, 2, (SAMPLES, 64)).astype(np.float32)
    rows[np.arange(SAMPLES), np.arange(SAMPLES) % 10] = 4
    rows[TIES, :2] = 5.0005, 5
    for number, row in enumerate(rows):
        np.savez(folder / f"{number:02}.npz", x=row[None], **({"logits": row[None, :10]} if recorded else {}))
    return str(folder)
