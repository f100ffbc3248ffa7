"""Text that is safe to show."""

import shlex
from collections.abc import Iterable
from decimal import Decimal
from itertools import groupby


def printable(text: str) -> str:
    """Names come from other people's files. Control characters move a cursor, and XML cannot hold them at all."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def naming(model: str, command: str, *flags: str) -> str:
    """A command about a model, for a shell."""
    return shlex.join([command, *flags, "--", model] if model.startswith("-") else [command, model, *flags])


def spans(numbers: Iterable[int]) -> str:
    """Such as "2 to 7, 9"."""
    runs = ([number for _, number in run] for _, run in groupby(enumerate(sorted(set(numbers))), lambda n: n[1] - n[0]))
    return ", ".join(f"{run[0]} to {run[-1]}" if run[1:] else str(run[0]) for run in runs)


def percent(share: float) -> str:
    """Two significant digits, and never an exponent: 0.31 is 31%."""
    return f"{Decimal(f'{100 * share:.2g}'):,f}%"


def versions_named(versions: Iterable[str]) -> str:
    *others, last = sorted(versions, key=int)
    return f"versions {', '.join(others)} and {last}" if others else f"version {last}"
