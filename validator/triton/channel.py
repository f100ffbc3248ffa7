"""Open a gRPC channel, with TLS and restricted-protocol headers where the settings ask for them."""

import os
from pathlib import Path

import grpc

from validator.core.errors import UsageError
from validator.core.settings.connection import ConnectionSettings, Secret

_HEADER_PREFIX = "triton-grpc-protocol-"
_OPTIONS = (
    ("grpc.max_send_message_length", 2**31 - 1),
    ("grpc.max_receive_message_length", 2**31 - 1),
    # gRPC backs off for up to two minutes by default, which would hide a restarted Triton for that long.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
)


def uses_tls(settings: ConnectionSettings) -> bool:
    return bool(settings.tls or settings.tls_ca or settings.tls_certificate)


def open_channel(settings: ConnectionSettings) -> grpc.Channel:
    if not uses_tls(settings):
        return grpc.insecure_channel(settings.triton, _OPTIONS)
    credentials = grpc.ssl_channel_credentials(
        root_certificates=_read_pem(settings.tls_ca, "tls_ca"),
        private_key=_read_pem(settings.tls_key, "tls_key"),
        certificate_chain=_read_pem(settings.tls_certificate, "tls_certificate"),
    )
    name = [("grpc.ssl_target_name_override", settings.tls_server_name)] if settings.tls_server_name else []
    return grpc.secure_channel(settings.triton, credentials, [*_OPTIONS, *name])


def read_headers(settings: ConnectionSettings) -> tuple[tuple[str, str], ...]:
    return tuple((_header_name(key), _read_secret(key, secret)) for key, secret in settings.headers.items())


def _header_name(key: str) -> str:
    if not key.isascii() or not key.translate(str.maketrans("", "", "-_.")).isalnum():
        raise UsageError(f"headers.{key}: a header name takes only letters, digits, '-', '_' and '.'")
    return _HEADER_PREFIX + key.lower().removeprefix(_HEADER_PREFIX)


def _read_secret(key: str, secret: Secret) -> str:
    """Messages name neither the file nor the variable: the secret itself may have been put in their place."""
    if secret.file:
        value = _read(secret.file, f"headers.{key}", "its file").decode("utf-8-sig", "replace").strip()
    else:
        value = os.environ.get(secret.env or "", "").strip()
    if not value or not (value.isascii() and value.isprintable()):
        raise UsageError(
            f"headers.{key}: its {'file' if secret.file else 'variable'} must hold one line of printable ASCII"
        )
    return value


def _read_pem(path: Path | None, key: str) -> bytes | None:
    if path is None:
        return None
    if "-----BEGIN" in str(path):
        raise UsageError(f"{key}: give the path of a PEM file, not its content")
    content = _read(path, key, str(path))
    if b"-----BEGIN" not in content:
        raise UsageError(f"{key}: {path} is not a PEM file; convert it with openssl")
    return content


def _read(path: Path, key: str, shown_as: str) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"{key}: cannot read {shown_as}: {error.strerror}") from None
