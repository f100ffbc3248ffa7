"""Fetch the real `tritonserver` 2.51.0 (release 24.10), which NVIDIA ships inside the nvidia-pytriton wheel."""

import fcntl
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path

from validator.core.errors import ValidatorError

_WHEEL = "nvidia-pytriton==0.7.0"
_X86_SHA256 = "21f063ff93bb426d0c06b7a55e7eb9efcfe62c0dddd9a908e9877e18710128df"
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_STUB = "triton_python_backend_stub"


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "triton-validator"


def triton_home() -> Path:
    """The folder with `bin/tritonserver` and `backends/python`: `TRITON_HOME`, or else a cached download."""
    if given := os.environ.get("TRITON_HOME"):
        if not (Path(given) / "bin/tritonserver").is_file():
            raise ValidatorError(
                f"TRITON_HOME={given} holds no bin/tritonserver; correct it, or unset it to download one"
            )
        return Path(given)
    unpacked = cache_folder() / f"triton-2.51.0-python{_PYTHON}"
    unpacked.parent.mkdir(parents=True, exist_ok=True)
    with (unpacked.parent / "triton.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not unpacked.exists():
            _fetch(unpacked)
    return unpacked / "pytriton/tritonserver"


def triton_environment(home: Path) -> dict[str, str]:
    """Triton's Python backend ignores PYTHONPATH and takes its packages from the first `python3` on PATH."""
    libraries = [
        home.parent.parent / "nvidia_pytriton.libs",
        Path(sys.base_prefix) / "lib",
        sysconfig.get_config_var("LIBDIR"),
        os.environ.get("LD_LIBRARY_PATH"),
    ]
    return {
        **os.environ,
        "LD_LIBRARY_PATH": ":".join(str(folder) for folder in libraries if folder),
        "PATH": f"{Path(sys.executable).parent}:{os.environ.get('PATH', '')}",
        "OPENBLAS_NUM_THREADS": "1",
    }


def _fetch(destination: Path) -> None:
    with tempfile.TemporaryDirectory(dir=destination.parent) as scratch:
        # Without its dependencies, which conflict with current ones.
        command = [
            sys.executable,
            "-m",
            "pip",
            "download",
            "--quiet",
            "--no-deps",
            "--only-binary=:all:",
            "-d",
            scratch,
            _WHEEL,
        ]
        download = subprocess.run(command, capture_output=True, text=True, check=False)
        if download.returncode:
            raise ValidatorError(
                f"cannot download {_WHEEL}, which needs Linux with glibc 2.35 and a package index. "
                f"To use a Triton that you have, set TRITON_HOME.\n{download.stderr.strip()[-500:]}"
            )
        wheel = next(Path(scratch).glob("*.whl"))
        if platform.machine() == "x86_64" and hashlib.sha256(wheel.read_bytes()).hexdigest() != _X86_SHA256:
            raise ValidatorError(f"{wheel.name} does not have the expected checksum; check your package index")
        root = Path(scratch) / "unpacked"
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(root)
        home = root / "pytriton/tritonserver"
        stub = home / "python_backend_stubs" / _PYTHON / _STUB
        if not stub.exists():
            raise ValidatorError(f"the downloadable Triton does not support Python {_PYTHON}; use 3.10 to 3.13")
        shutil.copy(stub, home / "backends/python")
        for program in (home / "bin/tritonserver", home / "backends/python" / _STUB):
            program.chmod(0o755)
        root.rename(destination)
