"""Has Triton trace one request at a time. So clients get a rest after each, and a killed capture costs one more."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from validator.capture.folder import TraceFolder
from validator.capture.parsing import Trace
from validator.capture.subject import SECONDS_PER_VALUE, Subject
from validator.core.errors import TritonError, UsageError, ValidatorError
from validator.core.processes import wait_for
from validator.triton.server import TraceSettings, TritonServer

log = logging.getLogger(__name__)

# Without TIMESTAMPS a trace names neither its model nor its request.
_ONE_REQUEST = {
    "trace_level": ["TIMESTAMPS", "TENSORS"],
    "trace_rate": ["1"],
    "trace_count": ["1"],
    "log_frequency": ["1"],
}
_STOP = {"trace_level": ["OFF"]}
_REST_PER_BYTE = 4 * SECONDS_PER_VALUE / 10
"""Four times as long as Triton took, at ten bytes to a value."""
_LEAST_PATIENCE = 1.5
_MOST_MISSING = 3
"""One is no proof of a wrong folder: a request that Triton refuses is counted as traced, and leaves no file."""


def trace_file_of(settings: TraceSettings) -> str:
    if settings["trace_mode"] != ["triton"]:
        raise ValidatorError(
            "Triton sends its traces to OpenTelemetry, which carries no tensors; "
            "start one replica with `--trace-config triton,file=/traces/trace.json` in place of that mode"
        )
    if not settings["trace_file"][0]:
        raise ValidatorError(
            "Triton has no trace file, and no call can give it one; "
            "restart it with `--trace-config triton,file=/traces/trace.json`, which traces nothing by itself"
        )
    return settings["trace_file"][0]


def own_settings(before: TraceSettings, model: TraceSettings, after: TraceSettings) -> TraceSettings:
    """Triton does not say which are inherited, so we go by the global ones. Their count may fall as we read."""
    inherited = {key for key in _ONE_REQUEST if model[key] == before[key]}
    if int(after["trace_count"][0]) <= int(model["trace_count"][0]) <= int(before["trace_count"][0]):
        inherited.add("trace_count")
    return {key: [] if key in inherited else model[key] for key in _ONE_REQUEST}


def _are_ours(settings: TraceSettings) -> bool:
    return settings["trace_rate"] == settings["log_frequency"] == ["1"] and settings["trace_count"] in (["0"], ["1"])


class Tracer:
    def __init__(self, server: TritonServer, subject: Subject, folder: TraceFolder) -> None:
        self._server, self._subject, self._name, self._folder = server, subject, subject.name, folder
        self._is_armed = self._has_seen_a_file = False
        self._missing = 0
        """Requests that Triton has traced, and whose files have not come yet."""
        self._next_at = self._due_at = 0.0

    @contextmanager
    def tracing(self) -> Iterator[None]:
        with self._folder.held():
            if self._folder.former_settings():
                log.info("Cleaning up after a capture that did not finish.")
                self._finish()
            before, model, after = map(self._server.trace_settings, ("", self._name, ""))
            if "TENSORS" in model["trace_level"]:
                raise ValidatorError(
                    f"Triton already traces the tensors of {self._name}, and those files could not be told from "
                    "ours; set the model's trace_level to TIMESTAMPS or OFF first"
                )
            self._folder.begin(own_settings(before, model, after))
            try:
                self._server.trace_settings(self._name, _ONE_REQUEST | _STOP)
                yield
            finally:
                self._finish()

    def poll(self) -> list[Trace]:
        if not _are_ours(settings := self._server.trace_settings(self._name)):
            raise ValidatorError(f"the trace settings of {self._name} were changed meanwhile, and stay as they are")
        self._note(settings)
        if not self._is_armed and time.monotonic() >= self._next_at:
            if self._missing >= _MOST_MISSING and not self._has_seen_a_file:
                raise UsageError(
                    f"--trace-dir: Triton traced {self._missing} requests, and no file came to {self._folder.path}. "
                    f"Give the folder of Triton's {self._folder.trace_file}, and check that Triton can write there"
                )
            self._is_armed = True
            self._server.trace_settings(self._name, _ONE_REQUEST)
        return self._collect()

    def _note(self, settings: TraceSettings) -> None:
        if self._is_armed and settings["trace_count"] == ["0"]:
            self._is_armed, self._missing = False, self._missing + 1
            usual = max(each.request_seconds / max(1, each.requests) for each in self._server.statistics(self._name))
            patience = _LEAST_PATIENCE + 10 * usual + 4 * self._subject.least_delay
            self._next_at = self._due_at = time.monotonic() + patience

    def _collect(self, unfinished_too: bool = False) -> list[Trace]:
        traces = self._folder.take(unfinished_too) if self._missing else []
        if traces:
            self._missing, self._has_seen_a_file = max(0, self._missing - len(traces)), True
            self._next_at = time.monotonic() + _REST_PER_BYTE * sum(trace.size for trace in traces)
        return traces

    def _restore(self, former: TraceSettings) -> None:
        try:
            self._server.trace_settings(self._name, former)
        except TritonError as error:
            if "invalid trace setting" not in error.detail:
                raise
            self._server.trace_settings(self._name, {**former, **_STOP})
            log.info(f"The trace_count of {self._name} had run out, so Triton takes no trace_level but OFF.")

    def _finish(self) -> None:
        try:
            if _are_ours(self._server.trace_settings(self._name)):
                # Stopping keeps the count, which says whether a last request was caught.
                self._note(self._server.trace_settings(self._name, _STOP))
                self._restore(self._folder.former_settings() or {})
                wait_for(lambda: not (self._collect() or self._missing), self._due_at - time.monotonic())
                self._missing -= min(self._missing, len(self._folder.take(unfinished_too=True)))
            self._folder.end()
        except TritonError as error:
            self._collect(unfinished_too=True)
            raise ValidatorError(
                f"cannot restore the trace settings of {self._name}: {error}\n"
                "Triton traces one more request at most. The next capture of this model cleans up"
            ) from None
        finally:
            if self._missing:
                log.warning(
                    f"Traces not collected: {self._missing}. Unless Triton refused those requests, it has left their "
                    f"data in {self._folder.trace_file}.N, as it sees that path. Delete those files."
                )
