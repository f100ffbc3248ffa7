"""Dataclasses as JSON values, and back with their types checked.

The text itself is left to the standard `json`: msgspec's rejects surrogate escapes, and writes infinity as null.
"""

from pathlib import Path
from typing import Any, TypeVar

import msgspec

_T = TypeVar("_T")


def to_plain(value: object) -> Any:
    return msgspec.to_builtins(value, enc_hook=str, str_keys=True)


def from_plain(kind: type[_T], value: object) -> _T:
    """Raises ValueError, which names the field."""
    try:
        return msgspec.convert(value, kind, dec_hook=lambda _, text: Path(text), str_keys=True)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None
