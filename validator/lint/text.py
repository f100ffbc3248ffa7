"""Rules that need the config's text, because parsing it loses what they ask about."""

import re
from collections.abc import Iterator, Sequence

from validator.catalog.folder import ModelFolder
from validator.lint.findings import Error, Problems
from validator.modelconfig.syntax import Field, parse_fields

_STARTS_A_NUMBER = re.compile(rb"\+|-?[0-9]")
_NUMBER = re.compile(rb"-?(0x[0-9a-f]+|0[0-7]+|(0|[1-9][0-9]*)(\.[0-9]*)?(e[+-]?[0-9]+)?f?)", re.IGNORECASE)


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
