"""Find the few answers that no rounding explains, where they are too few to prove a fault in one check."""

import math
from collections.abc import Mapping, Sequence

from validator.errors import InferenceError
from validator.examine.measurements import Measured, Measurements
from validator.examine.pool import Pool
from validator.judge.limits import Limit, is_gross
from validator.judge.outputs import Key
from validator.judge.weigh import WITNESSES, Row


def gross_errors(pool: Pool, measurements: Measurements) -> tuple[int, ...]:
    """The size of each such request. It may send those requests again."""
    sizes = []
    for row in measurements.alone:
        if _spoiled([row], measurements.reference_limits) and _was_a_glitch_alone(pool, measurements, row):
            sizes.append(row.size)
    for measured in (*measurements.batches, *measurements.merged):
        if _is_unexplained(pool, measurements, measured):
            sizes.append(_least_size_run(pool, measured.batch.size, measured.sure))
    return tuple(sorted(sizes))


def _is_certain(pool: Pool, size: int, sure: bool) -> bool:
    """Beside clients, lagging statistics now and then pass a merged probe as sure. Alone, that must not count."""
    return sure and not (size == pool.layout.smallest and pool.prober.clients)


def _least_size_run(pool: Pool, size: int, sure: bool) -> int:
    """The size to blame for a wrong answer. The smallest is blamed only if it is certain, as no cap cures that."""
    layout = pool.layout
    return size if _is_certain(pool, size, sure) else min(max(size, layout.smallest + 1), layout.largest)


def _is_unexplained(pool: Pool, measurements: Measurements, measured: Measured) -> bool:
    """Rounding can tip a threshold inside a sound network, but for the odd sample only, and the same way each time."""
    spoiled = _spoiled(measured.rows, measurements.limits)
    if not spoiled or measured.may_be_padded:
        return False
    if len(spoiled) >= WITNESSES and spoiled == set(measured.batch.samples):
        return True
    if not _is_certain(pool, measured.batch.size, measured.sure):
        # Sent again, it would meet other kernels. No kernel rounds to NaN, though.
        return any(math.isinf(error) for row in measured.rows for error in row.difference.errors.values())
    rows = [pool.entries[sample].inputs for sample in measured.batch.samples]
    try:
        again = measurements.measure(measured.batch, pool.prober.send(pool.layout, rows, apart=True))
    except InferenceError:
        return False
    return again.sure and _are_right([row for row in again.rows if row.sample in spoiled], measurements.limits)


def _was_a_glitch_alone(pool: Pool, measurements: Measurements, row: Row) -> bool:
    if not _is_certain(pool, row.size, pool.entries[row.sample].sure):
        return False
    try:
        entry = pool.again(row.sample)
    except InferenceError:
        return False
    return not measurements.is_wrong_alone(row.sample, entry)


def _are_right(rows: Sequence[Row], limits: Mapping[Key, Limit]) -> bool:
    return all(error <= limits[key].fault for row in rows for key, error in row.difference.errors.items())


def _spoiled(rows: Sequence[Row], limits: Mapping[Key, Limit]) -> set[int]:
    """The samples with a gross error."""
    return {
        row.sample for row in rows for key, error in row.difference.errors.items() if is_gross(key, error, limits[key])
    }
