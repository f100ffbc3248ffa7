"""Merge the settings file, the variables and the flags, and explain any mistake."""

import difflib
import os
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from validator.core.errors import UsageError
from validator.core.paths import is_url
from validator.core.settings.schema import ModelSettings, Settings

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 200_000

VARIABLE_PREFIX = "TRITON_VALIDATOR_"
_HEADER_PREFIX = VARIABLE_PREFIX + "HEADERS_"
_LISTS = ("repository", "model", "exclude")
_FILE_ONLY = ("defaults", "models", "headers")


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """PyYAML keeps the last of two equal keys, and reads a model named `no` or `007` as something else.

        Here a mapping is still as written. Later it also holds the keys that were merged into it.
        """
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"`{key.value}` is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
                key.tag = "tag:yaml.org,2002:str"
        return node


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise UsageError(f"{path} is over {MAX_BYTES // 2**20} MiB, too large for a settings file; check the path")
        document = yaml.load(content, _Loader)
    except OSError as error:
        raise UsageError(f"cannot read the settings file {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        hint = "; YAML takes spaces, not tabs" if "'\\t'" in str(error.problem) else ""
        hint += "; the file has no-break spaces, so retype them" if "\N{NO-BREAK SPACE}".encode() in content else ""
        raise UsageError(f"{path}, line {line}: {error.problem}{hint}") from None
    except yaml.YAMLError:
        raise UsageError(f"{path} is not text; save it as UTF-8") from None
    except (RecursionError, ValueError) as error:
        raise UsageError(f"{path} holds a value that cannot be read: {error}") from None
    if not isinstance(document, dict | None):
        raise UsageError(f"{path} must hold `key: value` pairs, such as `triton: localhost:8001`")
    settings: dict[str, Any] = _without_empty_keys(document or {}, path, 0, [MAX_VALUES])
    return settings


def _without_empty_keys(value: Any, path: Path, depth: int, allowance: list[int]) -> Any:
    """A key with nothing under it, as after commenting lines out, counts as absent. Aliases count in full."""
    allowance[0] -= 1
    if depth > MAX_DEPTH or allowance[0] < 0:
        raise UsageError(f"{path} is nested over {MAX_DEPTH} deep or has over {MAX_VALUES} values; check its aliases")
    if isinstance(value, dict):
        return {k: _without_empty_keys(v, path, depth + 1, allowance) for k, v in value.items() if v is not None}
    if isinstance(value, list):
        return [_without_empty_keys(item, path, depth + 1, allowance) for item in value]
    return value


def load_settings(
    config: Path | None = None, flags: Mapping[str, Any] | None = None, environ: Mapping[str, str] = os.environ
) -> Settings:
    """Flags beat variables, which beat the file. A flag that is None or empty counts as not given."""
    if config is None and environ.get(VARIABLE_PREFIX + "CONFIG"):
        config = Path(environ[VARIABLE_PREFIX + "CONFIG"])
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    if config is not None:
        values = read_yaml(config)
        origins = {key: f"{config}: {key}" for key in values}
    overrides: dict[str, Any] = {}
    for key in Settings.model_fields:
        variable = VARIABLE_PREFIX + key.upper()
        if key not in _FILE_ONLY and (text := environ.get(variable)):
            overrides[key] = [part.strip() for part in text.split(",") if part.strip()] if key in _LISTS else text
            origins[key] = variable
    for variable, text in environ.items():
        if variable.startswith(_HEADER_PREFIX) and text and isinstance(values.setdefault("headers", {}), dict):
            values["headers"][variable.removeprefix(_HEADER_PREFIX).lower()] = {"env": variable}
    for key, value in (flags or {}).items():
        if value is not None and value != ():
            overrides[key], origins[key] = value, "--" + key.replace("_", "-")
    values |= {key: _from_working_directory(key, value) for key, value in overrides.items()}
    try:
        settings = Settings.model_validate(values, context={"folder": config.absolute().parent} if config else None)
    except ValidationError as error:
        raise UsageError("\n".join(dict.fromkeys(_explain(problem, origins) for problem in error.errors()))) from None
    return settings


def _from_working_directory(key: str, value: Any) -> Any:
    """Only paths in the file are relative to the file."""
    field = Settings.model_fields.get(key)
    if field is None or Path not in _types_within(field.annotation):
        return value
    if isinstance(value, str | Path):
        return value if is_url(value) else Path(value).expanduser().absolute()
    return [_from_working_directory(key, item) for item in value]


def _types_within(annotation: Any) -> list[Any]:
    return [annotation, *(inner for argument in typing.get_args(annotation) for inner in _types_within(argument))]


def _keys_at(location: Sequence[Any]) -> list[str]:
    section: type[BaseModel] = Settings
    steps = iter(location)
    for step in steps:
        annotation = section.model_fields[step].annotation
        if typing.get_origin(annotation) is Mapping:
            next(steps, None)
        section = next(
            kind
            for kind in _types_within(annotation)
            if typing.get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, BaseModel)
        )
    return list(section.model_fields)


def _explain(problem: Mapping[str, Any], origins: Mapping[str, str]) -> str:
    """Values are left out of the message: one may be a secret that was put in the wrong place."""
    location = problem["loc"]
    where = ".".join([origins.get(location[0], str(location[0])), *map(str, location[1:])]) if location else "settings"
    if problem["type"] == "extra_forbidden":
        if len(location) == 1 and location[0] in ModelSettings.model_fields:
            return f"{where}: this is a setting for each model; it belongs under `defaults` or `models: NAME`"
        nearest = difflib.get_close_matches(str(location[-1]).lower(), _keys_at(location[:-1]), n=1, cutoff=0)[0]
        return f"{where}: unknown key; the nearest known key is `{nearest}`"
    if problem["type"] in ("model_type", "dict_type"):
        hint = "; a secret is given as {file: PATH} or {env: VARIABLE}" if "headers" in location else ""
        return f"{where}: expected `key: value` pairs here{hint}"
    if problem["type"] == "tuple_type":
        hint = "; settings for each model go under `models`" if location == ("model",) else ""
        return f"{where}: expected a list such as [a, b]{hint}"
    return f"{where}: {problem['msg'].removeprefix('Value error, ')}"
