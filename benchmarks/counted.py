"""`python -m benchmarks.counted FILE ARGUMENT ...` is the command line, with its gRPC calls counted in FILE.

The file is mapped into memory, so a count costs next to nothing and can be read at any moment.
"""

import sys
import threading
from collections import Counter
from pathlib import Path
from typing import Any

import grpc
import numpy as np

from validator.cli.main import main

_KINDS = ("Infer", "Config", "Statistics", "Index", "")
"""How a method's name ends. The last takes all the others."""


def create_counts(path: Path) -> None:
    np.zeros(len(_KINDS), np.int64).tofile(path)


def read_counts(path: Path) -> Counter[str]:
    counts = np.fromfile(path, np.int64).tolist()
    return Counter({kind.lower() or "other": count for kind, count in zip(_KINDS, counts, strict=True)})


class _Method:
    _lock = threading.Lock()

    def __init__(self, method: Any, name: str, counts: memoryview) -> None:
        self._method, self._counts = method, counts
        self._kind = next(number for number, kind in enumerate(_KINDS) if name.endswith(kind))

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._counted()(*arguments, **options)

    def future(self, *arguments: Any, **options: Any) -> Any:
        return self._counted().future(*arguments, **options)

    def _counted(self) -> Any:
        with self._lock:
            self._counts[self._kind] += 1
        return self._method


def _count_calls(counts: memoryview) -> None:
    """Not with gRPC's interceptors, whose own cost would show in the CPU time."""
    open_channel = grpc.insecure_channel

    def counting(make: Any) -> Any:
        return lambda name, *arguments, **options: _Method(make(name, *arguments, **options), name, counts)

    def open_counted(*arguments: Any, **options: Any) -> Any:
        channel = open_channel(*arguments, **options)
        channel.unary_unary, channel.stream_stream = counting(channel.unary_unary), counting(channel.stream_stream)
        return channel

    grpc.insecure_channel = open_counted


if __name__ == "__main__":
    _count_calls(np.memmap(sys.argv.pop(1), np.int64, "r+").data)
    main()
