"""Triton's URLs for buckets, and the local paths that stand for them. Each can be told from the other."""

import os
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

TREES = ("buckets", "trees")
"""Under the state folder. Each tree is named by its quoted URL."""
_URL = re.compile(r"(s3|gs|as):/+(?:(https?):/+)?(.*)", re.IGNORECASE | re.DOTALL)
_NAME = r"[A-Za-z0-9][\w.-]*"
_FORMS = "s3://BUCKET/PATH, s3://[https://]HOST:PORT/BUCKET/PATH, gs://BUCKET/PATH or as://ACCOUNT/CONTAINER/PATH"


class Location(NamedTuple):
    scheme: str
    host: str
    """S3's endpoint, if it is not the usual one, or Azure's account."""
    bucket: str
    prefix: str


def is_url(path: Path | str) -> bool:
    """Of any scheme, also after `Path` has made one slash of its two."""
    return re.match(r"[A-Za-z][A-Za-z0-9+]+:(/|$)", str(path)) is not None


def url_of(path: Path | str) -> str | None:
    """None for an ordinary file or folder."""
    if match := _URL.fullmatch(str(path)):
        scheme, protocol, rest = match.groups()
        return f"{scheme.lower()}://{f'{protocol}://' if protocol else ''}{'/'.join(filter(None, rest.split('/')))}"
    tree = tree_of(Path(path))
    return "/".join((unquote(tree.name), *Path(path).relative_to(tree).parts)) if tree else None


def shown(path: Path | str) -> str:
    """As the user knows it."""
    return url_of(path) or str(path)


def identity_of(repository: Path | str) -> str:
    """The same for every way to name it."""
    return url_of(repository) or os.path.realpath(repository)


def is_writable(repository: Path) -> bool:
    return url_of(repository) is None and os.access(repository, os.W_OK)


def tree_of(path: Path) -> Path | None:
    parts = path.parts
    for end in range(len(TREES), len(parts)) if TREES[0] in parts else ():
        if parts[end - len(TREES) : end] == TREES and _URL.fullmatch(unquote(parts[end])):
            return Path(*parts[: end + 1])
    return None


def local_path(path: Path, state_dir: Path, is_file: bool = False) -> Path:
    """What stands for a URL; any other path is kept. A file brings its folder, which may hold its weights."""
    if not is_url(path):
        return path
    url = url_of(path) or ""
    if not locate(url).prefix and is_file:
        raise ValueError("this names a bucket; add the file's path")
    folder, _, name = url.rpartition("/") if is_file else (url, "", "")
    if len(quoted := quote(folder, safe="")) > 255:
        raise ValueError("the URL is too long to name a folder; use a shorter prefix")
    return state_dir.joinpath(*TREES, quoted, name)


def locate(url: str) -> Location:
    """As Triton reads it. The error does not quote the URL, which may hold a secret."""
    match = _URL.fullmatch(url)
    scheme, protocol, rest = match.groups() if match else ("", None, "")
    hosts = {"s3": r"[A-Za-z0-9.-]+:[0-9]+/" if protocol else r"[A-Za-z0-9.-]+:[0-9]+/|", "as": f"{_NAME}/"}
    parts = re.fullmatch(rf"({hosts.get(scheme, '')})({_NAME})((?:/[^/?]+)*)", rest)
    if parts is None or (protocol and scheme != "s3") or {".", ".."}.intersection(rest.split("/")):
        raise ValueError(f"give a folder, or {_FORMS}; credentials belong in variables")
    host = parts[1].removesuffix("/")
    if int(host.partition(":")[2] or 0) >= 2**16:
        raise ValueError("a port is at most 65535")
    host = f"{protocol or 'http'}://{host}" if host and scheme == "s3" else host.removesuffix(".blob.core.windows.net")
    return Location(scheme, host, parts[2], parts[3].removeprefix("/"))
