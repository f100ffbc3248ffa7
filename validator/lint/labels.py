"""Rules for label files."""

import functools
import sys
from pathlib import Path
from typing import Any

from validator.lint.findings import Caution, Error, Problems
from validator.lint.releases import refused_by
from validator.repository.buckets.files import readable
from validator.repository.config.traits import type_name
from validator.repository.folder import ModelFolder


def check_labels(model: ModelFolder, release: str | None) -> Problems:
    for output in () if model.files_may_change else model.config.output:
        if not (name := output.label_filename):
            continue
        path = label_path(model.folder, name)
        if not path.is_file():
            yield Error.MISSING_FILE, f"{name}, the label_filename of {output.name!r}, is not in the model's folder"
            continue
        if not is_inside(path, model.folder):
            complaint = f"{name} leads out of the model's folder, which Triton 26.07 refuses; put a copy there"
            yield from refused_by({"26.07": complaint}, release, Error.MISSING_FILE, Caution.LABELS_OUTSIDE)
        content = readable(path).read_bytes()
        # Only a line feed ends a label.
        lines = content.count(b"\n") + bool(content.rpartition(b"\n")[2])
        if lines < (classes := _classes(output)):
            yield (
                Caution.LABELS_SHORT,
                (
                    f"{name} has labels for {lines} of the {classes} classes of {output.name!r}, since Triton takes "
                    "each value of a row for a class; give one on each line"
                ),
            )


def label_path(folder: Path, name: str) -> Path:
    """Triton appends even an absolute name to the model's folder."""
    return folder / name.lstrip("/")


def is_inside(path: Path, folder: Path) -> bool:
    """As Triton 26.07 decides it, after following the links in both."""
    return path.resolve().is_relative_to(folder.resolve())


def _classes(output: Any) -> int:
    """0 unless it holds scores. Triton ranks a whole row at once, and a variable axis has at least one entry."""
    sizes = [size for size in output.dims if size > 1]
    is_scores = sizes and type_name(output.data_type).startswith(("TYPE_FP", "TYPE_BF"))
    return functools.reduce(lambda count, size: min(count * size, sys.maxsize), sizes, 1) if is_scores else 0
