"""Which TensorRT built a plan. Any other TensorRT refuses to load it, so only the file's first bytes can tell."""

from pathlib import Path

from validator.buckets.files import first_bytes

_MAGICS = (b"ftrt", b"vtrt")
_VERSION = slice(24, 28)
"""Major, minor, patch and build. NVIDIA documents no header, so an unknown one gives no answer."""


def built_with(plan: Path) -> str | None:
    """Such as 10.5.0.18."""
    try:
        header = first_bytes(plan, _VERSION.stop)
    except OSError:
        return None
    is_known = len(header) == _VERSION.stop and header.startswith(_MAGICS) and header[_VERSION.start] > 0
    return ".".join(map(str, header[_VERSION])) if is_known else None


def is_rtx(version: str | None) -> bool:
    """TensorRT-RTX counts from 1, and no TensorRT so old wrote this header."""
    return version is not None and int(version.partition(".")[0]) < 8
