"""Find the model that an ONNX file is the source of, so that its replacement keeps the same name and config."""

import re
from dataclasses import dataclass
from pathlib import Path

from validator.core.errors import UsageError
from validator.core.paths import url_of
from validator.core.settings import Settings
from validator.engines.inspection import built_with
from validator.quarantine.rules.text import plain
from validator.repository import config as modelconfig
from validator.repository.config import ConfigError, ModelConfig, read_config
from validator.repository.config.splitting import engine_behind, rejoined
from validator.repository.config.traits import is_plan
from validator.repository.files import engine_files, model_folder, shadow_names, versions_on_disk
from validator.repository.folder import read_folder


@dataclass(frozen=True)
class Served:
    name: str
    version: str = "1"
    folder: Path | None = None
    """The model's folder in a repository, where one was found."""
    config: bytes | None = None
    """Serialized, because Triton's message class cannot be pickled for a child process."""
    config_file: Path = Path("config.pbtxt")
    """Within the folder. Under `--model-config-name` it may be another."""
    built_with: str | None = None
    """The version of TensorRT that the served plan names."""


def find_served(onnx_path: Path, name: str | None, config_path: Path | None, settings: Settings) -> Served:
    if name is not None and (name in ("", ".", "..") or "/" in name):
        raise UsageError(f"--name: {name!r} cannot name a model's folder; choose another")
    name = name or _named_in(settings, onnx_path)
    if config_path is not None:
        file = config_path.absolute()
        is_named = file.parent.name == "configs" and versions_on_disk(file.parents[1])
        folder = file.parents[1] if is_named else file.parent
        try:
            config = _own_config(read_config(file), folder)
        except ConfigError as error:
            raise UsageError(f"--model-config: {error}") from None
        file = file if is_named else modelconfig.config_path(folder, settings.model_config_name)
        return _served(name or config.name or folder.name, folder, config, file, onnx_path)
    for folder in _likely_folders(onnx_path, name, settings):
        if (found := _plan_config(folder, settings)) is not None:
            file = modelconfig.config_path(folder, settings.model_config_name)
            return _served(name or folder.name, folder, found, file, onnx_path)
    return Served(name or re.sub(r"[^\w.-]", "_", onnx_path.stem).lstrip(".") or "model")


def _served(name: str, folder: Path, config: ModelConfig, file: Path, onnx_path: Path) -> Served:
    version = _version(folder, onnx_path)
    # Under a fallback the config names the ONNX file.
    plans = (*engine_files(folder, config, version), folder / version / "model.plan")
    within = Path("config.pbtxt") if file.parent == folder else Path("configs", file.name)
    tensorrt = next(filter(None, map(built_with, plans)), None)
    return Served(name, version, folder, config.SerializeToString(), within, tensorrt)


def _own_config(config: ModelConfig, folder: Path) -> ModelConfig:
    """A split has moved most of it to a second model."""
    engine = engine_behind(config)
    return rejoined(config, read_config(folder.parent / engine / "config.pbtxt")) if engine else plain(config)


def _named_in(settings: Settings, onnx_path: Path) -> str | None:
    references = {name: own.reference.path for name, own in settings.models.items() if own.reference}
    return next((name for name, path in references.items() if path and path.resolve() == onnx_path.resolve()), None)


def _likely_folders(onnx_path: Path, name: str | None, settings: Settings) -> list[Path]:
    """The named model, the model whose version folder holds the file, and the one whose shadow does."""
    # What stands for a bucket holds placeholders, which must not be copied as a model's files.
    local = [repository for repository in settings.repository if not url_of(repository)]
    named = model_folder(local, name) if name else None
    folders = [named] if named else []
    if version := _version_folder(onnx_path):
        home = version.parent
        siblings = sorted(home.parent.glob("*"), key=lambda folder: (folder.name != name, folder.name))
        folders += [home, *(folder for folder in siblings if home.name in shadow_names(folder.name))]
    return folders


def _version_folder(onnx_path: Path) -> Path | None:
    """Triton also takes a folder called model.onnx that holds the file and its weights."""
    return next((folder for folder in onnx_path.parents[:2] if folder.name.isdecimal()), None)


def _plan_config(folder: Path, settings: Settings) -> ModelConfig | None:
    """Under a fallback the config names ONNX Runtime, and only the plan shows that this is the engine's folder."""
    try:
        model = read_folder(folder, settings.model_config_name)
        if engine_behind(model.written):
            return _own_config(model.written, folder)
    except (ConfigError, OSError):
        return None
    return model.written if model.config_file and (is_plan(model.config) or model.holds_plan) else None


def _version(folder: Path, onnx_path: Path) -> str:
    """Clients may pin it."""
    versions, own = versions_on_disk(folder), _version_folder(onnx_path)
    return own.name if own and own.parent == folder and own.name in versions else (versions or ["1"])[-1]
