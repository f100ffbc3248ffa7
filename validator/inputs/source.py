"""An endless, reproducible supply of samples that a model is likely to accept, generated or varied from real ones."""

import io
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from PIL import Image, ImageChops

from validator.core.errors import SampleError
from validator.core.settings import ModelSettings
from validator.core.settings.schema import InputSettings
from validator.core.tensors import VARIABLE, Array, Sample, Shape, Tensors, TensorSpec, is_float
from validator.inputs.batches import POOL
from validator.inputs.constraints import InputConstraints
from validator.inputs.padding import padding_of
from validator.inputs.roles import INVERTED_MASK, LENGTH, MASK, POSITIONS, SEGMENTS, is_structural

SMALL_INTEGERS = 64
"""Below the size of almost any vocabulary."""
_IMAGE_SIZE = re.compile(r"(im|img|image|target|orig\w*)_?(shape|size|info)", re.I)
_SCALE = re.compile(r"scale|ratio|speed|temperature", re.I)
_PICTURE_STARTS = (b"\xff\xd8\xff", b"\x89PNG")
_OTHER_FILE_STARTS = (b"RIFF", b"GIF8", b"fLaC", b"OggS", b"ID3")
_NUDGE, BF16_NUDGE = 2**-11, 2**-7
"""The second moves an answer about as far as rounding every tensor to bf16 does."""
_JPEG_QUALITIES = (90, 60, 30)


def make_inputs(
    specs: Sequence[TensorSpec],
    shapes: Mapping[str, Shape],
    constraints: InputConstraints,
    settings: ModelSettings,
    rng: np.random.Generator,
    besides: Collection[str] = (),
) -> dict[str, Array]:
    main, inputs = _main(specs, shapes), {}
    for spec in (spec for spec in specs if spec.name not in besides):
        shape, wish = shapes[spec.name], settings.input(spec.name)
        if wish.value is not None or wish.range:
            values = _configured(spec, shape, wish, rng)
        else:
            values = _guessed(spec, shape, main, shapes[main.name], constraints, rng)
        inputs[spec.name] = np.broadcast_to(values, shape).astype(spec.dtype, order="C")
    return inputs


def can_vary(
    spec: TensorSpec, specs: Sequence[TensorSpec], shapes: Mapping[str, Shape], settings: ModelSettings
) -> bool:
    """Whether it describes another input, and has a second value that is valid too."""
    main, wish = _main(specs, shapes), settings.input(spec.name)
    if spec is main or spec.is_shape_tensor or wish.value is not None or wish.range or wish.omit:
        return False
    usual, other = (_describing(spec, shapes[spec.name], main, shapes[main.name], each) for each in (False, True))
    return usual is not None and other is not None and bool((usual != other).any())


def has_vocabulary(specs: Sequence[TensorSpec]) -> bool:
    """Whether the ONNX file shows a table that is larger than the usual ids reach."""
    return any((spec.index_limit or 0) > SMALL_INTEGERS for spec in specs)


def _main(specs: Sequence[TensorSpec], shapes: Mapping[str, Shape]) -> TensorSpec:
    return max(specs, key=lambda spec: (not is_structural(spec.name), math.prod(shapes[spec.name])))


def _configured(spec: TensorSpec, shape: Shape, settings: InputSettings, rng: np.random.Generator) -> Array:
    given = np.asarray(settings.range if settings.value is None else settings.value)
    if (
        spec.dtype.kind in "iu"
        and not np.iinfo(spec.dtype).min <= given.min() <= given.max() <= np.iinfo(spec.dtype).max
    ):
        raise SampleError(f"`inputs.{spec.name}` does not fit its type, {spec.dtype}")
    if settings.value is not None:
        if given.size not in (1, math.prod(shape)):
            raise SampleError(f"`inputs.{spec.name}.value` has {given.size} numbers, but its shape is {list(shape)}")
        return given.reshape(shape if given.size > 1 else ())
    low, high = given
    unit = _image(shape, rng) if image_axes(shape) else rng.random(shape)
    if is_float(spec.dtype):
        return np.asarray(low + (high - low) * unit)
    return np.asarray(np.minimum(np.floor(math.ceil(low) + (math.floor(high) - math.ceil(low) + 1) * unit), high))


def _guessed(
    spec: TensorSpec,
    shape: Shape,
    main: TensorSpec,
    main_shape: Shape,
    constraints: InputConstraints,
    rng: np.random.Generator,
) -> Array:
    if spec.is_shape_tensor or spec.dtype == object:
        kind, other = ("a shape tensor", " or its `inputs` value") if spec.is_shape_tensor else ("text", "")
        raise SampleError(f"input {spec.name} is {kind}, which cannot be guessed; give `samples`{other}")
    is_varied = spec.name == constraints.varied
    if spec is not main and (described := _describing(spec, shape, main, main_shape, is_varied)) is not None:
        return described
    if image_axes(shape) and (is_float(spec.dtype) or spec.dtype == np.uint8):
        return _image(shape, rng) * (1 if is_float(spec.dtype) else 255)
    if is_float(spec.dtype):
        noise = np.asarray(rng.standard_normal(shape, np.float32))
        return np.abs(noise) if constraints.non_negative else noise
    if spec.dtype == bool:
        return np.asarray(rng.random(shape) < 0.5)
    limit = min(spec.index_limit or SMALL_INTEGERS, constraints.index_limit or 2**31, np.iinfo(spec.dtype).max + 1)
    # Token 0 is padding in most vocabularies.
    return np.asarray(rng.integers(1 if limit > 2 else 0, limit, shape))


def _describing(
    spec: TensorSpec, shape: Shape, subject: TensorSpec, subject_shape: Shape, is_varied: bool
) -> Array | None:
    """Inputs that say something about the main one: all of it is valid, in order and at its own size.

    Varied, it is a pair of sentences, two sequences in one, or scaled. Masks and lengths vary with the padding.
    """
    count = math.prod(shape)
    if MASK.search(spec.name):
        return np.array(0 if INVERTED_MASK.search(spec.name) else 1)
    if not is_float(spec.dtype) and SEGMENTS.search(spec.name):
        has_two = is_varied and shape and spec.index_limit != 1
        return np.asarray(np.arange(shape[-1]) >= shape[-1] // 4) if has_two else np.array(0)
    if not is_float(spec.dtype) and POSITIONS.search(spec.name) and shape:
        return np.asarray(np.arange(shape[-1]) % min(spec.index_limit or shape[-1], -(-shape[-1] // (1 + is_varied))))
    if count <= 4 and _SCALE.search(spec.name):
        return np.array(1 + is_varied)
    if count == 1 and LENGTH.search(spec.name):
        variable = [size for size, declared in zip(subject_shape, subject.shape, strict=True) if declared == VARIABLE]
        return np.array(max(variable or subject_shape))
    if count in (2, 3) and _IMAGE_SIZE.search(spec.name) and (axes := image_axes(subject_shape)):
        return np.array([*(subject_shape[axis] // (1 + is_varied) for axis in axes), 1][:count]).reshape(shape)
    return None


def image_axes(shape: Shape) -> tuple[int, int] | None:
    """Height and width, if the shape looks like a picture or a stack of them."""
    rank = len(shape)
    if rank >= 3 and shape[-3] in (1, 3, 4) and min(shape[-2:]) >= 16:
        return rank - 2, rank - 1
    if rank >= 3 and shape[-1] in (1, 3, 4) and min(shape[-3:-1]) >= 16:
        return rank - 3, rank - 2
    return None


def _image(shape: Shape, rng: np.random.Generator) -> Array:
    """Shaded rectangles and stripes in [0, 1]. Networks average white noise away, so all such pictures look alike."""
    axes = image_axes(shape) or (0, 1)
    height, width = (shape[axis] for axis in axes)
    planes = math.prod(shape) // (height * width)
    rows, columns = (np.linspace(0, 1, side, dtype=np.float32) for side in (height, width))
    top, bottom = rng.random((2, planes, 1, 1), np.float32)
    picture = np.repeat(top + (bottom - top) * rows[:, None], width, axis=2)
    for _ in range(12):
        down, across = (slice(*np.sort(rng.integers(0, side + 1, 2))) for side in (height, width))
        stripes = np.sin(rng.uniform(0, 120) * rows[down, None] + rng.uniform(0, 120) * columns[across])
        picture[:, down, across] = rng.random((planes, 1, 1), np.float32) + rng.uniform(0, 0.2) * stripes
    picture += 0.1 * (rng.random(picture.shape, np.float32) - 0.5)
    others = [size for axis, size in enumerate(shape) if axis not in axes]
    return np.asarray(np.moveaxis(np.clip(picture, 0.001, 0.999).reshape(*others, height, width), (-2, -1), axes))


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


def nudged(inputs: Tensors, rng: np.random.Generator, step: float = _NUDGE) -> Tensors | None:
    """Each float moves by about one step, so that all rounding after it falls differently. None if none can."""
    moved = {
        name: (values * (1 + step * rng.standard_normal(values.shape, np.float32))).astype(values.dtype)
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
    """`real` samples come first. Variations of them follow, unless they are the user's and enough for a pool."""
    sent = [spec for spec in specs if not _left_out(spec, real, constraints, settings)]
    barren, shared = 0, dict[str, Array]()
    for number in range(len(real)) if len(real) >= POOL and real[0].source else itertools.count():
        rng = np.random.default_rng([seed, number])
        given = real[number % len(real)] if real else Sample({})
        if number >= len(real) > 0:
            varied = vary(given.inputs, rng)
            barren = 0 if varied else barren + 1
            if barren >= POOL:
                return
            if not varied:
                continue
            given = Sample(varied, source=given.source and f"a variation of {given.source}")
        made = make_inputs(sent, shapes, constraints, settings, rng, besides=given.inputs)
        inputs = {spec.name: {**made, **given.inputs, **shared}[spec.name] for spec in sent}
        shared = {spec.name: inputs[spec.name] for spec in sent if spec.is_per_request}
        yield replace(given, inputs=inputs)


def _left_out(spec: TensorSpec, real: Sequence[Sample], constraints: InputConstraints, settings: ModelSettings) -> bool:
    if settings.input(spec.name).omit:
        return True
    if not spec.optional or spec.name in settings.inputs:
        return False
    return spec.name not in real[0].inputs if real else constraints.without_optional
