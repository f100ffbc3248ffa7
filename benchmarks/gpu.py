"""A verdict on `encoder_block`, against Polygraphy's comparator over the same engine and batch sizes.

Each side is timed from the plan's bytes and the ONNX file to its verdict, with its own default reference. Polygraphy
runs each size that we ran once; we run some several times, to confirm the fault. Building the engine is not timed.
"""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import onnx

from benchmarks.rig import side_by_side, unprinted
from benchmarks.table import Row
from validator.check.engine import check_engine
from validator.check.options import CheckOptions
from validator.core.results import ModelResult
from validator.core.settings import Settings
from validator.core.tensors import Tensors
from validator.demo.networks import encoder_block
from validator.engines.facts import BuildOptions, ShapeRange, as_declared
from validator.engines.inspection import why_no_tensorrt
from validator.engines.library import build_plan, toolchain
from validator.runners.onnx import OnnxReference
from validator.runners.tensorrt import TensorRTRunner

_WHAT = "Verdict on encoder_block on a GPU, against Polygraphy"
_TARGET = 5
_GOAL = f"at least {_TARGET} times as fast"
_ROW = (4096, 128)
_LIMIT = 8


def run() -> list[Row]:
    if reason := why_no_tensorrt():
        return [Row(_WHAT, _GOAL, "needs a GPU", None, reason)]
    with tempfile.TemporaryDirectory() as scratch:
        source, plan_path = Path(scratch) / "model.onnx", Path(scratch) / "model.plan"
        onnx.save(encoder_block("fp32"), source)
        build_plan(source, BuildOptions({"x": ShapeRange((1, *_ROW), (_LIMIT, *_ROW), (_LIMIT, *_ROW))}), plan_path)
        plan, sizes = plan_path.read_bytes(), set[int]()
        # Each side runs once untimed, for its imports and the CUDA context.
        result = _our_verdict(plan, source, sizes)
        _polygraphy_passes(plan, source, [1])
        passed: list[bool] = []
        ours, theirs = side_by_side(
            lambda: _our_verdict(plan, source, set()),
            lambda: passed.append(_polygraphy_passes(plan, source, sorted(sizes))),
            rounds=2,
        )
    detail = (
        f"{ours:.1f} s for {result.verdict} ({result.rows_sent} rows, reference on "
        f"{result.reference.provider if result.reference else 'nothing'}) against {theirs:.1f} s for "
        f"{'a pass' if all(passed) else 'a mismatch'} ({sum(sizes)} rows) at sizes {sorted(sizes)}, with {toolchain()}"
    )
    return [Row(_WHAT, _GOAL, f"{theirs / ours:.1f} times", theirs / ours >= _TARGET, detail)]


def _our_verdict(plan: bytes, source: Path, sizes: set[int]) -> ModelResult:
    settings, schedule = Settings(seed=1), CheckOptions(lambda step: sizes.add(step.size))
    with OnnxReference(source, settings) as reference:
        runner = TensorRTRunner(plan)
        result = check_engine(
            "encoder_block", "1", as_declared(runner.signature, _LIMIT), runner, reference, settings, schedule
        )
    if result.errored or result.reference is None:
        raise RuntimeError(f"the check did not run in full: {result.reason}")
    return result


def _polygraphy_passes(plan: bytes, source: Path, sizes: Iterable[int]) -> bool:
    from polygraphy.backend.onnxrt import OnnxrtRunner, SessionFromOnnx
    from polygraphy.backend.trt import EngineFromBytes, TrtRunner
    from polygraphy.comparator import Comparator

    with unprinted():
        runners = [TrtRunner(EngineFromBytes(plan)), OnnxrtRunner(SessionFromOnnx(str(source)))]
        return all(Comparator.compare_accuracy(Comparator.run(runners, data_loader=list(_batches(sizes)))))


def _batches(sizes: Iterable[int]) -> Iterator[Tensors]:
    rng = np.random.default_rng(1)
    return ({"x": rng.standard_normal((size, *_ROW), np.float32)} for size in sizes)
