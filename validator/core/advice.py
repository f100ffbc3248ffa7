"""What to do next about a fault, and what a bug report about it needs to name."""

import importlib.metadata
import platform
import shlex
from collections.abc import Sequence
from pathlib import Path

from validator.core.paths import shown, tree_of
from validator.core.results import ModelResult
from validator.core.text import printable

_PACKAGES = ("triton-validator", "onnxruntime-gpu", "onnxruntime", "tensorrt", "tritonclient", "numpy")


def repair_command(result: ModelResult, precision: str | None, config_name: str | None = None) -> str | None:
    if result.is_pipeline or result.blames_export:
        return None
    if not (result.verdict.faulty and result.evidence and result.reference and result.reference.onnx_path):
        return None
    source, where = result.reference.onnx_path, ""
    if tree := tree_of(source):
        source, where = source.relative_to(tree), f"  # in a download of {printable(shown(tree))}"
    command = ["triton-validator", "repair", str(source)]
    has_rows = result.evidence.has_batch_axis
    leading = {values.shape[:1] for values in result.evidence.inputs.values()}
    if has_rows and not result.max_batch_size and len(leading) > 1:  # No flag says that a batch shares an input.
        return None
    for name, values in result.evidence.inputs.items():
        if shape := values.shape[has_rows:]:
            command += ["--shape", f"{name}:{'x'.join(map(str, shape))}"]
    limit = max(result.max_batch_size or 0, result.evidence.size) if has_rows else 0
    command += ["--max-batch-size", str(limit), "--name", result.name]
    command += ["--precision", precision] if precision else []
    command += ["--model-config-name", config_name] if config_name else []
    return shlex.join([*command, "--output", f"{'../' if tree else ''}repaired-{result.name}"]) + where


def repository_of(result: ModelResult) -> Path | None:
    """The engine's file may lie deeper than its version folder, as in `1/model.onnx/model.onnx`."""
    folders = list(result.engine_path.parents) if result.engine_path else []
    versions = (folder for folder in folders if (folder.parent.name, folder.name) == (result.name, result.version))
    return next((folder.parents[1] for folder in versions), folders[2] if folders else None)


def quarantine_command(name: str, how: Sequence[str], triton: str, repository: Path | str | None) -> str:
    command = ["triton-validator", "quarantine", *how]
    command += ["--triton", triton] if triton else ["--offline"]
    command += ["--repository", shown(repository)] if repository else []
    return shlex.join([*command, *["--"] * name.startswith("-"), name])


def software_versions(triton: str) -> dict[str, str]:
    versions = {"triton": triton, "python": platform.python_version()}
    for package in _PACKAGES:
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue
    return versions
