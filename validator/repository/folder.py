"""One model folder, seen as Triton sees it before it asks a backend."""

import contextlib
import copy
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tritonclient.grpc import model_config_pb2

from validator.repository.config import ConfigError, ModelConfig, config_path, read_config, read_content
from validator.repository.config.splitting import engine_behind
from validator.repository.config.traits import uses_tensorrt
from validator.repository.files import chosen_by_policy, model_folder, subfolders_of, version_numbers

DATA_FOLDERS = ("warmup", "initial_state", "configs")


@dataclass(frozen=True)
class _Format:
    backend: str
    platform: str
    file: str


# In the order in which Triton tries them.
FORMATS = (
    _Format("tensorflow", "tensorflow_savedmodel", "model.savedmodel"),
    _Format("tensorflow", "tensorflow_graphdef", "model.graphdef"),
    _Format("tensorrt", "tensorrt_plan", "model.plan"),
    _Format("onnxruntime", "onnxruntime_onnx", "model.onnx"),
    _Format("openvino", "", "model.xml"),
    _Format("pytorch", "pytorch_libtorch", "model.pt"),
    _Format("pytorch", "torch_aoti", "model.pt2"),
    _Format("python", "", "model.py"),
)


@dataclass(frozen=True)
class ModelFolder:
    folder: Path
    written: ModelConfig
    """As in the file; empty where there is none."""
    config_file: Path | None
    text: bytes
    subfolders: tuple[str, ...]
    is_rejoined: bool = False
    """The file is a splitter's, and `written` is the model's own config in its place."""

    @property
    def name(self) -> str:
        return self.folder.name

    @cached_property
    def config(self) -> ModelConfig:
        """With the backend, platform and file name that Triton would fill in."""
        config = copy.deepcopy(self.written)
        if found := self._format:
            config.backend = config.backend or found.backend
            config.platform = config.platform or found.platform
            config.default_model_filename = config.default_model_filename or found.file
        elif not (config.backend or config.platform or config.default_model_filename) and self.name.isprintable():
            config.backend = self.name.partition(".")[2]
        return config

    @cached_property
    def _format(self) -> _Format | None:
        return _format_of(self.written, self.folder / self.subfolders[0] if self.subfolders else None)

    @property
    def is_engine(self) -> bool:
        """Where Triton cannot tell the backend, any plan counts, so that the failed load is reported."""
        untold = not (self._format or self.written.backend or self.written.platform)
        return self.holds_plan if untold else uses_tensorrt(self.config) or bool(engine_behind(self.config))

    @property
    def holds_plan(self) -> bool:
        return any(self.folder.glob("*/model.plan"))

    @property
    def is_ensemble(self) -> bool:
        return bool(self.written.HasField("ensemble_scheduling"))

    @cached_property
    def versions_present(self) -> list[int]:
        return version_numbers(self.subfolders)

    @cached_property
    def versions(self) -> list[int]:
        """Those that the version policy serves."""
        return chosen_by_policy(self.versions_present, self.written)

    def file(self, version: int) -> Path:
        return self.folder / str(version) / str(self.config.default_model_filename)

    @property
    def files_may_change(self) -> bool:
        """A repository agent can fetch, move or decrypt the files before Triton reads them."""
        return any(agent.name != "checksum" for agent in self.written.model_repository_agents.agents)

    @cached_property
    def may_add_anything(self) -> bool:
        """Whether a backend that lint cannot see into may add tensors and settings to the config."""
        if self.config.backend == "python":
            sources = [self.file(version) for version in self.versions]
            return any(b"auto_complete_config" in source.read_bytes() for source in sources if source.is_file())
        return not self.is_ensemble and self.config.backend not in ("tensorrt", "onnxruntime", "pytorch")

    @property
    def may_complete_tensors(self) -> bool:
        """Whether a listed tensor may leave its type or dims to the backend."""
        return self.config.backend == "tensorrt" or self.may_add_anything

    @property
    def batch_size_is_final(self) -> bool:
        """A backend may replace a limit of 0 by its own."""
        onnx_completes = self.config.backend == "onnxruntime" and not (self.config.input and self.config.output)
        return self.config.max_batch_size != 0 or not (self.may_complete_tensors or onnx_completes)


def read_folder(folder: Path, config_name: str | None) -> ModelFolder:
    """Raises `ConfigError` or `OSError`."""
    path = config_path(folder, config_name)
    if not path.exists():
        return _without_config(folder)
    return ModelFolder(folder, read_config(path), path, read_content(path) or b"", subfolders_of(folder))


def find_folder(repositories: Sequence[Path], name: str, config_name: str | None) -> ModelFolder | None:
    """A config that cannot be read counts as none, so that the files still tell what kind of model it is."""
    if (folder := model_folder(repositories, name)) is None:
        return None
    with contextlib.suppress(ConfigError, OSError):
        return read_folder(folder, config_name)
    with contextlib.suppress(OSError):
        return _without_config(folder)
    return None


def _without_config(folder: Path) -> ModelFolder:
    return ModelFolder(folder, model_config_pb2.ModelConfig(), None, b"", subfolders_of(folder))


def _format_of(config: ModelConfig, first_subfolder: Path | None) -> _Format | None:
    """Only the subfolder that sorts first is searched for a model file, be it a version or not."""
    candidates = [entry for entry in FORMATS if config.backend in ("", entry.backend)]
    for entry in candidates:
        if (config.platform and config.platform == entry.platform) or config.default_model_filename == entry.file:
            return entry
        unnamed = not config.platform and not config.default_model_filename
        if unnamed and first_subfolder and os.access(first_subfolder / entry.file, os.F_OK):
            return entry
    return candidates[0] if config.backend not in ("", "tensorflow") and candidates else None
