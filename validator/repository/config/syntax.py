"""Where each field and value lies in protobuf text. Protobuf's own parser gives meanings, but no positions."""

from __future__ import annotations

import codecs
import re
from dataclasses import dataclass

from validator.core.errors import ValidatorError

MAX_BYTES = 2**20
MAX_DEPTH = 32

_TOKEN = re.compile(
    rb"""(?P<space>[ \t\r\n\v\f]+)
       | (?P<comment>\#[^\n\0]*)
       | (?P<string>"(?:[^"\\\n\0]|\\[abfnrtv\\?'"0-7xuU])*"|'(?:[^'\\\n\0]|\\[abfnrtv\\?'"0-7xuU])*')
       | (?P<unclosed>["'][^\n]*)  # Taken whole, or each escaped quote in it would start another search.
       | (?P<word>[\w.+-]+)
       | (?P<mark>[{}<>\[\]:;,])
       | (?P<stray>.)""",
    re.VERBOSE | re.DOTALL,
)
_CLOSERS = {b"{": b"}", b"<": b">"}
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


class ConfigError(ValidatorError):
    """A config that Triton would not parse either, or that is past our limits."""

    def __init__(self, problem: str, line: int | None = None, column: int | None = None, source: str = "") -> None:
        place = ", ".join(filter(None, (source, f"line {line}" if line else "", f"column {column}" if column else "")))
        super().__init__(f"{place}: {problem}" if place else problem)
        self.problem, self.line, self.column = problem, line, column


@dataclass(frozen=True)
class Value:
    start: int
    end: int
    fields: tuple[Field, ...] = ()
    """Of a message."""


@dataclass(frozen=True)
class Field:
    name: str
    start: int
    end: int
    """Past the optional `,` or `;`."""
    values: tuple[Value, ...]
    """One, or the elements of a list."""


def parse_fields(content: bytes) -> tuple[Field, ...]:
    if len(content) > MAX_BYTES:
        raise ConfigError(f"over {MAX_BYTES // 2**20} MiB, too large for a model config; check that it is one")
    if content.startswith(_BYTE_ORDER_MARKS):
        raise ConfigError("starts with a byte-order mark, which Triton refuses; save it as UTF-8 without one", 1, 1)
    if b"\r" in content and b"\n" not in content and comments_in(content):
        raise ConfigError(
            "its lines end in a carriage return alone, so a comment hides all the rest; save it with LF", 1
        )
    return _Parser(content).fields(closer=b"", depth=0)


def comments_in(content: bytes) -> list[bytes]:
    """`content` must start between tokens."""
    return [token.group() for token in _TOKEN.finditer(content) if token.lastgroup == "comment"]


class _Parser:
    def __init__(self, content: bytes) -> None:
        self._content = content
        self._tokens = (token for token in _TOKEN.finditer(content) if token.lastgroup not in ("space", "comment"))
        self._start = self._end = self._previous_end = 0
        self._kind: str | None = None
        self._text = b""
        self._advance()

    def fields(self, closer: bytes, depth: int) -> tuple[Field, ...]:
        if depth > MAX_DEPTH:
            raise self._error(f"nested over {MAX_DEPTH} deep, which no model config is; look for unclosed braces")
        fields = []
        while not self._take(closer):
            if self._kind != "word":
                raise self._unexpected(f"a field name or `{closer.decode()}`" if closer else "a field name")
            fields.append(self._field(depth))
        return tuple(fields)

    def _field(self, depth: int) -> Field:
        name, start = self._text.decode(), self._start
        self._advance()
        self._take(b":")
        values = self._list(depth) if self._take(b"[") else (self._value(depth),)
        if not self._take(b","):
            self._take(b";")
        return Field(name, start, self._previous_end, values)

    def _list(self, depth: int) -> tuple[Value, ...]:
        values: list[Value] = []
        while not self._take(b"]"):
            if values and not self._take(b","):
                raise self._unexpected("`,` or `]`")
            values.append(self._value(depth))
        return tuple(values)

    def _value(self, depth: int) -> Value:
        start, kind, closer = self._start, self._kind, _CLOSERS.get(self._text)
        if kind not in ("word", "string") and not closer:
            raise self._unexpected("a value")
        self._advance()
        fields = self.fields(closer, depth + 1) if closer else ()
        while kind == self._kind == "string":  # Neighbouring strings are one value.
            self._advance()
        return Value(start, self._previous_end, fields)

    def _take(self, text: bytes) -> bool:
        found = self._text == text
        if found:
            self._advance()
        return found

    def _advance(self) -> None:
        self._previous_end = self._end
        token = next(self._tokens, None)
        self._kind, self._text = (token.lastgroup, token.group()) if token else (None, b"")
        self._start, self._end = token.span() if token else (len(self._content), len(self._content))

    def _unexpected(self, wanted: str) -> ConfigError:
        if self._text in (b"$", b"%"):
            return self._error("a template placeholder is still here; fill it in")
        if self._kind == "unclosed":
            return self._error("a string is not closed on its line, or has a backslash that should be doubled")
        if self._text == b"\0":
            return self._error("a zero byte, as in UTF-16 or a binary file; save it as UTF-8")
        if not self._text.isascii() and self._kind == "stray":
            return self._error("a character outside ASCII, such as a curly quote or a no-break space; retype it")
        found = repr(self._text[:40].decode(errors="replace")) if self._text else "the end of the file"
        return self._error(f"expected {wanted}, found {found}")

    def _error(self, problem: str) -> ConfigError:
        before = self._content[: self._start]
        return ConfigError(problem, before.count(b"\n") + 1, len(before) - before.rfind(b"\n"))
