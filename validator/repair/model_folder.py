"""Write a repaired engine as Triton models. An ensemble hides its extra outputs from clients."""

import copy
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from validator.core.tensors import VARIABLE, Signature, TensorSpec, fits
from validator.repair.files import copy_model
from validator.repair.problem import Problem
from validator.repository.config import ModelConfig
from validator.repository.config.limits import drop_where, with_limit
from validator.repository.config.signatures import config_type
from validator.repository.config.traits import backend_shape, type_name

_ABOUT_THE_OLD_PLAN = ("default_model_filename", "cc_model_filenames", "version_policy", "model_repository_agents")
_ENGINE_ENDING = "_plan"
"""One that `check` drops when it looks for a shadow, so the model's shadow still serves the engine."""


def engine_config(name: str, problem: Problem, signature: Signature) -> tuple[ModelConfig, list[str]]:
    """With a phrase for each change that the served model's clients or owners could notice."""
    config, limit = model_config_pb2.ModelConfig(), problem.max_batch_size
    if problem.served.config is not None:
        config.ParseFromString(problem.served.config)
    elif limit > 1:
        config.dynamic_batching.SetInParent()
    for field in (*_ABOUT_THE_OLD_PLAN, "backend"):
        config.ClearField(field)
    # Triton uses only the first profile unless it is told of the others.
    profiles = [str(number) for number in range(len(problem.options.batch_ranges))]
    if profiles and not config.instance_group:
        config.instance_group.add()
    for group in config.instance_group:
        group.profile[:] = profiles
    # The served config may allow larger batches than this engine was built for. At 0, a warmup counts as one.
    config = with_limit(config, max(1, limit))
    config.name, config.platform, config.max_batch_size = name, "tensorrt_plan", limit
    for batcher in (config.dynamic_batching, config.sequence_batching.oldest):
        drop_where(batcher.preferred_batch_size, lambda size: size > limit)
    changes = [*_drop_strangers(config, signature), *_fit_tensors(config, problem, signature)]
    return config, [*changes, *_drop_stale_requests(config, problem, signature)]


def _drop_strangers(config: ModelConfig, signature: Signature) -> Iterator[str]:
    inputs, outputs = ({spec.name for spec in specs} for specs in (signature.inputs, signature.outputs))
    sequences = config.sequence_batching
    for kind, entries, known in (
        ("input", config.input, inputs),
        ("input", config.batch_input, inputs),
        ("input", sequences.control_input, inputs),
        ("state", sequences.state, inputs),
        ("output", config.output, outputs),
        ("output", config.batch_output, outputs),
    ):
        for entry in [entry for entry in entries if not known.issuperset(_names(entry))]:
            entries.remove(entry)
            yield f"{kind} {', '.join(_names(entry))} is gone"


def _names(entry: Any) -> list[str]:
    if hasattr(entry, "target_name"):
        return list(entry.target_name)
    return [entry.input_name if hasattr(entry, "input_name") else entry.name]


def _fit_tensors(config: ModelConfig, problem: Problem, signature: Signature) -> Iterator[str]:
    sequences = config.sequence_batching
    from_triton = {
        *(
            name
            for entry in (*config.batch_input, *sequences.control_input, *sequences.state)
            for name in _names(entry)
        ),
        *(state.output_name for state in sequences.state),
    }
    scattered = {name for entry in config.batch_output for name in entry.target_name}
    other_sizes = False
    for kind, entries, specs in (
        ("input", config.input, signature.inputs),
        ("output", config.output, signature.outputs),
    ):
        listed = {entry.name: entry for entry in entries}
        for spec in specs:
            if (entry := listed.get(spec.name)) is None:
                if spec.name not in from_triton:
                    _declare(entries.add(name=spec.name), spec)
                    yield from [f"input {spec.name} is new"] * (kind == "input" and bool(listed))
                continue
            old = copy.deepcopy(entry)
            if kind == "input" and not config.max_batch_size:
                entry.allow_ragged_batch = False
            is_ragged = getattr(entry, "allow_ragged_batch", False) or spec.name in scattered
            has_own_shape = (is_ragged and config.max_batch_size) or (spec.is_shape_tensor and entry.is_shape_tensor)
            # An output's sizes follow from the inputs', so those that the config fixed may be out of date too.
            is_stale = other_sizes and kind == "output" and VARIABLE in spec.shape
            keeps_shape = has_own_shape or (_takes(problem, spec, backend_shape(entry)) and not is_stale)
            _declare(entry, spec, keeps_shape=bool(entry.dims and keeps_shape))
            if old.dims and old.data_type and _described(old) != _described(entry):
                other_sizes |= kind == "input" and old.dims != entry.dims
                yield f"{kind} {spec.name} is {_described(entry)}, and was {_described(old)}"


def _declare(entry: Any, spec: TensorSpec, keeps_shape: bool = False) -> None:
    entry.data_type = model_config_pb2.DataType.Value(config_type(spec))
    entry.is_shape_tensor, entry.is_non_linear_format_io = spec.is_shape_tensor, spec.is_non_linear
    if is_input := hasattr(entry, "optional"):
        entry.optional = False
    if keeps_shape:
        return
    if is_input and len(spec.shape) != len(entry.dims):
        entry.ClearField("format")
    entry.ClearField("reshape")
    # Triton has no empty `dims`.
    entry.dims[:] = spec.shape or (1,)
    if not spec.shape:
        entry.reshape.SetInParent()


def _described(entry: Any) -> str:
    return f"{type_name(entry.data_type)} {list(entry.dims)}"


def _takes(problem: Problem, spec: TensorSpec, shape: Sequence[int]) -> bool:
    """Whether the plan has this shape, given without the batch axis, and its profile too."""
    if not fits(shape, spec.shape):
        return False
    span = problem.options.profile.get(spec.name)
    sizes = zip(reversed(shape), reversed(span.min), reversed(span.max), strict=False) if span else ()
    return all(size == VARIABLE or low <= size <= high for size, low, high in sizes)


def _drop_stale_requests(config: ModelConfig, problem: Problem, signature: Signature) -> Iterator[str]:
    """Warmups and CUDA graphs run while the model loads."""
    specs, entries = {spec.name: spec for spec in signature.inputs}, {entry.name: entry for entry in config.input}

    def suits(name: str, given: Any) -> bool:
        if (entry := entries.get(name)) is None:
            return name in specs
        is_as_planned = entry.HasField("reshape") or entry.allow_ragged_batch or entry.is_shape_tensor
        is_as_declared = given.data_type == entry.data_type and fits(given.dims, entry.dims)
        return is_as_declared and (is_as_planned or _takes(problem, specs[name], given.dims))

    for warmup in list(config.model_warmup):
        if not (set(entries) <= set(warmup.inputs) and all(suits(*named) for named in warmup.inputs.items())):
            config.model_warmup.remove(warmup)
            yield f"the warmup {warmup.name!r} is gone"
    graphs = config.optimization.cuda.graph_spec
    for graph in list(graphs):
        shapes = [*graph.input.items(), *graph.graph_lower_bound.input.items()]
        has_shapes = all(name in specs and _takes(problem, specs[name], shape.dim) for name, shape in shapes)
        if not has_shapes or bool(graph.batch_size) != bool(config.max_batch_size):
            graphs.remove(graph)
            yield f"the CUDA graph for batch {graph.batch_size} is gone"


def write_models(
    repository: Path,
    problem: Problem,
    signature: Signature,
    plan: Path,
    on_changes: Callable[[list[str]], None] = lambda _: None,
) -> list[str]:
    """Returns the names of the models, the engine's last. `on_changes` learns how the served config had to change."""
    served = problem.served
    has_extras = len(signature.outputs) > len(problem.output_names)
    engine, changes = engine_config(served.name + _ENGINE_ENDING * has_extras, problem, signature)
    on_changes(changes)
    configs = [_ensemble_config(served.name, engine, problem.output_names), engine] if has_extras else [engine]
    for config in configs:
        (repository / config.name / served.version).mkdir(parents=True)
        text = text_format.MessageToString(config, as_utf8=True, use_short_repeated_primitives=True)
        # Copied over the old folder, config.pbtxt alone would lose to the named config that is there.
        for file in {Path("config.pbtxt"), served.config_file}:
            (repository / config.name / file).parent.mkdir(exist_ok=True)
            (repository / config.name / file).write_text(text, encoding="utf-8")
        if served.folder:
            _copy_named_files(config, served.folder, repository / config.name)
    if has_extras:
        # Triton needs the version folder, and Git and object stores drop empty ones.
        (repository / served.name / served.version / ".keep").touch()
    shutil.copyfile(plan, repository / engine.name / served.version / "model.plan")
    copy_model(problem.onnx_path, repository / engine.name / served.version / "model.onnx")
    return [config.name for config in configs]


def _ensemble_config(name: str, engine: ModelConfig, outputs: Sequence[str]) -> ModelConfig:
    config = model_config_pb2.ModelConfig(name=name, platform="ensemble", max_batch_size=engine.max_batch_size)
    config.input.extend(engine.input)
    config.output.extend(entry for entry in engine.output if entry.name in outputs)
    step = config.ensemble_scheduling.step.add(model_name=engine.name, model_version=-1)
    for entries, mapping in ((config.input, step.input_map), (config.output, step.output_map)):
        for entry in entries:
            mapping[entry.name] = entry.name
            # The ensemble is the engine's client, and clients deal in `dims`.
            entry.ClearField("reshape")
    return config


def _copy_named_files(config: ModelConfig, source: Path, destination: Path) -> None:
    labels = {entry.label_filename for entry in config.output}
    warmup = {f"warmup/{given.input_data_file}" for entry in config.model_warmup for given in entry.inputs.values()}
    states = [initial for state in config.sequence_batching.state for initial in state.initial_state]
    for name in labels | warmup | {f"initial_state/{initial.data_file}" for initial in states}:
        if (source / name).is_file() and not Path(name).is_absolute() and ".." not in Path(name).parts:
            (destination / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source / name, destination / name)
