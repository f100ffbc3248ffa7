"""Up to thousands of tiny engines behind a real Triton, and the real `serve` beside it with its costs counted."""

import itertools
import os
import re
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal
from unittest import mock

from benchmarks.counted import create_counts, read_counts
from benchmarks.rig import scratch_triton
from validator.core.errors import TritonUnreachable
from validator.core.processes import start_python
from validator.core.settings import Settings
from validator.demo.local_sidecar import LocalSidecar
from validator.demo.local_triton import LocalTriton
from validator.demo.toy_model import toy_config
from validator.triton.server import TritonServer

Kind = Literal["sound", "divergent", "silent"]

_SETTINGS = """
interval: 86400  # No repeat checks.
probe_duty: 1
max_quarantines_per_hour: 1000
"""


def wait_until(condition: Callable[[], object], seconds: float, step: float = 0.02) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(step)
    return True


class Fleet:
    """Triton is in explicit mode, and starts with all that is in its repository."""

    def __init__(self, triton: LocalTriton, server: TritonServer) -> None:
        self.triton, self.server, self._serial = triton, server, itertools.count()

    def write(self, kind: Kind, name: str = "", limit: int = 2) -> str:
        """A new model, or a new plan for `name`. The lowest limit makes for the shortest check."""
        serial = next(self._serial)
        folder = self.triton.repository / (name or f"{kind}_{serial:04}")
        (folder / "1").mkdir(parents=True, exist_ok=True)
        (folder / "1/model.plan").write_text(f"{kind} {serial}")  # Findings are kept by hash.
        (folder / "config.pbtxt").write_text(toy_config(limit))
        return folder.name

    def write_many(self, kind: Kind, count: int) -> list[str]:
        return [self.write(kind) for _ in range(count)]

    def deploy(self, kind: Kind, name: str = "", limit: int = 2) -> str:
        self.server.load(name := self.write(kind, name, limit))
        return name

    def start(self) -> None:
        """Or restart, which is much quicker than a load call for each of a thousand new models."""
        self.triton.restart()
        wait_until(self._is_connected, seconds=10)

    def is_capped(self, name: str) -> bool:
        return bool(self.server.config(name).max_batch_size == 1)

    def _is_connected(self) -> bool:
        with suppress(TritonUnreachable):
            return self.server.is_ready()
        return False


@contextmanager
def scratch_fleet() -> Iterator[Fleet]:
    """Not yet started. It needs a C compiler."""
    with scratch_triton("explicit") as triton, TritonServer(Settings(triton=triton.address)) as server:
        library = triton.scratch / "backends/tensorrt/libtriton_tensorrt.so"
        library.parent.mkdir(parents=True)
        source = Path(__file__).with_name("tiny_backend.c")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
        triton.arguments.append("--load-model=*")
        yield Fleet(triton, server)


class CountedSidecar(LocalSidecar):
    """It takes over the state of any earlier one on this fleet."""

    def __init__(self, fleet: Fleet, *flags: str) -> None:
        triton = fleet.triton
        self._counts, settings = triton.scratch / "calls", triton.scratch / "settings.yaml"
        create_counts(self._counts)
        settings.write_text(_SETTINGS)

        def start_counted(_flag: str, _module: str, *arguments: str, **options: Any) -> Any:
            return start_python("-m", "benchmarks.counted", str(self._counts), *arguments, **options)

        arguments = ["--config", settings, "--repository", triton.repository, *flags]
        with mock.patch("validator.demo.local_sidecar.start_python", start_counted):
            super().__init__(triton.address, triton.scratch / "serve", arguments)

    def __enter__(self) -> "CountedSidecar":
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()  # It may be waiting for a model that never answers.
        self.process.wait()

    def calls(self) -> Counter[str]:
        return read_counts(self._counts)

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def checked(self) -> int:
        """From the log, because polling /verdicts would itself cost more the more models there are."""
        if self.process.poll() is not None:
            raise RuntimeError(f"`serve` exited. The end of its log:\n{self.log()[-4000:]}")
        return len(set(re.findall(r"(\S+) version 1 is ", self.log())))

    def wait_for_checks(self, count: int, seconds: float) -> bool:
        return wait_until(lambda: self.checked() >= count, seconds, step=0.2)
