"""The most bytes that one request or reply may have."""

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
