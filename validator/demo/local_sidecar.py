"""The real `serve` as a child process on loopback, for the demo, the tests and the benchmarks."""

from __future__ import annotations

import http.client
import json
import os
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from validator.core.errors import ValidatorError
from validator.core.processes import start_python
from validator.core.settings.sources import VARIABLE_PREFIX
from validator.triton.process import free_port

_PATIENCE_SECONDS = 120

T = TypeVar("T")


class LocalSidecar:
    """`scratch` takes the log and the state. Paths in `arguments` must be absolute."""

    def __init__(self, triton: str, scratch: Path, arguments: Sequence[object] = ()) -> None:
        self.address = f"127.0.0.1:{free_port()}"
        self.state_dir, self.log_path = scratch / "state", scratch / "serve.log"
        flags = ["--triton", triton, "--listen", self.address, "--state-dir", self.state_dir, *arguments]
        scratch.mkdir(parents=True, exist_ok=True)
        self.started = time.monotonic()
        # The user's own settings are about another server.
        variables = {name: value for name, value in os.environ.items() if not name.startswith(VARIABLE_PREFIX)}
        with self.log_path.open("wb") as log:
            self.process = start_python(
                "-m", "validator", "serve", *map(str, flags), variables=variables, stdout=log, stderr=log
            )

    def __enter__(self) -> LocalSidecar:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> int:
        self.process.terminate()
        try:
            return self.process.wait(_PATIENCE_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            return self.process.wait()

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def request(self, path: str, method: str = "GET", body: bytes | None = None) -> tuple[int, str]:
        """The status and the body. Not urllib, which would go through any proxy that the environment names."""
        connection = http.client.HTTPConnection(self.address, timeout=_PATIENCE_SECONDS)
        try:
            connection.request(method, path, body)
            response = connection.getresponse()
            return response.status, response.read().decode()
        finally:
            connection.close()

    def json(self, path: str) -> Any:
        return json.loads(self.request(path)[1])

    def wait_for(self, condition: Callable[[], T], seconds: float = _PATIENCE_SECONDS) -> T:
        """The first true value of `condition`, which may be asked before `serve` listens."""
        deadline = time.monotonic() + seconds
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                if value := condition():
                    return value
            except ConnectionRefusedError:
                pass
            time.sleep(0.1)
        what = "did not get there in time" if self.process.poll() is None else "exited"
        raise ValidatorError(f"`serve` {what}. The end of its log:\n{self.log()[-4000:]}")
