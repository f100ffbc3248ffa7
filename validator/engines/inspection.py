"""Ask about TensorRT and about a plan from a process that need not have TensorRT."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from validator.core.errors import ValidatorError
from validator.repository.buckets.files import first_bytes

if TYPE_CHECKING:
    from validator.engines.facts import PlanFacts

_READ_SECONDS = 300

_MAGICS = (b"ftrt", b"vtrt")
_VERSION = slice(24, 28)
"""Major, minor, patch and build. NVIDIA documents no header, so an unknown one gives no answer."""


def why_no_tensorrt() -> str | None:
    """What is missing and what to install, or None when a GPU and TensorRT are usable."""
    from validator.engines.library import toolchain

    try:
        toolchain()
    except ValidatorError as error:
        return str(error)
    return None


def describe_plan(path: Path) -> PlanFacts:
    """Raises `PlanUnreadable`. A damaged plan can crash TensorRT, so a child process reads it."""
    from validator.engines.facts import PlanUnreadable
    from validator.engines.isolation import ChildFailed, call_isolated
    from validator.engines.library import read_facts

    try:
        return call_isolated(read_facts, Path(path).absolute(), seconds=_READ_SECONDS)
    except ChildFailed as error:
        raise PlanUnreadable(f"TensorRT {error} while reading {path}; build the plan again") from None


def built_with(plan: Path) -> str | None:
    """Such as 10.5.0.18."""
    try:
        header = first_bytes(plan, _VERSION.stop)
    except OSError:
        return None
    is_known = len(header) == _VERSION.stop and header.startswith(_MAGICS) and header[_VERSION.start] > 0
    return ".".join(map(str, header[_VERSION])) if is_known else None


def is_rtx(version: str | None) -> bool:
    """TensorRT-RTX counts from 1, and no TensorRT so old wrote this header."""
    return version is not None and int(version.partition(".")[0]) < 8
