"""A tritonserver as a child process on this machine."""

import socket
import subprocess
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from validator.core.processes import kill_group

LOOPBACK = "127.0.0.1"
LISTENING = "Started GRPCInferenceService"
"""Logged once the start-up models are loaded. A port that answers could be another program's."""


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind((LOOPBACK, 0))
        return int(listener.getsockname()[1])


class TritonProcess:
    def __init__(
        self,
        command: Sequence[str],
        port: int,
        variables: Mapping[str, str],
        log_path: Path,
        prepare: Callable[[], object] | None = None,
    ) -> None:
        """`command` makes it listen on `port`. `prepare` runs in the child, before Triton does."""
        self._port, self._log_path = port, log_path
        self._shared_memory = f"triton_validator_{uuid.uuid4().hex}_"
        with log_path.open("wb") as log:
            self.process = subprocess.Popen(
                [*command, f"--backend-config=python,shm-region-prefix-name={self._shared_memory}"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=variables,
                start_new_session=True,
                preexec_fn=prepare,
            )

    def address(self) -> str:
        return f"{LOOPBACK}:{self._port}"

    def log(self) -> str:
        return self._log_path.read_text(errors="replace")

    def why_ended(self) -> str | None:
        status = self.process.poll()
        if status is None:
            return None
        return f"exited with status {status}" if status >= 0 else f"was ended by signal {-status}"

    def kill(self) -> None:
        """An orderly exit takes up to half a minute and has nothing to save, but it would remove the shared memory."""
        kill_group(self.process)
        for region in Path("/dev/shm").glob(f"{self._shared_memory}*"):
            region.unlink(missing_ok=True)
