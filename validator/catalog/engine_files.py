"""The files that make up one version's engine, and the hash that names it."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from validator.buckets.files import changed_at, sha256_of
from validator.catalog.repository import existing_file
from validator.modelconfig import ModelConfig
from validator.modelconfig.traits import model_file_name

ONE_DEPLOYMENT_SECONDS = 0.05
"""Files that changed this close together came together: no load was in between."""


def engine_files(folder: Path | None, config: ModelConfig, version: str) -> tuple[Path, ...]:
    """Each file that Triton may have opened. `cc_model_filenames` chooses by a GPU that no call reveals."""
    names = dict.fromkeys([*sorted(config.cc_model_filenames.values()), model_file_name(config)])
    return tuple(filter(None, (existing_file(folder / version / name) for name in names))) if folder else ()


def engine_sha256(files: Sequence[Path]) -> str | None:
    """Of the one file or, among several, of their hashes, so that a change to any of them is a new engine."""
    hashes = list(filter(None, map(sha256_of, files)))
    if not files or len(hashes) < len(files):
        return None
    return hashes[0] if len(hashes) == 1 else hashlib.sha256("".join(hashes).encode()).hexdigest()


def changed_after(files: Iterable[Path], config: Path) -> bool:
    """If so, Triton may have loaded the model in between, and still serve the engine that they replaced."""
    return any(changed_at(file) > changed_at(config) + ONE_DEPLOYMENT_SECONDS for file in files)
