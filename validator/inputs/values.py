"""Make inputs that a model is likely to accept and to react to, from nothing but their names, types and shapes."""

import math
import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from validator.core.errors import SampleError
from validator.core.settings import ModelSettings
from validator.core.settings.model import InputSettings
from validator.core.tensors import VARIABLE, Array, Shape, TensorSpec, is_float
from validator.inputs.constraints import InputConstraints
from validator.inputs.roles import INVERTED_MASK, LENGTH, MASK, POSITIONS, SEGMENTS, is_structural

SMALL_INTEGERS = 64
"""Below the size of almost any vocabulary."""
_IMAGE_SIZE = re.compile(r"(im|img|image|target|orig\w*)_?(shape|size|info)", re.I)
_SCALE = re.compile(r"scale|ratio|speed|temperature", re.I)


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
