"""Names and figures as the reports show them."""

import math
from collections import Counter
from collections.abc import Iterable

from validator.buckets.paths import url_of
from validator.results import ModelResult, Report, Verdict
from validator.system.text import percent

WORST_FIRST = (
    Verdict.WRONG,
    Verdict.BATCH_DIVERGENT,
    Verdict.SUSPECT,
    Verdict.INCONCLUSIVE,
    Verdict.HEALTHY,
    Verdict.SKIPPED,
)
_MOST_SHOWN_AS_COUNTS = 1000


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


def coverage(result: ModelResult) -> dict[str, str]:
    """What every format adds to the reason, by label."""
    facts = {
        "Samples that differ": "; ".join(result.agreement.differing if result.agreement else ()),
        "Not checked": "; ".join(result.unchecked),
    }
    return {label: text for label, text in facts.items() if text}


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
    counts = Counter(result.verdict for result in results)
    return ", ".join(f"{counts[verdict]} {verdict}" for verdict in WORST_FIRST if counts[verdict])


def why_unchecked(report: Report) -> str | None:
    """A pass that broke off, or found nothing to check, must not read as a success."""
    if report.error is None and all(result.verdict is Verdict.SKIPPED for result in report.models):
        return f"nothing was checked: Triton at {report.triton} serves no TensorRT model to probe"
    if report.error is None and report.unanswered:
        return f"{', '.join(report.unanswered)} was asked for by name, and skipped"
    return report.error
