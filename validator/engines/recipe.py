"""A file that says how to build an engine. `python -m validator.engines.recipe RECIPE.json PLAN` follows it."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from validator.core.errors import ExitCode, UsageError, ValidatorError
from validator.engines.facts import BuildFailed, BuildOptions, Profile, ShapeRange, Toolchain
from validator.engines.library import build_plan

_USUAL_FOLDER = "/usr/src/tensorrt/bin"
_FORMAT = 1


def find_trtexec() -> str | None:
    return shutil.which(os.environ.get("TRTEXEC") or "trtexec") or shutil.which("trtexec", path=_USUAL_FOLDER)


def build_arguments(onnx_path: Path, options: BuildOptions, plan_path: Path) -> list[str]:
    arguments = [f"--onnx={onnx_path}", f"--saveEngine={plan_path}", "--skipInference"]
    for number, profile in enumerate(options.profiles):
        arguments += [f"--profile={number}"] * bool(options.batch_ranges)
        arguments += [f"--{end}Shapes={_shapes(profile, end)}" for end in ShapeRange._fields]
    arguments += ["--stronglyTyped"] if options.strongly_typed else [f"--{flag}" for flag in options.precision_flags]
    if not options.tf32:
        arguments.append("--noTF32")
    if options.optimization_level is not None:
        arguments.append(f"--builderOptimizationLevel={options.optimization_level}")
    if options.max_aux_streams is not None:
        arguments.append(f"--maxAuxStreams={options.max_aux_streams}")
    return arguments


def run_trtexec(program: str, arguments: list[str], seconds: float) -> None:
    try:
        run = subprocess.run(
            [program, *arguments], capture_output=True, text=True, errors="replace", timeout=seconds, check=False
        )
    except subprocess.TimeoutExpired:
        raise BuildFailed(f"{program} took over {seconds:.0f} s") from None
    if run.returncode:
        lines = (run.stdout + run.stderr).splitlines()
        reasons = [line for line in lines if "[E]" in line][:4] or lines[-4:]
        raise BuildFailed("\n".join([f"{program} failed with status {run.returncode}:", *reasons]))


def _shapes(profile: Profile, end: str) -> str:
    """trtexec splits at colons, unless the name is in quotes of its own."""
    return ",".join(
        (f"'{name}'" if ":" in name else name) + ":" + "x".join(map(str, getattr(shapes, end)))
        for name, shapes in profile.items()
    )


def build_command(onnx_name: str, options: BuildOptions, toolchain: Toolchain) -> str:
    """For NVIDIA's own builder, which TensorRT-RTX names differently."""
    if not toolchain.version.startswith("10."):
        # Types come from the graph there, and a precision flag is an unknown option.
        options = replace(options, precision_flags=(), strongly_typed=False)
    program = "tensorrt_rtx" if toolchain.is_rtx else "trtexec"
    return shlex.join([program, *build_arguments(Path(onnx_name), options, Path("model.plan"))])


def write_recipe(
    path: Path, onnx_name: str, options: BuildOptions, toolchain: Toolchain, notes: Mapping[str, Any] | None = None
) -> None:
    recipe = {
        "format": _FORMAT,
        "onnx": onnx_name,
        "options": options.to_json(),
        "command": build_command(onnx_name, options, toolchain),
        "built_with": toolchain.to_json(),
        **(notes or {}),
    }
    path.write_text(json.dumps(recipe, indent=2) + "\n", encoding="utf-8")


def read_recipe(path: Path) -> tuple[Path, BuildOptions]:
    try:
        recipe = json.loads(path.read_bytes())
        if recipe["format"] != _FORMAT:
            raise UsageError(f"{path} has format {recipe['format']}; upgrade triton-validator to read it")
        return path.parent / recipe["onnx"], BuildOptions.from_json(recipe["options"])
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise UsageError(f"cannot read the recipe {path} ({error}); give a recipe.json that `repair` wrote") from None


def main(arguments: Sequence[str]) -> ExitCode:
    try:
        if len(arguments) != 2:
            raise UsageError("usage: python -m validator.engines.recipe RECIPE.json PLAN")
        build_plan(*read_recipe(Path(arguments[0])), Path(arguments[1]))
    except (ValidatorError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code if isinstance(error, ValidatorError) else ExitCode.USAGE
    return ExitCode.OK


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
