"""The files and commands with which NVIDIA's own tools replay a failing batch."""

import base64
import io
import json
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from validator.core.advice import repository_of
from validator.core.paths import shown, url_of
from validator.core.results import Evidence, ModelResult
from validator.core.tensors import BFLOAT16, Array, Tensors, is_float

INPUTS_JSON, SERVED_JSON, EXPECTED_JSON = (f"polygraphy-{part}.json" for part in ("inputs", "served", "expected"))
_BASE64_PIECE = 3 * 2**18
_TRTEXEC_COMPARES = (np.float32, np.float16, np.int32, np.int8)
_PLAINLY_OFF = 0.1
"""Of the largest expected value: the tolerance when NaN or a wrong shape left no difference to measure."""


@dataclass(frozen=True)
class Command:
    name: str
    purpose: str
    line: str


def slug(name: str) -> str:
    """Safe in a path, a shell and trtexec's lists. Different names may share one."""
    return re.sub(r"[^A-Za-z0-9_]+", "_", name)[:60]


def suits_tensorrt_tools(result: ModelResult, evidence: Evidence) -> bool:
    return not result.is_pipeline and all(values.dtype != object for values in evidence.inputs.values())


def raw_files(part: str, tensors: Tensors) -> dict[str, str]:
    """The file name for each tensor."""
    return {name: f"{part}-{number}-{slug(name)}.bin" for number, name in enumerate(tensors)}


def expected_as_served(evidence: Evidence) -> Tensors:
    """trtexec reads reference outputs in the engine's type, which may not be the reference's."""
    with np.errstate(all="ignore"):
        return {
            name: values.astype(evidence.outputs.get(name, values).dtype, copy=False)
            for name, values in evidence.expected.items()
        }


def polygraphy_files(evidence: Evidence) -> dict[str, Iterator[bytes]]:
    """Of the outputs only the failing one, since padding or ties in the others would fail a right engine."""
    files = {INPUTS_JSON: _tensors_json("[%s]", "%s", evidence.inputs)}
    for file, runner, tensors in (
        (SERVED_JSON, "served", evidence.outputs),
        (EXPECTED_JSON, "expected", evidence.expected),
    ):
        if evidence.output in tensors:
            iteration = (
                f'{{"outputs": %s, "runtime": null, "runner_name": "{runner}", "polygraphy_class": "IterationResult"}}'
            )
            files[file] = _tensors_json(
                f'{{"lst": [["{runner}", [{iteration}]]], "polygraphy_class": "RunResults"}}',
                '{"values": %s, "polygraphy_class": "LazyArray"}',
                {evidence.output: tensors[evidence.output]},
            )
    return files


def check_command(result: ModelResult, triton: str, image: str | None = None) -> Command:
    """A canary's report has no address. `check` would then probe the default server, which may be production's."""
    repository = repository_of(result)
    if triton:
        words, missing = ["check", f"--model={result.name}", f"--triton={triton}"], "your --config, if any"
        words += [f"--repository={shown(repository)}"] if repository else []
    else:
        words, missing = ["canary", str(repository or "DIR"), f"--model={result.name}"], "the other flags that you gave"
        words += [f"--image={image}"] if image else []
    if result.reference and (baseline := result.reference.baseline_path) and not url_of(baseline):
        words.append(f"--baseline={baseline.parents[2]}")
    words += [f"--seed={result.seed}"] if result.seed is not None else []
    purpose = f"Repeat the {words[0]} on the same inputs; add {missing}"
    return Command("check", purpose, shlex.join(["triton-validator", *words]))


def replay_commands(result: ModelResult, evidence: Evidence) -> list[Command]:
    """To be run in the bundle's folder."""
    engine = _on_disk(result.engine_path) or "model.plan"
    tolerance = f"{_tolerance(evidence):.3g}"
    return [*_polygraphy_commands(result, evidence, engine, tolerance), *_trtexec_commands(evidence, engine, tolerance)]


def _on_disk(path: Path | None) -> str | None:
    return str(path.absolute()) if path and not url_of(path) else None


def _polygraphy_commands(result: ModelResult, evidence: Evidence, engine: str, tolerance: str) -> list[Command]:
    if evidence.output not in evidence.expected:
        return []
    inputs = ["--load-inputs", INPUTS_JSON]
    runs: list[tuple[str, str, list[str], list[str]]] = [
        ("polygraphy_engine", "Run the engine without Triton", [engine, "--model-type", "engine", "--trt", *inputs], [])
    ]
    if evidence.output in evidence.outputs:
        runs.append(("polygraphy_saved", "Compare the saved answers; needs no GPU", [], [SERVED_JSON]))
    if result.reference and (onnx := _on_disk(result.reference.onnx_path)):
        source = [onnx, "--model-type", "onnx", "--onnxrt", *inputs]
        runs.append(("polygraphy_onnx", "Run the ONNX source, which should pass", source, []))
    limits = ["--check-error-stat", "max", "--atol", tolerance, "--rtol", "0", "--infinities-compare-equal"]
    return [
        Command(
            name, purpose, shlex.join(["polygraphy", "run", *run, "--load-outputs", *saved, EXPECTED_JSON, *limits])
        )
        for name, purpose, run, saved in runs
    ]


def _trtexec_commands(evidence: Evidence, engine: str, tolerance: str) -> list[Command]:
    if any(set(name) & set(",'") for name in (*evidence.inputs, evidence.output)):
        return []  # trtexec has no way to escape these.
    shapes = {name: "x".join(map(str, values.shape)) for name, values in evidence.inputs.items() if values.ndim}
    run = ["trtexec", f"--loadEngine={engine}", *([f"--shapes={_pairs(shapes)}"] if shapes else [])]
    run += [
        f"--loadInputs={_pairs(raw_files('input', evidence.inputs))}",
        "--iterations=1",
        "--warmUp=0",
        "--duration=0",
    ]
    purpose = "Run the engine and write its outputs; PASSED says nothing about their values"
    commands = [Command("trtexec", purpose, shlex.join([*run, "--exportOutput=trtexec-outputs.json"]))]
    if _trtexec_would_fail(evidence, float(tolerance)):
        expected = raw_files("expected", evidence.expected)[evidence.output]
        run += [f"--loadRefOutputs={_pairs({evidence.output: expected})}", "--accuracyAlgorithm=lInf"]
        line = shlex.join([*run, f"--accuracyThreshold={tolerance}"])
        commands.append(Command("trtexec_accuracy", "With TensorRT 11.1 or later, let trtexec compare", line))
    return commands


def _trtexec_would_fail(evidence: Evidence, tolerance: float) -> bool:
    """On the saved answers. Whichever algorithm it is given, it passes NaN and other types, and compares no shapes."""
    served, expected = (tensors.get(evidence.output) for tensors in (evidence.outputs, expected_as_served(evidence)))
    if served is None or expected is None or served.shape != expected.shape or served.dtype not in _TRTEXEC_COMPARES:
        return False
    with np.errstate(all="ignore"):
        return bool((np.abs(served.astype(np.float64) - expected) >= tolerance).any())


def _pairs(values: Mapping[str, str]) -> str:
    return ",".join(f"'{name}':{value}" if ":" in name else f"{name}:{value}" for name, value in values.items())


def _tolerance(evidence: Evidence) -> float:
    """Half the largest difference seen, so that the fault fails and rounding passes."""
    served, expected = (tensors.get(evidence.output) for tensors in (evidence.outputs, evidence.expected))
    if served is None or expected is None or not is_float(expected.dtype):
        return 0.5
    if evidence.has_batch_axis:
        served, expected = served[evidence.row], expected[evidence.row]
    with np.errstate(all="ignore"):
        wanted = expected.astype(np.float64)
        if served.shape == expected.shape and np.isfinite(served[np.isfinite(wanted)]).all():
            return _largest(served.astype(np.float64) - wanted) / 2 or 1e-5
    return _PLAINLY_OFF * _largest(wanted) or 1e-5


def _largest(values: Array) -> float:
    return float(np.max(np.abs(values), initial=0, where=np.isfinite(values)))


def _tensors_json(document: str, wrapper: str, tensors: Tensors) -> Iterator[bytes]:
    """In pieces, since `json.dumps` would hold three more copies of each tensor. `%s` marks each template's hole."""
    start, end = (document % "{%s}").encode().split(b"%s")
    before, after = (wrapper % '{"array": "%s", "polygraphy_class": "ndarray"}').encode().split(b"%s")
    yield start
    for number, (name, values) in enumerate(tensors.items()):
        yield (b", " if number else b"") + json.dumps(name).encode() + b": " + before
        npy = io.BytesIO()
        np.save(npy, values.astype(np.float32) if values.dtype == BFLOAT16 else values, allow_pickle=False)
        npy.seek(0)
        while piece := npy.read(_BASE64_PIECE):
            yield base64.b64encode(piece)
        yield after
    yield end
