"""What the caller of a check knows about its circumstances."""

import math
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from validator.core.results import ModelResult
from validator.inputs.baseline import Recording
from validator.inputs.remembered import Recall
from validator.repository.config.traits import Profile


@dataclass(frozen=True)
class ProbeEvent:
    """A probe that was just answered. `rows_sent` is the model's total in this check; `seconds` is this probe's."""

    name: str
    version: str
    size: int
    rows_sent: int
    seconds: float
    is_urgent: bool = False
    """A cap, or the end of one that is an experiment, waits for the rest of the check."""


def ignore(_: object) -> None:
    pass


@dataclass(frozen=True)
class CheckOptions:
    on_step: Callable[[ProbeEvent], None] = ignore
    """Called after each probe. It may sleep, to pace the check, or raise, to end it."""
    extra_sizes: tuple[int, ...] = ()
    """They join the sweep."""
    instances: int = 1
    also_sizes: frozenset[int] = frozenset()
    """Sizes once seen wrong. Each is probed until it is known to have run as sent."""
    only_sizes: frozenset[int] | None = None
    """No other size may be sent."""
    can_contain: bool = False
    """A cap follows the verdict at once, and a check under it settles whatever this one leaves open."""
    settles_cap: bool = False
    """The served cap is an experiment. If it is what fills the queue, our probes must get through to end it."""
    profile: Profile = field(default_factory=dict)
    """No probe goes beyond it."""
    is_plan: bool = True
    """A plan refuses a length outside its profiles. Any other model would try to run it."""
    passes: int = 1
    """Over the sizes of the sweep."""
    counts_predictions: bool = True
    """False where the outputs are not the model's own, so that `min_agreement` says nothing about them."""
    only_given: bool = False
    """Try the `samples` and `shapes` of the settings, and guess no others."""
    seconds: float = math.inf
    """After this long, one more unlikely case is tried, and the others are left for a later check."""
    tried: set[str] = field(default_factory=set)
    """The unlikely cases that earlier checks of this engine got to. A check with a limit of `seconds` adds its own."""
    baseline: Path | None = None
    """Its inputs stand in for generated ones, and its answers count wherever the reference gives none."""
    on_recorded: Callable[[tuple[str, str], Recording], None] | None = None
    """Asks for what a baseline holds. It gets the model's name and version too."""
    on_result: Callable[[ModelResult], None] = ignore
    """Called after each model of a server."""
    recall: Recall | None = None
    """Asks for a comparison with remembered answers."""


USUAL = CheckOptions()


def new_seed() -> int:
    return secrets.randbits(31)
