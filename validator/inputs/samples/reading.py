"""Read real samples from the files that users have. Nothing is unpickled, and only the chosen samples are decoded.

An error says where a value is, and never quotes it: it becomes a reason, which every report shows.
"""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from validator.core.errors import SampleError
from validator.core.settings import ModelSettings
from validator.core.strings import byte_size, string_tensor
from validator.core.tensors import Sample, TensorSpec
from validator.inputs.samples import limits
from validator.inputs.samples.arrays import is_polygraphy, npy_sources, npz_source, polygraphy_sources
from validator.inputs.samples.images import encoded_source, image_source
from validator.inputs.samples.perf_analyzer import parse_json, perf_analyzer_source
from validator.inputs.samples.source import Samples, Source, Target, reading

__all__ = ["read_samples"]
_ARRAYS = (".npz", ".npy")
_PICTURES = (".jpg", ".jpeg", ".png")
_SUFFIXES = (*_ARRAYS, ".json", ".txt", *_PICTURES)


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


def read_samples(
    paths: Sequence[Path],
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
    settings: ModelSettings,
    rng: np.random.Generator,
    limit: int,
) -> list[Sample]:
    """At most `limit` samples in the inputs' types, chosen by `rng` if there are more. The specs describe one row."""
    target = Target(tuple(inputs), tuple(outputs), settings)
    sources = [source for path in paths for source in _sources(path, target)]
    total = sum(source.count for source in sources)
    chosen = np.arange(total) if total <= limit else np.sort(rng.choice(total, limit, replace=False))
    samples: list[Sample] = []
    held = start = 0
    for source in sources:
        own = chosen[(chosen >= start) & (chosen < start + source.count)] - start
        start += source.count
        if not own.size:
            continue
        with closing(source.read(own.tolist())) as decoded:
            for sample in decoded:
                samples.append(sample)
                held += sum(byte_size(values) for part in (sample.inputs, sample.expected) for values in part.values())
                if held > limits.HELD_BYTES and len(samples) >= limits.ALWAYS_HELD:
                    return samples
    return samples


def _sources(path: Path, target: Target) -> list[Source]:
    with reading(path, "samples"):
        files = _files_in(path) if path.is_dir() else [_named_file(path)]
    arrays, pictures = (_ending_in(suffixes, files) for suffixes in (_ARRAYS, _PICTURES))
    if arrays and pictures:
        raise SampleError(
            f"{path} holds both arrays ({arrays[0].name}) and pictures ({pictures[0].name}); keep one kind"
        )
    if pictures:
        return [encoded_source(path, pictures, target) or image_source(path, pictures, target)]
    if arrays:
        archives = [npz_source(file, target) for file in _ending_in((".npz",), arrays)]
        return archives + npy_sources(_ending_in((".npy",), arrays), target)
    # Beside pictures or arrays, a JSON file holds their labels, and so does a text file beside any of these.
    if documents := _ending_in((".json",), files):
        return [source for file in documents for source in _json_sources(file, target)]
    return [text_source(file, target) for file in files]


def _json_sources(path: Path, target: Target) -> list[Source]:
    if is_polygraphy(document := parse_json(path)):
        return polygraphy_sources(path, document, target)
    return [perf_analyzer_source(path, document, target)]


def _named_file(path: Path) -> Path:
    path.stat()
    if not path.is_file() or path.suffix.lower() not in _SUFFIXES:
        raise SampleError(f"{path} is not a sample file; give a folder, or a file that ends in {', '.join(_SUFFIXES)}")
    return path


def _files_in(folder: Path) -> list[Path]:
    files = []
    for seen, entry in enumerate(_entries(folder), start=1):
        if seen > limits.FOLDER_ENTRIES:
            raise SampleError(f"{folder} has over {limits.FOLDER_ENTRIES:,} entries; copy some samples to a new folder")
        if entry.name.lower().endswith(_SUFFIXES) and entry.is_file():
            files.append(Path(entry.path))
    if not files:
        raise SampleError(f"{folder} holds no file that ends in {', '.join(_SUFFIXES)}; check the `samples` path")
    return sorted(files)


def _entries(folder: Path) -> Iterator[os.DirEntry[str]]:
    """Hidden names are the litter of file managers and Kubernetes volumes. Links to folders could loop."""
    waiting = [str(folder)]
    while waiting:
        with os.scandir(waiting.pop()) as entries:
            for entry in entries:
                if not entry.name.startswith((".", "__MACOSX")):
                    yield entry
                    if entry.is_dir(follow_symlinks=False):
                        waiting.append(entry.path)


def _ending_in(suffixes: Sequence[str], files: Sequence[Path]) -> list[Path]:
    return [file for file in files if file.suffix.lower() in suffixes]
