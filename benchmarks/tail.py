"""Estimate how much `serve` raises clients' p99, and how sure that is, from rounds of short stretches."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from validator.core.tensors import Array

_RESAMPLES = 1000


@dataclass(frozen=True)
class Round:
    """Latencies that were measured within seconds of each other, and so under much the same load on the machine."""

    without: Array
    idle: Array
    checking: Array
    check_seconds: float


def pooled(rounds: Sequence[Round]) -> Round:
    return Round(
        np.concatenate([each.without for each in rounds]),
        np.concatenate([each.idle for each in rounds]),
        np.concatenate([each.checking for each in rounds]),
        float(np.mean([each.check_seconds for each in rounds])),
    )


def p99(latencies: Array, weights: Array | None = None) -> float:
    order = np.argsort(latencies)
    below = np.cumsum(np.ones(len(order)) if weights is None else weights[order])
    return float(latencies[order[np.searchsorted(below, 0.99 * below[-1])]])


def p99_over_interval(seen: Round, interval: float) -> float:
    """Of one check and the idle time that fills the interval.

    A check weighs by its time, not by its requests: closed-loop clients send fewer while it slows them, which would
    hide the very delay that is being measured.
    """
    share = min(1.0, seen.check_seconds / interval)
    parts = ((seen.checking, share), (seen.idle, 1 - share))
    weights = np.concatenate([np.full(len(latencies), weight / len(latencies)) for latencies, weight in parts])
    return p99(np.concatenate([seen.checking, seen.idle]), weights)


def rise(rounds: Sequence[Round], interval: float) -> float:
    seen = pooled(rounds)
    return p99_over_interval(seen, interval) / p99(seen.without) - 1


def bounds_of_rise(rounds: Sequence[Round], interval: float) -> tuple[float, float]:
    """A 95% confidence interval. Slow requests come in bursts, so whole rounds are resampled, not requests."""
    picks = np.random.default_rng(0).integers(len(rounds), size=(_RESAMPLES, len(rounds)))
    low, high = np.percentile([rise([rounds[index] for index in pick], interval) for pick in picks], [2.5, 97.5])
    return float(low), float(high)
