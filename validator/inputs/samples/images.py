"""JPEG and PNG files: prepared as a model's clients would, or whole for a pipeline that decodes them."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from validator.core.errors import SampleError
from validator.core.settings.schema import ImageSettings
from validator.core.strings import string_tensor
from validator.core.tensors import VARIABLE, Array, Sample, Shape, TensorSpec, is_float
from validator.inputs.samples import limits
from validator.inputs.samples.source import Samples, Source, Target, cast, reading, refuse_oversized, row_shape

_CHANNEL_COUNTS = (1, 3, 4)
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_USUAL_SIDE = 224
_LARGEST_PREPARED_SIDE = 1280
"""Pictures of one size up to this were probably cut for the model. Larger ones come from a camera."""
_PICTURES_MEASURED = 32
_SMALLEST_SIDE = 8
_QUARTER_TURNS = (5, 6, 7, 8)
"""The EXIF orientations that swap width and height."""


@dataclass(frozen=True)
class _Frame:
    """Where a picture goes in a tensor."""

    channels: int
    height: int
    width: int
    channels_last: bool
    outer: Shape
    """Leading axes, each of length 1."""
    has_channel_axis: bool

    @property
    def shape(self) -> Shape:
        plane, channels = (self.height, self.width), (self.channels,) * self.has_channel_axis
        return self.outer + (plane + channels if self.channels_last else channels + plane)


def image_source(folder: Path, files: Sequence[Path], target: Target) -> Source:
    frames = {spec: _frames(spec, files, target, str(folder)) for spec in _picture_inputs(target)}
    if not frames:
        shapes = ", ".join(f"{spec.name} {list(spec.shape)}" for spec in target.sent)
        raise SampleError(f"{folder} holds pictures, but no input has the shape of one ({shapes}); give arrays instead")
    return Source(len(files), partial(_read, files, frames, target))


def _read(
    files: Sequence[Path], frames: dict[TensorSpec, list[_Frame]], target: Target, positions: Sequence[int]
) -> Samples:
    for turn, position in enumerate(positions):
        # The n-th shapes of all inputs go together, and a shorter list repeats its last.
        number = turn % max(map(len, frames.values()))
        yield Sample(
            {
                spec.name: _tensor(files[position], spec, own[min(number, len(own) - 1)], target)
                for spec, own in frames.items()
            },
            source=str(files[position]),
        )


def takes_pixels(target: Target) -> bool:
    return bool(_picture_inputs(target))


def _picture_inputs(target: Target) -> list[TensorSpec]:
    """Those with `image` settings, or else the one that looks most like a picture."""
    if named := [spec for spec in target.sent if "image" in target.settings.input(spec.name).model_fields_set]:
        return named
    likely = [
        (frame.has_channel_axis, math.prod(_USUAL_SIDE if size == VARIABLE else size for size in spec.shape), -number)
        for number, spec in enumerate(target.sent)
        if spec.dtype != object
        and (frame := _frame(spec.shape, ImageSettings()))
        and all(side == VARIABLE or side >= _SMALLEST_SIDE for side in (frame.height, frame.width))
    ]
    return [target.sent[-max(likely)[-1]]] if likely else []


def _frames(spec: TensorSpec, files: Sequence[Path], target: Target, where: str) -> list[_Frame]:
    settings = target.settings.input(spec.name).image
    frames = []
    for given in target.settings.shapes.get(spec.name) or [spec.shape]:
        if (shape := row_shape(given, spec)) is None:
            raise SampleError(f"`shapes` gives {spec.name} {list(given)}, but one sample must be {list(spec.shape)}")
        own_size = _common_size(files) if VARIABLE in shape else (VARIABLE, VARIABLE)
        if (frame := _frame(shape, settings, own_size)) is None:
            raise SampleError(
                f"{where}: a picture of 1, 3 or 4 channels does not fit {spec.name} {list(shape)} "
                f"in layout {settings.layout}; correct `inputs.{spec.name}.image.layout`, or give arrays instead"
            )
        for key, numbers in (("mean", settings.mean), ("std", settings.std)):
            if len(numbers) not in (1, frame.channels):
                raise SampleError(
                    f"`inputs.{spec.name}.image.{key}` needs one number, or {frame.channels}: one a channel"
                )
        refuse_oversized(frame.shape, np.dtype(np.float32).itemsize, spec, where)
        frames.append(frame)
    return frames


def _frame(shape: Shape, settings: ImageSettings, own_size: tuple[int, int] = (VARIABLE, VARIABLE)) -> _Frame | None:
    if len(shape) < 2 or any(size not in (1, VARIABLE) for size in shape[:-3]):
        return None
    last = settings.layout == "hwc"
    if settings.layout == "auto" and len(shape) > 2 and shape[-3] not in _CHANNEL_COUNTS:
        last = shape[-1] in _CHANNEL_COUNTS or shape[-3] != VARIABLE
    if len(shape) == 2:
        channels, (height, width) = 1, shape
    else:
        channels, height, width = (shape[-1], *shape[-3:-1]) if last else shape[-3:]
    if channels not in (*_CHANNEL_COUNTS, VARIABLE):
        return None
    height, width = (own if side == VARIABLE else side for side, own in zip((height, width), own_size, strict=True))
    return _Frame(3 if channels == VARIABLE else channels, height, width, last, (1,) * (len(shape) - 3), len(shape) > 2)


def _common_size(files: Sequence[Path]) -> tuple[int, int]:
    """Only samples of one shape can share a batch, so all pictures get the same height and width."""
    sizes = set()
    for path in files[:_PICTURES_MEASURED]:
        with opened(path) as picture:
            turned = picture.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
            sizes.add(picture.size if turned else (picture.height, picture.width))
        if len(sizes) > 1 or max(*picture.size) > _LARGEST_PREPARED_SIDE:
            return _USUAL_SIDE, _USUAL_SIDE
    return sizes.pop()


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    too_large = SampleError(f"{path} is over the limit of {limits.PIXELS // 10**6} megapixels; scale it down")
    with reading(path, "a JPEG or PNG picture"):
        try:
            picture = Image.open(path, formats=("JPEG", "PNG"))
        except Image.DecompressionBombError:
            raise too_large from None
        except UnidentifiedImageError:
            raise ValueError("its content is of another kind") from None
        with picture:
            if picture.width * picture.height > limits.PIXELS:
                raise too_large
            yield picture


def _tensor(path: Path, spec: TensorSpec, frame: _Frame, target: Target) -> Array:
    settings = target.settings.input(spec.name).image
    with opened(path) as picture:
        # A JPEG decodes several times as fast at a fraction of its size.
        picture.draft(None, (2 * max(frame.height, frame.width),) * 2)
        ImageOps.exif_transpose(picture, in_place=True)
        pixels = _pixels(picture, frame)
    if settings.channels == "bgr" and frame.channels > 1:
        pixels = pixels[..., [2, 1, 0, 3][: frame.channels]]
    usual_scale = 1 / 255 if is_float(spec.dtype) else 1
    values = (pixels * (usual_scale if settings.scale is None else settings.scale) - settings.mean) / settings.std
    values = values if frame.channels_last else np.moveaxis(values, -1, 0)
    where = f"{path}, as scaled by `inputs.{spec.name}.image`"
    return cast((values if is_float(spec.dtype) else np.round(values)).reshape(frame.shape), spec, where)


def _pixels(picture: Image.Image, frame: _Frame) -> Array:
    """Height by width by channels, from 0 to 255 whatever the file's depth."""
    size = frame.width, frame.height
    if picture.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit grey at 255, which would leave the picture white.
        grey = np.asarray(picture.convert("F").resize(size, Image.Resampling.BILINEAR)) / 257
        return np.stack([grey, grey, grey, np.full_like(grey, 255)][: frame.channels], axis=-1)
    if picture.has_transparency_data and frame.channels < 4:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    resized = picture.convert(_MODES[frame.channels]).resize(size, Image.Resampling.BILINEAR)
    return np.asarray(resized, np.float32).reshape(frame.height, frame.width, frame.channels)


def encoded_source(folder: Path, files: Sequence[Path], target: Target) -> Source | None:
    """None unless the model takes files. Beside an input for pixels, a BYTES input is a prompt or a name."""
    if takes_pixels(target):
        return None
    if any(spec.dtype == np.uint8 and not spec.shape for spec in target.sent):
        raise SampleError(f"{folder} holds pictures; if one file fills a whole UINT8 input, set `batch_axis: false`")
    raw = (spec for spec in target.sent if spec.dtype == np.uint8 and spec.shape in ((VARIABLE,), (1, VARIABLE)))
    spec = next(raw, None) or target.string_input(f"{folder} holds pictures")
    return Source(len(files), partial(_read_whole, files, spec)) if spec else None


def _read_whole(files: Sequence[Path], spec: TensorSpec, positions: Sequence[int]) -> Samples:
    chosen = [files[position] for position in positions]
    longest = max(_checked_size(path, spec) for path in chosen)
    for path in chosen:
        with reading(path, "a picture"):
            content = path.read_bytes()
        if spec.dtype == object:
            values = string_tensor([content], (1,) * len(spec.shape))
        else:  # Only rows of one length can share a batch, and decoders stop at a picture's end.
            values = np.frombuffer(content.ljust(longest, b"\0"), np.uint8).reshape(spec.shape)
        yield Sample({spec.name: values}, source=str(path))


def _checked_size(path: Path, spec: TensorSpec) -> int:
    """A damaged picture would fail in the pipeline's decoder, along with any client's in the same batch."""
    with opened(path) as picture:
        size = path.stat().st_size
        refuse_oversized((size,), 1, TensorSpec(spec.name, np.dtype(np.uint8), ()), str(path))
        picture.draft(None, (1, 1))
        picture.load()
    return size
