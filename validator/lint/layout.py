"""Read each folder of a model repository, and check its name, backend, versions and files."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from validator.core.errors import UsageError
from validator.core.paths import is_url, shown
from validator.lint.findings import Caution, Error, Finding, Problems
from validator.repository.config import ConfigError
from validator.repository.config.splitting import engine_behind, own_name, own_version_policy, rejoined
from validator.repository.config.traits import members_of
from validator.repository.files import version_number
from validator.repository.folder import DATA_FOLDERS, FORMATS, ModelFolder, read_folder

_NEEDS_PLATFORM = ("tensorflow", "tensorrt", "onnxruntime", "pytorch")
_OTHER_BACKENDS = ("dali", "fil", "identity", "repeat", "square", "tensorrtllm", "vllm")
_MISSPELT = {"onnx": "onnxruntime", "trt": "tensorrt", "torch": "pytorch"} | {
    spelling: entry.backend for entry in FORMATS for spelling in (entry.backend, entry.platform) if spelling
}
_LFS_POINTER = b"version https://git-lfs"
_LARGEST_VERSION = 2**63 - 1


@dataclass(frozen=True)
class Repository:
    path: Path
    models: dict[str, ModelFolder | None]
    """By folder name. None for a folder or config that cannot be read."""
    unread: tuple[Finding, ...]
    """Why not."""

    @cached_property
    def members(self) -> dict[str, list[str]]:
        return {name: members_of(model.written) for name, model in self.models.items() if model}

    def rejoined(self, model: ModelFolder) -> ModelFolder | None:
        """The model as a cap would have left it. None unless it is a splitter whose second model has a config."""
        engine = self.models.get(engine_behind(model.written))
        if engine is None or engine.config_file is None:
            return None
        return replace(model, written=rejoined(model.written, engine.written), is_rejoined=True)

    def unsplit(self) -> "Repository":
        """As after a release: each split model runs the plan in its own folder, at the limit that clients have."""
        models = {name: model for name, model in self.models.items() if own_name(name) == name}
        for name, model in models.items():
            if model and (whole := self.rejoined(model)):
                whole.written.max_batch_size = model.written.max_batch_size
                models[name] = whole
        return replace(self, models=models)


def read_repository(path: Path, config_name: str | None = None) -> Repository:
    models: dict[str, ModelFolder | None] = {}
    unread = []
    for folder in _model_folders(path):
        models[folder.name] = None
        try:
            model = read_folder(folder, config_name)
            own_version_policy(model.written)  # `rejoined` reads it too, where nobody could say whose it is.
            models[folder.name] = model
        except ConfigError as error:
            unread.append(Finding.of(folder.name, _code_for(error), str(error)))
        except OSError as error:
            unread.append(unreadable(folder.name, error))
    return Repository(path, models, tuple(unread))


def unreadable(name: str, error: OSError) -> Finding:
    return Finding.of(name, Error.UNREADABLE, f"cannot read {error.filename}: {error.strerror}")


def _code_for(error: ConfigError) -> Error:
    if "no field named" in str(error):
        return Error.UNKNOWN_FIELD
    return Error.UNREADABLE if error.problem.startswith("cannot be read") else Error.CONFIG_SYNTAX


def _model_folders(path: Path) -> list[Path]:
    if is_url(path):
        raise UsageError(f"{shown(path)} is not on this machine; download the repository, and give its folder")
    try:
        folders = sorted(entry for entry in path.iterdir() if entry.is_dir())
        is_one_model = _looks_like_a_model(path) and not any(map(_looks_like_a_model, folders))
    except OSError as error:
        raise UsageError(
            f"cannot read {path}: {error.strerror}; give the folder that holds one folder for each model"
        ) from None
    if is_one_model:
        holder = shown(path.resolve()).rpartition("/")[0]
        raise UsageError(f"{shown(path)} is one model's folder; give the repository that holds it, {holder}")
    return folders


def _looks_like_a_model(folder: Path) -> bool:
    return any(
        entry.name == "config.pbtxt" or (entry.name.isdecimal() and entry.is_dir()) for entry in folder.glob("*")
    )


def is_stray(model: ModelFolder) -> bool:
    return not model.config_file and not model.versions_present


def check_name(model: ModelFolder) -> Problems:
    if model.written.name and model.written.name != model.name:
        yield Error.NAME_MISMATCH, f"the config's name is {model.written.name!r}; name the folder so, or remove `name`"


def check_backend(model: ModelFolder) -> Problems:
    backend, platform = model.config.backend, model.config.platform
    platforms = [entry.platform for entry in FORMATS if entry.backend == backend]
    if platform == "ensemble":
        if backend:
            yield Error.BACKEND, f"an ensemble has no backend, but this one has {backend!r}; remove `backend`"
    elif not backend and platform:
        known = ", ".join([*(entry.platform for entry in FORMATS if entry.platform), "ensemble"])
        yield Error.BACKEND, f"platform {platform!r} is unknown; use one of {known}, or set `backend` instead"
    elif not backend:
        searched = f" from the files in {model.subfolders[0]}/" if model.subfolders else ""
        yield Error.BACKEND, f"Triton cannot tell the backend{searched}; set `backend` in config.pbtxt"
    elif backend in _NEEDS_PLATFORM and platform not in platforms:
        yield Error.BACKEND, f"backend {backend!r} does not go with platform {platform!r}; use {platforms[0]!r}"
    elif not platforms and backend not in _OTHER_BACKENDS and not any(model.folder.glob("**/libtriton_*.so")):
        if meant := _MISSPELT.get(backend.lower()):
            yield Error.BACKEND, f"there is no backend {backend!r}; write {meant!r}"
        else:
            yield Caution.CUSTOM_BACKEND, f"backend {backend!r} is not one of NVIDIA's; the server must provide it"


def check_versions(model: ModelFolder) -> Problems:
    if model.files_may_change:
        return
    for name in model.subfolders:
        number = version_number(name)
        if number is None and name not in DATA_FOLDERS and name.lstrip("vV").isdecimal():
            yield Caution.IGNORED_VERSION, f"Triton ignores {name}/; a version is a number with no leading zero"
        elif number is not None and abs(number) > _LARGEST_VERSION:
            yield Error.NO_VERSION, f"{name}/ is too large a number for a version; rename it"
    absent = sorted(set(model.written.version_policy.specific.versions) - set(model.versions_present))
    if not model.versions_present:
        hint = "; an ensemble needs one too, and Git keeps no empty folder" if model.is_ensemble else ""
        yield Error.NO_VERSION, f"there is no version folder; create 1/{hint}"
    elif not model.versions:
        yield Error.NO_VERSION, f"version_policy selects none of the versions present, {model.versions_present}"
    elif absent:
        yield Caution.IGNORED_VERSION, f"version_policy names {absent}, which have no folder"


def check_model_files(model: ModelFolder) -> Problems:
    config = model.config
    has_known_file = config.backend in {entry.backend for entry in FORMATS} and not config.runtime
    if model.files_may_change or model.is_ensemble or not has_known_file:
        return
    for version in model.versions:
        folder = model.folder / str(version)
        names = [config.default_model_filename, *config.cc_model_filenames.values()]
        present = [folder / name for name in names if (folder / name).exists()]
        if not folder.is_dir():
            name = next(name for name in model.subfolders if version_number(name) == version)
            yield Error.MISSING_FILE, f"Triton takes {name}/ for version {version} and looks in {version}/; rename it"
        elif not present:
            held = ", ".join(sorted(entry.name for entry in folder.iterdir())[:5]) or "nothing"
            what = "is a link to nothing" if (folder / names[0]).is_symlink() else f"is missing (there is {held})"
            yield Error.MISSING_FILE, f"{version}/{names[0]} {what}; add it, or set `default_model_filename`"
        for path in present:
            yield from _check_model_file(model, path, f"{version}/{path.name}")


def _check_model_file(model: ModelFolder, path: Path, shown: str) -> Problems:
    if path.is_dir():
        if model.config.backend == "onnxruntime" and not (path / "model.onnx").is_file():
            yield Error.MISSING_FILE, f"{shown} is a folder, so it must hold a model.onnx"
        elif model.config.backend in ("tensorrt", "python"):
            yield Error.BAD_MODEL_FILE, f"{shown} is a folder; it must be a file"
    elif is_lfs_pointer(path):
        yield Error.BAD_MODEL_FILE, f"{shown} is a Git LFS pointer, not the model; run `git lfs pull`"
    elif model.config.backend == "tensorrt" and path.stat().st_size == 0:
        yield Caution.EMPTY_PLAN, f"{shown} is empty; build the engine before Triton starts"


def is_lfs_pointer(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_LFS_POINTER)) == _LFS_POINTER


def check_other_files(model: ModelFolder) -> Problems:
    for path in sorted(model.folder.iterdir()):
        if "config.pbtxt".startswith(path.name) and path.name != "config.pbtxt":
            yield Caution.IGNORED_FILE, f"the name {path.name!r} keeps Triton from noticing changes here; rename it"
        elif not model.config_file and path.is_file() and path.name.lower().startswith("config."):
            yield Caution.IGNORED_FILE, f"Triton ignores {path.name}; the config must be named config.pbtxt"
    for version in [] if model.config_file else model.versions:
        if (model.folder / str(version) / "config.pbtxt").exists():
            yield Caution.IGNORED_FILE, f"Triton ignores {version}/config.pbtxt; move it up one folder"
