"""The inputs that only describe another, known by their names."""

import re

MASK = re.compile(r"mask", re.I)
INVERTED_MASK = re.compile(r"padding_?mask", re.I)
SEGMENTS = re.compile(r"token_?type|type_?ids|segment", re.I)
POSITIONS = re.compile(r"position|pos_?ids", re.I)
LENGTH = re.compile(r"(^|_)(len|lens|length|lengths|seqlens?)(_|$)", re.I)


def is_structural(name: str) -> bool:
    """Whether an input only describes another, so that random values would be invalid."""
    return any(pattern.search(name) for pattern in (MASK, SEGMENTS, POSITIONS, LENGTH))
