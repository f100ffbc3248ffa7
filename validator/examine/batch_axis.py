"""With `max_batch_size: 0`, tell a batch from a leading dimension of tokens, whose rows rightly affect each other."""

import math
from collections.abc import Sequence

from validator.errors import InferenceError
from validator.examine.pool import Entry, Pool
from validator.judge.distance import rough_distance
from validator.judge.verdict import Sweep
from validator.judge.weigh import WITNESSES, Reading
from validator.probe.layout import NotABatchAxis
from validator.probe.values import image_axes
from validator.runners.adapter import ReferenceRefused
from validator.tensors import Tensors

_SAME_ANSWER = 1e-3
_FAR_LESS = 1 / 20
_MAY_BE_TOKENS = (
    "its rows affect each other, which is right for tokens and wrong for a batch, and only a reference can tell which"
)


def require_independent_rows(pool: Pool, size: int) -> None:
    if pool.adapter is None:
        return
    entries = [pool.entries[row % len(pool.entries)] for row in range(size)]
    try:
        together = pool.adapter.answers([entry.inputs for entry in entries])
    except ReferenceRefused:
        return
    if any(rough_distance(row, e.reference) > _SAME_ANSWER for row, e in zip(together, entries, strict=True)):
        raise NotABatchAxis("the reference's rows depend on each other")


def unless_tokens(sweep: Sweep, pool: Pool) -> Sweep:
    """What batches showed along a leading -1 stands only if no sound model of tokens would show the same."""
    batched = sweep.batched
    if not (batched and batched.grade and batched.row.size > 1):
        return sweep
    if sweep.referenced:
        require_independent_rows(pool, batched.row.size)
        return sweep
    are_pictures = any(image_axes(values.shape) for values in pool.entries[0].inputs.values())
    if are_pictures or math.isinf(batched.error) or _is_abrupt(sweep, batched) or _ignores_company(pool, batched):
        return sweep
    return Sweep(sweep.shape, sweep.base, False, sweep.alone, None, unchecked=(("all batch sizes", _MAY_BE_TOKENS),))


def _is_abrupt(sweep: Sweep, batched: Reading) -> bool:
    """Tokens affect each other from the second on."""
    smaller = (each for each in sweep.measurements if sweep.base < each.size < batched.row.size)
    return max((max(each.row_errors) for each in smaller), default=math.inf) < _FAR_LESS * batched.error


def _ignores_company(pool: Pool, batched: Reading) -> bool:
    """The last row is as wrong in a longer batch, though a token's answer would follow its place or its neighbours."""
    size, entries = batched.row.size, pool.entries
    if size >= pool.largest:
        return False

    def answer(batch: Sequence[Entry]) -> Tensors:
        return pool.prober.send(pool.layout, [entry.inputs for entry in batch]).rows[-1]

    for turn in range(WITNESSES):
        last, *others = (entries[(turn + row) % len(entries)] for row in range(min(size + 2, pool.largest)))
        try:
            short, long = answer([*others[: size - 1], last]), answer([*others, last])
        except InferenceError:
            return False
        if rough_distance(long, short) >= _FAR_LESS * min(1, rough_distance(short, last.alone)):
            return False
    return True
