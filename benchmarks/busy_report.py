"""Score the starts of the `busy` benchmark against the truth."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from benchmarks.busy_cases import ALWAYS_OFF, LIMIT, SOUND, Case
from benchmarks.settling import Course
from benchmarks.table import Row
from validator.demo.clients import Traffic

_TARGET_SECONDS = 10


@dataclass(frozen=True)
class Start:
    case: Case
    course: Course
    clients: Traffic

    @property
    def is_misjudged(self) -> bool:
        """A result that is still provisional is no verdict, and neither is none."""
        return self.course.verdict != self.case.verdict or bool(self.course.result.get("provisional"))

    @property
    def excess(self) -> int:
        """The served limit over the true one."""
        return self.course.limit - self.case.engine.limit

    @property
    def is_right(self) -> bool:
        return self.course.settled and not self.is_misjudged and not self.excess

    @property
    def is_curable(self) -> bool:
        return self.case.engine.limit < LIMIT

    @property
    def seconds(self) -> float:
        """To containment. Infinite for a start that never got there, so that it counts against the median."""
        seconds = self.course.contained_after(self.case.engine.limit) if self.is_curable else None
        return math.inf if seconds is None else seconds

    @property
    def spoilt_after(self) -> int:
        return self.clients.between(self.course.started + self.seconds).spoilt

    def __str__(self) -> str:
        course = self.course
        remarks = " (unsettled)" * (not course.settled) + " (was provisional)" * course.was_provisional
        limits = " > ".join(str(limit) for _, limit in course.limits)
        contained = f", contained {_after(self.seconds)}, {self.spoilt_after} spoilt since" * self.is_curable
        truth = f"; SHOULD BE {self.case.verdict}, limit {self.case.engine.limit}" * (not self.is_right)
        return f"{self.case}: {course.verdict}{remarks}, limit {limits}{contained}; clients: {self.clients}{truth}"


def rows(starts: Sequence[Start]) -> list[Row]:
    with_reference = [start for start in starts if start.case.reference]
    without = [start for start in starts if not start.case.reference]
    curable = [start for start in starts if start.is_curable]
    sound, off = ([start for start in starts if start.case.engine is engine] for engine in (SOUND, ALWAYS_OFF))
    return [
        _count("Wrong verdicts beside clients, with a reference", with_reference, lambda start: start.is_misjudged),
        _count("Wrong verdicts beside clients, without", without, lambda start: start.is_misjudged, judged=False),
        _count("Starts that did not settle", starts, lambda start: not start.course.settled),
        _count("Starts with a provisional result", starts, lambda start: start.course.was_provisional, judged=False),
        _count("Caps higher than the truth, or missing", curable, lambda start: start.excess > 0),
        _count("Caps lower than the truth", curable, lambda start: start.excess < 0, judged=False),
        _count("Sound engines left capped", sound, lambda start: start.excess < 0),
        _count("Engines 25% off at every size left capped", off, lambda start: start.excess < 0),
        _containment("From starting `serve` to containment", curable),
        _containment("The same, behind nested ensembles", [start for start in curable if start.case.nested]),
        _failed(starts),
        _spoilt(curable),
    ]


def _count(what: str, starts: Sequence[Start], applies: Callable[[Start], bool], judged: bool = True) -> Row:
    found = Counter(
        f"{start.case}: {start.course.verdict} at {start.course.limit}" for start in filter(applies, starts)
    )
    met = not found if judged and starts else None
    return Row(what, "none" * judged, f"{found.total()} of {len(starts)}", met, _listed(found))


def _containment(what: str, starts: Sequence[Start]) -> Row:
    target = f"always; median under {_TARGET_SECONDS} s"
    if not starts:
        return Row(what, target, "no such start", None)
    seconds = [start.seconds for start in starts]
    median, worst = statistics.median(seconds), max(seconds)
    measured = f"{sum(map(math.isfinite, seconds))} of {len(starts)}; median {_after(median)}, worst {_after(worst)}"
    return Row(what, target, measured, median < _TARGET_SECONDS and math.isfinite(worst))


def _failed(starts: Sequence[Start]) -> Row:
    everyone = Traffic([request for start in starts for request in start.clients.requests])
    measured = f"{everyone.failed:,} of {len(everyone.requests):,}"
    return Row("Clients' failed requests", "none", measured, not everyone.failed, _listed(everyone.errors))


def _spoilt(curable: Sequence[Start]) -> Row:
    """Engines that are off at every size spoil every answer, whatever `serve` does."""
    after = sum(start.spoilt_after for start in curable)
    before = sum(start.clients.spoilt for start in curable) - after
    serial = [start.clients.spoilt for start in curable if start.case.load.clients == 1]
    detail = f"a lone client, which only a probe can join, had {serial} spoilt in its starts" * bool(serial)
    measured, met = f"{before:,} before containment, {after:,} after", not after if curable else None
    return Row("Clients' spoilt requests, where a cap cures", "none after containment", measured, met, detail)


def _after(seconds: float) -> str:
    return f"{seconds:.1f} s" if math.isfinite(seconds) else "never"


def _listed(counts: Counter[str]) -> str:
    return "; ".join(f"{count} x {what}" for what, count in counts.most_common())
