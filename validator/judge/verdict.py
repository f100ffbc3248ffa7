"""Turn what the probes of each shape showed into one verdict, and say why in words."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from validator.judge.limits import may_be_int8
from validator.judge.outputs import Statistic
from validator.judge.weigh import Grade, Reading
from validator.results import NEVER_ALONE, Evidence, Measurement, Verdict
from validator.results.gaps import ONLY_MERGED
from validator.system.text import percent

Side = Literal["batches", "alone", "unknown"]


@dataclass(frozen=True)
class Sweep:
    """Everything that the probes of one input shape showed."""

    shape: str
    """Empty if the model has only one."""
    base: int
    """The smallest batch that the engine takes, which stands for "alone"."""
    referenced: bool
    alone: Reading | None
    """Samples alone against the reference. Without one it can only show NaN."""
    batched: Reading | None
    """Rows of batches against their samples alone. For a fault, at the smallest size seen wrong."""
    safe_size: int | None = None
    only_merged: bool = False
    """The fault showed only in probes that may have been merged with clients' requests."""
    wrong_side: Side = "batches"
    """Which is at fault, where batches differ from single rows."""
    right_alone: bool = True
    """Every sample was answered rightly in a request of its own, and one of those surely ran alone."""
    worse_alone: bool = False
    outputs_vary: bool = True
    worst_against_reference: float | None = None
    sizes_compared: frozenset[int] = frozenset()
    sizes_sure: frozenset[int] = frozenset()
    sizes_wrong: frozenset[int] = frozenset()
    """Where a confirmed fault showed."""
    sizes_in_doubt: frozenset[int] = frozenset()
    gross_errors: tuple[int, ...] = ()
    """With no fault confirmed, the size of each request whose answer no rounding explains."""
    failures: tuple[str, ...] = ()
    """Why some sizes could not be settled."""
    unchecked: tuple[tuple[str, str], ...] = ()
    """Which batches were left out, and why."""
    too_busy: bool = False
    """What was left is too little for a verdict."""
    doubts: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    measurements: tuple[Measurement, ...] = ()
    evidence: Evidence | None = None
    on_samples: bool = False
    """The inputs were the user's."""


@dataclass(frozen=True)
class Ruling:
    verdict: Verdict
    reason: str
    sweep: Sweep
    uninformative: bool = False
    """This shape showed nothing either way, so another may decide."""


_GRAVITY = (Verdict.HEALTHY, Verdict.INCONCLUSIVE, Verdict.SUSPECT, Verdict.BATCH_DIVERGENT, Verdict.WRONG)
_ALIKE_IN_NOISE = (
    "every sample gave much the same answer, as when a detector finds nothing in noise; give real `samples`"
)
_ALIKE_ON_SAMPLES = (
    "the `samples` and their variations all gave much the same answer; "
    "add some, so that at least two of one shape get different answers"
)
_UNLESS_INT8 = ". If it is an INT8 engine, set `precision: int8`"
_TOO_BUSY = "it cannot be probed safely under its load, so check it at a quieter time or with `canary`"


def decide(sweeps: Sequence[Sweep]) -> Ruling:
    def gravity(ruling: Ruling) -> tuple[bool, int, int, float]:
        batched = ruling.sweep.batched
        nearness = batched.error / batched.limit.fault if batched else 0.0
        return not ruling.uninformative, _GRAVITY.index(ruling.verdict), -(ruling.sweep.safe_size or 0), nearness

    return max(map(_rule, sweeps), key=gravity)


def ask_for_samples(has_some: bool) -> str:
    return "add other `samples`" if has_some else "give real `samples`"


def _rule(sweep: Sweep) -> Ruling:
    at = f"with {sweep.shape}, " if sweep.shape else ""
    if fault := _fault(sweep):
        return Ruling(fault[0], at + fault[1], sweep)
    if doubt := _doubt(sweep):
        return Ruling(Verdict.SUSPECT, at + doubt, sweep)
    if sweep.failures:
        return Ruling(Verdict.INCONCLUSIVE, at + sweep.failures[0], sweep)
    if sweep.too_busy:
        return Ruling(Verdict.INCONCLUSIVE, at + _TOO_BUSY, sweep, uninformative=True)
    if not sweep.outputs_vary:
        reason = _ALIKE_ON_SAMPLES if sweep.on_samples else _ALIKE_IN_NOISE
        return Ruling(Verdict.INCONCLUSIVE, reason, sweep, uninformative=True)
    largest = max(sweep.sizes_compared, default=1)
    if largest == 1 and not sweep.referenced:
        reason = "there was nothing to compare: no batch above 1 ran, and there is no reference; set `reference`"
        return Ruling(Verdict.INCONCLUSIVE, reason, sweep, uninformative=True)
    parts = []
    if sweep.batched and largest > 1:
        parts.append(f"batches up to {largest} are within {percent(sweep.batched.error)} of {_alone(sweep)}")
    if sweep.alone and sweep.referenced:
        parts.append(f"alone it is within {percent(sweep.alone.error)} of the reference")
    return Ruling(Verdict.HEALTHY, "; ".join(parts), sweep)


def _fault(sweep: Sweep) -> tuple[Verdict, str] | None:
    alone, batched = sweep.alone, sweep.batched
    if alone and alone.grade is Grade.FAULT:
        against = " against the reference" if sweep.referenced and math.isfinite(alone.error) else ""
        reason = f"even {_at_base(sweep)} it {_off(alone)}{against}{_where(alone)}; no cap cures that"
        return Verdict.WRONG, reason + _UNLESS_INT8 * may_be_int8(alone.key, alone.error, alone.limit)
    if not batched or batched.grade is not Grade.FAULT:
        return None
    if sweep.only_merged:
        return Verdict.BATCH_DIVERGENT, (
            f"{ONLY_MERGED} it {_off(batched)}{_where(batched)}; no size that surely ran as sent "
            f"showed the fault, so only a cap of {sweep.base}, which ends merging, is known to be safe"
        )
    if batched.row.size == sweep.base:
        cause = "its replies are stale or unstable" if sweep.base == 1 else "the engine takes no smaller batch"
        again = "sent again alone" if sweep.base == 1 else f"moved to another row of batch {sweep.base}"
        return Verdict.WRONG, f"a sample {again} {_off(batched)}{_where(batched)}; {cause}, so no cap cures that"
    if sweep.wrong_side == "alone":
        reason = f"alone, output {batched.key.output} is the same for every sample, and in a batch it is not"
        return Verdict.WRONG, f"{reason}; a cap would make that worse"
    return Verdict.BATCH_DIVERGENT, f"batch {batched.row.size} {_off(batched)}{_where(batched)}{_yardstick(sweep)}"


def _doubt(sweep: Sweep) -> str | None:
    alone, batched, for_samples = sweep.alone, sweep.batched, ask_for_samples(sweep.on_samples)
    if alone and sweep.worse_alone:
        return (
            f"alone it {_off(alone)} against the reference, and far less in a batch: a cap would make it worse. "
            f"Rebuild the engine, or check it on {'other' if sweep.on_samples else 'real'} `samples`"
        )
    if alone and alone.grade:
        against = " against the reference" if sweep.referenced else ""
        return (
            f"{_at_base(sweep)} it {_off(alone)}{against}{_where(alone)}: more than rounding usually gives, "
            f"less than proves a fault. To settle it, set `precision` or `limits`, or {for_samples}"
        )
    if batched and batched.grade:
        seen = f"batch {batched.row.size} {_off(batched)}{_where(batched)}"
        if batched.error > batched.limit.fault:
            return f"{seen}, but not on enough fresh inputs to be sure. To settle it, {for_samples}"
        remedy = "set `limits.batch`" if sweep.referenced else "give it a `reference`"
        return f"{seen}: more than rounding usually gives, less than proves a fault. To settle it, {remedy}"
    return sweep.doubts[0] if sweep.doubts else None


def _off(reading: Reading) -> str:
    if math.isinf(reading.error):
        return "gives NaN, infinity or a wrong shape"
    if reading.key.statistic is Statistic.SHARE:
        return f"differs in {reading.error:.0%} of its entries"
    return f"is off by {percent(reading.error)}" + (" in one part" if reading.key.statistic is Statistic.PART else "")


def _where(reading: Reading) -> str:
    row = f", row {reading.row.position}" if reading.row.size > 1 else ""
    passed = reading.limit.fault if reading.error > reading.limit.fault else reading.limit.suspect
    limit = f", limit {percent(passed)}" if math.isfinite(reading.error) else ""
    return f" (output {reading.key.output}{row}{limit})"


def _yardstick(sweep: Sweep) -> str:
    if sweep.alone and sweep.referenced and (sweep.right_alone or sweep.alone.error <= sweep.alone.limit.fault):
        return f"; {_at_base(sweep)} it is off by {percent(sweep.alone.error)}"
    if sweep.referenced:
        return NEVER_ALONE
    return f" against {_alone(sweep)}"


def _at_base(sweep: Sweep) -> str:
    return "alone" if sweep.base == 1 else f"at its smallest batch, {sweep.base},"


def _alone(sweep: Sweep) -> str:
    return "the same samples alone" if sweep.base == 1 else f"the same samples in row 0 of batch {sweep.base}"
