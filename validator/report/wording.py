"""Names and figures as the reports show them."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import get_args

from validator.core.paths import url_of
from validator.core.results import Covered, Likeness, Measurement, ModelResult, Report, Verdict
from validator.core.text import percent, spans

WORST_FIRST = (
    Verdict.WRONG,
    Verdict.BATCH_DIVERGENT,
    Verdict.SUSPECT,
    Verdict.INCONCLUSIVE,
    Verdict.HEALTHY,
    Verdict.SKIPPED,
)
_MOST_SHOWN_AS_COUNTS = 1000
_MOST_NAMED = 20


def figure(error: float | None) -> str:
    if error is None:
        return "-"
    return percent(error) if math.isfinite(error) else "NaN or wrong shape"


def agreed(result: ModelResult) -> str:
    """For a table. The share is rounded down, so that 100% means all."""
    if not (agreement := result.agreement):
        return "-"
    if agreement.of < _MOST_SHOWN_AS_COUNTS:
        return f"{agreement.agreed}/{agreement.of} {agreement.kind}"
    return f"{1000 * agreement.agreed // agreement.of / 10:g}% {agreement.kind}"


def likeness(result: ModelResult) -> str:
    """To its baseline, for a table."""
    words, error = (result.against_baseline or "-").replace("_", " "), result.baseline_divergence
    if words == "same" and result.verdict is not Verdict.HEALTHY:
        return "same alone"
    return f"{words} by {percent(error)}" if words == "changed" and error and math.isfinite(error) else words


def coverage(result: ModelResult) -> dict[str, str]:
    """What every format adds to the reason, by label."""
    facts = {
        "Samples that differ": "; ".join(result.agreement.differing if result.agreement else ()),
        "Covered": "; ".join(map(_covered, result.covered)),
    }
    return {label: text for label, text in facts.items() if text}


def _covered(covered: Covered) -> str:
    shapes = ", ".join(f"{name} {list(shape)}" for name, shape in covered.shape.items())
    return f"{shapes} ({covered.inputs}) in batches of {spans(covered.batch_sizes)}"


def verdict_label(result: ModelResult) -> str:
    """With no reference, a pass says nothing of an engine that is wrong at every size."""
    return f"{result.verdict}" + " (batches only)" * (result.verdict is Verdict.HEALTHY and not result.reference)


def left_out(report: Report) -> str:
    names, others = ", ".join(report.left_out[:_MOST_NAMED]), len(report.left_out[_MOST_NAMED:])
    more = f" and {others} more" if others else ""
    return f"Left out, as TensorRT does not run them or --model does not name them: {names}{more}." if names else ""


def cap_advice(result: ModelResult) -> list[str]:
    if (impact := result.cap_impact) is None:
        return []
    lowered = [
        f"The ensemble {each.model} would be lowered from {each.max_batch_size} to {impact.cap}."
        for each in impact.lowered
    ]
    return [*lowered, *impact.sentences(can_split=not url_of(result.engine_path or ""))]


def title(result: ModelResult) -> str:
    return f"{result.name} v{result.version}" if result.version else result.name


def tally(results: Iterable[ModelResult]) -> str:
    counts = Counter(each for result in results for each in (result.verdict, result.against_baseline))
    verdicts, answers = (
        ", ".join(f"{counts[each]} {each}" for each in kinds if counts[each])
        for kinds in (WORST_FIRST, get_args(Likeness))
    )
    return verdicts + f". Answers: {answers.replace('_', ' ')}" * bool(answers)


def why_unchecked(report: Report) -> str | None:
    """A pass that broke off, or found nothing to check, must not read as a success."""
    if report.error is None and all(result.verdict is Verdict.SKIPPED for result in report.models):
        return f"nothing was checked: Triton at {report.triton} serves no TensorRT model to probe"
    if report.error is None and report.unanswered:
        return f"{', '.join(report.unanswered)} was asked for by name, and skipped"
    return report.error


@dataclass(frozen=True)
class AtSize:
    """The batches of one size against their samples alone, or the samples alone against the reference."""

    size: int
    against_reference: bool
    measurements: tuple[Measurement, ...]

    @property
    def worst(self) -> Measurement:
        """Outputs have limits of their own, so the worst is the nearest to its limit."""
        return max(self.measurements, key=lambda measurement: max(measurement.row_errors) / measurement.limit)

    @property
    def error(self) -> float:
        return max(self.worst.row_errors)

    @property
    def over_limit(self) -> bool:
        return self.error > self.worst.limit

    @property
    def label(self) -> str:
        return "alone against the reference" if self.against_reference else f"batch {self.size}"


def by_size(measurements: Iterable[Measurement]) -> list[AtSize]:
    groups: dict[tuple[bool, int], list[Measurement]] = {}
    for measurement in measurements:
        groups.setdefault((measurement.kind != "alone", measurement.size), []).append(measurement)
    return [AtSize(size, not batched, tuple(group)) for (batched, size), group in sorted(groups.items())]
