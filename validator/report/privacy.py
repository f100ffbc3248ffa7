"""Files that hold a user's samples, or the answers to them, can be read by their owner alone."""

import os
import stat
from pathlib import Path
from typing import BinaryIO

from validator.core.results import Evidence

PRIVATE_FOLDER = 0o700
_PRIVATE_FILE = 0o600


def holds_samples(evidence: Evidence | None) -> bool:
    return evidence is not None and any(evidence.sources)


def create(path: Path, *, private: bool) -> BinaryIO:
    """Opens a file for writing. A private one is closed to others before it gets its first byte."""
    return open(path, "wb", opener=_open_private if private else None)


def _open_private(name: str, flags: int) -> int:
    descriptor = os.open(name, flags, _PRIVATE_FILE)
    try:
        # An earlier run may have left the file open to all. A device such as /dev/null must stay so.
        if stat.S_ISREG(mode := os.fstat(descriptor).st_mode) and stat.S_IMODE(mode) & ~_PRIVATE_FILE:
            os.fchmod(descriptor, _PRIVATE_FILE)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
