"""Make config text mean something else, touching as little of it as possible, and take such an edit back."""

import difflib
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from google.protobuf import text_format

from validator.repository.config.reading import ModelConfig, parse_config
from validator.repository.config.syntax import ConfigError, Field, Value, comments_in, parse_fields

Message = Any
Descriptor = Any


@dataclass(frozen=True, order=True)
class _Splice:
    start: int
    end: int
    text: bytes = b""


def rewrite(content: bytes, target: ModelConfig) -> bytes:
    """Text that parses as `target`. Every comment survives, and so does each byte of a field that is unchanged."""
    root = Value(-1, len(content), parse_fields(content))
    for splice in sorted(_Editor(content).message(root, parse_config(content), target), reverse=True):
        content = content[: splice.start] + splice.text + content[splice.end :]
    if parse_config(content) != target:
        raise ConfigError("this spelling cannot be edited safely; make the change by hand")
    return content


def line_end(content: bytes) -> bytes:
    return b"\r\n" if content.partition(b"\n")[0].endswith(b"\r") else b"\n"


def field_of(message: Message, field: Descriptor) -> Any:
    """A value that compares by content: None when absent, a dict for a map, a list for other repeated fields."""
    value = getattr(message, field.name)
    if field.message_type and field.message_type.GetOptions().map_entry:
        return dict(value)
    if field.is_repeated:
        return list(value)
    return None if field.has_presence and not message.HasField(field.name) else value


def with_only(message: Message, field: Descriptor) -> Message:
    copy = type(message)()
    copy.CopyFrom(message)
    for other, _ in message.ListFields():
        if other.name != field.name:
            copy.ClearField(other.name)
    return copy


class _Editor:
    def __init__(self, content: bytes) -> None:
        self._content = content

    def message(self, node: Value, old: Message, new: Message) -> Iterator[_Splice]:
        for field in old.DESCRIPTOR.fields:
            before, after = field_of(old, field), field_of(new, field)
            if before == after:
                continue
            places = [place for place in node.fields if place.name == field.name]
            values = [value for place in places for value in place.values]
            if isinstance(before, dict):
                yield from self._map(node, places, old, new, field)
            elif field.is_repeated and (dropped := _dropped(before, after)) is not None:
                yield from self._remove_values(places, {values[index] for index in dropped})
            elif field.is_repeated and len(before) == len(after):
                for value, was, wanted in zip(values, before, after, strict=True):
                    yield from self._value(value, field, was, wanted)
            elif not field.is_repeated and values and (after or after is False):
                # A field may come twice if it is zero the first time. The last one counts.
                yield from self._value(values[-1], field, before, after)
            else:
                yield from (self._remove(place.start, place.end) for place in places)
                yield from self._add(node, with_only(new, field))

    def _value(self, value: Value, field: Descriptor, before: Any, after: Any) -> Iterator[_Splice]:
        if field.message_type:
            yield from self.message(value, before, after)
        elif before != after:
            writer = text_format.TextWriter(as_utf8=False)
            text_format.PrintFieldValue(field, after, writer)
            yield _Splice(value.start, value.end, self._comments(value.start, value.end) + writer.getvalue().encode())

    def _map(
        self, node: Value, places: Sequence[Field], old: Message, new: Message, field: Descriptor
    ) -> Iterator[_Splice]:
        before, after = field_of(old, field), field_of(new, field)
        kept = {key for key in before if after.get(key) == before[key]}
        entry_type = getattr(old, field.name).GetEntryClass()
        entries = [value for place in places for value in place.values]
        yield from self._remove_values(places, {entry for entry in entries if self._key(entry, entry_type) not in kept})
        added = with_only(new, field)
        for key in kept:
            del getattr(added, field.name)[key]
        yield from self._add(node, added)

    def _key(self, entry: Value, entry_type: Any) -> Any:
        inside = self._content[entry.start + 1 : entry.end - 1]
        return text_format.Parse(inside.decode(errors="replace"), entry_type()).key

    def _add(self, node: Value, fields: Message) -> Iterator[_Splice]:
        """At the start of the message, where no comment or separator can be in the way."""
        if text := text_format.MessageToString(fields, as_one_line=True, use_short_repeated_primitives=True).encode():
            at_top = node.start < 0
            yield _Splice(node.start + 1, node.start + 1, text + line_end(self._content) if at_top else b" %s " % text)

    def _remove_values(self, places: Sequence[Field], doomed: set[Value]) -> Iterator[_Splice]:
        for place in places:
            values = place.values
            if values and doomed.issuperset(values):
                yield self._remove(place.start, place.end)
                continue
            leading = True
            for index, value in enumerate(values):
                if value not in doomed:
                    leading = False
                elif leading:  # Each element takes one comma with it.
                    yield self._remove(value.start, values[index + 1].start)
                else:
                    yield self._remove(values[index - 1].end, value.end)

    def _remove(self, start: int, end: int) -> _Splice:
        """Leaves the comments, and no empty line."""
        content, comments = self._content, self._comments(start, end)
        line_start = content.rfind(b"\n", 0, start) + 1
        next_line = content.find(b"\n", end) + 1
        if next_line and not (content[line_start:start] + content[end:next_line]).strip():
            return _Splice(line_start, next_line, comments)
        return _Splice(start, end, comments and b" " + comments)

    def _comments(self, start: int, end: int) -> bytes:
        return b"".join(comment + b"\n" for comment in comments_in(self._content[start:end]))


def _dropped(before: Sequence[Any], after: Sequence[Any]) -> list[int] | None:
    """Which elements to drop to get `after`, or None if dropping is not enough."""
    dropped, matched = [], 0
    for index, element in enumerate(before):
        if matched < len(after) and element == after[matched]:
            matched += 1
        else:
            dropped.append(index)
    return dropped if matched == len(after) else None


def undo(current: bytes, original: bytes, written: bytes) -> bytes:
    """`current` without the change from `original` to `written`. Where both changed a value, `current` wins."""
    if current == written:
        return original
    target = parse_config(current)
    _undo_fields(target, parse_config(original), parse_config(written))
    # The fields decide what the result means. Lines only bring back the original spelling, where they can.
    respelled = _undo_lines(current, original, written)
    try:
        if set(comments_in(respelled)) >= set(comments_in(current)):
            return rewrite(respelled, target)
    except ConfigError:
        pass
    return rewrite(current, target)


def _undo_fields(current: Message, original: Message, written: Message) -> None:
    for field in current.DESCRIPTOR.fields:
        now, before, ours = (field_of(message, field) for message in (current, original, written))
        if before == ours:
            continue
        if now == ours:
            current.ClearField(field.name)
            current.MergeFrom(with_only(original, field))
        elif isinstance(now, dict):
            _undo_entries(getattr(current, field.name), before, ours)
        elif field.message_type and isinstance(now, list):
            _undo_elements(now, before, ours)
        elif field.message_type and not field.is_repeated and None not in (now, before, ours):
            _undo_fields(now, before, ours)


def _undo_entries(current: Any, original: dict[Any, Any], written: dict[Any, Any]) -> None:
    """A key that we added means nothing without the rest of our edit, so it goes whatever its value."""
    for key in (written.keys() - original.keys()).intersection(current):
        del current[key]
    for key in original.keys() - written.keys() - set(current):
        if isinstance(original[key], str):
            current[key] = original[key]
        else:
            current[key].CopyFrom(original[key])


def _undo_elements(current: list[Any], original: list[Any], written: list[Any]) -> None:
    """Elements that we changed in place are found again by name, or else by position."""
    if len(original) != len(written):
        return
    for index, (before, ours) in enumerate(zip(original, written, strict=True)):
        namesakes = [element for element in current if getattr(element, "name", "") == getattr(ours, "name", "")]
        if len(namesakes) == 1:
            _undo_fields(namesakes[0], before, ours)
        elif len(current) == len(written):
            _undo_fields(current[index], before, ours)


def _undo_lines(current: bytes, original: bytes, written: bytes) -> bytes:
    now, before, ours = (io.BytesIO(content).readlines() for content in (current, original, written))
    untouched = difflib.SequenceMatcher(None, ours, now).get_matching_blocks()
    for tag, start, end, before_start, before_end in reversed(
        difflib.SequenceMatcher(None, ours, before).get_opcodes()
    ):
        block = next(
            (block for block in untouched if block.size and block.a <= start <= end <= block.a + block.size), None
        )
        if tag != "equal" and block:
            now[start - block.a + block.b : end - block.a + block.b] = before[before_start:before_end]
    return b"".join(now)
