"""What an ONNX file tells without a session."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from validator.system.files import Stamp, stamp
from validator.tensors import Signature


@dataclass(frozen=True)
class OnnxSource:
    path: Path
    signature: Signature
    stamps: Mapping[Path, Stamp | None]
    """Of the file and its external weights, each taken before it was read."""

    def is_unchanged(self) -> bool:
        return all(stamp(path) == before for path, before in self.stamps.items())
