"""`repair`: confirm the fault, search for right engines, time them, verify the best and write it."""

import contextlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from validator.core.errors import ExitCode
from validator.core.text import spans
from validator.engines.isolation import Stopped
from validator.engines.recipe import write_recipe
from validator.repair.files import export_like, make_output_folder, read_graph
from validator.repair.model_folder import write_models
from validator.repair.patch import HALF_TYPES, Change
from validator.repair.problem import has_type
from validator.repair.result import SearchResult, finding_json, without_search
from validator.repair.search import Search, acceptable_error, alternatives, size_of
from validator.repair.trial import TrialResult
from validator.repair.variants import Attempt, VariantBuilder

_AS_FAST = 0.95
"""Among engines this near the fastest, the one with the least extra output wins."""
_MOST_FINALISTS = 4


@dataclass(frozen=True)
class Throughput:
    """Rows a second. The capped engine is the faulty one at its safe batch size, if it has one."""

    faulty: float
    capped: float | None
    repaired: float


@dataclass(frozen=True)
class Winner:
    attempt: Attempt
    throughput: Throughput | None = None
    verified: bool = False


def repair(builder: VariantBuilder, output: Path) -> SearchResult:
    as_built, fault = builder.confirm()
    if outcome := without_search(fault, builder):
        return outcome
    while True:
        stopped, finalists = _finalists(builder, fault)
        if (winner := _choose(builder, as_built, fault, finalists)) and winner.attempt.finding:
            return _deliver(builder, winner, winner.attempt.finding, fault, output, stopped)
        if builder.clock.interrupted or not finalists:
            return _unrepaired(builder, fault, stopped)
        builder.say("no engine held on fresh inputs, so the search goes on")
        builder.judge_with_all_kernels()


def _right(builder: VariantBuilder) -> list[Attempt]:
    """The healthy attempts that are about as accurate as the best of them."""
    healthy = [attempt for attempt in builder.attempts.values() if attempt.right]
    limit = acceptable_error(attempt.error or 0 for attempt in healthy)
    return [attempt for attempt in healthy if (attempt.error or 0) <= limit]


def _finalists(builder: VariantBuilder, fault: TrialResult) -> tuple[str | None, list[Attempt]]:
    """Why the search ended early, if it did, and the engines worth timing."""
    stopped, found = None, []
    try:
        found = _search(builder, fault)
    except Stopped:
        stopped = builder.clock.why_stopped
    right = sorted(_right(builder), key=_extra_output)
    if stopped and right:
        builder.say(f"{stopped}: finishing with the best engine so far; Ctrl-C again skips its verification")
    return stopped, [attempt for attempt in right if attempt.change in found][:_MOST_FINALISTS] or right[:1]


def _search(builder: VariantBuilder, fault: TrialResult) -> list[Change]:
    def heals(changes: Sequence[Change]) -> list[bool]:
        builder.attempt(changes)
        right = {attempt.change for attempt in _right(builder)}
        return [change in right for change in changes]

    problem, has_halves = builder.problem, has_type(read_graph(builder.staged), *HALF_TYPES)
    weakly_typed, wrong = builder.compiler.toolchain.weakly_typed, fault.result.sizes_wrong
    others = alternatives(problem.options, problem.max_batch_size, weakly_typed, has_halves, wrong)
    search = Search(heals, builder.jobs, builder.say)
    # If other batches are right, the builder has good kernels and only picked a bad one.
    if wrong and any(size > 1 and size not in wrong for size in fault.result.sizes_confirmed):
        builder.say(f"only some batch sizes are wrong ({spans(wrong)}), so trying other ways to build it first")
        if healing := search.first_healing(others[0]):
            return healing
    return search.run(builder.tensors(), others)


def _choose(
    builder: VariantBuilder, as_built: Attempt, fault: TrialResult, finalists: Sequence[Attempt]
) -> Winner | None:
    ranked = [Winner(attempt) for attempt in sorted(finalists, key=_extra_output)]
    with contextlib.suppress(Stopped):
        ranked = _by_speed(builder, as_built, fault, ranked) if ranked else []
    for candidate in ranked:
        try:
            verified = builder.verify(candidate.attempt)
        except Stopped:
            return candidate
        if verified.right:
            return Winner(verified, candidate.throughput, verified=True)
    return None


def _by_speed(builder: VariantBuilder, as_built: Attempt, fault: TrialResult, untimed: list[Winner]) -> list[Winner]:
    limit, safe = builder.problem.max_batch_size, fault.result.safe_batch_size
    runs = [*((each.attempt, limit) for each in untimed), (as_built, limit), *([(as_built, safe)] if safe else [])]
    if (speeds := builder.time(runs)) is None:
        return untimed
    own, faulty, capped = speeds[: len(untimed)], speeds[len(untimed)], speeds[-1] if safe else None
    timed = sorted(zip(untimed, own, strict=True), key=lambda pair: -min(pair[1], _AS_FAST * max(own)))
    return [Winner(each.attempt, Throughput(faulty, capped, speed)) for each, speed in timed]


def _extra_output(attempt: Attempt) -> tuple[bool, int]:
    return not attempt.change.slim, size_of(attempt.change.marks)


def _unrepaired(builder: VariantBuilder, fault: TrialResult, stopped: str | None) -> SearchResult:
    tried = len(builder.attempts) - 1
    advice = "raise --time-limit" if stopped else "run `locate` for a bug report, or try another TensorRT version"
    message = (
        f"The fault stands with {builder.compiler.toolchain}: {fault.result.one_line}\n"
        f"{tried} changes were tried{f' ({stopped})' if stopped else ''}, and none gave a right engine. "
        f"Keep the model quarantined, and {advice}."
    )
    if fault.loader:
        message += "\nOnly its shape-specialised kernels are wrong: it is right with the specialisation strategy NONE."
    return SearchResult("unrepaired", ExitCode.FAULTY, message, stopped=stopped)


def _deliver(
    builder: VariantBuilder, winner: Winner, finding: TrialResult, fault: TrialResult, output: Path, stopped: str | None
) -> SearchResult:
    problem, toolchain, change = winner.attempt.problem, builder.compiler.toolchain, winner.attempt.change
    extras = [spec.name for spec in finding.signature.outputs if spec.name not in problem.output_names]
    facts = {"change": str(change), "marked_tensors": [inner.name for inner in change.marks], "extra_outputs": extras}
    config_changes: list[str] = []
    make_output_folder(output)
    models = write_models(output / "models", problem, finding.signature, winner.attempt.plan, config_changes.extend)
    export_like(problem.onnx_path, winner.attempt.onnx_path, output / "patched.onnx")
    write_recipe(output / "recipe.json", "patched.onnx", problem.options, toolchain, facts)
    proof = "Verified at every size on fresh inputs" if winner.verified else "NOT verified on fresh inputs"
    lines = [
        f"As built: {fault.result.one_line}",
        f"Repair: {change}.",
        f"{proof}: {finding.result.one_line}",
        *_throughput_lines(winner.throughput, problem.max_batch_size, fault.result.safe_batch_size),
        f"Wrote {output}: models/ ({', '.join(models)}), patched.onnx and recipe.json.",
        *(f"Unlike in the served config, {change}." for change in config_changes),
        f"The plan runs only with {toolchain}. Elsewhere, build patched.onnx as recipe.json says.",
        "Nothing was deployed. Run `canary` on models/, then copy its folders into your repository.",
    ]
    details = {
        **facts,
        "output": str(output),
        "models": models,
        "config_changes": config_changes,
        "verification": finding_json(finding, builder) if winner.verified else None,
        "rows_per_second": winner.throughput and asdict(winner.throughput),
    }
    status, code = ("repaired", ExitCode.OK) if winner.verified else ("unverified", ExitCode.UNDECIDED)
    return SearchResult(
        status, code, "\n".join(lines), details, stopped or (None if winner.verified else builder.clock.why_stopped)
    )


def _throughput_lines(speed: Throughput | None, limit: int, safe: int | None) -> list[str]:
    if speed is None:
        return ["Throughput was not measured."]
    rows = [("faulty", limit, speed.faulty), ("capped", safe, speed.capped), ("repaired", limit, speed.repaired)]
    return [
        f"  {label:<9}batch {size:<5}{value:>12,.0f} rows/s {value / speed.faulty:>6.0%}"
        for label, size, value in rows
        if value is not None
    ]
