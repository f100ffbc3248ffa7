"""One capture, from its refusals to the samples on disk."""

import logging
import math
import os
import re
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from validator.capture.folder import TraceFolder
from validator.capture.subject import SECONDS_PER_VALUE, Subject
from validator.capture.tracer import Tracer, trace_file_of
from validator.core.errors import NotServed, SampleError, StorageError, UsageError, ValidatorError
from validator.core.files import replace_file, require_outside
from validator.core.settings import Settings
from validator.core.tensors import Tensors
from validator.inputs.samples.arrays import to_npz
from validator.inputs.samples.limits import MIB
from validator.triton.served import served_model
from validator.triton.server import TritonServer

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.01
_SAFE_SINCE = [2, 57]
"""Earlier servers may unlock a trace's mutex after they have freed it."""


@dataclass(frozen=True)
class Order:
    model: str
    trace_dir: Path
    output: Path
    count: int
    max_seconds: int
    max_mib: int
    max_delay_ms: int
    allow_crash_risk: bool


@dataclass
class Tally:
    saved: int = 0
    traced_bytes: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    lacks_batch_axis: bool = False


def capture(order: Order, settings: Settings, tally: Tally, is_stopped: Callable[[], bool]) -> None:
    """The caller holds the tally, so that it can report what was saved before an error."""
    require_outside("--trace-dir", order.trace_dir, settings.repository)
    require_outside("--output", order.output, settings.repository)
    with TritonServer(settings) as server:
        try:
            subject = Subject(served_model(server, order.model, ""), settings.for_model(order.model))
        except NotServed:
            raise UsageError(f"Triton does not serve {order.model}; load it, or correct the name") from None
        subject.require_traceable()
        folder = TraceFolder(order.trace_dir, trace_file_of(server.trace_settings(order.model)), order.model)
        notice = _notice(order, subject)
        if not order.allow_crash_risk:
            require_no_crash_risk(server.version(), server.has_shared_memory())
        _prepare(order.output)
        tracer, deadline = Tracer(server, subject, folder), time.monotonic() + order.max_seconds
        with tracer.tracing():
            log.info(notice)
            while tally.saved < order.count and tally.traced_bytes < order.max_mib * MIB:
                if is_stopped() or time.monotonic() > deadline:
                    break
                for trace in tracer.poll()[: order.count - tally.saved]:
                    tally.traced_bytes += trace.size
                    try:
                        request = subject.request_in(trace)
                    except SampleError as error:
                        tally.skipped[str(error)] += 1
                        continue
                    _save(request, order.output)
                    tally.saved += 1
                    tally.lacks_batch_axis |= subject.refutes_batch_axis(request)
                time.sleep(_POLL_SECONDS)


def require_no_crash_risk(version: str, has_shared_memory: bool) -> None:
    risks = []
    if [int(part) for part in re.findall(r"\d+", version)[:2]] < _SAFE_SINCE:
        risks.append(f"Triton {version} crashes about once in tens of thousands of traces; 2.57 (25.04) has the fix")
    if has_shared_memory:  # Triton prints the output that it could not allocate.
        risks.append("clients use shared memory, and a traced request with too small an output region crashes Triton")
    if risks:
        raise ValidatorError(f"{'. Also, '.join(risks)}. For a replica that may restart, give --allow-crash-risk")


def _notice(order: Order, subject: Subject) -> str:
    delay = math.ceil(1000 * subject.least_delay)
    cost = f"delays a request, and those behind it, by about {delay:,} ms for each of its rows"
    if subject.has_variable_size:
        cost += f". Tensors of variable size add {1e9 * SECONDS_PER_VALUE:.0f} ms for each million values"
    if delay > order.max_delay_ms:
        raise ValidatorError(f"a trace of {order.model} {cost}. If clients can bear that, raise --max-delay-ms")
    return (
        f"Tracing one request to {order.model} at a time, until {order.count} are saved, "
        f"for at most {order.max_seconds} s and {order.max_mib} MiB of traces.\nCost to clients: a trace {cost}."
    )


def _prepare(output: Path) -> None:
    try:
        output.mkdir(0o700, parents=True, exist_ok=True)
        others = [path.name for path in output.iterdir() if path.suffix != ".npz" and not path.name.startswith(".")]
    except OSError as error:
        raise UsageError(f"--output: cannot use {output}: {error.strerror}; choose another folder") from None
    # Beside arrays, `samples` would pass over texts and JSON, and refuse pictures.
    if others or not os.access(output, os.W_OK):
        cause = f"holds {others[0]}, and only .npz files may share it" if others else "is not writable"
        raise UsageError(f"--output: {output} {cause}; choose another folder")


def _save(request: Tensors, output: Path) -> None:
    name = f"request-{time.time_ns()}.npz"
    try:
        replace_file(output / name, to_npz(request), output / f".{name}", mode=0o600)
    except OSError as error:
        raise StorageError(f"cannot write into {output}: {error.strerror}") from None
