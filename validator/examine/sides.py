"""With no reference, a difference between single rows and batches does not say which of them is wrong."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import combinations, cycle, islice, starmap

import numpy as np

from validator.errors import InferenceError
from validator.examine.trials import Trials
from validator.judge.outputs import Items, compare
from validator.judge.verdict import Side
from validator.judge.weigh import Reading
from validator.probe.batches import Batch
from validator.tensors import Array, Tensors, is_float

Answers = Sequence[tuple[int, Tensors]]
"""Rows of batches, each with its sample."""


def wrong_side(trials: Trials, fault: Reading) -> Side:
    """For a fault that leaves only single rows. A side is wrong if it contradicts itself or ignores its inputs."""
    entries, output = trials.pool.entries, fault.key.output
    if any(output in entry.reference for entry in entries) or trials.base > 1:
        return "batches"
    failed = (each for size, each in trials.last_failed.items() if size > 1)
    answers = [row for measured, answer in failed for row in zip(measured.batch.samples, answer.rows, strict=True)]
    answers += _in_a_full_batch(trials, [sample for sample, _ in answers])
    if not answers:
        return "unknown"
    in_batches = {sample: outputs[output] for sample, outputs in answers}
    disagree = _errors_differ(trials, fault) or _answers_differ(trials, fault, answers)
    if disagree or any(map(_has_nan, in_batches.values())):
        return "batches"
    if _are_constant(in_batches.values()):
        return "unknown" if _are_constant(entries[sample].alone[output] for sample in in_batches) else "batches"
    # Labels and lists may rightly be empty for every probe.
    is_listed = any(output in rule.members for rule in trials.measurements.rules if isinstance(rule, Items))
    has_values = is_float(entries[0].alone[output].dtype) and not is_listed
    # A sample that matches its batch may never have run alone, beside clients.
    struck = {sample for sample, row in answers if _differ(trials, fault, row, entries[sample].alone)}
    is_blind = len(struck) > len(in_batches) / 2 and _are_constant(entries[sample].alone[output] for sample in struck)
    return "alone" if has_values and is_blind else "unknown"


def _in_a_full_batch(trials: Trials, failed: Sequence[int]) -> Answers:
    """The same samples in other rows, and others beside them. No client's request can join it."""
    order = dict.fromkeys([*trials.failed_when_merged, *reversed(failed), *trials.samples])
    batch = Batch(tuple(islice(cycle(order), trials.pool.largest)))
    with suppress(InferenceError):
        for answer in trials.pool.prober.tries(trials.pool.layout, trials.inputs(batch)):
            return list(zip(batch.samples, answer.rows, strict=True))
    return []


def _errors_differ(trials: Trials, fault: Reading) -> bool:
    """Two rows that are at different distances from their sample alone cannot be the same."""
    errors = defaultdict(list)
    for row in (row for each in trials.measurements.batches if each.batch.size > 1 for row in each.rows):
        errors[row.sample].append(row.difference.errors[fault.key])
    return any(max(each) - min(each) > fault.limit.fault * max(1, min(each)) for each in errors.values())


def _answers_differ(trials: Trials, fault: Reading, answers: Answers) -> bool:
    """Beside clients the full size may be the only one that ran as sent, so merged probes stand for the others.

    Such a probe may have run alone after all. But of three different answers to one sample, two came from batches.
    """
    differ = partial(_differ, trials, fault)
    first, merged, entries = dict(reversed(answers)), trials.failed_when_merged, trials.pool.entries
    return any(differ(row, first[sample]) for sample, row in answers) or any(
        all(starmap(differ, combinations((row, merged[sample], entries[sample].alone), 2)))
        for sample, row in answers
        if sample in merged
    )


def _differ(trials: Trials, fault: Reading, one: Tensors, other: Tensors) -> bool:
    return compare(trials.measurements.rules, one, other).errors[fault.key] > fault.limit.fault


def _are_constant(answers: Iterable[Array]) -> bool:
    first, *others = answers
    return all(np.array_equal(first, other) for other in others)


def _has_nan(values: Array) -> bool:
    return is_float(values.dtype) and bool(np.isnan(values.astype(np.float32)).any())
