"""Stand-ins for the public images, made of this machine's own programs, so that the tests need no image registry."""

import io
import re
import shutil
import sys
import sysconfig
import tarfile
from pathlib import Path

import pytest

from tests.support.paths import PROJECT
from tests.support.tools import output_of, prometheus_program, run

_NOBODY = 65534
_PATH = "ENV PATH=/usr/local/bin:/usr/bin:/bin"


def import_python(client, name, scratch):
    """This Python with pip and virtualenv, and a folder of wheels in place of a package index."""
    root, stdlib = scratch / "python-image", Path(sysconfig.get_path("stdlib"))
    unwanted = shutil.ignore_patterns("site-packages", "test", "__pycache__", "config-*", "idlelib", "EXTERNALLY-*")
    shutil.copytree(stdlib, root / "usr/local/lib" / stdlib.name, ignore=unwanted)
    _add_program(root, sys.executable, "usr/local/bin/python3")
    _add_program(root, shutil.which("sh"), "bin/sh")
    _add_program(root, shutil.which("install"), "usr/bin/install")
    _add_libraries(root, *stdlib.glob("lib-dynload/*.so"), *_cxx_runtime())
    pip = (sys.executable, "-m", "pip", "--quiet")
    output_of(*pip, "install", "--target", root / "usr/local/lib" / stdlib.name / "site-packages", "pip", "virtualenv")
    output_of(*pip, "download", "--dest", root / "wheels", "hatchling")
    output_of(*pip, "download", "--dest", root / "wheels", "--no-deps", "-r", PROJECT / "requirements/cpu.lock")
    _import(client, name, root, [_PATH, "ENV PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels"])


def import_prometheus(client, name, scratch):
    """The real Prometheus, with the public image's user, entry point and data folder."""
    root = scratch / "prometheus-image"
    if not shutil.which("wget"):
        pytest.skip("the stand-in for the Prometheus image needs wget")
    _add_program(root, prometheus_program("prometheus"), "bin/prometheus")
    _add_program(root, shutil.which("wget"), "bin/wget")
    (root / "prometheus").mkdir()
    shutil.chown(root / "prometheus", _NOBODY, _NOBODY)
    _import(client, name, root, [_PATH, f"USER {_NOBODY}", 'ENTRYPOINT ["/bin/prometheus"]'])


def _cxx_runtime():
    """What binary wheels take for granted."""
    folder = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH"))
    return [folder / name for name in ("libstdc++.so.6", "libdl.so.2", "librt.so.1", "libpthread.so.0")]


def _add_program(root, source, target):
    _copy(source, root / target)
    _add_libraries(root, source)


def _add_libraries(root, *binaries):
    needed = re.findall(r"(/\S+) \(0x", run("ldd", *binaries).stdout)
    for library in {*map(Path, needed), *(path for path in map(Path, binaries) if path.name.startswith("lib"))}:
        is_loader = library.name.startswith("ld-")
        _copy(library, root / (library.relative_to("/") if is_loader else Path("usr/lib", library.name)))


def _copy(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)


def _import(client, name, root, changes):
    (root / "tmp").mkdir()
    (root / "tmp").chmod(0o1777)
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        archive.add(root, ".")
    repository, tag = name.rsplit(":", 1)
    client.api.import_image_from_data(content.getvalue(), repository=repository, tag=tag, changes=changes)
