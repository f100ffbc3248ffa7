"""Results as JSON, and back. Fields are only ever added."""

import json
import math
import sys
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from validator.core.errors import UsageError
from validator.core.impact import CapImpact
from validator.core.paths import shown
from validator.core.results import ModelResult, Report
from validator.core.results_format_1 import typed_fields
from validator.core.stored import from_plain

SCHEMA = 1
_PLAIN = (
    "name", "version", "summary", "safe_batch_size", "max_batch_size", "engine_sha256", "next_step", "seed",
    "started_at", "finished_at", "rows_sent", "busy_seconds", "errored", "capped_from", "provisional",
    "unproven", "failing_sample", "is_pipeline", "needs_merge", "blames_export", "against_baseline",
)  # fmt: skip
_SIZES = ("sizes_confirmed", "sizes_wrong", "sizes_in_doubt", "gross_errors")
_ERRORS = ("batch_divergence", "batch_limit", "reference_divergence", "reference_limit", "baseline_divergence")
_INFINITY = sys.float_info.max
"""JSON has no infinity, and null would read as "not measured"."""

_MAX_BYTES = 2**26


def report_json(report: Report) -> dict[str, Any]:
    return {
        "schema": SCHEMA,
        "models": [result_json(result) for result in report.models],
        "triton": report.triton,
        "versions": dict(report.versions),
        "error": report.error,
        "left_out": list(report.left_out),
    }


def result_json(result: ModelResult) -> dict[str, Any]:
    reference, agreement, previous = result.reference, result.agreement, result.previous
    return {
        "name": result.name,
        "version": result.version,
        "verdict": result.verdict.value,
        "reason": result.reason,
        **{key: getattr(result, key) for key in _PLAIN},
        **{key: _finite(getattr(result, key)) for key in _ERRORS},
        **{key: list(getattr(result, key)) for key in _SIZES},
        "unchecked": list(result.unchecked),
        "details": list(result.details),
        "gaps": [{"what": gap.what, "why": gap.why, "kind": gap.kind.value} for gap in result.gaps],
        "checks": [
            {**vars(each), "result": each.result.value, "error": _finite(each.error), "limit": _finite(each.limit)}
            for each in result.checks
        ],
        "covered": [
            {
                "shape": {name: list(shape) for name, shape in each.shape.items()},
                "inputs": each.inputs,
                "batch_sizes": list(each.batch_sizes),
            }
            for each in result.covered
        ],
        "at_fault": list(result.at_fault),
        "agreement": agreement and {"kind": agreement.kind, "agreed": agreement.agreed, "of": agreement.of},
        "agreement_on": agreement
        and {"output": agreement.output, "batch_size": agreement.batch_size, "differing": list(agreement.differing)},
        "previous": previous and {**vars(previous), "divergence": _finite(previous.divergence)},
        "cap_impact": result.cap_impact and _impact_json(result.cap_impact),
        "engine_path": _text(result.engine_path),
        "reference": reference
        and {"source": reference.source, "provider": reference.provider, "onnx_path": _text(reference.onnx_path)},
    }


def result_from_json(fields: Mapping[str, Any]) -> ModelResult:
    """Raises KeyError, TypeError or ValueError for anything that is not a result."""
    fields = fields if "summary" in fields else {**fields, **typed_fields(fields)}
    own = {key: value for key, value in _unbounded(fields).items() if key != "cap_impact"}
    own["checks"] = list(map(_unbounded, fields.get("checks", ())))
    own["agreement"] = fields.get("agreement") and {**fields["agreement"], **(fields.get("agreement_on") or {})}
    own["previous"] = fields.get("previous") and _unbounded(fields["previous"])
    result = from_plain(ModelResult, own)
    if result.agreement and result.agreement.of < 1:
        raise ValueError("an agreement of nothing")
    return result


def _finite(error: float | None) -> float | None:
    return _INFINITY if error == math.inf else error


def _unbounded(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: math.inf if value == _INFINITY else value for key, value in fields.items()}


def _impact_json(impact: CapImpact) -> dict[str, Any]:
    return {
        "cap": impact.cap,
        "refuses_clients": impact.refuses_clients,
        "ensembles_lowered": [each.model for each in impact.lowered],
        "clients": list(map(asdict, impact.callers)),
    }


def _text(path: Path | None) -> str | None:
    return shown(path) if path else None


def read_report(path: Path) -> list[ModelResult]:
    try:
        with path.open("rb") as file:
            document = json.loads(file.read(_MAX_BYTES))
        if document["schema"] != SCHEMA:
            raise ValueError(f"schema {document['schema']}")
        results = [result_from_json(entry) for entry in document["models"]]
    except OSError as error:
        raise UsageError(f"--verified: cannot read {path}: {error.strerror}") from None
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError):
        raise UsageError(
            f"--verified: {path} is not a report; give what `canary --json` or `check --json` wrote"
        ) from None
    return results
