"""Put a model's sweeps into its result."""

from collections.abc import Sequence
from dataclasses import replace

from validator.judge.verdict import Sweep, decide
from validator.judge.weigh import Grade, gravest
from validator.probe.layout import Layout
from validator.results import UNPROVEN, ModelResult, Verdict


def with_sweeps(result: ModelResult, sweeps: Sequence[Sweep], layout: Layout) -> ModelResult:
    ruling = decide(sweeps)
    verdict, reasons, safe_size = ruling.verdict, [ruling.reason], result.max_batch_size
    if verdict.faulty:
        safe_size = ruling.sweep.safe_size if verdict is Verdict.BATCH_DIVERGENT and layout.declared else None
    in_doubt = sorted({size for sweep in sweeps for size in sweep.sizes_in_doubt})
    if verdict.faulty and safe_size and in_doubt and in_doubt[0] <= safe_size:
        safe_size = in_doubt[0] - 1
        reasons.append(f"the safe size stays below batch {in_doubt[0]}, which is in doubt")
    if verdict is Verdict.BATCH_DIVERGENT and not layout.declared:
        reasons.append(
            "max_batch_size is 0, so no cap can contain it: "
            f"clients must send at most {ruling.sweep.safe_size} at a time"
        )
    if verdict.faulty and _rests_on_guessed_axis(ruling.sweep, layout):
        reasons.append("if its leading dimension is not a batch, set `batch_axis: false` or give it a `reference`")
        # A fixed leading dimension could as well be channels, and a lone variable one is more often time.
        if layout.smallest > 1 or not any(spec.shape for spec in layout.inputs):
            verdict = Verdict.SUSPECT
    batched = ruling.sweep.batched if verdict.faulty else gravest(sweep.batched for sweep in sweeps)
    alone = gravest(sweep.alone for sweep in sweeps if sweep.referenced)
    against_reference = [sweep.worst_against_reference for sweep in sweeps if sweep.worst_against_reference is not None]
    notes = [note for sweep in sweeps for note in sweep.notes]
    unchecked = _unchecked(sweeps)
    # A gap with no reason is one of the whole search, and a note explains it.
    notes += (f"{what} went unchecked: {why}" for what, why in unchecked if why)
    gross = sorted(size for sweep in sweeps for size in sweep.gross_errors)
    confirmed = [size for sweep in sweeps for size in sweep.sizes_wrong] if verdict.faulty else []
    unproven = verdict is Verdict.BATCH_DIVERGENT and any(sweep.wrong_side == "unknown" for sweep in sweeps)
    unproven &= bool(safe_size)
    return replace(
        result,
        verdict=verdict,
        reason="; ".join(dict.fromkeys([*reasons, *notes])) + UNPROVEN * unproven,
        unproven=unproven,
        safe_batch_size=safe_size,
        sizes_confirmed=tuple(sorted({size for sweep in sweeps for size in sweep.sizes_sure})),
        sizes_wrong=tuple(sorted({*confirmed, *gross})),
        gross_errors=tuple(gross) if verdict is Verdict.SUSPECT else (),
        sizes_in_doubt=tuple(in_doubt) if verdict is Verdict.SUSPECT else (),
        unchecked=tuple(dict.fromkeys(what for what, _ in unchecked)),
        provisional=verdict is Verdict.BATCH_DIVERGENT and not ruling.sweep.right_alone,
        batch_divergence=batched.error if batched else None,
        batch_limit=batched.limit.fault if batched else None,
        reference_divergence=max(against_reference + ([alone.error] if alone else []), default=None),
        reference_limit=alone.limit.fault if alone else None,
        errored=any(sweep.failures for sweep in sweeps),
        measurements=tuple(measurement for sweep in sweeps for measurement in sweep.measurements),
        evidence=ruling.sweep.evidence,
    )


def _unchecked(sweeps: Sequence[Sweep]) -> list[tuple[str, str]]:
    """What every shape left out is said once."""
    phrases = []
    for sweep in sweeps:
        for what, why in sweep.unchecked:
            is_general = not (sweep.shape and why) or all((what, why) in other.unchecked for other in sweeps)
            phrases.append((what if is_general else f"{what} of {sweep.shape}", why))
    return list(dict.fromkeys(phrases))


def _rests_on_guessed_axis(sweep: Sweep, layout: Layout) -> bool:
    """With `max_batch_size: 0`, only a reference can show that axis 0 holds independent rows."""
    in_a_batch = sweep.batched is not None and sweep.batched.grade is Grade.FAULT and sweep.batched.row.size > 1
    return in_a_batch and not (layout.declared or sweep.referenced)
