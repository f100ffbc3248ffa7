"""NumPy's files, and Polygraphy's, which hold them. `numpy.load` would allocate whatever a header claims."""

import base64
import io
import math
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from validator.core.errors import SampleError
from validator.core.strings import string_tensor
from validator.core.tensors import BFLOAT16, Array, Shape, Tensors, TensorSpec, fits
from validator.inputs.samples import limits
from validator.inputs.samples.source import Samples, Source, Target, misfit, reading, refuse_oversized, row_shape

Opener = Callable[[], AbstractContextManager[IO[bytes]]]
_HEADER_BYTES = 2**14
_SIZED = ("content", "length")
"""The fields of a string that keeps its trailing zero bytes, which NumPy's own types drop."""

_MARKS = ("polygraphy_class", "__polygraphy_encoded_")
"""How a key starts that gives an object's type, in newer and in older releases."""
_SAVE_AGAIN = "save NumPy arrays with `--save-inputs` of a current Polygraphy"


@dataclass(frozen=True)
class Stored:
    """One .npy file, on disk or inside another file."""

    path: Path
    size: int
    open: Opener


@dataclass(frozen=True)
class _Column:
    """The values of one tensor for all samples."""

    stored: Stored
    spec: TensorSpec
    dtype: np.dtype[Any]
    offset: int
    count: int
    row: Shape
    fortran_shape: Shape | None

    def read(self, file: IO[bytes], position: int) -> Array:
        position = min(position, self.count - 1)
        length = math.prod(self.row) * self.dtype.itemsize
        with reading(self.stored.path, "NumPy arrays"):
            file.seek(self.offset + (0 if self.fortran_shape else position * length))
            if not self.fortran_shape:
                return _without_lengths(np.frombuffer(file.read(length), self.dtype).reshape(self.row))
            whole = np.frombuffer(file.read(self.count * length), self.dtype).reshape(self.fortran_shape, order="F")
            return _without_lengths(np.reshape(whole[position] if self.count > 1 else whole, self.row))


def to_npz(tensors: Tensors) -> bytes:
    """`numpy.savez` takes names as keywords, and so none that is called `file`."""
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, values in tensors.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, _with_lengths(values) if values.dtype == object else values)
    return content.getvalue()


def _with_lengths(strings: Array) -> Array:
    pairs = [(each, len(each)) for each in strings.flat]
    formats = f"S{max(1, *(length for _, length in pairs))}", "<u4"
    return np.array(pairs, list(zip(_SIZED, formats, strict=True))).reshape(strings.shape)


def _without_lengths(values: Array) -> Array:
    if values.dtype.names != _SIZED:
        return values
    strings = [content.ljust(min(length, values.itemsize), b"\0") for content, length in values.ravel().tolist()]
    return string_tensor(strings, values.shape)


def npz_source(path: Path, target: Target) -> Source:
    with reading(path, "an .npz archive"), zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if not member.filename.startswith("__MACOSX/")]
    if any(member.filename.endswith(".pkl") for member in members):
        raise SampleError(f"{path} is a pickle, as torch.save writes, and is never loaded; save it with numpy.savez")
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
        raise SampleError(f"{path} is compressed in a way that NumPy does not use; save it with numpy.savez")
    if (unpacked := sum(member.file_size for member in members)) > limits.UNPACKED_BYTES:
        raise SampleError(
            f"{path} unpacks to {unpacked // limits.MIB} MiB, over the limit of "
            f"{limits.UNPACKED_BYTES // limits.MIB} MiB; a few dozen samples are enough"
        )
    arrays = {
        member.filename.removesuffix(".npy"): Stored(path, member.file_size, partial(_open_member, path, member))
        for member in members
        if member.filename.endswith(".npy")
    }
    return arrays_source(arrays, target, str(path))


def npy_sources(paths: Sequence[Path], target: Target) -> list[Source]:
    """In each folder, either the files are named after tensors, or each holds samples of the only input."""
    folders: dict[Path, dict[str, Stored]] = {}
    for path in paths:
        with reading(path, "a .npy file"):
            folders.setdefault(path.parent, {})[path.stem] = Stored(path, path.stat().st_size, partial(_open, path))
    sources = []
    for folder, arrays in folders.items():
        if len(target.needed) > 1 or any(spec.name in arrays for spec in target.inputs):
            sources.append(arrays_source(arrays, target, str(folder)))
        else:
            sources += [arrays_source({name: stored}, target, str(stored.path)) for name, stored in arrays.items()]
    return sources


def _open(path: Path) -> IO[bytes]:
    return path.open("rb")


@contextmanager
def _open_member(path: Path, member: zipfile.ZipInfo) -> Iterator[IO[bytes]]:
    with zipfile.ZipFile(path) as archive, archive.open(member.filename) as file:
        yield file


def arrays_source(arrays: Mapping[str, Stored], target: Target, where: str) -> Source:
    columns = [_column(arrays[name], spec, where) for name, spec in target.match(arrays, where).items()]
    # A tensor that serves a whole request may be stored once.
    counts = {
        column.spec.name: column.count for column in columns if column.count > 1 or not column.spec.is_per_request
    }
    if len(set(counts.values())) > 1:
        found = ", ".join(f"{count} of {name}" for name, count in counts.items())
        raise SampleError(f"{where} holds {found}; every array needs the same number of samples along axis 0")
    return Source(max(counts.values(), default=1), partial(_read, columns, target, where))


def _read(columns: Sequence[_Column], target: Target, where: str, positions: Sequence[int]) -> Samples:
    input_names = {spec.name for spec in target.inputs}
    with ExitStack() as stack:
        with reading(columns[0].stored.path, "NumPy arrays"):
            files = [stack.enter_context(column.stored.open()) for column in columns]
        for position in positions:
            rows = {column.spec.name: column.read(file, position) for column, file in zip(columns, files, strict=True)}
            expected = {name: values for name, values in rows.items() if name not in input_names}
            yield target.sample(rows, expected, f"{where}, sample {position}")


def _column(stored: Stored, spec: TensorSpec, where: str) -> _Column:
    shape, fortran_order, dtype, offset = _header(stored)
    if dtype.hasobject:
        raise SampleError(
            f"{where}: {spec.name} holds pickled objects, which could run code and are never loaded; "
            "store plain arrays, with one file for each shape, and text as `numpy.array(texts, str)`"
        )
    if dtype == np.dtype("V2") and spec.dtype == BFLOAT16:
        dtype = BFLOAT16  # numpy.save does not record the name of this type.
    elif spec.dtype == object:
        if (dtype.kind not in "SU" and dtype.names != _SIZED) or not dtype.itemsize:
            raise SampleError(f"{where}: {spec.name} has type {dtype}, but the model's is BYTES; store text")
    elif dtype.kind not in "biuf":
        raise SampleError(f"{where}: {spec.name} has type {dtype}; store numbers or booleans")
    if min(shape, default=1) < 1:
        raise SampleError(f"{where}: {spec.name} has shape {list(shape)} and so no values; store at least one sample")
    count, row = _divide(shape, spec, where)
    refuse_oversized(row, dtype.itemsize, spec, where)
    if offset + (length := math.prod(shape) * dtype.itemsize) > stored.size:
        raise SampleError(f"{where}: {spec.name} is cut short of its shape {list(shape)}; copy or save it again")
    if fortran_order and length > limits.TENSOR_BYTES:
        raise SampleError(f"{where}: {spec.name} is large and in Fortran order; save numpy.ascontiguousarray of it")
    return _Column(stored, spec, dtype, offset, count, row, shape if fortran_order else None)


def _header(stored: Stored) -> tuple[Shape, bool, np.dtype[Any], int]:
    with reading(stored.path, "NumPy arrays"), stored.open() as file:
        start = io.BytesIO(file.read(_HEADER_BYTES))
        npy: Any = np.lib.format  # Untyped in the NumPy that Python 3.10 gets.
        major, _ = npy.read_magic(start)
        shape, fortran_order, dtype = (npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0)(start)
        return shape, fortran_order, dtype, start.tell()


def _divide(shape: Shape, spec: TensorSpec, where: str) -> tuple[int, Shape]:
    """How many samples an array holds, and the shape of each."""
    if spec.dtype == object and len(shape) == 1 and fits(single := (1,) * len(spec.shape), spec.shape):
        return shape[0], single  # A plain list of texts.
    if fits(shape, spec.shape):
        return 1, shape
    if shape and (row := row_shape(shape[1:], spec)) is not None:
        return shape[0], row
    if (row := row_shape(shape, spec)) is not None:
        return 1, row
    raise misfit(shape, spec, where)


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
