"""A folder for each batch that went wrong, with what a TensorRT bug report needs, kept within a size."""

import itertools
import json
import logging
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from validator.core.errors import UsageError
from validator.core.paths import url_of
from validator.core.results import Evidence, ModelResult, Report
from validator.core.results_json import result_json
from validator.core.strings import byte_size
from validator.core.tensors import TRITON_NAMES, Array, Tensors
from validator.core.text import printable
from validator.report import replay
from validator.report.privacy import PRIVATE_FOLDER, create, holds_samples
from validator.report.wording import coverage, title
from validator.triton.wire import raw_bytes

SCHEMA = 1
_README = "README.txt"
_COPIES = 3
"""A tensor is written raw and as base64, which may also widen it."""
_ABOUT_ENGINES = (
    "",
    "A bug report also needs the ONNX file, the command that built the engine, the TensorRT version that Triton",
    "runs, and the output of nvidia-smi on its host. The inputs may be your own samples: look before you share.",
    "",
    "Run these in this folder. The engine loads only on the TensorRT version and GPU type that built it.",
)
_ABOUT_PIPELINES = (
    "",
    "Each BYTES value follows its length in 4 bytes, as Triton takes it. A text output is kept as INT32 labels, which",
    "are equal where the texts are. The inputs may be your own samples: look before you share.",
)

MANIFEST = "evidence.json"
KIND = "triton-validator evidence"
_MANIFEST_BYTES = 2**20

log = logging.getLogger(__name__)


def write_evidence(report: Report, folder: Path, *, keep_bytes: int | None = None) -> list[Path]:
    """Returns the new bundles. With `keep_bytes`, our oldest bundles in `folder` are deleted beyond that size."""
    bundles = []
    try:
        for result in report.models:
            if result.evidence:
                bundles.append(_write_bundle(report, result, result.evidence, folder, keep_bytes))
                if keep_bytes is not None:
                    prune(folder, keep_bytes)
    except OSError as error:
        raise UsageError(f"cannot write evidence to {folder}: {error.strerror}; choose another folder") from None
    return [bundle for bundle in bundles if bundle.exists()]


def _write_bundle(
    report: Report, result: ModelResult, evidence: Evidence, folder: Path, keep_bytes: int | None
) -> Path:
    parts = {"input": evidence.inputs, "served": evidence.outputs, "expected": replay.expected_as_served(evidence)}
    commands = [replay.check_command(result, report.triton, report.versions.get("image"))]
    files: dict[str, Iterable[bytes]] = {}
    size = _COPIES * sum(byte_size(values) for tensors in parts.values() for values in tensors.values())
    if keep_bytes is None or size <= keep_bytes:
        if replay.suits_tensorrt_tools(result, evidence):
            commands = [*replay.replay_commands(result, evidence), *commands]
            files |= replay.polygraphy_files(evidence)
        for part, tensors in parts.items():
            files |= {file: _raw(tensors[name]) for name, file in replay.raw_files(part, tensors).items()}
    described = {part: _describe(part, tensors, saved=bool(files)) for part, tensors in parts.items()}
    files[_README] = [_readme(report, result, evidence, described, commands).encode(errors="backslashreplace")]
    private = holds_samples(evidence)
    bundle = _new_folder(folder, result, private)
    manifest = {
        "schema": SCHEMA,
        "kind": KIND,
        "folder": bundle.name,
        "written_at": time.time(),
        "files": [MANIFEST, *files],
        "triton": report.triton,
        "versions": dict(report.versions),
        "result": result_json(result),
        "failing": {key: getattr(evidence, key) for key in ("output", "row", "size", "expected_from")},
        "samples": list(evidence.sources),
        "tensors": described,
        "commands": {command.name: command.line for command in commands},
    }
    # The manifest goes first, so that what a crash leaves behind is still known to be ours.
    _fill(bundle, {MANIFEST: [json.dumps(manifest, indent=2).encode()], **files}, private)
    return bundle


def _raw(values: Array) -> Iterable[bytes]:
    yield raw_bytes(values)


def _new_folder(folder: Path, result: ModelResult, private: bool) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    stem = f"{replay.slug(result.name)}-v{replay.slug(result.version)}-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}"
    numbers, bundle = itertools.count(2), folder / stem
    while True:
        try:
            bundle.mkdir(PRIVATE_FOLDER if private else 0o777)
        except FileExistsError:
            bundle = folder / f"{stem}-{next(numbers)}"
        else:
            return bundle


def _fill(bundle: Path, files: Mapping[str, Iterable[bytes]], private: bool) -> None:
    try:
        for name, pieces in files.items():
            with create(bundle / name, private=private) as file:
                file.writelines(pieces)
    except BaseException:
        shutil.rmtree(bundle, ignore_errors=True)
        raise


def _describe(part: str, tensors: Tensors, saved: bool) -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "type": TRITON_NAMES[tensors[name].dtype],
            "shape": list(tensors[name].shape),
            "file": file if saved else None,
        }
        for name, file in replay.raw_files(part, tensors).items()
    ]


def _readme(
    report: Report,
    result: ModelResult,
    evidence: Evidence,
    described: Mapping[str, Sequence[Mapping[str, Any]]],
    commands: Sequence[replay.Command],
) -> str:
    reference = result.reference and f"{result.reference.source} ({result.reference.provider})"
    is_engine = replay.suits_tensorrt_tools(result, evidence)
    elsewhere = url_of(result.engine_path) if result.engine_path else "not seen"
    engine = {
        "Engine": f"{elsewhere}; copy it into this folder as model.plan" if elsewhere else result.engine_path,
        "Engine SHA-256": result.engine_sha256 or "unknown",
    }
    facts = {
        "Failing": f"output {evidence.output}, row {evidence.row} of batch {evidence.size}",
        "Expected": "the reference's answers" if evidence.expected_from == "reference" else "each sample sent alone",
        **({"Sample": result.failing_sample} if result.failing_sample else {}),
        "Reference": reference or "none",
        **(engine if is_engine else {}),
        "Seed": result.seed,
        "Versions": ", ".join(f"{name} {version}" for name, version in report.versions.items()) or "unknown",
    }
    lines = [f"{title(result)} is {result.verdict}: {result.reason}"]
    lines += [*(f"{label}: {text}" for label, text in coverage(result).items()), ""]
    lines += [f"{label + ':':16}{value}" for label, value in facts.items()]
    lines += ["", "Tensors, as raw little-endian values in row-major order:"]
    lines += [
        f"  {part:9}{tensor['name']} {tensor['type']} {tensor['shape']}: {tensor['file'] or 'too large to keep'}"
        for part, tensors in described.items()
        for tensor in tensors
    ]
    lines += _ABOUT_ENGINES if is_engine else _ABOUT_PIPELINES
    # An escaped name would be another name, so commands stay exactly as quoted.
    return "\n".join([*map(printable, lines), *(f"\n# {each.purpose}\n{each.line}" for each in commands), ""])


@dataclass(frozen=True)
class _Bundle:
    path: Path
    model: str
    written_at: float
    files: tuple[Path, ...]
    size: int


def prune(folder: Path, keep_bytes: int) -> None:
    """Oldest first, but each model's newest last of all: one flapping model must not push out the others."""
    bundles = sorted(_bundles(folder), key=lambda bundle: bundle.written_at)
    newest = {bundle.model: bundle for bundle in bundles}
    excess = sum(bundle.size for bundle in bundles) - keep_bytes
    for bundle in sorted(bundles, key=lambda bundle: newest[bundle.model] is bundle):
        if excess <= 0:
            return
        try:
            # The manifest goes last, so that a deletion that was cut short is finished next time.
            for file in sorted(bundle.files, key=lambda file: file.name == MANIFEST):
                file.unlink(missing_ok=True)
            bundle.path.rmdir()
        except OSError as error:
            log.warning("cannot delete the old evidence in %s: %s", bundle.path, error.strerror)
        else:
            excess -= bundle.size


def _bundles(folder: Path) -> Iterator[_Bundle]:
    for path in folder.iterdir():
        try:
            if bundle := _ours(path):
                yield bundle
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            continue


def _ours(path: Path) -> _Bundle | None:
    """A bundle that someone renamed, copied or added to has become theirs."""
    if path.is_symlink() or not (path / MANIFEST).is_file() or (path / MANIFEST).stat().st_size > _MANIFEST_BYTES:
        return None
    manifest, files = json.loads((path / MANIFEST).read_bytes()), tuple(path.iterdir())
    if manifest["kind"] != KIND or manifest["folder"] != path.name:
        return None
    if any(file.name not in manifest["files"] or file.is_symlink() or not file.is_file() for file in files):
        return None
    size = sum(file.stat().st_size for file in files)
    return _Bundle(path, str(manifest["result"]["name"]), float(manifest["written_at"]), files, size)
