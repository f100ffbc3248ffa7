"""What a refusal teaches about the inputs that a model takes. No call reports its profiles."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from validator.inputs.layout import Layout
from validator.repository.config.traits import Profile

_PROFILE = re.compile(r"dimension (\d+) to be between (\d+) and (\d+) but received")
_INPUT = re.compile(r"invalid shape for input '(.*?)' for")
_INDEX_RANGE = re.compile(r"must be within the inclusive range \[-?\d+,\s*(\d+)\]")
_CRASH = re.compile(
    r"illegal (memory|instruction)|cuda (runtime|error)|launch fail|misaligned|device-side assert"
    r"|unable to enqueue|unable to execute graph|unexpected size for output|input byte size mismatch"
    r"|failed to retrieve the output shape|failed to perform CUDA copy"
    r"|TensorRT cannot run|execution context enqueue failed",
    re.I,
)
"""CUDA's words, the TensorRT backend's once it has accepted the shapes, and those of other runners of engines."""


@dataclass(frozen=True)
class InputConstraints:
    smallest_batch: int = 1
    bounds: Mapping[tuple[str, int], tuple[int, int]] = field(default_factory=dict)
    """By input and axis of a row."""
    index_limit: int | None = None
    non_negative: bool = False
    without_optional: bool = False
    without_padding: bool = False
    varied: str = ""
    """An input that describes another, and is not to get its usual value."""


def is_outside_profiles(message: str) -> bool:
    return _PROFILE.search(message) is not None


def profile_ends(message: str) -> tuple[int, ...]:
    """Of the dimension that was refused, if any."""
    return (int(found[2]), int(found[3])) if (found := _PROFILE.search(message)) else ()


def is_crowded_out(message: str) -> bool:
    return "maximum queue size" in message or "timeout expired" in message


def is_crash(message: str) -> bool:
    """As opposed to a refusal of a shape that the model was never meant to take."""
    return _CRASH.search(message) is not None


def within(profile: Profile, layout: Layout) -> tuple[InputConstraints, Layout]:
    """Start from a profile that the config declares."""
    rows = int(layout.inputs_have_rows)
    bounds = {
        (name, axis): ends
        for name, (lowest, highest) in profile.items()
        for axis, ends in enumerate(zip(lowest[rows:], highest[rows:], strict=True))
    }
    batches = [(lowest[0], highest[0]) for lowest, highest in profile.values() if rows]
    smallest = max([layout.smallest, *(low for low, _ in batches)])
    largest = min([layout.largest, *(high for _, high in batches)])
    return InputConstraints(smallest, bounds), replace(layout, largest=largest)


def learn(constraints: InputConstraints, message: str, layout: Layout) -> InputConstraints | None:
    """None if the message teaches nothing new."""
    learned = constraints
    if profile := _PROFILE.search(message):
        axis, low, high = map(int, profile.groups())
        axis -= layout.inputs_have_rows
        named = _INPUT.search(message)
        if axis < 0:
            learned = replace(constraints, smallest_batch=max(low, constraints.smallest_batch))
        else:
            names = [named[1]] if named else [spec.name for spec in layout.inputs]
            learned = replace(
                constraints, bounds={**constraints.bounds, **{(name, axis): (low, high) for name in names}}
            )
    elif indices := _INDEX_RANGE.search(message):
        limit = int(indices[1]) + 1
        learned = replace(constraints, index_limit=min(limit, constraints.index_limit or limit))
    if learned == constraints and any(spec.optional for spec in layout.inputs):
        learned = replace(constraints, without_optional=True)
    return None if learned == constraints else learned
