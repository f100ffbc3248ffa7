"""Turn the flags and the served model into the engine to build, and into the settings to judge it by."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from validator.check.options import new_seed
from validator.core.errors import UsageError
from validator.core.paths import url_of
from validator.core.settings import ModelSettings, Settings
from validator.core.tensors import VARIABLE, Shape, TensorSpec, fits
from validator.engines.facts import BuildOptions, ShapeRange, flags_for
from validator.engines.inspection import built_with
from validator.quarantine.rules.text import plain
from validator.repair.files import read_graph
from validator.repository import config as modelconfig
from validator.repository.config import ConfigError, ModelConfig, read_config
from validator.repository.config.splitting import engine_behind, rejoined
from validator.repository.config.traits import is_plan
from validator.repository.files import engine_files, model_folder, shadow_names, versions_on_disk
from validator.repository.folder import read_folder
from validator.repository.onnx_file import graph_signature


@dataclass(frozen=True)
class Served:
    name: str
    version: str = "1"
    folder: Path | None = None
    """The model's folder in a repository, where one was found."""
    config: bytes | None = None
    """Serialized, because Triton's message class cannot be pickled for a child process."""
    config_file: Path = Path("config.pbtxt")
    """Within the folder. Under `--model-config-name` it may be another."""
    built_with: str | None = None
    """The version of TensorRT that the served plan names."""


def find_served(onnx_path: Path, name: str | None, config_path: Path | None, settings: Settings) -> Served:
    if name is not None and (name in ("", ".", "..") or "/" in name):
        raise UsageError(f"--name: {name!r} cannot name a model's folder; choose another")
    name = name or _named_in(settings, onnx_path)
    if config_path is not None:
        file = config_path.absolute()
        is_named = file.parent.name == "configs" and versions_on_disk(file.parents[1])
        folder = file.parents[1] if is_named else file.parent
        try:
            config = _own_config(read_config(file), folder)
        except ConfigError as error:
            raise UsageError(f"--model-config: {error}") from None
        file = file if is_named else modelconfig.config_path(folder, settings.model_config_name)
        return _served(name or config.name or folder.name, folder, config, file, onnx_path)
    for folder in _likely_folders(onnx_path, name, settings):
        if (found := _plan_config(folder, settings)) is not None:
            file = modelconfig.config_path(folder, settings.model_config_name)
            return _served(name or folder.name, folder, found, file, onnx_path)
    return Served(name or re.sub(r"[^\w.-]", "_", onnx_path.stem).lstrip(".") or "model")


def _served(name: str, folder: Path, config: ModelConfig, file: Path, onnx_path: Path) -> Served:
    version = _version(folder, onnx_path)
    # Under a fallback the config names the ONNX file.
    plans = (*engine_files(folder, config, version), folder / version / "model.plan")
    within = Path("config.pbtxt") if file.parent == folder else Path("configs", file.name)
    tensorrt = next(filter(None, map(built_with, plans)), None)
    return Served(name, version, folder, config.SerializeToString(), within, tensorrt)


def _own_config(config: ModelConfig, folder: Path) -> ModelConfig:
    """A split has moved most of it to a second model."""
    engine = engine_behind(config)
    return rejoined(config, read_config(folder.parent / engine / "config.pbtxt")) if engine else plain(config)


def _named_in(settings: Settings, onnx_path: Path) -> str | None:
    references = {name: own.reference.path for name, own in settings.models.items() if own.reference}
    return next((name for name, path in references.items() if path and path.resolve() == onnx_path.resolve()), None)


def _likely_folders(onnx_path: Path, name: str | None, settings: Settings) -> list[Path]:
    """The named model, the model whose version folder holds the file, and the one whose shadow does."""
    # What stands for a bucket holds placeholders, which must not be copied as a model's files.
    local = [repository for repository in settings.repository if not url_of(repository)]
    named = model_folder(local, name) if name else None
    folders = [named] if named else []
    if version := _version_folder(onnx_path):
        home = version.parent
        siblings = sorted(home.parent.glob("*"), key=lambda folder: (folder.name != name, folder.name))
        folders += [home, *(folder for folder in siblings if home.name in shadow_names(folder.name))]
    return folders


def _version_folder(onnx_path: Path) -> Path | None:
    """Triton also takes a folder called model.onnx that holds the file and its weights."""
    return next((folder for folder in onnx_path.parents[:2] if folder.name.isdecimal()), None)


def _plan_config(folder: Path, settings: Settings) -> ModelConfig | None:
    """Under a fallback the config names ONNX Runtime, and only the plan shows that this is the engine's folder."""
    try:
        model = read_folder(folder, settings.model_config_name)
        if engine_behind(model.written):
            return _own_config(model.written, folder)
    except (ConfigError, OSError):
        return None
    return model.written if model.config_file and (is_plan(model.config) or model.holds_plan) else None


def _version(folder: Path, onnx_path: Path) -> str:
    """Clients may pin it."""
    versions, own = versions_on_disk(folder), _version_folder(onnx_path)
    return own.name if own and own.parent == folder and own.name in versions else (versions or ["1"])[-1]


@dataclass(frozen=True)
class Request:
    """As on the command line."""

    onnx_path: Path
    max_batch_size: int
    shapes: Sequence[str] = ()
    opt_batch_size: int | None = None
    precision: str | None = None
    strongly_typed: bool = False
    tf32: bool = True
    name: str | None = None
    model_config: Path | None = None


@dataclass(frozen=True)
class Problem:
    onnx_path: Path
    served: Served
    max_batch_size: int
    options: BuildOptions
    """Those of the engine under suspicion."""
    inputs: tuple[TensorSpec, ...]
    usual_shapes: Mapping[str, Shape]
    """Of one row, or of a whole request if `max_batch_size` is 0."""
    output_names: tuple[str, ...]
    settings: Settings


def pose(request: Request, settings: Settings) -> Problem:
    if url := url_of(request.onnx_path) or url_of(request.model_config or ""):
        raise UsageError(f"{url} is in a bucket; download the model's folder, and give the file there")
    path = request.onnx_path.absolute()
    signature = graph_signature(read_graph(path).graph)
    served = find_served(path, request.name, request.model_config, settings)
    merged = settings.for_model(served.name)
    given = {**merged.shapes, **_parse_shapes(request.shapes, [spec.name for spec in signature.inputs])}
    shapes = {
        spec.name: _shapes_of(spec, given.get(spec.name, ()), request.max_batch_size) for spec in signature.inputs
    }
    precision = request.precision or merged.precision
    profile = {
        spec.name: _range(spec, shapes[spec.name], request) for spec in signature.inputs if VARIABLE in spec.shape
    }
    # The file itself is the reference, whatever stands in for it in production.
    update = {"shapes": shapes, "precision": precision, "reference": None, "batch_axis": request.max_batch_size > 0}
    own = settings.models.get(served.name, ModelSettings()).model_copy(update=update)
    seed = new_seed() if settings.seed is None else settings.seed
    return Problem(
        path,
        served,
        request.max_batch_size,
        BuildOptions(profile, flags_for(precision), request.strongly_typed, request.tf32),
        signature.inputs,
        {name: options[0] for name, options in shapes.items()},
        tuple(spec.name for spec in signature.outputs),
        settings.model_copy(update={"models": {served.name: own}, "seed": seed}),
    )


def has_type(model: onnx.ModelProto, *types: int) -> bool:
    """Whether any input, weight or cast is of one of these ONNX types."""
    graph = model.graph
    casts = [entry.i for node in graph.node if node.op_type == "Cast" for entry in node.attribute if entry.name == "to"]
    inputs = [value.type.tensor_type.elem_type for value in graph.input]
    return not {*inputs, *casts, *(tensor.data_type for tensor in graph.initializer)}.isdisjoint(types)


def _parse_shapes(texts: Sequence[str], inputs: Sequence[str]) -> dict[str, list[Shape]]:
    shapes: dict[str, list[Shape]] = {}
    for text in texts:
        match = re.fullmatch(r"(.+):([1-9]\d{0,8}(?:x[1-9]\d{0,8})*)?", text)
        if match is None:
            raise UsageError(f"--shape {text}: write NAME:DIMS without the batch axis, like images:3x640x640")
        if match[1] not in inputs:
            raise UsageError(f"--shape {text}: the model has no such input; its inputs are {', '.join(inputs)}")
        shapes.setdefault(match[1], []).append(tuple(map(int, match[2].split("x"))) if match[2] else ())
    return shapes


def _shapes_of(spec: TensorSpec, given: Sequence[Shape], max_batch_size: int) -> tuple[Shape, ...]:
    if max_batch_size and spec.shape[:1] not in ((VARIABLE,), (max_batch_size,)):
        raise UsageError(
            f"input {spec.name} is {list(spec.shape)}, so it takes no batch of {max_batch_size}; export the model "
            "with a dynamic first dimension, or give --max-batch-size 0 if it has no batch axis"
        )
    declared = spec.shape[1:] if max_batch_size else spec.shape
    fixed = VARIABLE not in declared
    for shape in given:
        # A config's `reshape` may have given the same elements another shape.
        if not (fits(shape, declared) or (fixed and math.prod(shape) == math.prod(declared))):
            aside = " without the batch axis" if max_batch_size else ""
            raise UsageError(f"--shape gives {spec.name} {list(shape)}, but it takes {list(declared)}{aside}")
    if not (given or fixed):
        example = "x".join("N" if size == VARIABLE else str(size) for size in declared)
        raise UsageError(f"input {spec.name} has variable dimensions; give --shape {spec.name}:{example}")
    return (declared,) if fixed else tuple(given)


def _range(spec: TensorSpec, shapes: Sequence[Shape], request: Request) -> ShapeRange:
    smallest, largest = (tuple(map(pick, zip(*shapes, strict=True))) for pick in (min, max))
    limit = request.max_batch_size
    if not limit:
        return ShapeRange(smallest, shapes[0], largest)
    usual = request.opt_batch_size or max(1, limit // 2)
    if usual > limit:
        raise UsageError(f"--opt-batch-size {usual} is above --max-batch-size {limit}; lower it")
    least, usual = (1, usual) if spec.shape[0] == VARIABLE else (limit, limit)
    return ShapeRange((least, *smallest), (usual, *shapes[0]), (limit, *largest))
