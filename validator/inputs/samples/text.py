"""Text files, with one text a line."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from validator.core.errors import SampleError
from validator.core.strings import string_tensor
from validator.core.tensors import TensorSpec
from validator.inputs.samples import limits
from validator.inputs.samples.fitting import Target
from validator.inputs.samples.source import Samples, Source, reading


def text_source(path: Path, target: Target) -> Source:
    spec = target.string_input(f"{path} holds text")
    if spec is None:
        raise SampleError(f"{path} holds text, but no input takes one BYTES value; give it to the model's ensemble")
    lines = [(number, line) for number, line in enumerate(_lines(path), start=1) if line.decode().strip()]
    if binary := next((number for number, line in lines if b"\0" in line), None):
        raise SampleError(f"{path}, line {binary}, holds a zero byte, as no text does; save the file as UTF-8")
    if not lines:
        raise SampleError(f"{path} is empty; write one text a line")
    return Source(len(lines), partial(_read, path, lines, spec, target))


def _lines(path: Path) -> list[bytes]:
    """Split as bytes, since `str.splitlines` also breaks at characters that may be part of a text."""
    with reading(path, "text"):
        if path.stat().st_size > limits.TEXT_BYTES:
            raise SampleError(f"{path} is over the limit of {limits.TEXT_BYTES // limits.MIB} MiB; keep fewer lines")
        raw = path.read_bytes()
        if raw.startswith(b"version https://git-lfs"):
            raise ValueError  # It has a message of its own.
    encoding = json.detect_encoding(raw)
    try:
        return raw.decode(encoding).encode().splitlines()
    except UnicodeDecodeError as error:
        line = len((error.object[: error.start] + b".").splitlines())
        raise SampleError(f"{path}, line {line}, is not UTF-8 text; save the file as UTF-8") from None


def _read(
    path: Path, lines: Sequence[tuple[int, bytes]], spec: TensorSpec, target: Target, positions: Sequence[int]
) -> Samples:
    for number, line in (lines[position] for position in positions):
        yield target.sample({spec.name: string_tensor([line], (1,) * len(spec.shape))}, {}, f"{path}, line {number}")
