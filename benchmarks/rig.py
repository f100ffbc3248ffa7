"""What the benchmarks share: a real Triton with stand-in engines, NVIDIA's own client, and timing."""

import contextlib
import io
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tritonclient.grpc

from validator.core.results import ModelResult, Verdict
from validator.core.tensors import Array
from validator.demo.local_triton import LocalTriton
from validator.demo.standin import Fault, StandIn
from validator.demo.toy_model import compile_graph, toy_config, write_model

MB = 10**6
WIDE_ROW = 10**6
"""Floats in a row of 4 MB."""
WIDE_LIMIT = 16


@contextlib.contextmanager
def scratch_triton(mode: str = "none") -> Iterator[LocalTriton]:
    """Not yet started: write the models into its `repository` first."""
    with tempfile.TemporaryDirectory(prefix="triton-validator-bench-") as scratch:
        triton = LocalTriton(Path(scratch) / "models", Path(scratch) / "triton", mode)
        triton.repository.mkdir()
        try:
            yield triton
        finally:
            triton.stop()


def write_wide_model(repository: Path, name: str, *faults: Fault, row: int = WIDE_ROW, limit: int = WIDE_LIMIT) -> Path:
    """By default 4 MB in and out, and next to no arithmetic, so that nothing hides our own costs."""
    graph = compile_graph(f"wide (float[n, {row}] x) => (float[n, {row}] y) {{ y = Tanh(x) }}")
    config = toy_config(limit).replace("[64]", f"[{row}]")
    return write_model(repository, name, StandIn(graph, faults), config)


def client_infer(client: Any, model: str, x: Array) -> Array:
    request = tritonclient.grpc.InferInput("x", list(x.shape), "FP32")
    request.set_data_from_numpy(x)
    answer: Array = client.infer(model, [request], client_timeout=120).as_numpy("y")
    return answer


def side_by_side(*contenders: Callable[[], object], rounds: int) -> list[float]:
    """The median seconds of each. They take turns, so that a change in the machine's load falls on all alike."""
    seconds: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds):
        for times, contender in zip(seconds, contenders, strict=True):
            started = time.perf_counter()
            contender()
            times.append(time.perf_counter() - started)
    return [statistics.median(times) for times in seconds]


def require(result: ModelResult, verdict: Verdict) -> ModelResult:
    """The cost of a check that ended early says nothing."""
    if result.verdict is not verdict:
        raise RuntimeError(f"{result.name} should be {verdict}, but is {result.verdict}: {result.reason}")
    return result


@contextlib.contextmanager
def unprinted() -> Iterator[None]:
    """Polygraphy keeps its default verbosity, and with it all its default work, but prints nothing."""
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        yield
