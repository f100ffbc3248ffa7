"""Find a model's files in the repositories, its reference, and the hash that names its engine. Nothing here writes."""

import hashlib
import os
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from validator.core.advice import repository_of
from validator.core.errors import BucketError, UsageError
from validator.core.results import ModelResult
from validator.core.settings import Settings
from validator.repository.buckets.files import changed_at, outage_of, refresh, sha256_of
from validator.repository.config import ConfigError, ModelConfig, config_path, read_config
from validator.repository.config.splitting import engine_behind
from validator.repository.config.traits import is_onnx, model_file_name, uses_tensorrt

_SHADOW_ENDINGS = ("_shadow", "_onnx", "_ort")
_ENGINE_ENDINGS = ("_trt", "_tensorrt", "_plan")

HIDDEN_PREFIX = "triton-validator-rolled-back-"
"""A rollback moves version 2 to this name plus `2`, inside the folder of the version that takes its place.

Whoever deletes it there has Triton reload that version. Anywhere else in the model's folder, the deletion would have
Triton update the model in place, which crashes its TensorRT backend."""

ONE_DEPLOYMENT_SECONDS = 0.05
"""Files that changed this close together came together: no load was in between."""


def open_repositories(settings: Settings) -> None:
    """Catch up with any bucket, and refuse a repository that cannot be read."""
    refresh(settings.repository, settings.bucket_cache_size, retry=True)
    with suppress(BucketError):  # It concerns only the models that name such a reference, and their checks say so.
        refresh(settings.reference_paths, settings.bucket_cache_size, retry=True)
    for repository in settings.repository:
        if not os.access(repository, os.R_OK | os.X_OK) or not repository.is_dir():
            raise UsageError(
                f"--repository: {repository} is not a readable folder; give the path as this process sees it"
            )


def model_folder(repositories: Sequence[Path], name: str) -> Path | None:
    if name in ("", ".", "..") or "/" in name:
        return None
    return next(
        (root / name for root in repositories if os.access(root / name, os.X_OK) and (root / name).is_dir()), None
    )


def outage_for(repositories: Sequence[Path], name: str) -> str:
    """Why the model's files are not known. A model on a disk needs no bucket."""
    folder = model_folder(repositories, name)
    return outage_of([folder] if folder else repositories)


def existing_file(path: Path) -> Path | None:
    """Triton also takes a folder with the model's file name that holds `model.onnx` and its weights."""
    return next((file for file in (path, path / "model.onnx") if os.access(file, os.F_OK) and file.is_file()), None)


def shadow_names(name: str) -> list[str]:
    """The names that an engine's ONNX sibling may have, most specific first."""
    stems = [name, *(name.removesuffix(ending) for ending in _ENGINE_ENDINGS if name.endswith(ending))]
    return [stem + ending for stem in stems for ending in _SHADOW_ENDINGS]


def versions_on_disk(folder: Path) -> list[str]:
    """As Triton names them, oldest first. Empty if the folder cannot be read."""
    try:
        return list(map(str, version_numbers(subfolders_of(folder))))
    except OSError:
        return []


def hidden_versions(folder: Path) -> dict[str, Path]:
    found = {path.name.removeprefix(HIDDEN_PREFIX): path for path in folder.glob(f"*/{HIDDEN_PREFIX}*")}
    return {name: path for name, path in found.items() if name.isascii() and name.isdecimal()}


def version_folder(folder: Path, version: str) -> Path:
    """Triton may still serve a version that a rollback has moved."""
    home = folder / version
    return home if os.path.lexists(home) else hidden_versions(folder).get(version, home)


def where_it_lies(result: ModelResult) -> ModelResult:
    """With a next step that follows its version's folder to where a rollback has moved it."""
    if not (result.next_step and result.engine_path and (repository := repository_of(result))):
        return result
    home = repository / result.name / result.version
    moved = version_folder(home.parent, result.version)
    return replace(result, next_step=result.next_step.replace(f"{home}/", f"{moved}/"))


def versions_to_serve(folder: Path, config: ModelConfig) -> list[str]:
    return list(map(str, chosen_by_policy(list(map(int, versions_on_disk(folder))), config)))


def subfolders_of(folder: Path) -> tuple[str, ...]:
    return tuple(sorted(entry.name for entry in folder.iterdir() if entry.is_dir()))


def version_numbers(subfolders: Iterable[str]) -> list[int]:
    return sorted({number for name in subfolders if (number := version_number(name)) is not None})


def version_number(name: str) -> int | None:
    """Triton reads the digits at the start of a name, so `2024-10-01` is version 2024. It skips `01`."""
    digits = re.match(r"\s*[-+]?[0-9]+", name)
    return int(digits[0]) if digits and not (name.startswith("0") and len(name) > 1) else None


def chosen_by_policy(present: list[int], config: ModelConfig) -> list[int]:
    policy = config.version_policy
    if policy.HasField("specific"):
        return [version for version in present if version in policy.specific.versions]
    if policy.HasField("latest"):
        return present[max(0, len(present) - policy.latest.num_versions) :]
    # An empty policy means all, and no policy the newest.
    return present if config.HasField("version_policy") else present[-1:]


def engine_files(folder: Path | None, config: ModelConfig, version: str) -> tuple[Path, ...]:
    """Each file that Triton may have opened. `cc_model_filenames` chooses by a GPU that no call reveals."""
    names = dict.fromkeys([*sorted(config.cc_model_filenames.values()), model_file_name(config)])
    home = folder and version_folder(folder, version)
    return tuple(filter(None, (existing_file(home / name) for name in names))) if home else ()


def engine_sha256(files: Sequence[Path]) -> str | None:
    """Of the one file or, among several, of their hashes, so that a change to any of them is a new engine."""
    hashes = list(filter(None, map(sha256_of, files)))
    if not files or len(hashes) < len(files):
        return None
    return hashes[0] if len(hashes) == 1 else hashlib.sha256("".join(hashes).encode()).hexdigest()


def changed_after(files: Iterable[Path], config: Path) -> bool:
    """If so, Triton may have loaded the model in between, and still serve the engine that they replaced."""
    return any(changed_at(file) > changed_at(config) + ONE_DEPLOYMENT_SECONDS for file in files)


def reference_file(settings: Settings, name: str, version: str) -> Path | None:
    """The ONNX source on disk. A file named in the settings is returned even if it is missing."""
    named = settings.for_model(name).reference
    if named and named.path:
        return named.path
    if named:
        is_here = named.model and not named.triton
        return _sibling_file(settings, named.model or "", named.version or version, True) if is_here else None
    folder = model_folder(settings.repository, name)
    newest = folder is None or versions_on_disk(folder)[-1:] == [version]
    files = (_sibling_file(settings, sibling, version, newest) for sibling in shadow_names(name))
    return onnx_file(settings, name, version) or next(filter(None, files), None)


def onnx_file(settings: Settings, name: str, version: str) -> Path | None:
    """The ONNX file in a model's own version folder."""
    if (folder := model_folder(settings.repository, name)) is None:
        return None
    try:
        config = read_config(config_path(folder, settings.model_config_name))
        if engine := engine_behind(config):
            config = read_config(folder.parent / engine / "config.pbtxt")
        file_name = model_file_name(config) if is_onnx(config) else "model.onnx"
    except (ConfigError, OSError):
        file_name = "model.onnx"
    return existing_file(version_folder(folder, version) / file_name)


def _sibling_file(settings: Settings, sibling: str, version: str, newest: bool) -> Path | None:
    folder = model_folder(settings.repository, sibling)
    chosen = matching_version(versions_on_disk(folder), version, newest) if folder else None
    return onnx_file(settings, sibling, chosen) if chosen else None


def matching_version(available: Collection[str], version: str, newest: bool) -> str | None:
    """An older engine has older weights, so only the newest may borrow a shadow with another number."""
    if version in available:
        return version
    return max(available, key=int, default=None) if newest else None


def shadows_of(settings: Settings, name: str, may_be_shadow: Callable[[str], bool] = lambda _: True) -> list[str]:
    """Best first. `may_be_shadow` sifts the guesses; a model that the settings name is taken at their word."""
    if reference := settings.for_model(name).reference:
        return [reference.model] if reference.model and not reference.triton else []
    return list(filter(may_be_shadow, shadow_names(name)))


def can_shadow(config: ModelConfig) -> bool:
    """With the TensorRT accelerator, an ONNX model may share the engine's fault."""
    return is_onnx(config) and not uses_tensorrt(config)
