"""Finds TensorRT engines that Triton serves wrongly. The names below are the Python API; the rest is internal."""

from validator.api import check_triton
from validator.core.errors import ValidatorError
from validator.core.results import ModelResult, Report, Verdict

__all__ = ["ModelResult", "Report", "ValidatorError", "Verdict", "check_triton"]
