"""What a case's first pool says about how to probe it, and how to compare its answers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from validator.check.arithmetic.outputs import Items, Rule, Values, compare, scales_of, tensors_of
from validator.check.arithmetic.recognise import choose_rules
from validator.check.opening import Case, Opened
from validator.check.pool import Pool
from validator.check.table import Kind, Probe, Setup
from validator.core.errors import SampleError
from validator.core.settings import ModelSettings
from validator.core.settings.model import OutputSettings
from validator.core.tensors import is_float
from validator.inputs.batches import EVERY_SIZE_UP_TO, plan_sweep, swept_sizes
from validator.inputs.padding import lengths_of
from validator.inputs.values import has_vocabulary, image_axes

_LEAST_VARIATION = 1e-3
"""Samples whose answers are closer than TF32's rounding could be swapped without a trace."""


class Rules(NamedTuple):
    """How each output is compared."""

    alone: Sequence[Rule]
    """With the sample's answer alone. The reference only says where infinity is right."""
    reference: Sequence[Rule]


def rules_of(pool: Pool) -> Rules:
    entries, settings = pool.entries, _settings_for(pool)
    alone, references = [each.outputs for each in entries], [each.reference for each in entries]
    lengths = [lengths_of(each.sample.inputs) for each in entries]
    trusted = [at for at, each in enumerate(entries) if each.is_comparable] or range(len(entries))
    blind = choose_rules([alone[at] for at in trusted], [{}] * len(trusted), settings, [lengths[at] for at in trusted])
    if not blind:
        raise SampleError("There was nothing to compare: every output is ignored")
    floats = ((name, values) for each in references for name, values in each.items() if is_float(values.dtype))
    infinite = {name for name, values in floats if (values == np.inf).any()}
    blind = tuple(
        replace(rule, may_be_infinite=True) if isinstance(rule, Values) and rule.name in infinite else rule
        for rule in blind
    )
    return Rules(blind, choose_rules(alone, references, settings, lengths) if any(references) else blind)


def _settings_for(pool: Pool) -> ModelSettings:
    """Where a reply lists the entries of all its rows, they may come in any order."""
    if not pool.layout.lists_entries:
        return pool.settings
    listed = {name for each in pool.entries for name, values in each.outputs.items() if len(values) != 1}
    unordered = dict.fromkeys(listed, OutputSettings(unordered=True))
    return pool.settings.model_copy(update={"outputs": {**unordered, **pool.settings.outputs}})


def setup_of(case: Case, opened: Opened, rules: Sequence[Rule], all_sizes: bool) -> Setup:
    pool, prober, options = opened.pool, opened.pool.prober, opened.pool.prober.options
    layout, first, base = pool.layout, pool.entries[0], pool.layout.smallest
    largest = base if case.is_mixed else pool.largest_request
    # The sweep sends every size that these rows can merge into.
    merge_size = min(pool.largest, max(EVERY_SIZE_UP_TO, 2 * base))
    can_merge = prober.has_batcher and merge_size >= 2 * base and not (case.is_mixed and case.choice.samples)
    can_overlap = options.instances > 1 and not case.is_mixed
    listed = {name for rule in rules if isinstance(rule, Items) for name in tensors_of(rule)}
    return Setup(
        layout,
        pool.settings,
        scales_of(rules),
        pool=len(pool.entries),
        largest=largest,
        sweep=_sweep(case, opened, largest, all_sizes),
        is_thorough=not case.is_unlikely,
        required=[size for size in options.also_sizes if base <= size <= largest],
        instances=options.instances,
        merge_size=merge_size if can_merge and not case.is_unlikely else 0,
        overlaps=prober.overlap_sizes(layout, largest) if can_overlap and not case.is_unlikely else (),
        is_obvious=opened.is_obvious,
        real_samples=len(case.choice.samples),
        is_mixed=case.is_mixed,
        are_tokens_rare=has_vocabulary(layout.inputs) and not (case.any_token or case.choice.samples),
        has_pictures=any(image_axes(values.shape) for values in first.sample.inputs.values()),
        floats={name for name, values in first.outputs.items() if is_float(values.dtype)} - listed,
        lists_vary=any(len({each.outputs[name].shape for each in pool.entries}) > 1 for name in first.outputs),
        outputs_vary=_outputs_vary(pool, rules),
    )


def _sweep(case: Case, opened: Opened, largest: int, all_sizes: bool) -> list[Probe]:
    pool, options, base = opened.pool, opened.pool.prober.options, opened.pool.layout.smallest
    if all_sizes or options.only_sizes:  # Those that may not be sent cost nothing, and become a gap.
        wanted: Sequence[int] = range(base, largest + 1)
    else:
        wanted = [base + 1, largest] if case.is_unlikely else [*swept_sizes(base, largest), *options.extra_sizes]
    sizes, rng = [size for size in wanted if max(base, 2) <= size <= largest], np.random.default_rng(opened.seed)
    passes = (plan_sweep(sizes, base, len(pool.entries), options.instances, rng) for _ in range(options.passes))
    batches = (batch for each in passes for batch in each)
    return [Probe(batch.samples, Kind.BATCH, "sweep", turn) for turn, batch in enumerate(batches)]


def _outputs_vary(pool: Pool, rules: Sequence[Rule]) -> bool:
    first, *others = (entry.outputs for entry in pool.entries)
    lists = [rule for rule in rules if isinstance(rule, Items)]
    if lists and all(len(compare(lists, outputs, outputs).empty) == len(lists) for outputs in (first, *others)):
        return False
    errors = (error for outputs in others for error in compare(rules, outputs, first).errors.values())
    return any(error > _LEAST_VARIATION for error in errors)
