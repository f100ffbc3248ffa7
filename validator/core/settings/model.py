"""Settings for one model. `defaults` takes the same keys."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    FiniteFloat,
    PositiveFloat,
    PositiveInt,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from validator.core.results import AgreementKind
from validator.core.settings.base import Address, AnyCase, OneOrMany, PathOrUrl, Section, SettingsPath
from validator.core.settings.connection import Credentials

Precision = Literal["fp32", "tf32", "fp16", "bf16", "int8"]


class ReferenceSettings(Credentials):
    """An ONNX file, or a model that this or another Triton serves. The credentials are for that other Triton."""

    path: PathOrUrl | None = None
    model: str | None = None
    version: str | None = None
    triton: Address | None = None

    @model_validator(mode="after")
    def _names_one_source(self) -> "ReferenceSettings":
        if (self.path is None) == (self.model is None) or (self.path and (self.triton or self.version)):
            raise ValueError("give the path of an ONNX file, or {model: NAME} with an optional `version` and `triton`")
        if not self.triton and self.model_fields_set & Credentials.model_fields.keys():
            raise ValueError("`headers` and the `tls` keys go here only with `triton`, the address that they are for")
        return self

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
    on_batch_divergent: Annotated[Literal["cap", "split", "alert", "fallback", "unload"], AnyCase] = "cap"
    on_wrong: Annotated[Literal["alert", "fallback", "unload"], AnyCase] = "alert"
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
