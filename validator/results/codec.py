"""Results as JSON, and back. Fields are only ever added."""

import math
import operator
import sys
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from validator.buckets.paths import shown
from validator.results import Agreement, ModelResult, ReferenceInfo, Report, Verdict
from validator.results.checks import CheckSummary, Covered, Gap, GapKind, Outcome
from validator.results.format_1 import typed_fields
from validator.results.impact import CapImpact

SCHEMA = 1
_PLAIN = (
    "name", "version", "summary", "safe_batch_size", "max_batch_size", "engine_sha256", "next_step", "seed",
    "started_at", "finished_at", "rows_sent", "busy_seconds", "errored", "capped_from", "provisional",
    "unproven", "failing_sample", "is_pipeline", "needs_merge", "blames_export",
)  # fmt: skip
_SIZES = ("sizes_confirmed", "sizes_wrong", "sizes_in_doubt", "gross_errors")
_ERRORS = ("batch_divergence", "batch_limit", "reference_divergence", "reference_limit")
_INFINITY = sys.float_info.max
"""JSON has no infinity, and null would read as "not measured"."""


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
    reference, agreement = result.reference, result.agreement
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
            {**asdict(each), "result": each.result.value, "error": _finite(each.error), "limit": _finite(each.limit)}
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
        "cap_impact": result.cap_impact and _impact_json(result.cap_impact),
        "engine_path": _text(result.engine_path),
        "reference": reference
        and {"source": reference.source, "provider": reference.provider, "onnx_path": _text(reference.onnx_path)},
    }


def result_from_json(fields: Mapping[str, Any]) -> ModelResult:
    """Raises KeyError, TypeError or ValueError for anything that is not a result."""
    fields = fields if "summary" in fields else {**fields, **typed_fields(fields)}
    reference = fields.get("reference")
    plain: dict[str, Any] = {key: fields[key] for key in (*_PLAIN, *_ERRORS) if key in fields}
    plain |= {key: math.inf for key in _ERRORS if fields.get(key) == _INFINITY}
    plain |= {key: tuple(map(operator.index, fields.get(key, ()))) for key in _SIZES}
    return ModelResult(
        verdict=Verdict(fields["verdict"]),
        details=tuple(map(str, fields.get("details", ()))),
        gaps=tuple(Gap(str(each["what"]), str(each["why"]), GapKind(each["kind"])) for each in fields["gaps"]),
        checks=tuple(map(_check, fields.get("checks", ()))),
        covered=tuple(
            Covered(
                {name: tuple(shape) for name, shape in each["shape"].items()},
                each["inputs"],
                tuple(each["batch_sizes"]),
            )
            for each in fields.get("covered", ())
        ),
        at_fault=tuple(map(str, fields.get("at_fault", ()))),
        agreement=_agreement(fields.get("agreement"), fields.get("agreement_on") or {}),
        engine_path=_path(fields.get("engine_path")),
        reference=ReferenceInfo(reference["source"], reference["provider"], _path(reference.get("onnx_path")))
        if reference
        else None,
        **plain,
    )


def _finite(error: float | None) -> float | None:
    return _INFINITY if error == math.inf else error


def _check(fields: Mapping[str, Any]) -> CheckSummary:
    error, limit = (math.inf if fields[key] == _INFINITY else fields[key] for key in ("error", "limit"))
    return CheckSummary(
        fields["name"], Outcome(fields["result"]), error, limit, fields["why"], fields["safe_batch_size"]
    )


def _impact_json(impact: CapImpact) -> dict[str, Any]:
    return {
        "cap": impact.cap,
        "refuses_clients": impact.refuses_clients,
        "ensembles_lowered": [each.model for each in impact.lowered],
        "clients": list(map(asdict, impact.callers)),
    }


def _agreement(counts: Mapping[str, Any] | None, on: Mapping[str, Any]) -> Agreement | None:
    if not counts:
        return None
    agreed, of, size = map(operator.index, (counts["agreed"], counts["of"], on.get("batch_size", 1)))
    if of < 1:
        raise ValueError("an agreement of nothing")
    differing = tuple(map(str, on.get("differing", ())))
    return Agreement(str(counts["kind"]), agreed, of, str(on.get("output", "")), size, differing)


def _text(path: Path | None) -> str | None:
    return shown(path) if path else None


def _path(text: str | None) -> Path | None:
    return Path(text) if text else None
