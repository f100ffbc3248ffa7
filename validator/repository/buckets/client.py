"""List and read one prefix of a bucket. These two calls are all that we ever make."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple

from validator.core.errors import BucketError, UsageError
from validator.core.paths import locate

_PATIENCE = timedelta(seconds=5)
_OPTIONS: dict[str, Any] = {
    # Plain HTTP is used only for an endpoint that asks for it. A large file may take long, but must not stall.
    "client_options": {
        "allow_http": True,
        "connect_timeout": _PATIENCE,
        "read_timeout": 2 * _PATIENCE,
        "timeout": timedelta(minutes=30),
    },
    "retry_config": {"max_retries": 3, "retry_timeout": _PATIENCE},
}
_CREDENTIALS = {
    "s3": (
        "AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY",
        "AWS_WEB_IDENTITY_TOKEN_FILE AWS_ROLE_ARN",
        "AWS_CONTAINER_CREDENTIALS_FULL_URI AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
        "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
        "AWS_METADATA_ENDPOINT",
    ),
    "gs": ("GOOGLE_APPLICATION_CREDENTIALS", "GCE_METADATA_HOST"),
    "as": (
        "AZURE_STORAGE_KEY",
        "AZURE_STORAGE_SAS_TOKEN",
        "AZURE_CLIENT_ID AZURE_TENANT_ID AZURE_FEDERATED_TOKEN_FILE",
        "AZURE_CLIENT_ID AZURE_TENANT_ID AZURE_CLIENT_SECRET",
    ),
}
"""Any one line will do. With none, the library would ask the host's metadata service, which nobody told us to."""
_ANONYMOUS = {"s3": "AWS_SKIP_SIGNATURE", "gs": "GOOGLE_SKIP_SIGNATURE", "as": "AZURE_SKIP_SIGNATURE"}
_ONE_WORD = re.compile(r"(AWS|AZURE)_\w*(KEY|KEY_ID|TOKEN|SECRET|REGION|ENDPOINT|ENDPOINT_URL)")


class Version(NamedTuple):
    """Differs after any upload."""

    size: int
    etag: str | None
    modified: float


class Bucket:
    def __init__(self, url: str) -> None:
        self._url, self._location = url, locate(url)
        self._prefix = self._location.prefix and f"{self._location.prefix}/"
        try:
            from obstore import store
        except ImportError:
            raise UsageError(f"{url} needs the `buckets` extra: pip install '.[buckets]' in the clone") from None
        scheme, host, bucket, _ = self._location
        self._require_credentials(scheme)
        stores: dict[str, tuple[Any, dict[str, str | None]]] = {
            "s3": (store.S3Store, {"endpoint": host}),
            "gs": (store.GCSStore, {}),
            "as": (store.AzureStore, {"account_name": host, "account_key": os.environ.get("AZURE_STORAGE_KEY")}),
        }
        kind, given = stores[scheme]
        with self._explained():
            self._store = kind(bucket, **{key: value for key, value in given.items() if value}, **_OPTIONS)

    def objects(self) -> Iterator[tuple[str, Version]]:
        """Each key, less the prefix. A folder's marker comes without its last slash."""
        with self._explained():
            for page in self._store.list(self._prefix, chunk_size=1000):
                for each in page:
                    if key := each["path"][len(self._prefix) :]:
                        yield key, Version(each["size"], each["e_tag"], each["last_modified"].timestamp())

    def read(self, key: str, version: Version, most_bytes: int | None = None) -> Iterator[bytes]:
        """That version or none, so that bytes are never filed under another upload."""
        options: dict[str, Any] = {"if_match": version.etag} if version.etag else {}
        options |= {"range": (0, most_bytes)} if most_bytes else {}
        with self._explained(key):
            result = self._store.get(self._prefix + key, options=options)
            yield from result.stream(2**22)

    def _require_credentials(self, scheme: str) -> None:
        for name, value in os.environ.items():
            if _ONE_WORD.fullmatch(name) and name.startswith(_ANONYMOUS[scheme][:3]) and re.search(r"[^!-~]", value):
                raise UsageError(f"{name} holds a space, a line break or another stray character; remove that")
        choices = [line.split() for line in _CREDENTIALS[scheme]]
        is_public = os.environ.get(_ANONYMOUS[scheme], "").lower() == "true"
        if not (is_public or any(all(map(os.environ.get, names)) for names in choices)):
            raise UsageError(
                f"no credentials for {self._url}: set {' and '.join(choices[0])} as for Triton, or "
                f"{_ANONYMOUS[scheme]}=true for a public bucket. docs/buckets.md lists the other variables"
            )

    @contextmanager
    def _explained(self, key: str = "") -> Iterator[None]:
        from obstore.exceptions import BaseError

        try:
            yield
        except (BaseError, OSError, ValueError) as error:
            raise BucketError(f"cannot read {self._url}{key and f'/{key}'}: {self._cause(str(error))}") from None
        except BaseException as error:
            if type(error).__name__ != "PanicException":  # Rust's, which cannot be imported.
                raise
            raise BucketError(f"cannot read {self._url}: check its address, and the variables for it") from None

    def _cause(self, error: str) -> str:
        """Never the server's whole answer, which can quote the signed request with its token."""
        status, code = re.search(r"status code: (\d{3})", error), re.search(r"<Code>(\w+)</Code>", error)
        if status is None and (key := re.search(r'path "(.*?)"', error, re.IGNORECASE | re.DOTALL)):
            return f"the object {key[1]!r} has a name that no file can have; rename or delete it"
        if status is None:
            first = re.sub(r"\?\S*| in [\d.]+.?s\b[^-]*", " ", error.partition("\n")[0])
            words = re.findall(r'(?:message: |Connect\w*\(\s*)"([^"\n]+)"', error)
            cause = " ".join(first.split())[:300] + "".join(f" ({each})" for each in words[-1:])
            return f"{cause}; check the address, and that the server is up and within reach"
        variables = " and ".join(_CREDENTIALS[self._location.scheme][0].split())
        fix = {
            "301": "set AWS_REGION to the bucket's region",
            "400": f"check the region, and whether the credentials in {variables} have expired",
            "401": f"check the credentials, such as {variables}",
            "403": f"check the credentials, such as {variables}, and that they may list and read it",
            "404": "check its name",
            "412": "it was replaced just now; try again",
        }.get(status[1], "try again")
        return f"the server answered {status[1]}{f' {code[1]}' if code else ''}; {fix}"
