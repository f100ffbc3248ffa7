"""A real Triton on loopback, whose TensorRT and ONNX Runtime backends are Python stand-ins for NVIDIA's C++ ones."""

from __future__ import annotations

import fcntl
import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
import zipfile
from collections.abc import Sequence
from pathlib import Path

from validator.core.errors import ValidatorError
from validator.core.processes import PACKAGE_PARENT
from validator.triton.process import LISTENING, LOOPBACK, TritonProcess, free_port

_WHEEL = "nvidia-pytriton==0.7.0"
_X86_SHA256 = "21f063ff93bb426d0c06b7a55e7eb9efcfe62c0dddd9a908e9877e18710128df"
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_STUB = "triton_python_backend_stub"
_START_SECONDS = 180
_REFUSAL = re.compile(r"error: creating server.*\n")
"""The whole line: Triton writes it in pieces, and the cause comes last."""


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


class TritonDidNotStart(ValidatorError):
    pass


def write_backends(folder: Path) -> Path:
    """Fill a `--backend-directory`."""
    if not (folder / "python").exists():
        shutil.copytree(triton_home() / "backends/python", folder / "python")
    for backend in ("tensorrt", "onnxruntime"):
        (folder / backend).mkdir(exist_ok=True)
        (folder / backend / "model.py").write_text(
            f"import sys\nsys.path.append({str(PACKAGE_PARENT)!r})\n"
            "from validator.demo.backend import TritonPythonModel\n"
        )
    return folder


class LocalTriton:
    """Keeps its address across `stop` and `start`. `scratch` takes the log and the backends."""

    def __init__(self, repository: Path, scratch: Path, mode: str = "explicit", arguments: Sequence[str] = ()) -> None:
        self.repository, self.scratch, self.mode, self.arguments = repository, scratch, mode, list(arguments)
        self.port = free_port()
        self.address = f"{LOOPBACK}:{self.port}"
        self.log_path = scratch / "triton.log"
        self._running: TritonProcess | None = None

    @property
    def process(self) -> subprocess.Popen[bytes] | None:
        return self._running.process if self._running else None

    def __enter__(self) -> LocalTriton:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def command(self) -> list[str]:
        return [
            str(triton_home() / "bin/tritonserver"),
            f"--model-repository={self.repository}",
            f"--backend-directory={write_backends(self.scratch / 'backends')}",
            f"--cache-directory={triton_home() / 'caches'}",
            f"--model-control-mode={self.mode}",
            *(["--repository-poll-secs=1"] if self.mode == "poll" else []),
            f"--grpc-address={LOOPBACK}",
            f"--grpc-port={self.port}",
            "--allow-http=false",
            "--allow-metrics=false",
            "--backend-config=python,stub-timeout-seconds=120",
            *self.arguments,
        ]

    def start(self) -> LocalTriton:
        """Returns once the start-up models are loaded and gRPC listens."""
        self.scratch.mkdir(parents=True, exist_ok=True)
        self._running = TritonProcess(self.command(), self.port, triton_environment(triton_home()), self.log_path)
        try:
            self._wait_for_start(self._running)
        except BaseException:
            self.stop()
            raise
        return self

    def stop(self) -> None:
        if self._running:
            self._running.kill()
            self._running = None

    def restart(self) -> LocalTriton:
        self.stop()
        return self.start()

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def _wait_for_start(self, triton: TritonProcess) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while LISTENING not in (log := self.log()):
            if (end := triton.why_ended()) or time.monotonic() > deadline or _REFUSAL.search(log):
                log, how = self.log(), f", and {end}" if end else ""  # Its last words may have come since.
                hint = "\nInstall Python's shared library (on Debian, libpython3-dev)." if "libpython" in log else ""
                raise TritonDidNotStart(f"Triton did not start{how}. The end of its log:\n{log[-4000:]}{hint}")
            time.sleep(0.05)
