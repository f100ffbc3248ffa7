"""Which configs must change, to what and in what order. Pure.

A plan leads from the configs as they are to the configs as they should be, so the same function caps, releases,
mends a revert and finishes a change that a crash cut short.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from validator.core.text import versions_named
from validator.quarantine.rules.mitigations import with_mitigation
from validator.repository.config import ModelConfig
from validator.repository.config.limits import with_limit, without_cache
from validator.repository.config.traits import ensembles_above, members_of, with_members
from validator.state.record import Mitigation


@dataclass(frozen=True)
class Source:
    """A model's config, from a file or from Triton."""

    current: ModelConfig
    original: ModelConfig
    """`current` without our change."""


@dataclass(frozen=True)
class Step:
    model: str
    source: Source
    target: ModelConfig
    ours: bool
    """False when no quarantine bears on the model any more, so that the result is the user's own config."""


@dataclass(frozen=True)
class Plan:
    steps: tuple[Step, ...]
    """For the model and the ensembles. After each one, no ensemble allows more than its members."""
    own: Step | None
    """The model's, unless it is not among the sources."""
    ensembles: tuple[str, ...]
    """Those above the model, innermost first."""
    notes: tuple[str, ...]

    def step(self, name: str) -> Step | None:
        return next((step for step in self.steps if step.model == name), None)


def make_plan(
    model: str,
    mitigation: Mitigation | None,
    sources: Mapping[str, Source],
    others: Collection[str],
    orphans: Collection[str],
) -> Plan:
    """`sources` holds the model, the ensembles and their members. `others` are the other quarantined models."""
    members = {name: members_of(source.current) for name, source in sources.items()}
    own, above, uncached = None, [], mitigation.stale_models if mitigation else []
    if source := sources.get(model):
        applied = None if uncached and model not in uncached else mitigation
        own = Step(
            model, source, with_mitigation(source.original, applied) if applied else source.original, bool(applied)
        )
        above = ensembles_above(model, members)
    affected = {*uncached, *(name for other in others for name in ensembles_above(other, members))}
    changes_config = mitigation is not None and (mitigation.limit > 0 or mitigation.action in ("fallback", "rollback"))
    targets = {name: source.current for name, source in sources.items()} | ({model: own.target} if own else {})
    planned, steps = [*above, *sorted(set(orphans).intersection(sources))], []
    for name in filter(planned.__contains__, with_members(planned, members)):
        ours = changes_config or name in affected
        targets[name] = _ensemble_target(
            sources[name], [targets[each] for each in members[name] if each in targets], ours
        )
        steps.append(Step(name, sources[name], targets[name], ours))
    raised = [step for step in steps if step.target.max_batch_size > step.source.current.max_batch_size]
    lowered = [step for step in reversed(steps) if step not in raised]
    return Plan(
        (*lowered, *filter(None, [own]), *raised), own, tuple(above), _notes(own, steps, mitigation) if own else ()
    )


def orphaned_ensembles(sources: Mapping[str, Source], quarantined: Collection[str]) -> list[str]:
    """Those that we lowered and that no quarantine reaches, since their member was replaced by another model."""
    members = {name: members_of(source.current) for name, source in sources.items()}
    edited = {name for name, source in sources.items() if source.current != source.original}
    anchors = {*quarantined, *(name for name in edited if not members[name])}
    return sorted(edited - anchors - {name for anchor in anchors for name in ensembles_above(anchor, members)})


def _ensemble_target(source: Source, members: list[ModelConfig], ours: bool) -> ModelConfig:
    if not ours and source.current == source.original:
        return source.current
    # Triton checks neither an ensemble at 0 nor a member at 0.
    limits = [member.max_batch_size for member in members if member.max_batch_size]
    target = with_limit(source.original, min([source.original.max_batch_size, *limits]))
    return without_cache(target) if ours else target


def _notes(own: Step, above: list[Step], mitigation: Mitigation | None) -> tuple[str, ...]:
    if mitigation and mitigation.action == "unload":  # The limits and caches of what is not served concern nobody.
        *others, last = (step.model for step in (own, *above))
        names = f"{', '.join(others)} and {last}" if others else last
        return (f"Every request to {names} will fail, from clients and BLS callers alike.",)
    notes = []
    limit = own.target.max_batch_size
    for step in reversed(above):
        was, now = step.source.original.max_batch_size, step.target.max_batch_size
        if now < was:
            is_ours = mitigation and mitigation.limit == limit == now
            verb = "is lowered" if is_ours else "stays lowered, for another of its members,"
            notes.append(f"The ensemble {step.model} {verb} from {was} to {now}.")
        elif not was and mitigation and limit == mitigation.limit > 0:
            notes.append(f"The ensemble {step.model} has max_batch_size 0: its requests above {limit} will fail.")
    if mitigation and mitigation.action == "cap":
        notes.append(
            f"Clients and BLS callers that send batches above {limit} will be refused: a cap never splits one."
        )
        if own.target.HasField("sequence_batching"):
            notes.append("The reload ends live sequences.")
    if mitigation and mitigation.action == "split":
        notes.append(
            f"Clients keep their limit of {limit}: a Python model cuts their requests to {mitigation.limit} for a "
            f"copy of the engine, {mitigation.second_name}. That needs room in /dev/shm for the tensors under way."
        )
    if mitigation and mitigation.barred:
        barred = versions_named(mitigation.barred_hashes)
        notes.append(
            f"The rollback is from {barred} to {versions_named(mitigation.hashes)}. "
            f"Requests that ask for {barred} by number will fail."
        )
    for step in (own, *above):
        if step.source.original.response_cache.enable and not step.target.response_cache.enable:
            notes.append(f"The response cache of {step.model} is off, since it may hold wrong answers.")
        elif step.target.response_cache.enable and not step.source.current.response_cache.enable:
            notes.append(f"The response cache of {step.model} is on again; empty it if it outlived the faulty engine.")
    return tuple(notes)
