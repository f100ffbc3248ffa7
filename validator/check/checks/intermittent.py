"""Find the few answers that no rounding explains, where they are too few to prove a fault in one check."""

import math
from collections.abc import Sequence

from validator.check.arithmetic.grades import LEAST_FAILING
from validator.check.arithmetic.limits import Limits, is_garbage
from validator.check.checks.base import Asking
from validator.check.table import Answer, Kind, Probe, Table


def intermittent(table: Table, answers: Sequence[Answer], limits: Limits) -> Asking[tuple[int, ...]]:
    """The size of each. Rounding can tip a threshold in a sound network, but for the odd sample, and each time."""
    sizes = []
    for answer in (each for each in answers if each.looks_off(limits) and each.probe.purpose != "again"):
        samples, spoiled = answer.probe.samples, _spoiled(answer, limits)
        # Beside clients, lagging statistics now and then pass a merged single row as sure.
        is_certain = answer.is_sure and not (answer.size == table.setup.base and answer.clients)
        if not spoiled or answer.may_be_padded:
            continue
        if len(spoiled) >= LEAST_FAILING and spoiled == set(samples):
            counts = True
        elif is_certain:
            yield [again := Probe(samples, Kind.BATCH, "again")]
            counts = any(each.probe == again and each.is_sure and not _spoiled(each, limits) for each in answers)
        else:  # Sent again, it would meet other kernels. No kernel rounds to NaN, though.
            counts = any(math.isinf(error) for row in answer.rows for error in row.difference.errors.values())
        # No cap cures the smallest size, so that is blamed only if it is certain.
        least = min(max(answer.size, table.setup.base + 1), table.setup.layout.largest)
        sizes += [answer.size if is_certain else least] * counts
    return tuple(sizes)


def _spoiled(answer: Answer, limits: Limits) -> set[int]:
    errors = ((row.sample, key, error) for row in answer.rows for key, error in row.difference.errors.items())
    return {sample for sample, key, error in errors if is_garbage(key, error, limits[key])}
