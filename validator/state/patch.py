"""Diffs that people can read and `git apply` takes."""

import difflib
import io
import os
import re
from dataclasses import replace

from validator.state.record import Edit

EDIT_KEY = "triton_validator_edit"
EDIT_LINE = f'parameters {{ key: "{EDIT_KEY}" value {{ string_value: "1" }} }}'
"""Makes our file differ from the same change made upstream, which Triton would otherwise apply in place."""
_UPSTREAM_LINE = EDIT_LINE.replace('"1"', '"upstream"')
_EDIT_ENTRY = re.compile(rf'parameters[\s:]*{{\s*key[\s:]*"{EDIT_KEY}"[^{{}}]*{{[^{{}}]*}}\s*}}(\r?\n)?')
_ESCAPES = {"\\": "\\\\", '"': '\\"', "\t": "\\t", "\n": "\\n", "\r": "\\r"}


def unified_diff(name: str, before: str | None, after: str | None) -> str:
    lines = difflib.unified_diff(_lines(before), _lines(after), _label("a", name, before), _label("b", name, after))
    return "".join(line if line.endswith("\n") else line + "\n\\ No newline at end of file\n" for line in lines)


def patch_of(edit: Edit) -> str:
    """Its path is relative to the model repository."""
    return unified_diff(_real_name(edit), edit.original, edit.written)


def upstream_patch(edit: Edit) -> str:
    """Never gives the config that we wrote. An edit from state that has no parameter of ours gets one here."""
    written, edit = edit.written or "", replace(edit, original=edit.upstream or edit.original)
    if has_edit_line(written):
        return patch_of(replace(edit, written=without_edit_line(written)))
    is_safe = written == edit.upstream or "ensemble_scheduling" in written
    return patch_of(edit if is_safe else replace(edit, written=f"{_UPSTREAM_LINE}\n{written}"))


def has_edit_line(text: str) -> bool:
    return EDIT_KEY in text and _UPSTREAM_LINE not in text


def without_edit_line(text: str) -> str:
    return _EDIT_ENTRY.sub("", text)


def _real_name(edit: Edit) -> str:
    return os.path.relpath(os.path.realpath(edit.path), os.path.realpath(edit.repository))


def _lines(text: str | None) -> list[str]:
    return io.StringIO(text or "", newline="\n").readlines()


def _label(side: str, name: str, content: str | None) -> str:
    if content is None:
        return "/dev/null"
    escaped = "".join(map(_escaped, name))
    return f"{side}/{name}" if escaped == name else f'"{side}/{escaped}"'


def _escaped(character: str) -> str:
    """As git quotes a path, so that no name can move a cursor."""
    octal = "".join(f"\\{byte:03o}" for byte in os.fsencode(character))
    return _ESCAPES.get(character, character if character.isprintable() else octal)
