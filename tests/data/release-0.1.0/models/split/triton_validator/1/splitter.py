"""Put here by triton-validator, which removes it when the model is released.

The engine of this model is wrong in large batches. It is served capped under a second name, and this Python model
cuts each request to fit and joins the answers. It runs inside Triton, so it may import nothing but NumPy.
"""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import json
import math
import time
from typing import Any

import numpy as np
import triton_python_backend_utils as pb

_UNSIGNED = 1
_ON_HOST = (1, 3)
"""DLPack's devices for plain and for pinned memory."""
_SECONDS_TO_LOAD = 60


class _Header(ctypes.Structure):
    """The start of DLPack's `DLTensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
    )


_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_rename = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_SetName", ctypes.pythonapi))
_USED = b"used_dltensor"
"""A capsule keeps only a pointer to its name."""


def _view(tensor: Any) -> tuple[Any, int]:
    """Its memory as unsigned integers, valid while it lives, and DLPack's code for its type.

    `as_numpy` has no BF16, and in 24.10 it gives zeros under NumPy 2.
    """
    capsule = tensor.to_dlpack()
    header, shape = _Header.from_address(_pointer(capsule, b"dltensor")), tuple(map(int, tensor.shape()))
    if header.device_type not in _ON_HOST:
        raise ValueError(f"{tensor.name()} is not in CPU memory, so it cannot be cut or joined")
    memory = (ctypes.c_char * (math.prod(shape) * header.bits // 8)).from_address(header.data or 0)
    return np.ndarray(shape, f"u{header.bits // 8}", memory), header.code


def _tensor(name: str, values: Any, code: int) -> Any:
    """`values` is in C order. Triton would take the strides of an empty array for another."""
    capsule = values.__dlpack__()
    header = _Header.from_address(_pointer(capsule, b"dltensor"))
    header.code, header.strides = code, None
    tensor = pb.Tensor.from_dlpack(name, capsule)
    _rename(capsule, _USED)  # Triton gives it a name of its own, on which NumPy 1 crashes.
    return tensor


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        parameters = json.loads(arguments["model_config"])["parameters"]
        self._engine = parameters["triton_validator_engine"]["string_value"]
        self._limit = int(parameters["triton_validator_limit"]["string_value"])
        self._version = arguments["model_version"]
        self._in_memory = pb.PreferredMemory(pb.TRITONSERVER_MEMORY_CPU, 0)
        self._has_engine = False
        self._rehearse()

    async def execute(self, requests: list[Any]) -> list[Any]:
        if not self._has_engine:
            self._await_engine()
        return await asyncio.gather(*map(self._answer, requests))

    def _rehearse(self) -> None:
        """A Python backend that works otherwise must fail the load, which leaves the old model serving."""
        rows = np.arange(self._limit + 1, dtype=np.uint32)
        pieces = [self._request(piece, ["x"]).inputs()[0] for piece in self._cut([_tensor("x", rows, _UNSIGNED)])]
        if not np.array_equal(np.concatenate([_view(piece)[0] for piece in pieces]), rows):
            raise pb.TritonModelException("this Python backend does not pass tensors as the splitter expects")

    def _await_engine(self) -> None:
        """`--load-model` may name only us, and a poll may have loaded us first."""
        deadline = time.monotonic() + _SECONDS_TO_LOAD
        if not pb.is_model_ready(self._engine, self._version):
            with contextlib.suppress(pb.TritonModelException):
                pb.load_model(self._engine)
        while not pb.is_model_ready(self._engine, self._version) and time.monotonic() < deadline:
            time.sleep(0.05)
        self._has_engine = True

    async def _answer(self, request: Any) -> Any:
        """Whatever goes wrong concerns this request, and not those that were merged with it."""
        try:
            names = sorted(request.requested_output_names())
            pieces = [self._request(piece, names) for piece in self._cut(request.inputs())]
            replies = await asyncio.gather(*(piece.async_exec() for piece in pieces))
            if failed := next((reply for reply in replies if reply.has_error()), None):
                return pb.InferenceResponse(error=failed.error())
            return pb.InferenceResponse([self._join(each.name(), replies) for each in replies[0].output_tensors()])
        except (pb.TritonModelException, ValueError) as error:
            return pb.InferenceResponse(error=pb.TritonError(str(error)))

    def _cut(self, inputs: list[Any]) -> list[list[Any]]:
        rows = int(inputs[0].shape()[0]) if inputs else 0
        if rows <= self._limit:
            return [inputs]
        views = {tensor.name(): _view(tensor) for tensor in inputs}
        return [
            [_tensor(name, values[start : start + self._limit], code) for name, (values, code) in views.items()]
            for start in range(0, rows, self._limit)
        ]

    def _request(self, inputs: list[Any], outputs: list[str]) -> Any:
        return pb.InferenceRequest(
            model_name=self._engine,
            model_version=int(self._version),
            inputs=inputs,
            requested_output_names=outputs,
            preferred_memory=self._in_memory,
        )

    def _join(self, name: str, replies: list[Any]) -> Any:
        parts, codes = zip(*(_view(pb.get_output_tensor_by_name(reply, name)) for reply in replies), strict=True)
        if len({part.shape[1:] for part in parts}) > 1:
            raise ValueError(
                f"output {name} has another shape for each part of the request, so the parts cannot be joined; "
                f"send at most {self._limit} rows at a time while the model is quarantined"
            )
        return _tensor(name, np.concatenate(parts), codes[0])
