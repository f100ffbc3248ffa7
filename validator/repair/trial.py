"""The work of one child process: build an engine and judge it, or time several."""

from __future__ import annotations

import contextlib
import math
import pickle
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar, cast

import numpy as np

from validator.check.engine import check_engine
from validator.check.options import CheckOptions
from validator.core.errors import InferenceError
from validator.core.files import write_whole
from validator.core.results import Evidence, ModelResult, ReferenceInfo, Verdict
from validator.core.settings import Settings
from validator.core.tensors import Shape, Signature, Tensors
from validator.engines.facts import as_declared
from validator.inputs.constraints import InputConstraints
from validator.inputs.source import make_inputs
from validator.repair.compiler import Compiler, Engine
from validator.repair.problem import Problem
from validator.runners.base import Reference, Reply, Runner
from validator.runners.onnx import OnnxReference
from validator.runners.tensorrt import out_of_range
from validator.triton.wire import digest

T = TypeVar("T")
_ROUNDS = 7


class RememberedReference(contextlib.ExitStack):
    """Starts ONNX Runtime only for a question that no attempt has asked. `folder` is private to this run."""

    def __init__(self, path: Path, settings: Settings, folder: Path) -> None:
        super().__init__()
        self._path, self._settings, self._folder = path, settings, folder

    @cached_property
    def signature(self) -> Signature:
        return self._recall("signature", lambda: self._live.signature)

    @property
    def info(self) -> ReferenceInfo:
        return self._recall("info", lambda: self._live.info)

    def infer(self, inputs: Tensors) -> Reply:
        return self._recall(digest(inputs).hex(), lambda: self._live.infer(inputs))

    def infer_rounded(self, inputs: Tensors) -> Reply:
        return self._recall(f"{digest(inputs).hex()}-rounded", lambda: self._live.infer_rounded(inputs))

    @cached_property
    def _live(self) -> OnnxReference:
        return self.enter_context(OnnxReference(self._path, self._settings))

    def _recall(self, key: str, ask: Callable[[], T]) -> T:
        path = self._folder / key
        if path.exists():
            return cast(T, pickle.loads(path.read_bytes()))
        answer = ask()
        self._folder.mkdir(exist_ok=True)
        write_whole(path, pickle.dumps(answer))
        return answer


@dataclass(frozen=True)
class Failure:
    size: int
    row_shapes: Mapping[str, Shape]
    on_samples: bool = False

    @classmethod
    def shown_by(cls, evidence: Evidence) -> Failure:
        shapes = {name: values.shape[1:] for name, values in evidence.inputs.items()}
        return cls(evidence.size, shapes, bool(evidence.failing_sample))


@dataclass(frozen=True)
class _AloneOrAt:
    """Refuses the sizes between, as an engine does that has no profile for them."""

    size: int
    engine: Runner

    def infer(self, inputs: Tensors) -> Reply:
        name, values = next(iter(inputs.items()))
        if 1 < len(values) < self.size:
            raise InferenceError(out_of_range(name, 0, len(values), 1, 1))
        return self.engine.infer(inputs)


def screen(
    failure: Failure, problem: Problem, signature: Signature, engine: Runner, reference: Reference
) -> ModelResult:
    """The usual probes and limits, so what it calls faulty is so. Its other verdicts say nothing."""
    served, settings = problem.served, problem.settings
    shapes = {name: (shape,) for name, shape in failure.row_shapes.items()}
    given = {"generated_inputs": False} if failure.on_samples else {"shapes": shapes, "samples": ()}
    own = settings.models[served.name].model_copy(update=given)
    settings = settings.model_copy(update={"models": {served.name: own}})
    signature, runner = replace(signature, max_batch_size=failure.size), _AloneOrAt(failure.size, engine)
    options = CheckOptions(counts_predictions=False, only_given=True)
    return check_engine(served.name, served.version, signature, runner, reference, settings, options)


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
