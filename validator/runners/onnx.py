"""ONNX Runtime as the reference, in a child process so that its crash or its GPU memory never stays with us."""

from __future__ import annotations

import multiprocessing
import subprocess
import threading
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from validator.core.errors import InferenceError, ReferenceUnusable
from validator.core.files import Stamp, stamp
from validator.core.paths import shown, url_of
from validator.core.processes import start_python
from validator.core.results import ReferenceInfo
from validator.core.settings import Settings
from validator.core.strings import as_labels
from validator.core.tensors import Array, Signature, Tensors
from validator.repository.buckets.files import readable
from validator.runners.base import OnnxSource, Reply


class OnnxReference:
    """`close` ends an `infer` that is waiting in another thread."""

    def __init__(self, path: Path, settings: Settings, rounds: bool = False) -> None:
        self._path, self._settings, self._timeout = path, settings, settings.reference_timeout
        self._name = shown(path)
        file, self._stamps_in_bucket = _downloaded(path) if url_of(path) else (path, {})
        self._rounding: OnnxReference | None = None
        self._source: OnnxSource | None = None
        self._provider = ""
        self._lock = threading.RLock()
        self._failure: ReferenceUnusable | None = None
        self._connection, far_end = multiprocessing.Pipe()
        with far_end:
            descriptor = far_end.fileno()
            self._process = start_python("-m", "validator.runners.onnx_worker", str(descriptor), pass_fds=[descriptor])
        self._end = weakref.finalize(self, _end, self._process)  # Also at exit, which waits for no check's thread.
        on_gpu = settings.reference_provider == "auto" and not rounds
        self._connection.send((file.absolute(), int(settings.reference_gpu_memory) if on_gpu else None, rounds))

    def __enter__(self) -> OnnxReference:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._end()
        with self._lock:
            self._connection.close()
        if self._rounding:
            self._rounding.close()

    @property
    def source(self) -> OnnxSource:
        """Does not wait for the session, so ONNX Runtime may yet refuse the file."""
        with self._lock:
            if self._source is None:
                source: OnnxSource = self._while_loading()
                # A download may be dropped from the cache, which is no change to the reference.
                stamps = self._stamps_in_bucket or source.stamps
                self._source = OnnxSource(self._path.absolute(), source.signature, stamps)
            return self._source

    @property
    def signature(self) -> Signature:
        self._await_session()
        return self.source.signature

    @property
    def info(self) -> ReferenceInfo:
        """The provider is the one that gave the last answer."""
        self._await_session()
        return ReferenceInfo(self._name, self._provider, self._path)

    def infer(self, inputs: Tensors) -> Reply:
        with self._lock:
            self._await_session()
            outputs, self._provider = self._exchange({name: _as_text(values) for name, values in inputs.items()})
        return Reply({name: as_labels(each) if _is_text(each) else each for name, each in outputs.items()})

    def infer_rounded(self, inputs: Tensors) -> Reply:
        """In a second child and on the CPU, so that it costs no GPU memory and its failure loses no reference."""
        self._rounding = self._rounding or OnnxReference(self._path, self._settings, rounds=True)
        return self._rounding.infer(inputs)

    def _await_session(self) -> None:
        with self._lock:
            _ = self.source
            self._provider = self._provider or self._while_loading()

    def _while_loading(self) -> Any:
        try:
            return self._exchange(None)
        except InferenceError as error:
            raise self._give_up(f"ONNX Runtime cannot load {self._name}: {error}") from None

    def _exchange(self, message: Tensors | None) -> Any:
        if self._failure:
            raise self._failure
        try:
            if message is not None:
                self._connection.send(message)
            if not self._connection.poll(self._timeout):
                raise self._give_up(
                    f"ONNX Runtime took over {self._timeout:g} s on {self._name}; raise `reference_timeout`"
                )
            result, error = self._connection.recv()
        except (EOFError, OSError):
            status = self._process.wait()
            raise self._give_up(f"ONNX Runtime died on {self._name} with status {status}; it may lack memory") from None
        if error is not None:
            raise InferenceError(" ".join(error.split())[:400])
        return result

    def _give_up(self, reason: str) -> ReferenceUnusable:
        self._process.kill()
        self._failure = ReferenceUnusable(reason)
        return self._failure


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()


def _downloaded(path: Path) -> tuple[Path, dict[Path, Stamp | None]]:
    from validator.repository.onnx_file import BadOnnx, weight_files

    try:
        stamps = {path: stamp(path)}
        weights = weight_files(path)
        stamps |= {each: stamp(each) for each in weights}
        return readable(path, weights), stamps
    except BadOnnx as error:
        raise ReferenceUnusable(str(error)) from None


def _is_text(values: object) -> bool:
    return isinstance(values, np.ndarray) and values.dtype == object


def _as_text(values: Array) -> Array:
    """ONNX Runtime would take `bytes` for the way that Python prints them."""
    if not _is_text(values):
        return values
    return np.array([each.decode(errors="replace") for each in values.flat], object).reshape(values.shape)
