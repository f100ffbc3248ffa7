"""Which ensembles hold which models."""

from collections.abc import Collection, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter

from validator.core.errors import Refused
from validator.repository.config import ModelConfig


def members_of(config: ModelConfig) -> list[str]:
    return sorted({step.model_name for step in config.ensemble_scheduling.step})


def with_members(names: Sequence[str], members: Mapping[str, Sequence[str]]) -> list[str]:
    """These models and all that they contain, each member before its ensemble. Tolerates cycles."""
    ordered: dict[str, None] = {}
    pending, opened = list(reversed(names)), set()
    while pending:
        name = pending[-1]
        if name in opened:
            ordered[pending.pop()] = None
        else:
            opened.add(name)
            pending.extend(reversed(members.get(name, ())))
    return list(ordered)


def ensembles_above(model: str, members: Mapping[str, Collection[str]]) -> list[str]:
    """Innermost first."""
    found = {model}
    while more := {name for name in members if name not in found and not found.isdisjoint(members[name])}:
        found |= more
    graph = {name: sorted(found.intersection(members.get(name, ()))) for name in sorted(found)}
    try:
        return [name for name in TopologicalSorter(graph).static_order() if name != model]
    except CycleError as error:
        raise Refused(f"the ensembles {', '.join(error.args[1])} contain each other; correct them") from None
