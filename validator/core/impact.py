"""Whom a cap would hit, and how that is said."""

from dataclasses import dataclass
from typing import Literal

from validator.core.text import percent

Refusals = Literal["none", "possibly", "some"]
_OUTLOOK = {"none": "none would be refused", "possibly": "some might be refused", "some": "some would be refused"}


@dataclass(frozen=True)
class Callers:
    """The clients of one model, since it was last loaded."""

    model: str
    max_batch_size: int
    rows: int
    rows_per_request: float | None
    rows_above_cap: int
    refusals: Refusals


@dataclass(frozen=True)
class CapImpact:
    cap: int
    callers: tuple[Callers, ...]
    """The model's, and then those of each ensemble above it."""

    @property
    def refuses_clients(self) -> bool:
        return any(each.refusals != "none" for each in self.callers)

    @property
    def lowered(self) -> list[Callers]:
        return [each for each in self.callers[1:] if each.max_batch_size > self.cap]

    def sentences(self, can_split: bool = True) -> list[str]:
        """All but which ensembles are lowered, which a quarantine's plan says for itself."""
        lines = [
            f"Clients of {each.model} send {each.rows_per_request:g} row{'s' * (each.rows_per_request != 1)} a request "
            f"on average, and {percent(each.rows_above_cap / each.rows)} of their {each.rows:,} rows ran in batches "
            f"above {self.cap}: {_OUTLOOK[each.refusals]}."
            for each in self.callers
            if each.rows
        ]
        if not lines:
            return ["Triton has counted no client's request since the last load, so whom a cap hits is not known."]
        lines.append("That is an estimate, from Triton's statistics since the last load, less the probes we know of.")
        instead = "To refuse nobody, use `quarantine --action split`, or `on_batch_divergent: split` under `defaults`."
        return lines + [instead] * (can_split and self.refuses_clients)
