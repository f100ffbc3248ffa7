"""Every setting, with its type and default, in one frozen value."""

import difflib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    FiniteFloat,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    model_serializer,
    model_validator,
)

from validator.core.files import default_state_dir
from validator.core.paths import is_url, local_path
from validator.core.results import AgreementKind

_Settings = TypeVar("_Settings", bound="ConnectionSettings")
Precision = Literal["fp32", "tf32", "fp16", "bf16", "int8"]
Share = Annotated[float, Field(gt=0, le=1)]


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", defer_build=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )


def _beside_settings_file(path: Path, info: ValidationInfo) -> Path:
    if is_url(path):
        raise ValueError("only `repository` and `reference` can be in a bucket; give a local path")
    folder: Path = (info.context or {}).get("folder", Path.cwd())
    return folder / path.expanduser()


def _or_in_bucket(path: Path, info: ValidationInfo) -> Path:
    return path if is_url(path) else _beside_settings_file(path, info)


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _one_or_many(value: Any) -> Any:
    return [value] if isinstance(value, str | Path) else value


def _host_and_port(address: str) -> str:
    host, _, port = address.strip().rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise ValueError(f"{address!r} is not HOST:PORT; write it like localhost:8001, with no scheme")
    return address.strip()


AnyCase = BeforeValidator(_lower)
OneOrMany = BeforeValidator(_one_or_many)
SettingsPath = Annotated[Path, AfterValidator(_beside_settings_file)]
PathOrUrl = Annotated[Path, AfterValidator(_or_in_bucket)]
Address = Annotated[str, AfterValidator(_host_and_port)]


class Secret(Section):
    """Where a secret is kept. The value is read when needed, so it never enters the settings or a message."""

    file: SettingsPath | None = None
    env: str | None = None

    @model_validator(mode="after")
    def _names_one_place(self) -> "Secret":
        if (self.file is None) == (self.env is None):
            raise ValueError("give either {file: PATH} or {env: VARIABLE}")
        return self


class Credentials(Section):
    """They belong to one Triton, and no other may be sent them."""

    tls: bool = False
    tls_ca: SettingsPath | None = None
    tls_certificate: SettingsPath | None = None
    tls_key: SettingsPath | None = None
    tls_server_name: str | None = None
    headers: Mapping[str, Secret] = {}

    @model_validator(mode="after")
    def _certificate_has_key(self) -> "Credentials":
        if (self.tls_certificate is None) != (self.tls_key is None):
            raise ValueError("mutual TLS needs both `tls_certificate` and `tls_key`")
        return self


class ConnectionSettings(Credentials):
    triton: Address = "localhost:8001"
    timeout: PositiveFloat = 30
    load_timeout: PositiveFloat = 600

    def for_other_triton(self: _Settings, address: str, credentials: Credentials | None = None) -> _Settings:
        """These settings with all their credentials replaced, by default with none."""
        own = credentials or Credentials()
        return self.model_copy(
            update={"triton": address, **{key: getattr(own, key) for key in Credentials.model_fields}}
        )


class ReferenceSettings(Credentials):
    """An ONNX file, or a model that this or another Triton serves. The credentials are for that other Triton."""

    path: PathOrUrl | None = None
    model: str | None = None
    version: str | None = None
    triton: Address | None = None

    @model_validator(mode="after")
    def _names_one_source(self) -> "ReferenceSettings":
        if bool(self.path) == bool(self.model or self.triton) or (self.path and self.version):
            raise ValueError("give the path of an ONNX file, or `model`, `triton` or both, with an optional `version`")
        if not self.triton and self.model_fields_set & Credentials.model_fields.keys():
            raise ValueError("`headers` and the `tls` keys go here only with `triton`, the address that they are for")
        return self

    @property
    def is_namesake(self) -> bool:
        """The model of the same name on another Triton."""
        return bool(self.triton and not self.model)

    @model_serializer(mode="wrap")
    def _without_credentials(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """A finding keeps a hash of the settings that judged it, and a new certificate is no new judgement."""
        return {key: value for key, value in dump(self).items() if key not in Credentials.model_fields}


class ImageSettings(Section):
    """How a JPEG or PNG file becomes a tensor: (pixel * scale - mean) / std."""

    scale: FiniteFloat | None = None
    """By default 1/255 for a float input and 1 for an integer input."""
    mean: tuple[FiniteFloat, ...] = (0.0,)
    std: tuple[PositiveFloat, ...] = (1.0,)
    layout: Annotated[Literal["auto", "chw", "hwc"], AnyCase] = "auto"
    channels: Annotated[Literal["rgb", "bgr"], AnyCase] = "rgb"


class InputSettings(Section):
    range: tuple[FiniteFloat, FiniteFloat] | None = None
    """Both ends included."""
    value: FiniteFloat | tuple[FiniteFloat, ...] | None = None
    """A constant: one number for every element, or all elements in order."""
    omit: bool = False
    image: ImageSettings = ImageSettings()

    @model_validator(mode="after")
    def _range_is_ordered(self) -> "InputSettings":
        if self.range and self.range[0] > self.range[1]:
            raise ValueError(f"the range starts above its end; write [{self.range[1]:g}, {self.range[0]:g}]")
        return self


class LimitSettings(Section):
    """Relative errors above which a model is faulty. They replace the calibrated limits."""

    batch: PositiveFloat | None = None
    reference: PositiveFloat | None = None


class OutputSettings(Section):
    ignore: bool = False
    valid_count: str | None = None
    unordered: bool | None = None
    agreement: Annotated[Literal[AgreementKind, "none"] | None, AnyCase] = None
    """The terms in which its predictions are counted. By default they are guessed."""
    limits: LimitSettings = LimitSettings()


def _bare_path(value: Any) -> Any:
    return {"path": value} if isinstance(value, str | Path) else value


def _one_shape(value: Any) -> Any:
    return [value] if isinstance(value, list) and value and isinstance(value[0], int) else value


def _share(value: float) -> float:
    if not 0 <= value <= 1:
        raise ValueError("give a share from 0 to 1, such as 0.95 for 95%")
    return value


Shapes = Annotated[tuple[tuple[PositiveInt, ...], ...], Field(min_length=1), BeforeValidator(_one_shape)]


class ModelSettings(Section):
    on_batch_divergent: Annotated[Literal["cap", "split", "alert", "fallback", "rollback", "unload"], AnyCase] = "cap"
    on_wrong: Annotated[Literal["alert", "fallback", "rollback", "unload"], AnyCase] = "alert"
    reference: Annotated[ReferenceSettings | None, BeforeValidator(_bare_path)] = None
    samples: Annotated[tuple[SettingsPath, ...], OneOrMany] = ()
    generated_inputs: bool = True
    """False probes it only with its `samples`."""
    min_agreement: Annotated[float, AfterValidator(_share)] | None = None
    """On `samples`, against the reference. Below it the model is `wrong`."""
    precision: Annotated[Precision | None, AnyCase] = None
    batch_axis: bool = True
    """For `max_batch_size: 0`: false if the leading dimension is not a batch."""
    allow_rebuild: bool = False
    """For ONNX Runtime's TensorRT accelerator: probe it though it has no profile, and so rebuilds while serving."""
    shapes: Mapping[str, Shapes] = {}
    inputs: Mapping[str, InputSettings] = {}
    outputs: Mapping[str, OutputSettings] = {}
    limits: LimitSettings = LimitSettings()

    def input(self, name: str) -> InputSettings:
        return self.inputs.get(name, InputSettings())

    def output(self, name: str) -> OutputSettings:
        return self.outputs.get(name, OutputSettings())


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
    baseline: SettingsPath | None = None
    """A folder that `record` wrote. For the models that it has, it takes the place of any other reference."""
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
