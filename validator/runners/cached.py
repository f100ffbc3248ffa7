"""A local ONNX reference that answers from memory where it can, and starts its child process only where it cannot."""

from __future__ import annotations

import pickle
import threading
from pathlib import Path

from validator.core.errors import InferenceError, ReferenceUnusable
from validator.core.paths import shown
from validator.core.results import ReferenceInfo
from validator.core.settings import Settings
from validator.core.tensors import Signature, Tensors
from validator.runners.base import OnnxSource, Reply
from validator.runners.onnx import OnnxReference
from validator.triton.wire import digest

Answer = Tensors | str
"""The outputs, or the words of a refusal."""


class AnswerCache:
    """What one ONNX file answered about one engine's samples."""

    def __init__(self, room: int = 0) -> None:
        self.room = room
        self.clear()

    def clear(self) -> None:
        self.source: OnnxSource | None = None
        self.provider = ""
        self.size = 0
        # Pickled, so that the size is exact and no caller can change an answer.
        self._answers: dict[bytes, bytes] = {}

    def is_usable(self) -> bool:
        return bool(self._answers and self.source and self.source.is_unchanged())

    def get(self, key: bytes) -> Answer | None:
        return pickle.loads(self._answers[key]) if key in self._answers else None

    def add(self, key: bytes, answer: Answer) -> None:
        """All or nothing: one missing answer starts the child anyway, so the rest would only take others' room."""
        if self.room and key not in self._answers:
            self._answers[key] = pickle.dumps(answer)
            self.size += len(self._answers[key])
            if self.size > self.room:
                self._answers, self.size, self.room = {}, 0, 0


class CachedReference:
    """For one check. One thread at a time may `infer`, and another may `close` meanwhile."""

    def __init__(self, path: Path, settings: Settings, cache: AnswerCache) -> None:
        self._path, self._settings, self._cache = path, settings, cache
        if not (cache.is_usable() and cache.source and cache.source.path == path.absolute()):
            cache.clear()
        self._asked: set[bytes] = set()
        self._children: dict[bool, OnnxReference] = {}
        """By whether it simulates rounding."""
        self._closed = False
        self._lock = threading.Lock()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for child in self._children.values():
            child.close()

    @property
    def signature(self) -> Signature:
        """Known before the session has loaded, so the first probes need not wait for it."""
        self._cache.source = self._cache.source or self._live().source
        return self._cache.source.signature

    @property
    def info(self) -> ReferenceInfo:
        if False in self._children or not self._cache.provider:
            return self._live().info
        return ReferenceInfo(shown(self._path), self._cache.provider, self._path)

    def infer(self, inputs: Tensors) -> Reply:
        return self._infer(inputs, rounds=False)

    def infer_rounded(self, inputs: Tensors) -> Reply:
        return self._infer(inputs, rounds=True)

    def _infer(self, inputs: Tensors, rounds: bool) -> Reply:
        key = digest(inputs) + bytes([rounds])
        # Whoever asks twice in one check wants to know whether the graph is random.
        answer = None if key in self._asked else self._cache.get(key)
        self._asked.add(key)
        if answer is None:
            answer = self._run(key, inputs, rounds)
        if isinstance(answer, str):
            raise InferenceError(answer)
        return Reply(answer)

    def _run(self, key: bytes, inputs: Tensors, rounds: bool) -> Answer:
        child, cache = self._live(rounds), self._cache
        try:
            answer: Answer = child.infer(inputs).outputs
        except InferenceError as error:
            answer = str(error)
            if "alloc" in answer.lower():  # A lack of memory may pass, unlike a refusal of the shape.
                raise
        except ReferenceUnusable as error:
            if not rounds:
                raise
            answer = str(error)  # Kept, or each check would try again.
        provider = cache.provider if rounds else child.info.provider
        with self._lock:
            if not self._closed:  # By then the cache may belong to the next check.
                cache.source, cache.provider = cache.source or child.source, provider
                cache.add(key, answer)
        return answer

    def _live(self, rounds: bool = False) -> OnnxReference:
        with self._lock:
            if self._closed:
                raise ReferenceUnusable("the check is over")
            if rounds not in self._children:
                self._children[rounds] = OnnxReference(self._path, self._settings, rounds)
            return self._children[rounds]
