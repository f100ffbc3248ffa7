"""How to reach Triton."""

from collections.abc import Mapping
from typing import TypeVar

from pydantic import PositiveFloat, model_validator

from validator.core.settings.base import Address, Section, SettingsPath

_Settings = TypeVar("_Settings", bound="ConnectionSettings")


class Secret(Section):
    """Where a secret is kept. The value is read when needed, so it never enters the settings or a message."""

    file: SettingsPath | None = None
    env: str | None = None

    @model_validator(mode="after")
    def _names_one_place(self) -> "Secret":
        if (self.file is None) == (self.env is None):
            raise ValueError("give either {file: PATH} or {env: VARIABLE}")
        return self


class Credentials(Section):
    """They belong to one Triton, and no other may be sent them."""

    tls: bool = False
    tls_ca: SettingsPath | None = None
    tls_certificate: SettingsPath | None = None
    tls_key: SettingsPath | None = None
    tls_server_name: str | None = None
    headers: Mapping[str, Secret] = {}

    @model_validator(mode="after")
    def _certificate_has_key(self) -> "Credentials":
        if (self.tls_certificate is None) != (self.tls_key is None):
            raise ValueError("mutual TLS needs both `tls_certificate` and `tls_key`")
        return self


class ConnectionSettings(Credentials):
    triton: Address = "localhost:8001"
    timeout: PositiveFloat = 30
    load_timeout: PositiveFloat = 600

    def for_other_triton(self: _Settings, address: str, credentials: Credentials | None = None) -> _Settings:
        """These settings with all their credentials replaced, by default with none."""
        own = credentials or Credentials()
        return self.model_copy(
            update={"triton": address, **{key: getattr(own, key) for key in Credentials.model_fields}}
        )
