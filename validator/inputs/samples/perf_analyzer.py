"""The JSON that perf_analyzer takes as `--input-data`. Its `validation_data` become the expected outputs."""

import base64
import json
import math
import struct
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tritonclient.utils import deserialize_bytes_tensor

from validator.core.errors import SampleError
from validator.core.strings import string_tensor
from validator.core.tensors import TRITON_NAMES, VARIABLE, Array, Shape, TensorSpec
from validator.inputs.samples import limits
from validator.inputs.samples.source import (
    Samples,
    Source,
    Target,
    misfit,
    reading,
    refuse_misspelt,
    refuse_oversized,
    row_shape,
)

Entry = Mapping[str, Any]
_NUMBERS = {int, float, bool}


def perf_analyzer_source(path: Path, document: Any, target: Target) -> Source:
    if not isinstance(document, dict) or "data" not in document:
        raise SampleError(
            f"{path} is not in perf_analyzer's format, nor in Polygraphy's; "
            'write {"data": [{"INPUT_NAME": [1, 2, 3]}]}'
        )
    refuse_misspelt(document, ("data", "validation_data"), str(path))
    data = _entries(document["data"], "data", path)
    recorded = document.get("validation_data")
    answers = [{}] * len(data) if _is_absent(recorded) else _entries(recorded, "validation_data", path)
    if len(answers) != len(data):
        raise SampleError(
            f"{path} has {len(data)} `data` entries and {len(answers)} in `validation_data`; pair them up"
        )
    return Source(len(data), partial(_read, path, data, answers, target))


def parse_json(path: Path) -> Any:
    with reading(path, "JSON"):
        if path.stat().st_size > limits.JSON_BYTES:
            raise SampleError(
                f"{path} is over the limit of {limits.JSON_BYTES // limits.MIB} MiB; keep fewer samples, or use .npz"
            )
        try:
            return json.loads(path.read_bytes(), object_pairs_hook=_compact)
        except json.JSONDecodeError as error:
            if not error.doc.strip() or error.doc.startswith("version "):
                raise  # An empty file and a Git LFS pointer have messages of their own.
            raise SampleError(
                f"{path}, line {error.lineno}, column {error.colno}, is not JSON ({error.msg}); "
                "write one object, with no comments or trailing commas"
            ) from None


def _compact(pairs: list[tuple[str, Any]]) -> Entry:
    """Lists become arrays as soon as they are parsed, which takes a quarter of the memory."""
    entry = {key: np.array(value) if _is_flat(value) else value for key, value in pairs}
    if len(entry) < len(pairs):
        raise ValueError(f"`{Counter(key for key, _ in pairs).most_common(1)[0][0]}` is given twice in one object")
    return entry


def _is_flat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and set(map(type, value)) <= _NUMBERS


def _is_absent(value: Any) -> bool:
    return value is None or (isinstance(value, list) and not value)


def _entries(value: Any, key: str, path: Path) -> list[Entry]:
    if not isinstance(value, list) or not value or not all(isinstance(entry, dict) for entry in value):
        raise SampleError(f"{path}: `{key}` must list one object for each sample; sequences' streams are not supported")
    return value


def _read(
    path: Path, data: Sequence[Entry], answers: Sequence[Entry], target: Target, positions: Sequence[int]
) -> Samples:
    for position in positions:
        entry, where = data[position], f"{path}, data[{position}]"
        inputs = {
            spec.name: _tensor(entry[name], spec, target.settings.shapes.get(spec.name, ()), where)
            for name, spec in target.match(entry, where).items()
            if spec in target.inputs
        }
        expected = _expected(answers[position], target.outputs, f"{path}, validation_data[{position}]")
        yield target.sample(inputs, expected, where)


def _expected(answer: Entry, outputs: Sequence[TensorSpec], where: str) -> dict[str, Array]:
    names = [spec.name for spec in outputs]
    refuse_misspelt(answer, names, where)
    if answer and not set(answer) & set(names):
        raise SampleError(f"{where} names none of the model's outputs; use {', '.join(names)}")
    return {spec.name: _tensor(answer[spec.name], spec, (), where) for spec in outputs if spec.name in answer}


def _tensor(value: Any, spec: TensorSpec, configured: Sequence[Shape], where: str) -> Array:
    given = value.get("shape") if isinstance(value, dict) else None
    content = value.get("content", value) if isinstance(value, dict) else value
    if isinstance(content, dict):
        values = _decoded(content, spec, where)
    else:
        values = (_texts if spec.dtype == object else _numbers)(content, spec, where)
    if given is not None:
        stored = _given_shape(given, values.size, spec, where)
    else:
        stored = values.shape if values.ndim > 1 else _inferred_shape(values.size, spec, configured, where)
    if (shape := row_shape(stored, spec)) is None:
        raise misfit(stored, spec, where)
    refuse_oversized(shape, 1, spec, where)
    return values.reshape(shape)


def _decoded(content: Entry, spec: TensorSpec, where: str) -> Array:
    if not isinstance(text := content.get("b64"), str):
        raise SampleError(f"{where}: {spec.name} needs a list of numbers, or an object with `content` or `b64`")
    try:
        # The `base64` program wraps its lines.
        raw = base64.b64decode("".join(text.split()), validate=True)
        if spec.dtype == object:
            return _unpacked(raw)
        return np.frombuffer(raw, np.uint8 if spec.dtype == bool else spec.dtype)
    except ValueError as error:
        raise SampleError(
            f"{where}: the `b64` of {spec.name} is not base64 of raw {TRITON_NAMES[spec.dtype]} values ({error})"
        ) from None


def _unpacked(raw: bytes) -> Array:
    """perf_analyzer sends these bytes as they are, so each string has its length before it. A bare file will do too."""
    with suppress(struct.error):
        return np.asarray(deserialize_bytes_tensor(raw))
    return string_tensor([raw], (1,))


def _texts(content: Any, spec: TensorSpec, where: str) -> Array:
    values = np.array(content, object)
    if not all(isinstance(each, str) for each in values.flat):
        raise SampleError(f"{where}: {spec.name} is BYTES; write a flat list of quoted texts, or an object with `b64`")
    return values


def _numbers(content: Any, spec: TensorSpec, where: str) -> Array:
    shape: list[int] = []
    level = [content]
    while level and len(shape) < 16 and all(isinstance(item, list) and len(item) == len(level[0]) for item in level):
        shape.append(len(level[0]))
        level = [inner for item in level for inner in item]
    if not isinstance(content, np.ndarray):
        for item in level:
            if type(item) not in _NUMBERS:
                found = {str: "text", dict: "an object", type(None): "null"}.get(type(item), "rows of unequal length")
                raise SampleError(f"{where}: {spec.name} holds {found}; write a flat list of unquoted numbers")
    values = content if isinstance(content, np.ndarray) else np.array(level).reshape(shape)
    if values.dtype == object:
        raise SampleError(f"{where}: {spec.name} holds an integer of over 64 bits; write it as a float")
    return values


def _given_shape(given: Any, count: int, spec: TensorSpec, where: str) -> Shape:
    is_list = _is_absent(given) or isinstance(given, np.ndarray)
    if not (is_list and all(0 <= size < 2**31 and size == int(size) for size in given)):
        raise SampleError(f"{where}: the `shape` of {spec.name} must be a list of lengths, such as [3, 224, 224]")
    shape = tuple(map(int, given))
    if len(shape) > 16 or math.prod(shape) != count:
        raise SampleError(f"{where}: {spec.name} has {count} values, which do not fill its `shape` {list(shape[:16])}")
    return shape


def _inferred_shape(count: int, spec: TensorSpec, configured: Sequence[Shape], where: str) -> Shape:
    for shape in configured:
        if math.prod(shape) == count:
            return shape
    fixed, variable = math.prod(size for size in spec.shape if size != VARIABLE), spec.shape.count(VARIABLE)
    if variable > 1:
        raise SampleError(
            f"{where}: {count} values do not tell the shape of {spec.name}, which is {list(spec.shape)}; "
            'write {"content": [...], "shape": [...]}'
        )
    if count != fixed and not (variable and fixed and count % fixed == 0):
        raise SampleError(
            f"{where}: {spec.name} has {count} values, which do not fill its shape {list(spec.shape)}; "
            "an entry holds one sample, without the batch axis"
        )
    return tuple(count // fixed if size == VARIABLE else size for size in spec.shape)
