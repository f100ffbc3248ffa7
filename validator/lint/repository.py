"""Read every folder of a model repository."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from validator.core.errors import UsageError
from validator.core.paths import is_url, shown
from validator.lint.findings import Error, Finding
from validator.repository.config import ConfigError
from validator.repository.config.ensembles import members_of
from validator.repository.config.splitting import engine_behind, own_name, own_version_policy, rejoined
from validator.repository.folder import ModelFolder, read_folder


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
