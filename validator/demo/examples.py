"""Fill a model repository with real engines and their ONNX shadows: `python -m validator.demo.examples DIR`.

Compose runs this inside Triton's image, so it needs only NumPy and onnx, and `trtexec` or TensorRT's Python package.
"""

import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from validator.core.errors import ExitCode, UsageError, ValidatorError
from validator.core.files import replace_file
from validator.demo.networks import NETWORKS, drill
from validator.engines.facts import BuildFailed, BuildOptions, NoTensorRT, PlanUnreadable, ShapeRange
from validator.engines.inspection import describe_plan, why_no_tensorrt
from validator.engines.isolation import ChildFailed, call_isolated
from validator.engines.library import build_plan
from validator.engines.recipe import build_arguments, find_trtexec, run_trtexec

MAX_BATCH_SIZE = 8
LOCAL_TRITON_ARGUMENTS = ("--backend-config=python,shm-default-byte-size=268435456",)
"""A batch of `encoder_block` is 80 MB, and a local Triton passes it to its backend through shared memory."""
_BUILD_SECONDS = 1800


@dataclass(frozen=True)
class Example:
    network: str
    precision: str
    note: str
    simulated: bool = False


EXAMPLES: Mapping[str, Example] = {
    "window_attention_fp32": Example("window_attention", "fp32", "Healthy."),
    "encoder_block": Example(
        "encoder_block", "fp32", "TensorRT-RTX 1.4 on Hopper builds this right alone and wrong in any batch."
    ),
    "window_attention": Example(
        "window_attention", "fp16", "TensorRT-RTX 1.4 on Hopper builds this wrong at every batch size."
    ),
    "drill": Example(
        "drill", "fp32", "A simulated fault, for any TensorRT: its graph adds up the rows of a batch.", True
    ),
}


def build_examples(repository: Path, names: Sequence[str] | None = None, *, local: bool = False) -> list[str]:
    """By default, those whose faults are real. `local` is for `LocalTriton`: the source lies beside the plan."""
    names = [name for name, example in EXAMPLES.items() if not example.simulated] if names is None else list(names)
    trtexec = None
    if (missing := why_no_tensorrt()) and (trtexec := find_trtexec()) is None:
        raise NoTensorRT(f"{missing}. `trtexec` would do too, but it is not on PATH")
    try:
        for name in names:
            _build_example(repository.absolute(), name, local, trtexec)
    except OSError as error:
        raise UsageError(f"cannot write {error.filename}: {error.strerror}; run as the repository's owner") from None
    return names


def example_configs(name: str, *, local: bool = False) -> dict[str, str]:
    """The text of each config, by model."""
    example = EXAMPLES[name]
    graph = NETWORKS[example.network](example.precision).graph
    tensors = f"max_batch_size: {MAX_BATCH_SIZE}\n" + "".join(
        f'{side} [{{ name: "{value.name}" data_type: TYPE_{example.precision.upper()} dims: {list(_row(value))} }}]\n'
        for side, value in (("input", graph.input[0]), ("output", graph.output[0]))
    )
    instances = f"instance_group [{{ kind: {'KIND_CPU' if local else 'KIND_GPU'} count: 1 }}]\n"
    engine = f'# {example.note}\nplatform: "tensorrt_plan"\n{tensors}{instances}dynamic_batching {{}}\n'
    shadow = (
        f"# The reference for {name}: ONNX Runtime's CUDA provider, with TF32 off and no batcher.\n"
        f'platform: "onnxruntime_onnx"\n{tensors}{instances}'
        "optimization {\n"
        "  execution_accelerators {\n"
        '    gpu_execution_accelerator [{ name: "cuda" parameters { key: "use_tf32" value: "0" } }]\n'
        "  }\n"
        "}\n"
    )
    return {name: engine} if local else {name: engine, f"{name}_shadow": shadow}


def example_options(model: onnx.ModelProto) -> BuildOptions:
    """Strongly typed, so that TensorRT 10 takes the precision from the file as its successors do."""
    row = _row(model.graph.input[0])
    shapes = ShapeRange((1, *row), (MAX_BATCH_SIZE // 2, *row), (MAX_BATCH_SIZE, *row))
    return BuildOptions({"x": shapes}, strongly_typed=True)


def _build_example(repository: Path, name: str, local: bool, trtexec: str | None) -> None:
    """Leaves alone whatever is there and usable: a config may hold a cap, and Triton reloads what changes."""
    example = EXAMPLES[name]
    source = NETWORKS[example.network](example.precision)
    for model, config in example_configs(name, local=local).items():
        _write_if_missing(repository / model / "config.pbtxt", config.encode())
    _write_if_missing(repository / (name if local else f"{name}_shadow") / "1/model.onnx", source.SerializeToString())
    plan = repository / name / "1/model.plan"
    if plan.exists() and _loads(plan, trtexec):
        return
    with tempfile.TemporaryDirectory() as scratch:
        graph, built = Path(scratch, "model.onnx"), Path(scratch, "model.plan")
        onnx.save(drill(example.precision, mixes_rows=True) if example.simulated else source, graph)
        try:
            if trtexec:
                run_trtexec(trtexec, build_arguments(graph, example_options(source), built), _BUILD_SECONDS)
            else:
                call_isolated(build_plan, graph, example_options(source), built, seconds=_BUILD_SECONDS)
        except ChildFailed as error:
            raise BuildFailed(f"TensorRT {error} while building {name}") from None
        plan.unlink(missing_ok=True)
        _write_if_missing(plan, built.read_bytes())


def _loads(plan: Path, trtexec: str | None) -> bool:
    try:
        if trtexec:
            run_trtexec(trtexec, [f"--loadEngine={plan}", "--iterations=1", "--duration=0"], _BUILD_SECONDS)
        else:
            describe_plan(plan)
    except (BuildFailed, PlanUnreadable):
        return False
    return True


def _write_if_missing(path: Path, content: bytes) -> None:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, content, path.with_name(".partial"))


def _row(value: onnx.ValueInfoProto) -> tuple[int, ...]:
    return tuple(dim.dim_value for dim in value.type.tensor_type.shape.dim[1:])


def main(arguments: Sequence[str]) -> ExitCode:
    if len(arguments) != 1 or arguments[0].startswith("-"):
        print("usage: python -m validator.demo.examples MODEL_REPOSITORY", file=sys.stderr)
        return ExitCode.USAGE
    try:
        for name in EXAMPLES:
            print(f"{name}: building, unless its plan already loads here", flush=True)
            build_examples(Path(arguments[0]), [name])
    except ValidatorError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code
    return ExitCode.OK


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
