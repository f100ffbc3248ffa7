"""The most bytes that one request or reply may have, and the return of freed ones."""

import ctypes
from contextlib import suppress
from pathlib import Path

_CGROUP_LIMITS = ("memory.max", "memory/memory.limit_in_bytes")
_COPIES = 12
"""A request and its reply each exist up to five times between NumPy and gRPC, and the pool needs room too."""


def request_byte_limit(configured: int, cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    limits = [configured]
    for name in _CGROUP_LIMITS:
        try:
            limits.append(int((cgroup / name).read_text()) // _COPIES)
        except (OSError, ValueError):
            continue
    return min(limits)


def return_freed_memory() -> None:
    """glibc keeps what gRPC's threads have freed, which after large requests is most of the process."""
    with suppress(AttributeError):  # Another C library.
        ctypes.CDLL(None).malloc_trim(0)
