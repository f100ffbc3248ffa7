"""All settings in one frozen value."""

import difflib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, ByteSize, Field, NonNegativeFloat, NonNegativeInt, ValidationInfo

from validator.core.files import default_state_dir
from validator.core.paths import local_path
from validator.core.settings.base import Address, AnyCase, OneOrMany, PathOrUrl, Section, SettingsPath
from validator.core.settings.connection import ConnectionSettings
from validator.core.settings.model import ModelSettings

Share = Annotated[float, Field(gt=0, le=1)]


class ActingSettings(Section):
    state_dir: SettingsPath = Field(default_factory=default_state_dir)
    """Holds the findings, the quarantines, the journal and the audit log. It must lie outside every repository."""
    dry_run: bool = False
    """Show what would change, and change nothing."""
    model_config_name: str | None = None
    """Triton's `--model-config-name`, which no call reveals; `default` says that Triton has no such flag."""
    control_mode: Annotated[Literal["auto", "explicit", "poll", "none"], AnyCase] = "auto"
    """Triton's `--model-control-mode`. No call tells poll from none, and a dry run makes no call for explicit."""
    poll_wait: NonNegativeFloat = 20
    """Seconds to give a Triton that may be polling to notice a file: above its `--repository-poll-secs`."""
    edit_files: bool = True
    """False leaves even a writable repository alone, so that only config overrides are used."""
    has_python_backend: bool = False
    """Vouches for the backend that `split` needs, where Triton can neither try it first nor is seen using it."""
    has_onnxruntime_backend: bool = False
    """The same, for the backend that `fallback` needs."""
    max_quarantines_per_hour: NonNegativeInt = 5
    """Past this many newly quarantined models in an hour, `serve` only alerts."""
    verify_private_copy: bool = False
    """In explicit mode, check a new engine under a cap on a private copy."""
    restart_container: str | None = None
    """In mode none, the Docker container to restart so that a change takes effect."""
    restart_interval: NonNegativeFloat = 3600
    """The fewest seconds between two restarts of that container."""
    docker_host: str | None = None
    """The Docker daemon for `restart_container`. By default `DOCKER_HOST`, or else the usual socket."""


class ServingSettings(Section):
    listen: Address = "127.0.0.1:8003"
    """Where `serve` answers HTTP."""
    interval: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 300
    """Seconds between checks of an unchanged model."""
    compute_budget: Share = 0.01
    """The share of time that Triton may spend on repeat checks; `interval` stretches to keep within it."""
    probe_duty: Share = 0.5
    """The share of a check's time with a probe in flight; 1 sends probes back to back while no client is seen."""
    reference_cache_bytes: Annotated[ByteSize, Field(ge=0)] = ByteSize(2**28)
    """Memory for the answers of local ONNX references, for all models together; 0 keeps none."""
    evidence: SettingsPath | None = None
    """Where `serve` writes what a TensorRT bug report needs."""
    evidence_bytes: Annotated[ByteSize, Field(gt=0)] = ByteSize(2**30)
    """How much evidence `serve` keeps; the oldest goes first."""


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


def unknown_model_warnings(settings: Settings, existing: Iterable[str]) -> list[str]:
    """`existing` is every known model, selected or not. Only warnings, since one file may serve several servers."""
    names = set(existing)
    by_lower_case = {name.lower(): name for name in sorted(names)}
    warnings = []
    for name in settings.models:
        if name not in names:
            nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0)
            hint = f"; the nearest model is `{by_lower_case[nearest[0]]}`" if nearest else ""
            warnings.append(f"the settings under `models: {name}` are not used, since no model has that name{hint}")
    return warnings
