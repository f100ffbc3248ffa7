"""Import the state of 0.1.0. Its quarantines were flat, and it kept a merged verdict for each engine."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from validator.core.results_format_1 import under_quarantine
from validator.core.results_json import result_from_json
from validator.core.stored import to_plain
from validator.state.failures import failures_in, with_more

_ON_TRIAL = "It may be a new engine, deployed with its full limit: a check will clear the quarantine or put it back."
_FOLDER_GONE = (
    "Its folder is gone, and Triton still serves the split from memory. "
    "Release again once it is unloaded, or its folder is back."
)
_RENAMED = {"measure": "mitigation", "vetted": "validated", "parked": "moved_out"}

_Fields = Mapping[str, Any]


def imported(document: _Fields) -> dict[str, Any]:
    """The same state in the current format."""
    records = document["quarantines"]
    findings = document["findings"] if "findings" in document else [each for r in records for each in _findings_in(r)]
    whys = {_place(record): record["reason"] for record in records}
    return {
        **document,
        "quarantines": [_quarantine(record) for record in records],
        "engines": [_engine(finding, whys.get(_place(finding["key"]), "")) for finding in findings],
    }


def _quarantine(flat: _Fields) -> dict[str, Any]:
    flat = {_RENAMED.get(name, name): value for name, value in flat.items()}
    flat = {**flat, "had_fault": bool(flat.get("results")), "folder_gone": flat.get("detail") == _FOLDER_GONE}
    if flat.get("detail") == _ON_TRIAL:
        flat = {**flat, "detail": "", "awaiting_check": True}
    return dict.fromkeys(("key", "desired", "applied", "status"), flat)


def _findings_in(record: _Fields) -> list[dict[str, Any]]:
    """A state without findings of its own has only those that its quarantines rest on."""
    current = record.get("phase") != "released"
    return [
        {"key": record, "result": result, "since": record["since"], "current": current}
        for result in record.get("results", ())
    ]


def _engine(finding: _Fields, why: str) -> dict[str, Any]:
    result, judged_by = result_from_json(under_quarantine(finding["result"], why)), finding.get("judged_by", "")
    beneath = failures_in(result_from_json(finding["beneath"]), judged_by) if finding.get("beneath") else ()
    # Right answers were counted only for the verdict on top.
    own, passes = failures_in(result, judged_by), finding.get("acquittals", 0)
    own = [replace(each, passes=passes) if each.result.verdict is result.verdict else each for each in own]
    return {
        **finding,
        "version": result.version,
        "sha256": result.engine_sha256,
        "failures": to_plain(with_more(beneath, own)),
        "inaction": {
            "why": finding.get("note", ""),
            "action": finding.get("pending"),
            "patches": finding.get("proposal", {}),
        },
    }


def _place(fields: _Fields) -> tuple[str, str]:
    return fields["model"], fields["repository"]
