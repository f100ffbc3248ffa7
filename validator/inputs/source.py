"""An endless, reproducible supply of samples of one shape, generated or varied from real ones."""

import io
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from PIL import Image, ImageChops

from validator.core.settings import ModelSettings
from validator.core.tensors import Array, Sample, Shape, Tensors, TensorSpec, is_float
from validator.inputs.batches import POOL
from validator.inputs.constraints import InputConstraints
from validator.inputs.padding import padding_of
from validator.inputs.roles import is_structural
from validator.inputs.values import image_axes, make_inputs

_PICTURE_STARTS = (b"\xff\xd8\xff", b"\x89PNG")
_OTHER_FILE_STARTS = (b"RIFF", b"GIF8", b"fLaC", b"OggS", b"ID3")
_NUDGE = 2**-11
_JPEG_QUALITIES = (90, 60, 30)


def vary(inputs: Tensors, rng: np.random.Generator) -> Tensors | None:
    """The largest input is rearranged, and the rest stay. None if any change might spoil it."""
    name = max(inputs, key=lambda name: (not is_structural(name), _length(inputs[name])))
    values = inputs[name]
    if values.dtype == object:
        strings = [_other_picture(each, rng) or _other_text(each, rng) or each for each in values.flat]
        varied = np.array(strings, object).reshape(values.shape)
    elif values.dtype == np.uint8 and values.flat[:4].tobytes().startswith((*_PICTURE_STARTS, *_OTHER_FILE_STARTS)):
        content = values.tobytes()
        content = _other_picture(content, rng, len(content)) or content
        varied = np.frombuffer(content.ljust(values.size, b"\0"), np.uint8).reshape(values.shape)
    else:
        return {**inputs, name: _other_numbers(values, rng)}
    return None if np.array_equal(varied, values) else {**inputs, name: varied}


def nudged(inputs: Tensors, rng: np.random.Generator) -> Tensors | None:
    """Each float moves by about one step of fp16, so that all rounding after it falls differently. None if none can."""
    moved = {
        name: (values * (1 + _NUDGE * rng.standard_normal(values.shape, np.float32))).astype(values.dtype)
        for name, values in inputs.items()
        if is_float(values.dtype) and not is_structural(name) and (values != np.round(values)).any()
    }
    return {**inputs, **moved} if moved else None


def _length(values: Array) -> int:
    return sum(map(len, values.flat)) if values.dtype == object else values.size


def _other_numbers(values: Array, rng: np.random.Generator) -> Array:
    if is_float(values.dtype) or image_axes(values.shape):
        axis = int(np.argmax(values.shape)) if values.size > 16 else None
        moved = values if axis is None else np.roll(values, rng.integers(1, max(2, values.shape[axis])), axis)
        return np.asarray((moved * rng.uniform(0.7, 1)).astype(values.dtype))
    varied = values.copy()
    varied[values != 0] = rng.permutation(values[values != 0])
    return varied


def _other_text(string: bytes, rng: np.random.Generator) -> bytes | None:
    """Most of its words, in another order. JSON, markup and binary data would not survive that."""
    try:
        text = string.decode()
    except UnicodeDecodeError:
        return None
    words = text.split()
    if " " not in text.strip() or text.lstrip()[0] in "{[<" or not "".join(words).isprintable():
        return None
    kept = rng.permutation(len(words))[: rng.integers(len(words) // 2, len(words)) + 1]
    return " ".join(words[position] for position in kept).encode()


def _other_picture(content: bytes, rng: np.random.Generator, room: int | None = None) -> bytes | None:
    """Shifted, and encoded again in its own format."""
    if not content.startswith(_PICTURE_STARTS):
        return None
    try:
        with Image.open(io.BytesIO(content), formats=("JPEG", "PNG")) as picture:
            moved = ImageChops.offset(picture, *(int(rng.integers(side)) for side in picture.size))
            kind = "PNG" if picture.format == "PNG" else "JPEG"
        for quality in _JPEG_QUALITIES if kind == "JPEG" else (None,):
            moved.save(file := io.BytesIO(), kind, quality=quality)
            if room is None or file.tell() <= room:
                return file.getvalue()
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        pass  # The pipeline's own decoder may still take it as it is.
    return None


def in_probing_order(real: Sequence[Sample], rng: np.random.Generator) -> list[Sample]:
    """The first few fill a pool, and files are often sorted. Recorded answers lead, and paddings take turns."""
    turns: defaultdict[object, Iterator[int]] = defaultdict(itertools.count)
    shuffled = [real[position] for position in rng.permutation(len(real))]
    return sorted(shuffled, key=lambda sample: (not sample.expected, next(turns[padding_of(sample.inputs)])))


def supply(
    specs: Sequence[TensorSpec],
    shapes: Mapping[str, Shape],
    real: Sequence[Sample],
    constraints: InputConstraints,
    settings: ModelSettings,
    seed: int,
) -> Iterator[Sample]:
    """Real samples come first. With too few for a pool, variations of them follow; with enough, nothing does."""
    sent = [spec for spec in specs if not _left_out(spec, real, constraints, settings)]
    barren, shared = 0, dict[str, Array]()
    for number in range(len(real)) if len(real) >= POOL else itertools.count():
        rng = np.random.default_rng([seed, number])
        given = real[number % len(real)] if real else Sample({})
        if number >= len(real) > 0:
            varied = vary(given.inputs, rng)
            barren = 0 if varied else barren + 1
            if barren >= POOL:
                return
            if not varied:
                continue
            given = Sample(varied, source=f"a variation of {given.source}")
        made = make_inputs(sent, shapes, constraints, settings, rng, besides=given.inputs)
        inputs = {spec.name: {**made, **given.inputs, **shared}[spec.name] for spec in sent}
        shared = {spec.name: inputs[spec.name] for spec in sent if spec.is_per_request}
        yield Sample(inputs, given.expected, given.source)


def _left_out(spec: TensorSpec, real: Sequence[Sample], constraints: InputConstraints, settings: ModelSettings) -> bool:
    if settings.input(spec.name).omit:
        return True
    if not spec.optional or spec.name in settings.inputs:
        return False
    return spec.name not in real[0].inputs if real else constraints.without_optional
