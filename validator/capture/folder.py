"""The folder in which Triton writes numbered trace files, some for us and some for the user."""

import fcntl
import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from mmap import ACCESS_READ, mmap
from pathlib import Path, PurePosixPath
from urllib.parse import quote

from validator.capture.parsing import Trace, is_complete, sole_request
from validator.core.errors import UsageError, ValidatorError
from validator.core.files import write_whole
from validator.triton.server import TraceSettings


class TraceFolder:
    def __init__(self, path: Path, trace_file: str, model: str) -> None:
        """`trace_file` is the path that Triton was started with."""
        self.path, self.trace_file, self._model = path, trace_file, model
        self._numbered = re.compile(re.escape(PurePosixPath(trace_file).name) + r"\.\d+")
        self._aside = path / "triton-validator-capture"
        self._journal = self._aside / f"{quote(model, safe='')}.settings"
        self._foreign: set[Path] = set()

    @contextmanager
    def held(self) -> Iterator[None]:
        """For one capture at a time. On leaving, it also puts back what a killed one had set aside."""
        try:
            descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._aside.mkdir(exist_ok=True)
                try:
                    yield
                finally:
                    self._put_back()
            finally:
                os.close(descriptor)
        except BlockingIOError:
            raise ValidatorError(f"another capture is using {self.path}; wait for it to end") from None
        except OSError as error:
            raise UsageError(
                f"--trace-dir: {error.filename or self.path}: {error.strerror}. Give the folder of Triton's "
                f"{self.trace_file} as this process sees it. It must be able to read and delete Triton's files there, "
                "which a sticky bit on the folder prevents"
            ) from None

    def begin(self, former: TraceSettings) -> None:
        """Triton numbers its files from 0 at each start and overwrites older ones, so the user's wait aside."""
        self._put_back()
        self._aside.mkdir(exist_ok=True)
        write_whole(self._journal, json.dumps(former).encode())
        for file in self._files(self.path):
            file.rename(self._aside / file.name)

    def former_settings(self) -> TraceSettings | None:
        """What a capture has yet to restore."""
        return json.loads(self._journal.read_bytes()) if self._journal.exists() else None

    def end(self) -> None:
        self._journal.unlink(missing_ok=True)

    def take(self, unfinished_too: bool = False) -> list[Trace]:
        """Reads and deletes the files that the capture has caused."""
        traces, begun = [], self._journal.stat().st_mtime_ns
        for path in set(self._files(self.path)) - self._foreign:
            # The user's own tools may be clearing away theirs.
            with suppress(FileNotFoundError), path.open("rb") as file:
                status = os.fstat(file.fileno())
                if status.st_mtime_ns < begun or not status.st_size:
                    continue
                with mmap(file.fileno(), 0, access=ACCESS_READ) as content:
                    if not (unfinished_too or is_complete(content)):
                        continue
                    trace = sole_request(content, self._model)
                if trace:
                    path.unlink()
                    traces.append(trace)
                else:
                    self._foreign.add(path)
        return traces

    def _put_back(self) -> None:
        for file in self._files(self._aside) if self._aside.exists() else ():
            home = self.path / file.name
            file.rename(f"{home}.before-{time.time_ns()}" if home.exists() else home)
        with suppress(OSError):  # It stays while it has a journal.
            self._aside.rmdir()

    def _files(self, folder: Path) -> list[Path]:
        return [path for path in folder.iterdir() if self._numbered.fullmatch(path.name)]
