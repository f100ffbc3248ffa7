"""Run attempts side by side, each in its own process, and remember how they went."""

import itertools
import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from validator.check.options import new_seed
from validator.core.errors import ValidatorError
from validator.core.results import Verdict
from validator.core.text import percent
from validator.engines.isolation import ChildFailed, Stopped, call_isolated
from validator.repair.clock import Clock
from validator.repair.compiler import Compiler
from validator.repair.files import read_graph, read_whole, write_model
from validator.repair.inner_tensors import InnerTensor, find_inner_tensors, started_at
from validator.repair.patch import AS_BUILT, Change, patch
from validator.repair.problem import Problem
from validator.repair.trial import Failure, Trial, TrialResult, build_and_judge, rows_per_second

_PATIENCE = 10
"""An attempt may take this many times as long as the unchanged engine took."""
LEAST_ATTEMPT_SECONDS = 120.0
_FINISHING_ATTEMPTS = 3
"""Timing and verifying take about as long as this many attempts that pass."""
ROUND_SECONDS = 0.1


@dataclass(frozen=True)
class Attempt:
    change: Change
    onnx_path: Path
    plan: Path
    problem: Problem
    """With this variant's own inputs and settings."""
    nodes: int
    seconds: float = 0.0
    finding: TrialResult | None = None
    failure: str = ""
    """Why there is no finding."""

    @property
    def right(self) -> bool:
        return self.finding is not None and self.finding.result.verdict is Verdict.HEALTHY

    @property
    def error(self) -> float | None:
        """The worst relative error in any batch: against the reference, or else against the samples alone."""
        if self.finding is None:
            return None
        result = self.finding.result
        return result.batch_divergence if result.reference_divergence is None else result.reference_divergence

    @property
    def miscompiled(self) -> bool:
        return self.finding is not None and self.finding.result.verdict.faulty and not self.finding.result.blames_export

    @property
    def outcome(self) -> str:
        if self.finding and self.finding.result.blames_export:
            return "the graph itself mixes rows"
        return str(self.finding.result.verdict) if self.finding else self.failure


class VariantBuilder:
    """Methods that wait raise `Stopped` when the clock says so. `scratch` is private to this run."""

    def __init__(
        self, problem: Problem, compiler: Compiler, scratch: Path, clock: Clock, jobs: int, say: Callable[[str], None]
    ) -> None:
        self.problem, self.compiler, self.clock, self.jobs, self.say = problem, compiler, clock, jobs, say
        self.attempts: dict[Change, Attempt] = {}
        self._scratch, self._numbers = scratch, itertools.count()
        self._attempt_seconds = math.inf
        self._lock = threading.Lock()
        self._settings = problem.settings
        self._failure: Failure | None = None
        self._all_loaders = self._loaders = tuple(range(len(compiler.loaders)))
        # Every variant is then a small file beside one copy of the weights.
        self.staged = scratch / "source.onnx"
        write_model(read_whole(problem.onnx_path), self.staged, weights_apart=True)

    def confirm(self) -> tuple[Attempt, TrialResult]:
        """Build and judge the engine as the user does."""
        self.say(f"building {self.problem.onnx_path.name} with {self.compiler.toolchain}")
        attempt = self._attempt(AS_BUILT)
        if attempt.finding is None:
            raise ValidatorError(f"{self.problem.onnx_path} cannot be judged: {attempt.failure}")
        self._attempt_seconds = max(LEAST_ATTEMPT_SECONDS, _PATIENCE * attempt.seconds)
        # A variant must not pass merely because the reference failed on it.
        referenced = attempt.finding.result.reference is not None
        self._settings = self._settings.model_copy(update={"require_reference": referenced})
        # The kernels that showed the fault are enough to steer the search.
        self._loaders = (attempt.finding.loader,)
        if (evidence := attempt.finding.result.evidence) and self.problem.max_batch_size:
            self._failure = Failure.shown_by(evidence)
        return attempt, attempt.finding

    def judge_with_all_kernels(self) -> None:
        """From now on, forgetting the attempts that seemed right with fewer."""
        if others := tuple(loader for loader in self._all_loaders if loader not in self._loaders):
            self._loaders += others
            self.attempts = {change: attempt for change, attempt in self.attempts.items() if not attempt.right}
            self._keep_time_to_finish()

    def tensors(self) -> list[InnerTensor]:
        try:
            return call_isolated(
                find_inner_tensors,
                self.staged,
                self.problem,
                seconds=self._attempt_seconds,
                stop=self.clock.search_is_over,
            )
        except ChildFailed as error:
            self.say(f"no inner tensor can be used: reading their shapes {error}")
            return []

    def attempt(self, changes: Sequence[Change]) -> list[Attempt]:
        with ThreadPoolExecutor(self.jobs) as pool:
            list(pool.map(self._attempt, [change for change in dict.fromkeys(changes) if change not in self.attempts]))
        return [self.attempts[change] for change in changes]

    def verify(self, attempt: Attempt) -> Attempt:
        """The same plan as `check --all-sizes` would see it: every output, on inputs that the search never used."""
        self.say(f"verifying at every size on fresh inputs: {attempt.change}")
        settings = self._settings.model_copy(update={"seed": new_seed(), "all_sizes": True})
        problem = replace(attempt.problem, settings=settings)
        trial = replace(
            self._trial(attempt), problem=problem, outputs=None, first=None, counts_predictions=not attempt.change.marks
        )

        def judged(loader: int) -> Attempt:
            return self._judged(attempt, replace(trial, loaders=(loader,)), math.inf, self.clock.all_is_over)

        with ThreadPoolExecutor(self.jobs) as pool:
            verified = min(pool.map(judged, self._all_loaders), key=lambda each: each.right)
        if not verified.right:
            self._remember(verified)
        return verified

    def time(self, runs: Sequence[tuple[Attempt, int]]) -> list[float] | None:
        """Rows a second, for each engine at a batch size."""
        self.say("timing the engines")
        arguments = self.compiler, self.problem, [(attempt.plan, size) for attempt, size in runs], ROUND_SECONDS
        try:
            return call_isolated(
                rows_per_second, *arguments, seconds=self._attempt_seconds, stop=self.clock.timing_is_over
            )
        except ValidatorError as error:
            self.say(f"the engines could not be timed: {error}")
            return None

    def _attempt(self, change: Change) -> Attempt:
        if self.clock.search_is_over():
            raise Stopped
        path = self._scratch / f"variant-{next(self._numbers)}.onnx"
        model = read_whole(self.staged) if change.widened else read_graph(self.staged)
        patch(model, change)
        write_model(model, path, weights_apart=True)
        attempt = Attempt(
            change, path, path.with_suffix(".plan"), self._problem_for(change, model), len(model.graph.node)
        )
        attempt = self._judged(attempt, self._trial(attempt), self._attempt_seconds, self.clock.search_is_over)
        if change.cut or not (attempt.right or change == AS_BUILT):
            attempt.plan.unlink(missing_ok=True)
        self._remember(attempt)
        return attempt

    def _remember(self, attempt: Attempt) -> None:
        with self._lock:
            self.attempts[attempt.change] = attempt
            self._keep_time_to_finish()

    def _keep_time_to_finish(self) -> None:
        """Only while there is an engine to verify. A cut is none."""
        seconds = [each.seconds for each in self.attempts.values() if each.right and not each.change.cut]
        self.clock.reserve(_FINISHING_ATTEMPTS * max(seconds, default=0))

    def _problem_for(self, change: Change, model: onnx.ModelProto) -> Problem:
        settings = self._settings
        if change.cut:
            # What the settings say about outputs is about those that were cut off.
            models = {name: own.model_copy(update={"outputs": {}}) for name, own in settings.models.items()}
            settings = settings.model_copy(update={"models": models})
        problem = replace(self.problem, settings=settings, options=change.options(self.problem.options))
        return started_at(problem, change.start, model.graph) if change.start else problem

    def _trial(self, attempt: Attempt) -> Trial:
        is_cut = attempt.change.cut is not None
        return Trial(
            self.compiler,
            attempt.problem,
            attempt.onnx_path,
            attempt.plan,
            reference=attempt.onnx_path if is_cut else self.staged,
            answers=None if is_cut else self._scratch / "answers",
            outputs=None if is_cut else self.problem.output_names,
            keep_evidence=is_cut or attempt.change == AS_BUILT,
            loaders=self._loaders,
            first=None if is_cut else self._failure,
            counts_predictions=not is_cut,
        )

    def _judged(self, attempt: Attempt, trial: Trial, seconds: float, stop: Callable[[], bool]) -> Attempt:
        start = self.clock.elapsed
        try:
            attempt = replace(attempt, finding=call_isolated(build_and_judge, trial, seconds=seconds, stop=stop))
        except ChildFailed as error:
            attempt = replace(attempt, finding=None, failure=f"the build or run {error}")
        except ValidatorError as error:
            attempt = replace(attempt, finding=None, failure=str(error))
        is_finite = attempt.error is not None and math.isfinite(attempt.error)
        figure = f", off by {percent(attempt.error or 0)}" if is_finite else ""
        self.say(f"{attempt.change}: {attempt.outcome}{figure}")
        return replace(attempt, seconds=self.clock.elapsed - start)
