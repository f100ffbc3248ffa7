"""New samples from real ones, as valid as they are."""

import io

import numpy as np
from PIL import Image, ImageChops

from validator.probe.values import image_axes, is_structural
from validator.tensors import Array, Tensors, is_float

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
