"""What having the ONNX file at hand adds to a reference."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, runtime_checkable

from validator.core.files import Stamp, stamp
from validator.core.tensors import Signature, Tensors
from validator.runners.base import Reply


@runtime_checkable
class Roundable(Protocol):
    def infer_rounded(self, inputs: Tensors) -> Reply:
        """As `Reference.infer`, with the graph rounded to bf16 after every operator."""


@dataclass(frozen=True)
class OnnxSource:
    """What the file tells without a session."""

    path: Path
    signature: Signature
    stamps: Mapping[Path, Stamp | None]
    """Of the file and its external weights, each taken before it was read."""

    def is_unchanged(self) -> bool:
        return all(stamp(path) == before for path, before in self.stamps.items())
