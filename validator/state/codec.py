"""The state as JSON."""

import json
from dataclasses import fields

from validator.core.stored import from_plain, to_plain
from validator.state import format_1
from validator.state.record import FORMAT, State


class NewerFormat(ValueError):
    pass


def encode(state: State) -> bytes:
    return json.dumps({"format": FORMAT, **to_plain(state)}, indent=1).encode() + b"\n"


def decode(content: bytes) -> State:
    """Raises ValueError for anything but a whole state of a known format."""
    try:
        document = json.loads(content)
        if document["format"] > FORMAT:
            raise NewerFormat(f"format {document['format']}")
        document = document if document["format"] == FORMAT else format_1.imported(document)
        state = from_plain(State, {part.name: document[part.name] for part in fields(State)})
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{type(error).__name__}: {error}") from None
    if not all(engine.failures for engine in state.engines):
        raise ValueError("an engine has no failure")
    return state
