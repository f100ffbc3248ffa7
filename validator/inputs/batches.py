"""Which batches to send, and which samples go where in them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar

import numpy as np

POOL = 8
"""Distinct samples to start with, since a fault may touch only some."""
EVERY_SIZE_UP_TO = 8
MOST_INSTANCES = 8
_Row = TypeVar("_Row")


@dataclass(frozen=True)
class Batch:
    samples: tuple[int, ...]

    @property
    def size(self) -> int:
        return len(self.samples)


def row_budget(limit: int) -> int:
    return 6 * limit + 200


def swept_sizes(smallest: int, largest: int) -> list[int]:
    """Every small size, then the limit and the edges of kernels' tiles, as many as the row budget allows."""
    sizes = {*range(1, EVERY_SIZE_UP_TO + 1), smallest, largest}
    powers = [2**exponent for exponent in range(3, largest.bit_length())]
    # The limit is sent twice more, and the rest of the allowance covers samples alone and twins.
    allowance = row_budget(largest) - 3 * largest - 110
    for size in (*(power + 1 for power in powers), largest - 1, *powers, *(power - 1 for power in powers)):
        if smallest <= size < largest and size not in sizes and size <= allowance:
            sizes.add(size)
            allowance -= size
    return sorted(size for size in sizes if smallest <= size <= largest)


def unswept_sizes(max_batch_size: int) -> tuple[int, ...]:
    swept = set(swept_sizes(1, max(1, max_batch_size)))
    return tuple(size for size in range(1, max_batch_size + 1) if size not in swept)


def plan_sweep(sizes: Iterable[int], base: int, pool: int, instances: int, rng: np.random.Generator) -> list[Batch]:
    """Large, small, large comes first: a stale buffer shows only when a batch follows a smaller one."""
    if not (sizes := sorted(set(sizes))):
        return []
    # Triton deals requests to idle instances in turn, so a run of equal sizes visits each.
    plan = [_mixed(size, pool, rng) for size in (sizes[-1], base, *[sizes[-1]] * min(instances, MOST_INSTANCES))]
    for size in sizes:
        if base < size <= EVERY_SIZE_UP_TO:
            plan.append(Batch((size % pool,) * size))
        if size < sizes[-1]:
            plan.append(_mixed(size, pool, rng))
    # Many faults spare row 0, and may show on one sample only.
    while sizes[-1] > 1 and (missed := set(range(pool)).difference(*(batch.samples[1:] for batch in plan))):
        order = sorted(range(pool), key=lambda sample: sample not in missed)
        plan.append(Batch(tuple(order[(row - 1) % pool] for row in range(sizes[-1]))))
    return plan


def rotations(size: int, samples: Sequence[int]) -> list[Batch]:
    """One batch per sample, so that each visits every row."""
    return [Batch(tuple(samples[(turn + row) % len(samples)] for row in range(size))) for turn in range(len(samples))]


def covering(size: int, samples: Sequence[int], at_least: int) -> list[Batch]:
    """Few batches that hold every sample between them."""
    turns = rotations(size, samples)
    return [
        turns[number * size % len(turns) if number * size < len(turns) else number % len(turns)]
        for number in range(max(at_least, -(-len(samples) // size)))
    ]


def shuffles(size: int, samples: Sequence[int], count: int) -> list[Batch]:
    """Unlike in `rotations`, a sample has other neighbours each time."""
    rng = np.random.default_rng(size)
    return [Batch(tuple(samples[at] for at in _mixed(size, len(samples), rng).samples)) for _ in range(count)]


def divisions(rows: Sequence[_Row], smallest: int, most: int) -> Iterator[list[Sequence[_Row]]]:
    """Ways to make two to `most` requests of the first rows.

    In the first the third request is larger, as a wrong offset shows only after such a one. The second is for a
    response cache, which holds every sample of whole numbers alone, but few pairs.
    """
    edges = range(0, len(rows) + 1, smallest)
    for cuts in ([*edges[:3], *edges[4:]] if len(edges) > 4 else edges, edges[::2]):
        if len(parts := [rows[start:end] for start, end in pairwise(cuts)][:most]) > 1:
            yield parts


def _mixed(size: int, pool: int, rng: np.random.Generator) -> Batch:
    rounds = [rng.permutation(pool) for _ in range(-(-size // pool))]
    return Batch(tuple(np.concatenate(rounds)[:size].tolist()))
