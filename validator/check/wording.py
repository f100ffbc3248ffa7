"""Say what was found: one plain sentence, then the details. The sentences come without their full stops."""

import math
from collections.abc import Iterator

from validator.check.findings import Findings
from validator.system.text import percent, spans


def trouble(found: Findings) -> Iterator[str]:
    """What is wrong or in doubt, from which size, and what is safe."""
    worst, case, cap, can_cap = found.worst, found.worst_case, found.cap, found.layout.declared
    if worst.safe_size:
        safe = f"Safe batch size: {cap}" if can_cap else f"Clients must send at most {cap} at a time"
        yield f"{worst.summary}. {safe}"
    else:
        yield f"{worst.summary}. No cap cures that" if worst.has_failed else worst.summary
    if reading := worst.reading:
        inputs = f"With {case.label}, in" if case and case.label else "In"
        row = f", row {reading.row.position}" if reading.row.size > 1 else ""
        passed = reading.limit.fault if reading.error > reading.limit.fault else reading.limit.suspect
        limit = f"; the limit is {percent(passed)}" if math.isfinite(reading.error) else ""
        yield f"{inputs} output {reading.key.output}{row}{limit}"
    yield from worst.details
    on_samples = [each.worst for each in found.cases if each.setup.is_real]
    if on_samples and not worst.safe_size and not any(each.is_troubled for each in (*on_samples, found.agreement)):
        yield "Only generated inputs showed it. If no client sends such inputs, set `generated_inputs: false`"
    if worst.safe_size and not can_cap:
        yield "Its max_batch_size is 0, so no cap can contain it"
    elif cap and worst.safe_size and cap < worst.safe_size:
        yield f"The safe size stays below {cap + 1}, which is in doubt"
    elif cap and can_cap and not worst.safe_size:
        second = max((each for each in found.results if each.safe_size), key=lambda each: each.rank)
        yield f"It has a second fault, which a cap of {cap} cures. {second.summary}"


def closeness(found: Findings) -> Iterator[str]:
    """Of an engine that passed."""
    batched, alone = found.reading_of("batch", "batch_precision"), found.reading_of("accuracy")
    if batched:
        largest = max(size for case in found.cases for size in case.covered.batch_sizes)
        base = min(case.setup.base for case in found.cases)
        where = "alone" if base == 1 else f"in row 0 of batch {base}"
        yield f"Batches up to {largest} are within {percent(batched.error)} of the same samples {where}"
    elif merged := found.reading_of("merged"):
        yield f"Merged requests are within {percent(merged.error)} of the same requests alone"
    if alone:
        yield f"Alone it is within {percent(alone.error)} of the reference"
    if not found.reading_of("batch", "merged", "accuracy"):
        yield "It passed every check that could run"


def remarks(found: Findings, failing_sample: str | None) -> Iterator[str]:
    if failing_sample:
        yield f"The failing sample is {failing_sample}"
    if found.agreement.agreement and found.worst is not found.agreement:
        words = str(found.agreement.agreement)
        yield words[0].upper() + words[1:]
    for sizes in filter(None, (case.sizes_outside_profiles for case in found.cases)):
        yield f"The engine's profiles refuse batches of {spans(sizes)}"
    if found.avoids_negatives:
        yield "Negative inputs gave NaN, so only positive ones were used"
