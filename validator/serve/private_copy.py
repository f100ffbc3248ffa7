"""`verify_private_copy`: check a new engine at full size, under a name that no client knows."""

from collections.abc import Callable, Sequence

from validator.core.results import ModelResult, Verdict
from validator.quarantine.effects.copies import private_copy
from validator.quarantine.observe import Context, observe
from validator.quarantine.rules import policy
from validator.serve.records import EngineRecords
from validator.state.evidence import untried
from validator.state.failures import sizes_seen_wrong
from validator.state.record import Quarantine
from validator.state.store import LockedState
from validator.triton.served import ServedModel, served_model


def is_promising(record: Quarantine, verdicts: Sequence[ModelResult]) -> bool:
    """At a cap of 1 with no reference there is nothing to compare, so `inconclusive` will do."""
    is_blemished = any(each.verdict.faulty or each.verdict is Verdict.SUSPECT or each.errored for each in verdicts)
    is_new = record.action == "cap" and not record.status.awaiting_check and policy.all_new(record, verdicts)
    return is_new and not is_blemished


def proves(
    record: Quarantine,
    engines: EngineRecords,
    locked: LockedState,
    context: Context,
    check: Callable[[ServedModel], ModelResult],
) -> bool:
    """Whether a copy of every served engine is right at full size. What the checks find is recorded."""
    name, change, triton, results = record.model, observe(record, locked.state, context), context.triton, []
    if not (triton and triton.explicit and change.file and change.served) or name in change.seen.replaced:
        return False
    for version in change.engines:
        with private_copy(locked, triton, change, name, change.origins[name].config, version) as copy:
            results.append(check(served_model(triton.server, copy, version)))
    if change.engines != observe(record, locked.state, context).engines:
        return False
    engines.add_check(name, results)
    record = locked.put(policy.blaming(record, results))
    faults = engines.faults(name)
    sizes = sizes_seen_wrong(faults)
    proven = all(policy.is_proof(record, result, faults) and not untried(result, sizes) for result in results)
    return proven and policy.ran_at_full_size(record, results)
