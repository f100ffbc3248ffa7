"""Find a model's reference: the one named in the settings, the ONNX file beside the plan, or a sibling model."""

from collections.abc import Collection
from pathlib import Path

from validator.catalog.repository import existing_file, model_folder, shadow_names, versions_on_disk
from validator.catalog.served import ServedModel, served_model
from validator.errors import ReferenceUnusable
from validator.modelconfig import ConfigError, config_path, read_config
from validator.modelconfig.splitting import engine_behind
from validator.modelconfig.traits import is_onnx, model_file_name, uses_tensorrt
from validator.settings import Settings
from validator.triton.server import TritonServer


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


def sibling_shadow(server: TritonServer, name: str, version: str) -> ServedModel | None:
    for sibling in shadow_names(name):
        served = server.versions(sibling)
        if served and (chosen := _matching_version(served, version, server.versions(name)[-1:] in ([version], []))):
            shadow = served_model(server, sibling, chosen)
            if is_onnx(shadow.config) and not uses_tensorrt(shadow.config):
                return shadow
    return None


def named_shadow(server: TritonServer, name: str, wanted: str | None, engine_version: str) -> ServedModel:
    ready = server.versions(name)
    chosen = _matching_version(ready, wanted or engine_version, newest=wanted is None)
    if chosen is None:
        which = f"version {wanted} of {name}" if wanted else name
        raise ReferenceUnusable(f"Triton at {server.address} does not serve {which}; load it, or correct `reference`")
    shadow = served_model(server, name, chosen)
    if is_onnx(shadow.config) and uses_tensorrt(shadow.config):
        raise ReferenceUnusable(
            f"{name} uses the TensorRT accelerator and may share the fault; remove it from its config"
        )
    return shadow


def _sibling_file(settings: Settings, sibling: str, version: str, newest: bool) -> Path | None:
    folder = model_folder(settings.repository, sibling)
    chosen = _matching_version(versions_on_disk(folder), version, newest) if folder else None
    return onnx_file(settings, sibling, chosen) if chosen else None


def _matching_version(available: Collection[str], version: str, newest: bool) -> str | None:
    """An older engine has older weights, so only the newest may borrow a shadow with another number."""
    if version in available:
        return version
    return max(available, key=int, default=None) if newest else None
