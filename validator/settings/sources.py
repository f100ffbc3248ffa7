"""Merge the settings file, the variables and the flags, and explain whatever is wrong with them."""

import difflib
import os
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from validator.buckets.paths import is_url
from validator.errors import UsageError
from validator.settings.model import ModelSettings
from validator.settings.schema import Settings

VARIABLE_PREFIX = "TRITON_VALIDATOR_"
_HEADER_PREFIX = VARIABLE_PREFIX + "HEADERS_"
_LISTS = ("repository", "model", "exclude")
_FILE_ONLY = ("defaults", "models", "headers")


def load_settings(
    config: Path | None = None, flags: Mapping[str, Any] | None = None, environ: Mapping[str, str] = os.environ
) -> Settings:
    """Flags beat variables, which beat the file. A flag that is None or empty counts as not given."""
    if config is None and environ.get(VARIABLE_PREFIX + "CONFIG"):
        config = Path(environ[VARIABLE_PREFIX + "CONFIG"])
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    if config is not None:
        from validator.settings.yaml_file import read_yaml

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
