"""The state as JSON. Decoding is by hand because `status` has no time to import a validation library."""

import dataclasses
import functools
import json
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal

from validator.quarantine.state.record import FORMAT, Applied, Desired, Key, Quarantine, State, Status
from validator.quarantine.state.status import ON_TRIAL
from validator.results import ModelResult
from validator.results.codec import result_from_json, result_json
from validator.results.format_1 import under_quarantine

_hints = functools.cache(typing.get_type_hints)


class NewerFormat(ValueError):
    pass


def encode(state: State) -> bytes:
    document = {"format": FORMAT, **vars(state)}
    document["quarantines"] = [_flattened(record, state) for record in state.quarantines]
    return json.dumps(document, indent=1, default=plain).encode() + b"\n"


def decode(content: bytes) -> State:
    """Raises ValueError for anything but a whole state of a known format."""
    try:
        document = json.loads(content)
        if document["format"] > FORMAT:
            raise NewerFormat(f"format {document['format']}")
        if "findings" not in document:
            document["findings"] = [each for record in document["quarantines"] for each in _findings_in(record)]
        whys = {(record["model"], record["repository"]): record["reason"] for record in document["quarantines"]}
        for finding in document["findings"]:
            why = whys.get((finding["key"]["model"], finding["key"]["repository"]), "")
            finding["result"] = under_quarantine(finding["result"], why)
        state: State = build(State, {part.name: document[part.name] for part in dataclasses.fields(State)})
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{type(error).__name__}: {error}") from None
    return state


def plain(value: object) -> object:
    return result_json(value) if isinstance(value, ModelResult) else vars(value)


def _flattened(record: Quarantine, state: State) -> dict[str, Any]:
    """In format 1 a record is flat, holds its faulty verdicts, and says in words that it is on trial."""
    fields = {**vars(record.key), **vars(record.desired), **vars(record.applied), **vars(record.status)}
    if fields.pop("on_trial"):
        fields["detail"] = ON_TRIAL
    own = (each for each in state.findings if each.current and each.key.identity == record.key.identity)
    return {**fields, "results": [finding.result for finding in own if finding.result.verdict.faulty]}


def _unflattened(fields: Mapping[str, Any]) -> Quarantine:
    if fields.get("detail") == ON_TRIAL:
        fields = {**fields, "detail": "", "on_trial": True}
    return Quarantine(*(build(part, fields) for part in (Key, Desired, Applied, Status)))


def _findings_in(record: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A state without findings of its own has only those that its quarantines rest on."""
    current = record.get("phase") != "released"
    return [
        {"key": record, "result": result, "since": record["since"], "current": current}
        for result in record.get("results", ())
    ]


def build(kind: Any, value: Any) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else build(arguments[0], value)
    if origin is tuple and isinstance(value, list):
        return tuple(build(arguments[0], item) for item in value)
    if origin is Mapping:
        return {arguments[0](key): build(arguments[1], item) for key, item in value.items()}
    if kind is Quarantine:
        return _unflattened(value)
    if kind is ModelResult:
        return result_from_json(value)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        hints = _hints(kind)
        return kind(**{key: build(hints[key], item) for key, item in value.items() if key in hints})
    if kind is Any or type(value) is kind or (kind, type(value)) == (float, int):
        return value
    if origin is Literal and value in arguments:
        return value
    raise ValueError(f"unexpected value {value!r:.60}")
