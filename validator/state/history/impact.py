"""Whom a cap would hit, from what clients have run so far. Pure."""

from collections.abc import Mapping, Sequence

from validator.core.impact import Callers, CapImpact, Refusals
from validator.state.history.usage import Load, Usage


def cap_impact(cap: int, loads: Mapping[str, Sequence[Load]]) -> CapImpact:
    """`loads` has every version of the model, and then of each ensemble above it."""
    return CapImpact(cap, tuple(callers_of(name, versions, cap) for name, versions in loads.items() if versions))


def callers_of(name: str, versions: Sequence[Load], cap: int) -> Callers:
    usage = sum((load.usage for load in versions), Usage())
    rows, above = usage.rows_above(0), usage.rows_above(cap)
    mean = round(rows / min(rows, max(1, rows - usage.further_rows)), 2) if rows else None
    refusals: Refusals
    if not above or mean is None or mean == 1:
        refusals = "none"
    else:  # With a batcher, a large batch may be made of small requests.
        refusals = "some" if mean > cap or not any(load.merges for load in versions) else "possibly"
    return Callers(name, max(load.limit for load in versions), rows, mean, above, refusals)
