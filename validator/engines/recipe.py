"""A file that says how to build an engine. `python -m validator.engines.recipe RECIPE.json PLAN` follows it."""

import json
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from validator.core.errors import ExitCode, UsageError, ValidatorError
from validator.engines.builder import build_plan
from validator.engines.facts import Toolchain
from validator.engines.options import BuildOptions
from validator.engines.trtexec import build_arguments

_FORMAT = 1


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
