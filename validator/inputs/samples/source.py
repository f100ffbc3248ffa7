"""What the readers of all formats share."""

import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from validator.core.errors import SampleError
from validator.core.tensors import Sample

Samples = Generator[Sample, None, None]


@dataclass(frozen=True)
class Source:
    """Samples that are counted and not yet decoded."""

    count: int
    read: Callable[[Sequence[int]], Samples]
    """Takes positions in rising order."""


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Wraps calls into decoders. On damaged bytes zipfile, NumPy and Pillow raise a dozen unrelated exceptions."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except SampleError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.filename:
            raise SampleError(f"cannot read {error.filename}: {error.strerror}; check the `samples` path") from None
        raise SampleError(f"{path} {_diagnosis(path, kind, error)}") from None


def _diagnosis(path: Path, kind: str, error: Exception) -> str:
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError:
        return f"cannot be read: {error}"
    if not start:
        return "is empty; save it again"
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the file itself; run `git lfs pull`"
    if start[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"):
        return "is a pickle, which could run code and is never loaded; save plain arrays with numpy.savez"
    return f"cannot be read as {kind} ({str(error)[:120] or type(error).__name__}); save it again"
