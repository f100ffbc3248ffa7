"""All settings in one frozen value."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, ByteSize, Field, NonNegativeInt, ValidationInfo

from validator.buckets.paths import local_path
from validator.settings.acting import ActingSettings
from validator.settings.base import AnyCase, OneOrMany, PathOrUrl
from validator.settings.connection import ConnectionSettings
from validator.settings.model import ModelSettings
from validator.settings.serving import ServingSettings


def _as_local(path: Path, info: ValidationInfo, is_file: bool = False) -> Path:
    """From here on, a bucket is a folder under `state_dir`."""
    return local_path(path, info.data.get("state_dir", Path()), is_file)


def _with_local_reference(own: ModelSettings, info: ValidationInfo) -> ModelSettings:
    if not (own.reference and own.reference.path):
        return own
    reference = own.reference.model_copy(update={"path": _as_local(own.reference.path, info, is_file=True)})
    return own.model_copy(update={"reference": reference})


_Repository = Annotated[PathOrUrl, AfterValidator(_as_local)]
_Model = Annotated[ModelSettings, AfterValidator(_with_local_reference)]


class Settings(ConnectionSettings, ActingSettings, ServingSettings):
    repository: Annotated[tuple[_Repository, ...], OneOrMany] = ()
    bucket_cache_size: Annotated[ByteSize, Field(gt=0)] = ByteSize(10 * 2**30)
    model: Annotated[tuple[str, ...], OneOrMany] = ()
    exclude: Annotated[tuple[str, ...], OneOrMany] = ()
    load: bool = False
    seed: NonNegativeInt | None = None
    all_sizes: bool = False
    require_reference: bool = False
    max_request_bytes: Annotated[ByteSize, Field(gt=0, lt=2**31)] = ByteSize(2**30)
    reference_provider: Annotated[Literal["auto", "cpu"], AnyCase] = "auto"
    reference_gpu_memory: Annotated[ByteSize, Field(gt=0)] = ByteSize(2**31)
    reference_timeout: Annotated[float, Field(gt=0)] = 300
    defaults: _Model = ModelSettings()
    models: Mapping[str, _Model] = {}

    @property
    def reference_paths(self) -> list[Path]:
        references = (own.reference for own in (self.defaults, *self.models.values()))
        return [each.path for each in references if each and each.path]

    def for_model(self, name: str) -> ModelSettings:
        """The model's own keys, and `defaults` for the rest."""
        own = self.models.get(name, ModelSettings())
        return self.defaults.model_copy(update={key: getattr(own, key) for key in own.model_fields_set})
