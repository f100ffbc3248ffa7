"""Tell early, by requests that no client can join, whether full batches are plainly wrong."""

from validator.errors import InferenceError
from validator.examine.pool import Entry, Pool
from validator.judge.limits import is_gross, reference_limit
from validator.judge.outputs import Key, Statistic, compare
from validator.judge.recognise import choose_rules
from validator.judge.weigh import WITNESSES
from validator.probe.batches import covering
from validator.settings import ModelSettings
from validator.tensors import Tensors

_AVERAGES_ROUNDING = 64
"""In a row of fewer elements, the rounding of three samples can pass a limit by chance."""


def has_glaring_fault(pool: Pool) -> bool:
    """Every one of a few samples has an error that no rounding explains. More samples would then only cost time."""
    entries, settings, spoiled = pool.entries, pool.settings, set()
    if len(entries) < WITNESSES:
        return False
    rules = choose_rules([entry.alone for entry in entries], [entry.reference for entry in entries], settings)

    def is_spoiled(entry: Entry, outputs: Tensors) -> bool:
        errors = compare(rules, outputs, {**entry.alone, **entry.reference}).errors
        return any(_is_glaring(key, error, outputs, settings) for key, error in errors.items())

    if pool.largest == pool.layout.smallest:
        return all(entry.reference and is_spoiled(entry, entry.alone) for entry in entries)
    for batch in covering(pool.largest, range(len(entries)), at_least=1):
        try:
            answer = pool.prober.send(pool.layout, [entries[sample].inputs for sample in batch.samples])
        except InferenceError:
            return False
        for sample, outputs in zip(batch.samples, answer.rows, strict=True):
            if sample not in spoiled and is_spoiled(entries[sample], outputs):
                spoiled.add(sample)
        if not spoiled:
            return False
        pool.prober.blame(answer)
    return len(spoiled) == len(entries)


def _is_glaring(key: Key, error: float, outputs: Tensors, settings: ModelSettings) -> bool:
    limit = reference_limit(key, settings)
    is_long_row = key.statistic is Statistic.WHOLE and outputs[key.output].size >= _AVERAGES_ROUNDING
    return is_gross(key, error, limit) or (is_long_row and error > limit.fault)
