"""A real Triton on loopback, whose TensorRT and ONNX Runtime backends are Python stand-ins for NVIDIA's C++ ones."""

from __future__ import annotations

import re
import shutil
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from validator.core.errors import ValidatorError
from validator.core.processes import PACKAGE_PARENT
from validator.demo.triton_binary import triton_environment, triton_home
from validator.triton.process import LISTENING, LOOPBACK, TritonProcess, free_port

_START_SECONDS = 180
_REFUSAL = re.compile(r"error: creating server.*\n")
"""The whole line: Triton writes it in pieces, and the cause comes last."""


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
