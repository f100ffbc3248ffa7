"""A reference whose answers are kept on disk: every attempt asks it about the same samples."""

import contextlib
import pickle
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TypeVar, cast

from validator.core.files import write_whole
from validator.core.results import ReferenceInfo
from validator.core.settings import Settings
from validator.core.tensors import Signature, Tensors
from validator.runners.base import Reply
from validator.runners.onnx import OnnxReference
from validator.triton.wire import digest

T = TypeVar("T")


class RememberedReference(contextlib.ExitStack):
    """Starts ONNX Runtime only for a question that no attempt has asked. `folder` is private to this run."""

    def __init__(self, path: Path, settings: Settings, folder: Path) -> None:
        super().__init__()
        self._path, self._settings, self._folder = path, settings, folder

    @cached_property
    def signature(self) -> Signature:
        return self._recall("signature", lambda: self._live.signature)

    @property
    def info(self) -> ReferenceInfo:
        return self._recall("info", lambda: self._live.info)

    def infer(self, inputs: Tensors) -> Reply:
        return self._recall(digest(inputs).hex(), lambda: self._live.infer(inputs))

    def infer_rounded(self, inputs: Tensors) -> Reply:
        return self._recall(f"{digest(inputs).hex()}-rounded", lambda: self._live.infer_rounded(inputs))

    @cached_property
    def _live(self) -> OnnxReference:
        return self.enter_context(OnnxReference(self._path, self._settings))

    def _recall(self, key: str, ask: Callable[[], T]) -> T:
        path = self._folder / key
        if path.exists():
            return cast(T, pickle.loads(path.read_bytes()))
        answer = ask()
        self._folder.mkdir(exist_ok=True)
        write_whole(path, pickle.dumps(answer))
        return answer
