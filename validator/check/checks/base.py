"""What a check is, and the words that all of them use for an error."""

import math
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from validator.check.arithmetic.grades import Assessment
from validator.check.arithmetic.outputs import Statistic
from validator.check.table import Need, Probe, Setup
from validator.core.results import Agreement, Gap, Outcome
from validator.core.text import percent

_Value = TypeVar("_Value")
Asking = Generator[Sequence[Probe], None, _Value]
"""A check goes past a `yield` only if those probes have been sent. Otherwise they are, and it starts again."""

TOO_BUSY = "It cannot be probed safely under its load. Check it at a quieter time, or with `canary`"


@dataclass(frozen=True)
class CheckResult:
    outcome: Outcome
    summary: str = ""
    """One sentence: what is wrong or in doubt, or why the check did not run."""
    assessment: Assessment | None = None
    """The telling error."""
    safe_size: int | None = None
    """For a failure, the cap that cures it."""
    details: tuple[str, ...] = ()
    gaps: tuple[Gap, ...] = ()
    sizes_wrong: frozenset[int] = frozenset()
    sizes_in_doubt: frozenset[int] = frozenset()
    intermittent: tuple[int, ...] = ()
    """The size of each request whose answer no rounding explains, where they are too few to prove a fault."""
    blocks_pass: bool = False
    """It could not run, and the model cannot be healthy without it."""
    blocks_case: bool = False
    """It could not run, so only another case can give a pass."""
    errored: bool = False
    unproven: bool = False
    """Single rows may be the wrong side."""
    provisional: bool = False
    needs_merge: bool = False
    blames_export: bool = False
    agreement: Agreement | None = None
    allowed: float | None = None
    """The share of predictions that may differ."""

    @property
    def rank(self) -> tuple[int, bool, float, float]:
        """The worst is a failure that no cap cures, then the one with the lowest cap."""
        nearness = (
            self.assessment.error / self.assessment.limit.fault if self.assessment and not self.has_failed else 0.0
        )
        return self.outcome.gravity * self.is_troubled, self.blocks_pass, -(self.safe_size or 0), nearness

    @property
    def has_failed(self) -> bool:
        return self.outcome is Outcome.FAILED

    @property
    def has_passed(self) -> bool:
        return self.outcome is Outcome.PASSED

    @property
    def is_troubled(self) -> bool:
        return self.outcome in (Outcome.DOUBTFUL, Outcome.FAILED)


Results = Mapping[str, CheckResult]
"""By the name of the check."""


def not_run(why: str, *gaps: Gap) -> CheckResult:
    return CheckResult(Outcome.NOT_RUN, why, gaps=gaps)


def need_after(earlier: Results) -> Need:
    """For a probe that can wait until a cap is in place."""
    return Need.LATER if any(result.safe_size for result in earlier.values()) else Need.SPARE


def off_by(assessment: Assessment) -> str:
    if math.isinf(assessment.error):
        return "answers hold NaN or infinity, or have a wrong shape"
    if assessment.key.statistic is Statistic.SHARE:
        return f"{assessment.error:.0%} of the entries change"
    part = "a part of each answer is" if assessment.key.statistic is Statistic.PART else "answers are"
    return f"{part} off by {percent(assessment.error)}"


def doubt(where: str, assessment: Assessment, remedy: str, setup: Setup) -> CheckResult:
    """`remedy` settles an error between the two limits."""
    if assessment.error > assessment.limit.fault:
        samples = "add other `samples`" if setup.settings.samples else "give real `samples`"
        advice = f"Too few inputs showed it to prove a fault. To settle it, {samples}"
    else:
        advice = f"That is more than rounding usually gives, and less than proves a fault. To settle it, {remedy}"
    return CheckResult(Outcome.DOUBTFUL, f"In doubt {where}: {off_by(assessment)}", assessment, details=(advice,))
