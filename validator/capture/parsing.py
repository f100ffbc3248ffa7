"""Triton's trace files. They look like JSON, but names, ids, text and bytes are in them unescaped."""

import math
import re
from dataclasses import dataclass
from mmap import mmap

import numpy as np

from validator.core.errors import SampleError
from validator.core.strings import string_tensor
from validator.core.tensors import DTYPES, Array, Shape

_START = re.compile(
    rb'\{"id":(?P<id>\d+),"(?:activity":"(?P<activity>\w+)","tensor":\{"name":"(?P<tensor>.*?)","data":"'
    rb'|model_name":"(?P<model>.*?)","model_version":\d+(?:,"request_id":"(?P<label>.*?)")?'
    rb'(?P<parent>,"parent_id":\d+)?\},(?=\{"id":(?P=id),"timestamps"))',
    re.DOTALL,
)
_TENSOR_END = re.compile(rb'","shape":"([\d,]*)","dtype":"(\w+)"\}\}(?=,\{"id":\d+,"|\]\Z)')
_FILE_END = re.compile(rb'(?:"ns":\d+\}\]|"dtype":"\w+"\})\}\]\Z')
_QUOTE = b'\\"'


@dataclass(frozen=True)
class TracedTensor:
    datatype: str
    shape: Shape
    text: bytes


@dataclass(frozen=True)
class Trace:
    request_id: str
    inputs: dict[str, TracedTensor]
    size: int
    """Of its file, which also has the outputs and the tensors of an ensemble's members."""


def is_complete(content: bytes | mmap) -> bool:
    """Triton writes a file in place."""
    return _FILE_END.search(content[-64:]) is not None


def sole_request(content: bytes | mmap, model: str) -> Trace | None:
    """None unless the file is what a capture causes: one request, to this model, with tensors."""
    requests, tensors, position = [], [], 0
    while start := _START.search(content, position):
        position = start.end()
        if not start["activity"]:
            requests += [start] * (not start["parent"])
        elif end := _TENSOR_END.search(content, position):
            tensors.append((start, end))
            position = end.end()
    if not tensors or [request["model"] for request in requests] != [model.encode()]:
        return None
    inputs = {
        start["tensor"].decode(errors="replace"): TracedTensor(
            end[2].decode(), tuple(map(int, re.findall(rb"\d+", end[1]))), content[start.end() : end.start()]
        )
        for start, end in tensors
        if (start["id"], start["activity"]) == (requests[0]["id"], b"TENSOR_QUEUE_INPUT")
    }
    return Trace((requests[0]["label"] or b"").decode(errors="replace"), inputs, len(content))


def values_of(tensor: TracedTensor) -> Array:
    dtype, text = DTYPES[tensor.datatype], tensor.text
    try:
        if dtype.hasobject:
            # Only the count can tell a separator from the same characters within a string.
            whole = text.removeprefix(_QUOTE).removesuffix(_QUOTE)
            strings = [whole] if math.prod(tensor.shape) == 1 else whole.split(_QUOTE + b"," + _QUOTE)
            return string_tensor(strings, tensor.shape)
        if dtype.kind in "iu" and dtype.itemsize == 1:  # C++ prints these as characters.
            return np.frombuffer(text[::2], dtype).reshape(tensor.shape)
        return np.fromstring(text, dtype, sep=",").reshape(tensor.shape)
    except ValueError:
        raise SampleError("Triton's text does not divide into the input's values") from None
