"""Comparing two 64 MB tensors that differ by rounding, against Polygraphy's default comparison."""

import numpy as np
from polygraphy.comparator import IterationResult, SimpleCompareFunc

from benchmarks.rig import MB, side_by_side, unprinted
from benchmarks.table import Row
from validator.check.arithmetic.distance import row_error

_TARGET = 50


def run() -> list[Row]:
    rng = np.random.default_rng(0)
    expected = rng.standard_normal(64 * MB // 4, np.float32)
    actual = expected + 1e-6 * rng.standard_normal(expected.size, np.float32)
    results = IterationResult({"y": actual}, runner_name="engine"), IterationResult({"y": expected}, runner_name="onnx")

    def theirs() -> None:
        with unprinted():
            if not SimpleCompareFunc()(*results)["y"]:
                raise RuntimeError("Polygraphy found a mismatch, which would add the cost of its diagnosis")

    ours_seconds, their_seconds = side_by_side(lambda: row_error(actual, expected), theirs, rounds=3)
    ratio = their_seconds / ours_seconds
    detail = f"{1000 * ours_seconds:.0f} ms against {1000 * their_seconds:.0f} ms"
    what = "Comparing two 64 MB tensors, against Polygraphy"
    return [Row(what, f"at least {_TARGET} times as fast", f"{ratio:.0f} times", ratio >= _TARGET, detail)]
