"""Import a result that 0.1.0 stored. It kept some facts only as words, and this is the one place that reads them."""

from collections.abc import Mapping
from typing import Any

from validator.core.results import GapKind

_ONLY_MERGED = "merged with other requests"
_NOW_FLAGS = (
    "; too few single rows ran alone beside the clients, so it may be wrong at every size",
    "; its batches agree with each other, so single rows may be the wrong ones, and a cap is unproven",
)
_KINDS = {
    ("batches of ", "batches above ", "all batch sizes"): GapKind.BATCHES,
    ("merged requests",): GapKind.MERGES,
    ("answers against a reference",): GapKind.REFERENCE,
}


def typed_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    summary = reason = fields["reason"]
    for sentence in _NOW_FLAGS:
        summary = summary.replace(sentence, "")

    def kind(what: str) -> GapKind:
        is_unswept = f"{what} went unchecked: use --all-sizes" in reason
        return next(
            (kind for starts, kind in _KINDS.items() if what.startswith(starts) and not is_unswept), GapKind.OTHER
        )

    gaps = [{"what": what, "why": "", "kind": kind(str(what))} for what in fields.get("unchecked", ())]
    return {"summary": summary, "gaps": gaps, "needs_merge": bool(fields.get("needs_merge")) or _ONLY_MERGED in reason}


def under_quarantine(fields: Mapping[str, Any], why: str) -> Mapping[str, Any]:
    """A later check could replace a result's words, and then only its quarantine's said that a merge was needed."""
    return {**fields, "needs_merge": True} if "summary" not in fields and _ONLY_MERGED in why else fields
