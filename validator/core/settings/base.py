"""Field types that every group of settings shares."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationInfo

from validator.core.paths import is_url


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", defer_build=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )


def _beside_settings_file(path: Path, info: ValidationInfo) -> Path:
    if is_url(path):
        raise ValueError("only `repository` and `reference` can be in a bucket; give a local path")
    folder: Path = (info.context or {}).get("folder", Path.cwd())
    return folder / path.expanduser()


def _or_in_bucket(path: Path, info: ValidationInfo) -> Path:
    return path if is_url(path) else _beside_settings_file(path, info)


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _one_or_many(value: Any) -> Any:
    return [value] if isinstance(value, str | Path) else value


def _host_and_port(address: str) -> str:
    host, _, port = address.strip().rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise ValueError(f"{address!r} is not HOST:PORT; write it like localhost:8001, with no scheme")
    return address.strip()


AnyCase = BeforeValidator(_lower)
OneOrMany = BeforeValidator(_one_or_many)
SettingsPath = Annotated[Path, AfterValidator(_beside_settings_file)]
PathOrUrl = Annotated[Path, AfterValidator(_or_in_bucket)]
Address = Annotated[str, AfterValidator(_host_and_port)]
