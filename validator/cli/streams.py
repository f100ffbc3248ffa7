"""Standard output and error that cannot end a command, so that `| head` costs neither its files nor its exit code."""

import errno
import io
import os
import sys
from typing import Any, TextIO

_READER_LEFT = (errno.EPIPE, errno.ECONNRESET)


class _Tolerant(io.FileIO):
    failure: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in _READER_LEFT:
                self.failure = error
            # Replacing the descriptor also spares C libraries, and children that start later.
            sink = os.open(os.devnull, os.O_WRONLY)
            os.dup2(sink, self.fileno())
            os.close(sink)
            return len(data)


def tolerate_closing() -> None:
    # A stream that a caller has put in their place is the caller's to mind.
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) and stream is getattr(sys, f"__{name}__"):
            setattr(sys, name, _tolerant(stream))


def why_output_was_lost() -> str | None:
    """Such as a full disk. A reader that left had all that it wanted."""
    raw = getattr(getattr(sys.stdout, "buffer", None), "raw", None)
    if not isinstance(raw, _Tolerant):
        return None
    sys.stdout.flush()
    return raw.failure.strerror if raw.failure else None


def _tolerant(stream: TextIO) -> TextIO:
    buffer = io.BufferedWriter(_Tolerant(stream.fileno(), "w", closefd=False))
    # A model's name must not end the run in a locale that cannot spell it.
    return io.TextIOWrapper(buffer, stream.encoding, "backslashreplace", line_buffering=True)
