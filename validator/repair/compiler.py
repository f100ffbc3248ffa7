"""What the searches need of a compiler, and whether it is the one that built the served plan."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

from validator.core.tensors import Signature, Tensors
from validator.engines.facts import BuildOptions, Toolchain
from validator.engines.library import build_plan, toolchain
from validator.lint.releases import TENSORRT_VERSIONS
from validator.runners.base import Runner
from validator.runners.tensorrt import TensorRTRunner


class Engine(Runner, Protocol):
    signature: Signature

    def seconds_per_run(self, inputs: Tensors, runs: int) -> float: ...


Loader = Callable[[bytes], Engine]


@dataclass(frozen=True)
class Compiler:
    """Its functions are called only in child processes."""

    toolchain: Toolchain
    build: Callable[[Path, BuildOptions, Path, Path], None]
    """From an ONNX file and options to a plan, with a timing cache."""
    loaders: tuple[Loader, ...]
    """One for each set of kernels that a plan may run with. The last is the one that a busy server ends up with."""


def installed_compiler() -> Compiler:
    """Raises `NoTensorRT`."""
    tools = toolchain()
    # TensorRT-RTX starts on general kernels and swaps in specialised ones in its own time. Either can be wrong.
    choices = (False, True) if tools.is_rtx else (None,)
    loaders = (partial(TensorRTRunner, specialise=choice, profiles=None) for choice in choices)
    return Compiler(tools, build_plan, tuple(loaders))


def version_warning(served: str | None, ours: Toolchain) -> str | None:
    """The number of the build is left out, since TensorRT's Python package does not always give it."""
    if served is None or served.split(".")[:3] == ours.version.split(".")[:3]:
        return None
    releases = [release for release, version in TENSORRT_VERSIONS.items() if served.startswith(f"{version}.")]
    fix = f"the extra `triton-{releases[0].replace('.', '-')}`" if releases else "that version"
    return (
        f"the served plan was built with version {served}, and this is {ours.product} {ours.version}. "
        f"The fault may not show here, and your Triton may refuse a plan from here; install {fix}"
    )
