"""How a run of `locate` or `repair` ended."""

import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from onnx import TensorProto

from validator.core.errors import ExitCode
from validator.core.results import Verdict
from validator.core.results_json import result_json
from validator.repair.files import read_graph
from validator.repair.problem import has_type
from validator.repair.trial import TrialResult
from validator.repair.variants import VariantBuilder

_SCHEMA = 1
_HALF_TYPES = {"fp16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16}


@dataclass(frozen=True)
class SearchResult:
    status: str
    exit_code: ExitCode
    message: str
    details: Mapping[str, Any] = field(default_factory=dict)
    stopped: str | None = None
    """Why the search ended early."""

    def to_json(self, builder: VariantBuilder) -> dict[str, Any]:
        attempts = list(builder.attempts.values())
        return {
            "schema": _SCHEMA,
            "status": self.status,
            "message": self.message,
            "stopped": self.stopped,
            "onnx": str(builder.problem.onnx_path),
            "built_with": builder.compiler.toolchain.to_json(),
            "served_built_with": builder.problem.served.built_with,
            "as_built": finding_json(attempts[0].finding, builder) if attempts else None,
            **self.details,
            "attempts": [
                {
                    "change": str(attempt.change),
                    "outcome": attempt.outcome,
                    "error": attempt.error if attempt.error != math.inf else sys.float_info.max,
                    "seconds": round(attempt.seconds, 1),
                }
                for attempt in attempts
            ],
            "seconds": round(builder.clock.elapsed, 1),
        }


def finding_json(finding: TrialResult | None, builder: VariantBuilder) -> dict[str, Any] | None:
    """The reference ran from a scratch copy, so it is given the name of the user's file."""
    if finding is None:
        return None
    path, reference = builder.problem.onnx_path, finding.result.reference
    return result_json(
        replace(finding.result, reference=reference and replace(reference, source=str(path), onnx_path=path))
    )


def without_search(finding: TrialResult, builder: VariantBuilder) -> SearchResult | None:
    """The outcome if the engine as built shows no miscompile to work on."""
    result, toolchain = finding.result, builder.compiler.toolchain
    reason = result.one_line.replace(str(builder.staged), str(builder.problem.onnx_path))
    if result.verdict is Verdict.HEALTHY:
        message = (
            f"Healthy with {toolchain}, so nothing was written: {reason}\n"
            "If the served engine is faulty, use its TensorRT version, GPU, --opt-batch-size, shapes and --precision."
        )
        return SearchResult("healthy", ExitCode.OK, message + _precision_note(builder))
    if not result.verdict.faulty:
        message = f"No fault could be confirmed with {toolchain}. The engine is {result.verdict}: {reason}"
        return SearchResult("undecided", ExitCode.UNDECIDED, message)
    if result.blames_export:
        message = (
            f"The fault is in the ONNX file, not in TensorRT: {reason}\n"
            "The graph mixes the rows of a batch. Export it again in evaluation mode, with a dynamic batch axis."
        )
        return SearchResult("graph_at_fault", ExitCode.FAULTY, message)
    return None


def _precision_note(builder: VariantBuilder) -> str:
    problem, toolchain = builder.problem, builder.compiler.toolchain
    precision = problem.settings.for_model(problem.served.name).precision or ""
    flags_apply = toolchain.weakly_typed and not problem.options.strongly_typed
    if flags_apply or precision not in _HALF_TYPES or has_type(read_graph(builder.staged), _HALF_TYPES[precision]):
        return ""
    return (
        f"\nThis engine is not {precision}: a strongly typed build takes its types from the file, which has none. "
        "Give the converted ONNX file that the served engine was built from."
    )
