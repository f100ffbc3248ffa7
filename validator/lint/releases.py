"""Rules that need the config's text or the Triton release."""

import re
from collections.abc import Iterator, Mapping, Sequence

from validator.lint.findings import Caution, Error, Problems
from validator.repository.config.syntax import Field, parse_fields
from validator.repository.folder import ModelFolder

_STARTS_A_NUMBER = re.compile(rb"\+|-?[0-9]")
_NUMBER = re.compile(rb"-?(0x[0-9a-f]+|0[0-7]+|(0|[1-9][0-9]*)(\.[0-9]*)?(e[+-]?[0-9]+)?f?)", re.IGNORECASE)

TENSORRT_VERSIONS = {"24.10": "10.5", "26.07": "11.1"}
SERVER_VERSIONS = {"24.10": "2.51.0", "26.07": "2.71.0"}
_NEWER_FIELDS = ("model_metrics", "ensemble_scheduling.max_inflight_requests")


def check_numbers(model: ModelFolder) -> Problems:
    """Protobuf's Python parser takes any of Python's numbers, such as +8 and 1_000. Triton's does not."""
    for _, field in fields_of(model):
        for value in field.values:
            text = model.text[value.start : value.end]
            if _STARTS_A_NUMBER.match(text) and not _NUMBER.fullmatch(text):
                yield Error.CONFIG_SYNTAX, f"{place(model, value.start)}: write {text.decode()} in plain digits"
                return  # Like any other error of syntax, it ends the parsing.


def fields_of(model: ModelFolder) -> Iterator[tuple[str, Field]]:
    """Every field at any depth, with its dotted path."""
    return _walk(parse_fields(model.text), "")


def place(model: ModelFolder, offset: int) -> str:
    before = model.text[:offset]
    line, column = before.count(b"\n") + 1, offset - before.rfind(b"\n")
    return f"{model.config_file}, line {line}, column {column}"


def _walk(fields: Sequence[Field], prefix: str) -> Iterator[tuple[str, Field]]:
    for field in fields:
        yield prefix + field.name, field
        for value in field.values:
            yield from _walk(value.fields, f"{prefix}{field.name}.")


def refused_by(complaints: Mapping[str, str], release: str | None, error: Error, caution: Caution) -> Problems:
    """`complaints` is by release. With none named, only what all of them refuse is an error."""
    if release and release in complaints:
        yield error, complaints[release]
    elif release is None and len(complaints) == len(SERVER_VERSIONS):
        yield error, complaints[max(complaints)]
    elif release is None:
        yield from ((caution, f"{text}, or name your release with --triton-release") for text in complaints.values())


def check_release(model: ModelFolder, release: str | None) -> Problems:
    for where, field in _newer_than_24_10(model):
        if release == "24.10":
            yield Error.UNKNOWN_FIELD, f"{where}: Triton 24.10 does not know {field}; remove it, or use a later release"
        elif release is None:
            yield Caution.NEWER_FIELD, f"{where}: Triton 24.10 would refuse {field}; name yours with --triton-release"
    for control in model.config.model_metrics.metric_control:
        if not control.metric_identifier.family or not control.histogram_options.buckets:
            yield Error.METRICS, "each metric_control needs metric_identifier.family and histogram_options.buckets"


def _newer_than_24_10(model: ModelFolder) -> Iterator[tuple[str, str]]:
    """Where in the config, and what. A field that comes again is named once."""
    first: dict[str, int] = {}
    for path, field in fields_of(model):
        if path in _NEWER_FIELDS:
            first.setdefault(f"the field `{path}`", field.start)
        elif path == "platform" and model.written.platform == "torch_aoti":
            first.setdefault("the platform `torch_aoti`", field.start)
    return ((place(model, start), what) for what, start in first.items())
