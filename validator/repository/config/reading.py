"""Find and parse a model's config with Triton's own schema."""

import copy
import functools
import os
import re
import stat
from pathlib import Path
from typing import Any

from google.protobuf import text_encoding, text_format
from tritonclient.grpc import model_config_pb2

from validator.core.paths import shown
from validator.repository.config.syntax import MAX_BYTES, ConfigError, parse_fields

ModelConfig = Any
"""A `model_config_pb2.ModelConfig`; tritonclient ships no types."""

_POSITION_AND_LINE = re.compile(r"^\d+:\d+ : (?:'.*?': )?", re.DOTALL)

# Protobuf looks for `\x` from every backslash of a run, which takes minutes for a long one. Looking only from the
# first finds the same. Its parser takes no other tokenizer, so the pattern is changed in place.
if hex_escape := vars(text_encoding).get("_CUNESCAPE_HEX"):
    vars(text_encoding)["_CUNESCAPE_HEX"] = re.compile(r"(?<!\\)" + hex_escape.pattern)


def config_path(model_folder: Path, config_name: str | None) -> Path:
    """The file that Triton reads under `--model-config-name=config_name`. It need not exist."""
    named = model_folder / "configs" / f"{config_name}.pbtxt"
    return named if config_name and os.access(named, os.F_OK) else model_folder / "config.pbtxt"


def parse_config(content: bytes) -> ModelConfig:
    return copy.deepcopy(_parse(content))


@functools.lru_cache(maxsize=32)
def _parse(content: bytes) -> ModelConfig:
    """Planning, checking and verifying one edit all read the same few texts."""
    parse_fields(content)  # Enforces the limits, and refuses characters that Python's parser takes and Triton's not.
    try:
        # Triton takes any bytes in a comment.
        return text_format.Parse(content.decode(errors="replace"), model_config_pb2.ModelConfig())
    except text_format.ParseError as error:
        problem = _POSITION_AND_LINE.sub("", str(error))[:300]
        raise ConfigError(problem, error.GetLine(), error.GetColumn()) from None
    except (ValueError, TypeError) as error:
        raise ConfigError(f"a value does not fit its field: {str(error)[:300]}") from None


def read_content(path: Path) -> bytes | None:
    """None if there is no such file. Reads just enough of an oversized file for parsing to refuse it."""
    try:
        # Without O_NONBLOCK, a pipe in the config's place would hang us.
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise ConfigError("not a plain file", source=shown(path))
            return file.read(MAX_BYTES + 1)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise ConfigError(f"cannot be read: {error.strerror}", source=shown(path)) from None


def read_config(path: Path) -> ModelConfig:
    content = read_content(path)
    if content is None:
        raise ConfigError("no such file", source=shown(path))
    try:
        return parse_config(content)
    except ConfigError as error:
        raise ConfigError(error.problem, error.line, error.column, shown(path)) from None
