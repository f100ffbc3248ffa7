"""The work of one child process: build an engine and judge it, or time several."""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from validator.check.engine import check_engine
from validator.check.options import CheckOptions
from validator.core.results import ModelResult, Verdict
from validator.core.tensors import Signature, Tensors
from validator.engines.facts import as_declared
from validator.inputs.constraints import InputConstraints
from validator.inputs.values import make_inputs
from validator.repair.compiler import Compiler, Engine
from validator.repair.problem import Problem
from validator.repair.remembered import RememberedReference
from validator.repair.screening import Failure, screen
from validator.runners.base import Reference
from validator.runners.onnx import OnnxReference

_ROUNDS = 7


@dataclass(frozen=True)
class Trial:
    compiler: Compiler
    problem: Problem
    onnx_path: Path
    plan: Path
    """Built unless it is there already."""
    reference: Path
    answers: Path | None
    """Where the reference's answers are kept, if other trials share it."""
    outputs: Sequence[str] | None
    """Those to judge; None for all."""
    keep_evidence: bool
    loaders: Sequence[int]
    """Which of the compiler's to judge the plan with, until one is not healthy."""
    first: Failure | None = None
    """Judged before any other size, and alone if it is still wrong."""
    counts_predictions: bool = True
    """False if an inner tensor is among the outputs to judge."""


@dataclass(frozen=True)
class TrialResult:
    result: ModelResult
    signature: Signature
    """The engine's, as a config declares it."""
    loader: int


def build_and_judge(trial: Trial) -> TrialResult:
    if not trial.plan.exists():
        trial.compiler.build(trial.onnx_path, trial.problem.options, trial.plan, trial.plan.with_name("timing.cache"))
    settings = trial.problem.settings
    with (
        RememberedReference(trial.reference, settings, trial.answers)
        if trial.answers
        else OnnxReference(trial.reference, settings)
    ) as reference:
        for loader in trial.loaders:
            finding = _judge(trial, loader, reference)
            if finding.result.verdict is not Verdict.HEALTHY:
                break
    return finding


def _judge(trial: Trial, loader: int, reference: Reference) -> TrialResult:
    problem, served = trial.problem, trial.problem.served
    engine = trial.compiler.loaders[loader](trial.plan.read_bytes())
    signature = as_declared(engine.signature, problem.max_batch_size)
    judged = tuple(spec for spec in signature.outputs if trial.outputs is None or spec.name in trial.outputs)
    declared = replace(signature, outputs=judged)
    result = trial.first and screen(trial.first, problem, declared, engine, reference)
    if not (result and result.verdict.faulty):
        options = CheckOptions(counts_predictions=trial.counts_predictions)
        result = check_engine(served.name, served.version, declared, engine, reference, problem.settings, options)
    evidence = result.evidence if trial.keep_evidence else None
    return TrialResult(replace(result, evidence=evidence, measurements=()), signature, loader)


def rows_per_second(
    compiler: Compiler, problem: Problem, runs: Sequence[tuple[Path, int]], round_seconds: float
) -> list[float]:
    """For each plan and batch size. They take turns, so that a drifting clock or a busy GPU affects all alike."""
    # An engine of its own for each size, since a change of shape can cost as much as many runs.
    engines = [compiler.loaders[-1](plan.read_bytes()) for plan, _ in runs]
    loads = [(engine, _batch(engine, problem, size)) for engine, (_, size) in zip(engines, runs, strict=True)]
    counts = [_warm_up(engine, inputs, 3 * round_seconds, round_seconds) for engine, inputs in loads]
    rounds = [
        [engine.seconds_per_run(inputs, count) for (engine, inputs), count in zip(loads, counts, strict=True)]
        for _ in range(_ROUNDS)
    ]
    medians = map(statistics.median, zip(*rounds, strict=True))
    return [max(1, size) / seconds for (_, size), seconds in zip(runs, medians, strict=True)]


def _warm_up(engine: Engine, inputs: Tensors, seconds: float, round_seconds: float) -> int:
    """Returns how many runs fill a round."""
    deadline = time.monotonic() + seconds
    while True:
        each = engine.seconds_per_run(inputs, 4)
        if time.monotonic() > deadline:
            return math.ceil(round_seconds / each)


def _batch(engine: Engine, problem: Problem, size: int) -> Tensors:
    specs = as_declared(engine.signature, problem.max_batch_size).inputs
    settings = problem.settings.for_model(problem.served.name)
    row = make_inputs(specs, problem.usual_shapes, InputConstraints(), settings, np.random.default_rng(0))
    return {name: np.stack([values] * size) if size else values for name, values in row.items()}
