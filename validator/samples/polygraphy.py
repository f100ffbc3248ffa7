"""What Polygraphy writes with `--save-inputs`: requests whose tensors are each a .npy file in base64."""

import base64
import io
from functools import partial
from pathlib import Path
from typing import Any

from validator.errors import SampleError
from validator.samples import limits
from validator.samples.arrays import Stored, arrays_source
from validator.samples.fitting import Target
from validator.samples.source import Source

_MARKS = ("polygraphy_class", "__polygraphy_encoded_")
"""How a key starts that gives an object's type, in newer and in older releases."""
_SAVE_AGAIN = "save NumPy arrays with `--save-inputs` of a current Polygraphy"


def is_polygraphy(document: Any) -> bool:
    """A file has a list of requests, or one if Polygraphy saved to a folder."""
    first = document[0] if isinstance(document, list) and document else document
    return isinstance(first, dict) and any(map(_is_marked, (first, *first.values())))


def polygraphy_sources(path: Path, document: Any, target: Target) -> list[Source]:
    requests = document if isinstance(document, list) else [document]
    if len(requests) > limits.ITERATIONS:
        raise SampleError(f"{path} has over {limits.ITERATIONS:,} iterations; a few dozen samples are enough")
    sources = []
    for number, request in enumerate(requests):
        where = f"{path}, iteration {number}"
        if not isinstance(request, dict) or _is_marked(request):
            raise SampleError(f"{where} holds no inputs; give the file from `--save-inputs`, not `--save-outputs`")
        arrays = {name: _stored(path, value, f"{where}: {name[:80]}") for name, value in request.items()}
        sources.append(arrays_source(arrays, target, where))
    return sources


def _is_marked(value: Any) -> bool:
    return isinstance(value, dict) and any(key.startswith(_MARKS) for key in value)


def _stored(path: Path, value: Any, where: str) -> Stored:
    if isinstance(value, dict) and "tensor" in value:
        raise SampleError(f"{where} is a PyTorch tensor, which is a pickle and is never loaded; {_SAVE_AGAIN}")
    try:
        content = base64.b64decode(value["array"], validate=True)
    except (TypeError, LookupError, ValueError):
        content = b""
    if not content.startswith(b"\x93NUMPY"):
        raise SampleError(f"{where} is not a .npy file in base64; {_SAVE_AGAIN}")
    return Stored(path, len(content), partial(io.BytesIO, content))
