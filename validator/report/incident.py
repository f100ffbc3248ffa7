"""An incident as text, JSON and HTML. The two for people have the same words."""

import time
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from validator.core.incident import Incident, Interval, Pace
from validator.core.results_json import SCHEMA, result_json
from validator.core.text import percent, printable, spans
from validator.report.wording import coverage, figure

_MOST_LINES = 6
_STATES = {
    "no_fault": "no fault is known",
    "exposed": "NOT contained",
    "contained": "contained",
    "over": "no longer served",
}


def incident_json(incident: Incident) -> dict[str, Any]:
    result = incident.result and result_json(incident.result)
    return {
        "schema": SCHEMA,
        **asdict(replace(incident, result=None)),
        **{key: result and result[key] for key in ("verdict", "reason", "agreement")},
        "result": result,
        "next_step": incident.next_steps[0].command if incident.next_steps else None,
    }


def incident_text(incident: Incident) -> str:
    lines = [_heading(incident), f"{_engine(incident)}."]
    for title, rows in _sections(incident).items():
        lines += ["", title, *(f"  {label:<21}{text}" for label, text in rows.items())]
    lists = {
        "What was changed": [line for each in incident.changes for line in _change(each)] or ["Nothing."],
        "What is not known": list(incident.unknown),
        "Next": [line for each in incident.next_steps for line in (f"{each.purpose}:", f"  {each.command}")],
    }
    for title, items in lists.items():
        lines += ["", title, *(f"  {item}" for item in items)] if items else []
    return "\n".join(map(printable, lines))


def incident_html(incident: Incident) -> str:
    from validator.report.html import templates

    page = templates().get_template("incident.html")
    return page.render(
        incident=incident,
        what=_what,
        heading=_heading(incident),
        engine=_engine(incident),
        sections=_sections(incident),
    )


def _heading(incident: Incident) -> str:
    name = f"{incident.model} v{incident.version}" if incident.version else incident.model
    verdict = incident.result.verdict if incident.result else "not checked"
    is_ended = incident.state == "over" and incident.ended_at
    return f"{name}: {verdict}, {'replaced or cleared' if is_ended else _STATES[incident.state]}"


def _engine(incident: Incident) -> str:
    sha256 = f", engine sha256 {incident.engine_sha256:.12}" if incident.engine_sha256 else ""
    return f"Triton at {incident.triton}{sha256}" + (
        f", as of {_when(incident.counted_at)}" if incident.counted_at else ""
    )


def _sections(incident: Incident) -> dict[str, dict[str, str]]:
    sections = {
        "Timeline": _timeline(incident),
        "Clients": _clients(incident),
        "Findings": _findings(incident),
        "Quarantine": {"Now": incident.quarantine or "none", "Cost": _cost(incident)}
        if incident.state != "no_fault"
        else {},
    }
    return {
        title: shown for title, rows in sections.items() if (shown := {key: text for key, text in rows.items() if text})
    }


def _timeline(incident: Incident) -> dict[str, str]:
    found, contained, has_fault = incident.detected_at, incident.contained_at, incident.state != "no_fault"
    before = f", but before {_when(incident.first_seen_at)}" if incident.first_seen_at else ""
    delay = contained - found if contained and found else None  # A quarantine by hand may come first.
    after = "" if delay is None else f", {abs(delay):,.1f} s {'before' if delay < 0 else 'after'} it was found"
    uncontained = "not yet" if incident.state == "exposed" and not incident.partial else "unknown" * has_fault
    again = {
        f"Exposed again{f' ({number})' * (len(incident.exposed_again) > 1)}": _interval(each)
        for number, each in enumerate(incident.exposed_again, 1)
    }
    return {
        "Loaded": _when(incident.loaded_at) or f"unknown{before}",
        "Last seen right": _when(incident.last_healthy_at) or ("never" if incident.first_seen_at else "unknown"),
        "Found faulty": _when(found),
        "Contained": _when(contained) + after or uncontained,
        **again,
        "Replaced or cleared": _when(incident.ended_at),
    }


def _interval(interval: Interval) -> str:
    start, end = interval.start, interval.end
    return f"{_when(start)} to {_when(end)}, for {max(0, end - start):,.1f} s" if end else f"since {_when(start)}"


def _clients(incident: Incident) -> dict[str, str]:
    rows, exposed = incident.client_rows, incident.exposed_rows
    about = "at least " if incident.partial else "" if incident.exact else "about "
    if rows is None:
        return {"Rows": "unknown"}
    if incident.state == "no_fault":
        return {"Rows": f"{about}{rows:,}"}
    where = (
        f"in batches above {incident.safe_batch_size}"
        if incident.safe_batch_size
        else "as no batch size is known right"
    )
    share = f" ({percent(exposed / rows)})" if exposed else ""
    return {
        "Rows": f"{about}{rows:,} while it was not contained, without our probes",
        "Exposed": "unknown" if exposed is None else f"{about}{exposed:,}{share}, {where}",
        "Rows a request": f"{incident.rows_per_request:g} on average" if incident.rows_per_request else "",
        "By batch size": ", ".join(f"{count:,} at {size}" for size, count in incident.rows_by_batch_size.items()),
    }


def _findings(incident: Incident) -> dict[str, str]:
    if (result := incident.result) is None:
        return {}
    errors = {"in a batch": result.batch_divergence, "against the reference": result.reference_divergence}
    errors |= {} if result.against_baseline else {"against earlier answers": result.baseline_divergence}
    unmeasured = "not measured; that needs real `samples`, and a reference or recorded outputs" * result.verdict.faulty
    return {
        "Reason": result.one_line,
        "Error": ", ".join(f"{figure(error)} {where}" for where, error in errors.items() if error is not None),
        "Wrong at batch": spans(result.sizes_wrong),
        "Predictions": str(result.agreement or unmeasured),
        **coverage(result),
    }


def _what(change: Mapping[str, str]) -> str:
    """The steps of a quarantine or a release only repeat its reason."""
    is_step = change["what"].startswith(("write ", "load ", "override ", "unload "))
    return change["what"] if is_step else f"{change['what']} ({change['why']})"


def _change(change: Mapping[str, str]) -> list[str]:
    lines = change["diff"].splitlines()
    shown = lines[:_MOST_LINES] + ["..."] * (len(lines) > _MOST_LINES)
    return [f"{change['when']}  {_what(change)}", *(f"{'':24}{line}" for line in shown)]


def _cost(incident: Incident) -> str:
    if (cost := incident.cost) is None:
        return "unknown, for want of compute times with and without it"
    if not (cost.before and cost.after):
        return "all requests fail"
    what = f"for the {cost.action}" if cost.action else f"if a cap or a split keeps it to {incident.safe_batch_size}"
    return (
        f"an estimated {percent(cost.throughput_lost)} of peak throughput {what}: "
        f"{_pace(cost.after)} against {_pace(cost.before)}, by Triton's best compute times"
    )


def _pace(pace: Pace) -> str:
    return f"{pace.rows_per_second:,.{0 if pace.rows_per_second >= 10 else 2}f} rows/s at batch {pace.batch_size}"


def _when(seconds: float | None) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds)) if seconds else ""
