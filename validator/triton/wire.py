"""Tensors to and from Triton's gRPC messages. Replies are read in place."""

import hashlib
import struct
from typing import Any

import numpy as np
from tritonclient.grpc import service_pb2
from tritonclient.utils import deserialize_bytes_tensor, serialize_byte_tensor

from validator.core.errors import InferenceError
from validator.core.strings import as_labels
from validator.core.tensors import DTYPES, TRITON_NAMES, Array, Tensors, is_float

OUR_ID = "triton-validator"
"""Starts the id of every request of ours, so that a trace tells it from a client's."""
_SALTED_ELEMENTS = 32


def encode(name: str, version: str, inputs: Tensors, label: str = "") -> Any:
    request = service_pb2.ModelInferRequest(model_name=name, model_version=version, id=f"{OUR_ID} {label}".strip())
    for input_name, values in inputs.items():
        request.inputs.add(name=input_name, datatype=TRITON_NAMES[values.dtype], shape=values.shape)
        request.raw_input_contents.append(raw_bytes(values))
    return request


def raw_bytes(values: Array) -> bytes:
    if values.dtype != object:
        return values.tobytes()
    return bytes(serialize_byte_tensor(values).item()) if values.size else b""


def decode(response: Any) -> Tensors:
    """Text comes back as labels, so that it is judged like any other."""
    try:
        return {
            output.name: _flat(content, output.datatype).reshape(output.shape)
            for output, content in zip(response.outputs, response.raw_output_contents, strict=True)
        }
    except (ValueError, struct.error) as error:
        raise InferenceError(f"the reply's bytes do not match its shapes: {error}") from None


def _flat(content: bytes, datatype: str) -> Array:
    if datatype == "BYTES":
        return as_labels(deserialize_bytes_tensor(content))
    return np.frombuffer(content, DTYPES[datatype])


def salted(inputs: Tensors) -> Tensors:
    """The response cache's key is the input bytes, so flip the last bit of a few fractions."""
    floats = [name for name, values in inputs.items() if is_float(values.dtype) and values.size]
    if not floats:
        return inputs
    # Never seeded: the cache outlives this process, so a repeated run must not repeat its bytes.
    rng, name = np.random.default_rng(), max(floats, key=lambda name: inputs[name].size)
    values = inputs[name].copy().reshape(-1)
    chosen = rng.integers(0, values.size, _SALTED_ELEMENTS)
    chosen = chosen[values[chosen] != np.round(values[chosen])]  # Whole numbers may be labels.
    bits = values.view(f"uint{8 * values.itemsize}")
    bits[chosen] ^= rng.integers(0, 2 if values.itemsize == 2 else 64, len(chosen), bits.dtype)
    return {**inputs, name: values.reshape(inputs[name].shape)}


def can_be_salted(inputs: Tensors) -> bool:
    return any(is_float(values.dtype) and (values != np.round(values)).any() for values in inputs.values())


def digest(inputs: Tensors) -> bytes:
    hashed = hashlib.sha256()
    for name, values in sorted(inputs.items()):
        hashed.update(repr((name, values.shape, values.dtype)).encode())
        hashed.update(raw_bytes(values))
    return hashed.digest()
