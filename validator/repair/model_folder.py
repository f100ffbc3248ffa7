"""Write a repaired engine as Triton models. An ensemble hides its extra outputs from clients."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from validator.core.tensors import Signature
from validator.repair.engine_config import engine_config
from validator.repair.files import copy_model
from validator.repair.problem import Problem
from validator.repository.config import ModelConfig

_ENGINE_ENDING = "_plan"
"""One that `check` drops when it looks for a shadow, so the model's shadow still serves the engine."""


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
