"""Where rounding ends and a fault begins. docs/tolerances.md gives the measurements behind each constant."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from validator.check.arithmetic.outputs import BF16_STEP, OutputKey, OutputScale, Statistic
from validator.core.settings import ModelSettings


class Limit(NamedTuple):
    suspect: float
    fault: float


Limits = Mapping[OutputKey, Limit]


class Rounding(NamedTuple):
    """What is known of one network's rounding."""

    simulated: float
    """The error of its graph when rounded to bf16."""
    least_seen: float = math.inf
    """The engine's error on its best samples."""


_OWN_ERROR_TIMES = 4
"""A healthy engine's error in a batch is at most 1.4 times its error alone; the subtlest known fault is 9 times."""
_FLOOR = 0.01
"""Ten times the error of TF32, which a batch may use where a single row does not."""
_EXACT = 1e-5
"""An engine this close to the reference ran in full fp32 alone, which says nothing of its rounding in a batch."""
_IN_BATCH = Limit(0.03, 0.15)
"""Healthy engines move by up to 0.028 in a batch."""
_NUDGE_TIMES, _LEAST_FAULT = 10, 0.06
"""A healthy engine's error in a batch is at most 0.9 times what a nudge changes, and a miscompiled one's 165 times."""
_NUDGE_TIMES_IN_DOUBT = {Statistic.WHOLE: 2, Statistic.PART: 4}
"""What one step of rounding also does is no cause for doubt. In a sensitive network it moves some part far."""
_SAME_ANSWER, _SAME_SHARE_OF_ERROR = 0.015, 1 / 20
_FIXED = {
    None: Limit(0.06, 0.18),
    "fp32": Limit(0.025, 0.1),
    "tf32": Limit(0.025, 0.1),
    "fp16": Limit(0.06, 0.15),
    "bf16": Limit(0.15, 0.18),
    "int8": Limit(0.35, 0.6),
}
"""Healthy error reaches 0.018 in TF32, 0.049 in fp16 and 0.13 in bf16. Faults start near 0.22."""
_TIMES_SIMULATED = Limit(0.75, 1.25)
_TIMES_SIMULATED_IN_BF16 = Limit(7, 9)
"""Real engines reach 0.43 times the simulated error in fp32 and fp16, and 4.7 times in bf16."""
_TIMES_SIMULATED_IF_MIXED = Limit(1.25, 4)
"""Undeclared, with answers too fine for bf16. Its body may still be: above the floor, such engines reach 1.2 times."""
_INT8_TIMES_SIMULATED = {Statistic.WHOLE: 24, Statistic.PART: 48}
"""Plainly calibrated, MiniLM reaches 19 times, and 33 in a part. A miscompiled engine was 50 times off as a whole."""
_INT8_ON_RARE_TOKENS = 1.5
"""No calibration has seen the lowest ids of a vocabulary. On them MiniLM is off by 60% to 73%, on others by 40%."""
_INT8_UNEVENNESS = 8
"""INT8 spares no sample, so an engine that is this much better on some is wrong on the others."""
_LEAST_SIMULATED = 0.025
_LEAST_CHANGE = Limit(_LEAST_SIMULATED, 0.04)
_TIMES_NOISE = Limit(3, 5)
"""Of a baseline. Rebuilds reach 0.6 times in fp16, and 3 times in bf16, which the answers' type need not show."""
_PART_IN_BF16 = 2.0
"""Where no noise could be measured. Rounding to bf16 moves the odd token of T5 by 1.3."""
BEYOND_ROUNDING = Limit(0.2, _FIXED["int8"].fault)
"""However sensitive a network is, `healthy` must still mean something."""
_SPREAD_TIMES = 2
"""An output counts as riding on an offset once its magnitude is this many times its spread."""
_LEAST_STEPS = 3
_PART_TIMES = 4
"""The worst of many blocks lies a few times above their mean by chance alone."""
_SHARE_IN_BATCH = Limit(0.1, 0.3)
_SHARE_AGAINST_REFERENCE = Limit(0.2, 0.5)
_GARBAGE = 0.5
"""About four times the worst rounding recorded, which is bf16's."""


def repeat_limit(key: OutputKey, scale: OutputScale, settings: ModelSettings) -> Limit:
    """For a request against the same request again. It is fixed, since an unstable engine inflates any measure."""
    return batch_limit(key, None, scale, settings)


def batch_limit(key: OutputKey, nudge: float | None, scale: OutputScale, settings: ModelSettings) -> Limit:
    """For a row in a batch against its sample alone. `nudge` is what one rounding step of the input changes."""
    if override := settings.output(key.output).limits.batch or settings.limits.batch:
        return _for(key, override, override)
    nudge = nudge if nudge and math.isfinite(nudge) else 0.0
    if key.statistic is Statistic.SHARE:
        suspect, fault = _SHARE_IN_BATCH
        return Limit(min(max(suspect, _NUDGE_TIMES * nudge), fault), min(max(fault, 2 * nudge), 0.8))
    # A fault must be more than bf16 could do.
    suspect, least, most = (
        _for(key, 0, _of_spread(limit, scale, step)).fault
        for limit, step in (
            (_IN_BATCH.suspect, _step(scale, settings)),
            (_LEAST_FAULT, BF16_STEP),
            (_IN_BATCH.fault, BF16_STEP),
        )
    )
    fault = min(max(_NUDGE_TIMES * nudge, least), most) if nudge else most
    suspect = max(suspect, _NUDGE_TIMES_IN_DOUBT[key.statistic] * nudge)
    return (
        Limit(min(suspect, fault), fault) if key.statistic is Statistic.WHOLE else Limit(suspect, max(suspect, fault))
    )


def precision_limit(key: OutputKey, own_error: float, scale: OutputScale, settings: ModelSettings) -> Limit:
    """As `batch_limit`, where ONNX Runtime has shown the engine's own error alone."""
    if key.statistic is Statistic.SHARE or settings.output(key.output).limits.batch or settings.limits.batch:
        return repeat_limit(key, scale, settings)
    step = _step(scale, settings)
    floor = _for(key, _of_spread(_FLOOR, scale, step), _of_spread(_IN_BATCH.suspect, scale, step))
    level = max(_OWN_ERROR_TIMES * own_error, floor.suspect)
    return floor if own_error < _EXACT else Limit(level, level)


def reference_limit(
    key: OutputKey,
    rounding: Rounding | None,
    scale: OutputScale,
    settings: ModelSettings,
    are_tokens_rare: bool = False,
) -> Limit:
    """For a sample alone against the reference."""
    if override := settings.output(key.output).limits.reference or settings.limits.reference:
        return _for(key, override, override)
    precision, fixed = settings.precision, _FIXED[settings.precision]
    if key.statistic is Statistic.SHARE:
        return Limit(*map(max, _SHARE_AGAINST_REFERENCE, fixed))
    stretch = _INT8_ON_RARE_TOKENS if are_tokens_rare else 1
    int8_times = stretch * _INT8_TIMES_SIMULATED[key.statistic]
    if precision == "int8":
        # It clips outliers by design, so a sensitive network's parts get the room that they would have undeclared.
        room = int8_times if key.statistic is Statistic.PART else _TIMES_SIMULATED_IN_BF16.fault
        room *= rounding.simulated if rounding else 0
        suspect, fault = _for(key, stretch * fixed.suspect, stretch * fixed.fault)
        return Limit(suspect, max(fault, room))
    if rounding is None:
        return _for(key, _of_spread(fixed.suspect, scale, BF16_STEP), fixed.fault)
    floor = _for(key, 0, _of_spread(_LEAST_SIMULATED, scale, scale.step)).fault
    undeclared = _TIMES_SIMULATED_IN_BF16 if scale.step == BF16_STEP else _TIMES_SIMULATED_IF_MIXED
    times = {None: undeclared, "bf16": _TIMES_SIMULATED_IN_BF16}.get(precision, _TIMES_SIMULATED)
    suspect, fault = (max(each * rounding.simulated, floor) for each in times)
    if precision is None:  # It may be INT8, which is worth a question and is no fault.
        int8 = min(int8_times * rounding.simulated, _INT8_UNEVENNESS * rounding.least_seen)
        fault = max(_for(key, *fixed).fault, int8)
    if key.statistic is Statistic.WHOLE:
        fault = max(min(fault, stretch * BEYOND_ROUNDING.fault), times.fault * rounding.simulated)
    return Limit(suspect, max(suspect, fault))


def baseline_limit(
    key: OutputKey,
    noise: float,
    scale: OutputScale,
    settings: ModelSettings,
    are_tokens_rare: bool = False,
) -> Limit:
    """For a sample alone against an earlier answer. Undeclared INT8 is a change, so it gets no room.

    `noise` is how far rounding to bf16 moves it, or 0 if that is not known.
    """
    is_given = settings.output(key.output).limits.reference or settings.limits.reference
    if is_given or settings.precision == "int8" or key.statistic is Statistic.SHARE:
        return reference_limit(key, Rounding(noise) if noise else None, scale, settings, are_tokens_rare)
    is_bf16 = _step(scale, settings) == BF16_STEP
    if not noise:
        suspect, fault = _FIXED["bf16" if is_bf16 else None]
        limit = _for(key, _of_spread(suspect, scale, BF16_STEP), fault)
        return Limit(limit.suspect, _PART_IN_BF16) if is_bf16 and key.statistic is Statistic.PART else limit
    floor = _for(key, *(_of_spread(each, scale, scale.step) for each in _LEAST_CHANGE))
    times = _TIMES_SIMULATED_IN_BF16 if is_bf16 else _TIMES_NOISE
    return Limit(max(times.suspect * noise, floor.suspect), max(times.fault * noise, floor.fault))


def is_beyond_rounding(key: OutputKey, error: float) -> bool:
    return key.statistic is Statistic.WHOLE and error > BEYOND_ROUNDING.suspect


def is_garbage(key: OutputKey, error: float, limit: Limit) -> bool:
    """Only a whole row counts: a tie moves a part or a share by any amount."""
    return key.statistic is Statistic.WHOLE and error >= max(limit.fault, _GARBAGE)


def is_obvious(key: OutputKey, error: float, scale: OutputScale, settings: ModelSettings) -> bool:
    """In a batch. In a short row, the rounding of a few samples can pass the limit by chance."""
    limit = repeat_limit(key, scale, settings)
    return is_garbage(key, error, limit) or (
        key.statistic is Statistic.WHOLE and scale.averages and error > limit.fault
    )


def is_same_answer(key: OutputKey, apart: float, error: float) -> bool:
    """Whether two answers that are off by about `error`, and this far `apart`, differ only by rounding."""
    return apart <= max(_for(key, 0, _SAME_ANSWER).fault, _SAME_SHARE_OF_ERROR * min(error, 1))


def may_be_int8(key: OutputKey, error: float, limit: Limit) -> bool:
    """The limit may be that of an undeclared precision, and INT8's would not make this error a fault."""
    return _for(key, *_FIXED[None]).fault <= limit.fault < error <= _for(key, *_FIXED["int8"]).fault


def is_worse_alone(alone_error: float, batched_error: float) -> bool:
    """The other way round: batches agree with the reference far better than single rows do."""
    return alone_error > max(_OWN_ERROR_TIMES * batched_error, _IN_BATCH.suspect)


def _step(scale: OutputScale, settings: ModelSettings) -> float:
    return BF16_STEP if settings.precision in ("bf16", "int8") else scale.step


def _of_spread(limit: float, scale: OutputScale, step: float) -> float:
    """An offset that all values share carries no signal, but it does coarsen their rounding."""
    return min(limit, max(limit * _SPREAD_TIMES * scale.spread, _LEAST_STEPS * step))


def _for(key: OutputKey, suspect: float, fault: float) -> Limit:
    times = _PART_TIMES if key.statistic is Statistic.PART else 1
    return Limit(suspect * times, fault * times)
