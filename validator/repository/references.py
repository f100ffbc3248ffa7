"""Find a model's reference without asking Triton: its ONNX source, or the names that a shadow may have."""

from collections.abc import Callable, Collection
from pathlib import Path

from validator.core.settings import Settings
from validator.repository.config import ConfigError, ModelConfig, config_path, read_config
from validator.repository.config.splitting import engine_behind
from validator.repository.config.traits import is_onnx, model_file_name, uses_tensorrt
from validator.repository.files import existing_file, model_folder, shadow_names, versions_on_disk


def reference_file(settings: Settings, name: str, version: str) -> Path | None:
    """The ONNX source on disk. A file named in the settings is returned even if it is missing."""
    named = settings.for_model(name).reference
    if named and named.path:
        return named.path
    if named and named.model:
        return None if named.triton else _sibling_file(settings, named.model, named.version or version, True)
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
    return existing_file(folder / version / file_name)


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
