"""An engine's failed checks, and the verdict that follows from them. Pure. Field names are the stored format."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Literal

from validator.core.results import CheckSummary, ModelResult, Outcome, Verdict

FailureKind = Literal["alone", "batch", "intermittent"]
"""No cap cures the first, and one cures the second. The third is garbage that did not come again when asked for."""
_ENOUGH = 3
"""At this many intermittent failures, the engine is faulty."""


@dataclass(frozen=True)
class Failure:
    """An engine has one for each kind and size."""

    kind: FailureKind
    size: int
    """The smallest batch that is not known right, or 0 where no limit keeps it out."""
    result: ModelResult
    """Of the check that showed it, with the case, the seed and the reference."""
    judged_by: str = ""
    """The fingerprint of that check's settings."""
    count: int = 1
    """Of an intermittent one, up to the number that counts."""
    passes: int = 0
    """Right answers in a row to the probes that failed."""

    @property
    def key(self) -> tuple[FailureKind, int]:
        return self.kind, self.size


def failures_in(result: ModelResult, judged_by: str = "") -> list[Failure]:
    counts = Counter(result.gross_errors).items()
    failures = [Failure("intermittent", size, result, judged_by, count) for size, count in counts]
    if result.verdict is Verdict.WRONG:
        failures.append(Failure("alone", 1, result, judged_by))
    if result.verdict is Verdict.BATCH_DIVERGENT or result.cap:
        failures.append(Failure("batch", result.cap + 1 if result.cap else 0, _in_batches(result), judged_by))
    return failures


def with_more(known: Iterable[Failure], fresh: Iterable[Failure]) -> tuple[Failure, ...]:
    failures = {each.key: each for each in known}
    for failure in fresh:
        if before := failures.get(failure.key):
            count = min(before.count + failure.count, _ENOUGH) if failure.kind == "intermittent" else 1
            failure = replace(failure, result=_combined(before.result, failure.result), count=count)
        failures[failure.key] = failure
    return tuple(failures.values())


def of_kind(failures: Iterable[Failure], kind: FailureKind) -> ModelResult | None:
    """What the failures of that kind show together."""
    results = [each.result for each in failures if each.kind == kind]
    return reduce(_combined, results) if results else None


def worst(failures: Sequence[Failure]) -> ModelResult:
    """The verdict that stands. There must be a failure."""
    garbage = sorted(each.size for each in failures if each.kind == "intermittent" for _ in range(each.count))
    doubt = of_kind(failures, "intermittent") or failures[0].result
    alone = of_kind(failures, "alone") or _now_and_then_alone(doubt, garbage.count(1))
    in_batches = _with_garbage(of_kind(failures, "batch"), doubt, [size for size in garbage if size > 1])
    result = _with_second_fault(alone, in_batches) if alone else in_batches or doubt
    results = [each.result for each in failures]
    return replace(
        result,
        sizes_wrong=tuple(sorted(sizes_seen_wrong(results))) if len(results) > 1 else result.sizes_wrong,
        gross_errors=tuple(garbage),
        needs_merge=any(each.needs_merge for each in results),
    )


def sizes_seen_wrong(results: Iterable[ModelResult]) -> set[int]:
    sizes: set[int] = set()
    for result in results:
        sizes.update(result.sizes_wrong)
        if result.verdict is Verdict.BATCH_DIVERGENT and result.safe_batch_size and not result.sizes_wrong:
            sizes.add(result.safe_batch_size + 1)
    return sizes


def _combined(earlier: ModelResult, later: ModelResult) -> ModelResult:
    """In the words of the one with the lower cap. A doubt lasts only while both have it."""
    return replace(
        min(later, earlier, key=lambda result: result.cap or math.inf),
        sizes_wrong=tuple(sorted({*earlier.sizes_wrong, *later.sizes_wrong})),
        provisional=earlier.provisional and later.provisional,
        unproven=earlier.unproven and later.unproven,
        needs_merge=earlier.needs_merge or later.needs_merge,
    )


def _in_batches(result: ModelResult) -> ModelResult:
    """The part of it that a cap cures."""
    if result.verdict is not Verdict.WRONG or not (cap := result.cap):
        return result
    return replace(
        result,
        verdict=Verdict.BATCH_DIVERGENT,
        summary=f"Wrong in batches above {cap}. Safe batch size: {cap}.",
        details=(),
        safe_batch_size=cap,
        sizes_wrong=tuple(size for size in result.sizes_wrong if size > cap),
        checks=tuple(check for check in result.checks if check.safe_batch_size),
    )


def _now_and_then_alone(doubt: ModelResult, count: int) -> ModelResult | None:
    if count < _ENOUGH:
        return None
    summary = f"Wrong now and then: {count} single rows came back as garbage. No cap cures that."
    doubt = replace(doubt, provisional=False, unproven=False)
    return replace(doubt, verdict=Verdict.WRONG, safe_batch_size=None, summary=summary, details=())


def _with_garbage(in_batches: ModelResult | None, doubt: ModelResult, garbage: Sequence[int]) -> ModelResult | None:
    """An engine that is known faulty gets no benefit of the doubt at the sizes that were thought safe."""
    if not (any(size <= (in_batches.cap or 0) for size in garbage) if in_batches else len(garbage) >= _ENOUGH):
        return in_batches
    result = in_batches or doubt
    sizes = ", ".join(map(str, sorted({*garbage, *result.sizes_wrong} - {1})))
    summary = f"Wrong now and then: batches came back as garbage (seen at size {sizes}). Safe batch size: 1."
    return replace(result, verdict=Verdict.BATCH_DIVERGENT, safe_batch_size=1, summary=summary, details=())


def _with_second_fault(alone: ModelResult, in_batches: ModelResult | None) -> ModelResult:
    """A check under a cap cannot see the fault that the cap is for."""
    if not (in_batches and (cap := in_batches.cap)) or cap >= (alone.cap or math.inf):
        return alone
    failed = [check for check in in_batches.checks if check.safe_batch_size] or [CheckSummary("batch", Outcome.FAILED)]
    checks = {check.name: check for check in (*alone.checks, *(replace(each, safe_batch_size=cap) for each in failed))}
    return replace(alone, checks=tuple(checks.values())).remarking(f"It has a second fault, which a cap of {cap} cures")
