"""A dataclass that holds arrays, as an `.npz` file. One member is JSON, and names the others. Nothing is pickled."""

import io
import json
import zipfile
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from validator.core.strings import string_tensor
from validator.core.tensors import BFLOAT16, TRITON_NAMES, Array

_T = TypeVar("_T")
_INDEX = "index.json"


class NewerFormat(ValueError):
    pass


def to_npz(value: object, format: int) -> bytes:
    arrays: dict[str, Array] = {}

    def stored(values: Array) -> dict[str, Any]:
        """NumPy has no name for bf16, and would pickle strings."""
        entry: dict[str, Any] = {"array": str(len(arrays)), "shape": values.shape}
        if values.dtype == object:
            entry["lengths"], values = list(map(len, values.flat)), np.frombuffer(b"".join(values.flat), np.uint8)
        arrays[entry["array"]] = values.astype(np.float32) if values.dtype == BFLOAT16 else values
        return entry

    index, file = {"format": format, **msgspec.to_builtins(value, enc_hook=stored)}, io.BytesIO()
    np.savez(file, **arrays)  # type: ignore[arg-type]
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr(_INDEX, json.dumps(index))
    return file.getvalue()


def from_npz(kind: type[_T], path: Path, format: int, most_bytes: int) -> _T:
    """Raises OSError if the file cannot be opened, and ValueError for anything else."""

    def loaded(_: type, entry: dict[str, Any]) -> Array:
        with archive.open(f"{entry['array']}.npy") as member:
            values = np.lib.format.read_array(member, allow_pickle=False)
        if values.dtype not in TRITON_NAMES:
            raise ValueError(f"an array has the type {values.dtype}")
        if "lengths" in entry:
            return string_tensor(list(map(io.BytesIO(values.tobytes()).read, entry["lengths"])), entry["shape"])
        return values.reshape(entry["shape"])

    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                if sum(member.file_size for member in archive.infolist()) > most_bytes:
                    raise ValueError(f"it unpacks to over {most_bytes:,} bytes")
                if (index := json.loads(archive.read(_INDEX)))["format"] > format:
                    raise NewerFormat(f"it is in format {index['format']}, from a newer triton-validator")
                return msgspec.convert(index, kind, dec_hook=loaded)
        except NewerFormat:
            raise
        except Exception as error:  # On damaged bytes, zipfile and NumPy raise a dozen unrelated exceptions.
            raise ValueError(str(error)[:200] or type(error).__name__) from None
