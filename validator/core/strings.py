"""BYTES tensors, which are object arrays of `bytes`, and the labels that stand for them in answers."""

import re
import zlib
from collections.abc import Sequence

import numpy as np

from validator.core.tensors import Array, Shape

BINARY = -1
"""The label of anything that is not text. Rounding changes such bytes as much as a fault does."""
_LABELS = 2**19
"""Few enough that the judge's squared distances between labels stay exact."""
_LENGTH_PREFIX = 4
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f]")
_VOLATILE = re.compile(r"(?=[\w+/=-]{0,31}\d)[\w+/=-]{32,}|-?\d*\.\d+(e[-+]?\d+)?|-?\d+e[-+]?\d+|\d{10,}", re.A | re.I)
"""Base64 and request ids, fractions, and times."""
_WHOLE = re.compile(r"(?<![\w.])-?\d+\b")
_NUMBERS_IN_A_BOX = 4


def string_tensor(strings: Sequence[bytes], shape: Shape) -> Array:
    """By way of NumPy's own string types, trailing zero bytes would be lost."""
    return np.array(strings, object).reshape(shape)


def byte_size(values: Array) -> int:
    """In a request."""
    return sum(_LENGTH_PREFIX + len(each) for each in values.flat) if values.dtype == object else values.nbytes


def as_labels(strings: Array) -> Array:
    """Whole numbers, equal where the texts are equal but for what rounding may change."""
    return np.array([_label(each) for each in strings.flat], np.int32).reshape(strings.shape)


def left_out(labels: Array) -> str | None:
    """What part of the strings the labels say nothing about."""
    if (labels == BINARY).any():
        return "the binary content"
    return "the numbers" if (labels % 2).any() else None


def _label(string: bytes | str) -> int:
    """0 for an empty text, which is padding. Odd where numbers were left out."""
    try:
        text = string if isinstance(string, str) else string.decode()
    except UnicodeDecodeError:
        return BINARY
    if _CONTROL.search(text):
        return BINARY
    kept = _VOLATILE.sub("#", text)
    # One whole number is a class or a count. Several are pixels, where being off by one is rounding.
    if len(_WHOLE.findall(kept)) >= _NUMBERS_IN_A_BOX:
        kept = _WHOLE.sub("#", kept)
    return 2 * (1 + zlib.crc32(kept.encode()) % _LABELS) + (kept != text) if text else 0
