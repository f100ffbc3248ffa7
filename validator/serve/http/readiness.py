"""The one thing that takes readiness back: a restart has cost Triton a quarantine that only its memory held.

A mere load does not, since a deployment reaches all replicas at once and would drain them together.
"""

import threading
import time

from validator.core.errors import TritonError, TritonTimeout, TritonUnreachable
from validator.repository.config import ModelConfig
from validator.repository.config.traits import uses_tensorrt
from validator.serve.snapshot import Snapshot
from validator.state.record import Mitigation
from validator.triton.configs import served_config
from validator.triton.server import TritonServer

_SECONDS = 3.0
"""For all the calls together, well inside a probe's timeout."""


class RestartWatch:
    """Triton is asked at each request, since it can go and come back before the worker looks again."""

    def __init__(self, server: TritonServer) -> None:
        self._server, self._lock = server, threading.Lock()
        self._outages = 0
        self._lost: set[str] = set()
        """Models whose quarantine has not been seen since Triton went away."""

    def why_not_ready(self, snapshot: Snapshot) -> str | None:
        overrides, deadline = snapshot.overrides, time.monotonic() + _SECONDS
        with self._lock:
            if snapshot.outages > self._outages:
                self._outages, self._lost = snapshot.outages, set(overrides)
            self._lost &= overrides.keys()
            try:
                for name in sorted(self._lost) or list(overrides)[:1]:
                    served = served_config(self._server, name, timeout=max(0.001, deadline - time.monotonic()))
                    if _holds(overrides[name], served):
                        self._lost.discard(name)
                    elif served and name in self._lost:
                        return f"Triton has lost the {overrides[name]} of {name}, and it is not back yet"
            except TritonError as error:
                if isinstance(error, TritonUnreachable) and not isinstance(error, TritonTimeout):
                    self._lost = set(overrides)
                if self._lost:
                    return f"Triton comes back without the quarantine of {min(self._lost)}: {error}"
        return None


def _holds(mitigation: Mitigation, served: ModelConfig | None) -> bool:
    if served is None or mitigation.action == "unload":
        return served is None and mitigation.action == "unload"
    return not uses_tensorrt(served) if mitigation.action == "fallback" else mitigation.allows(served.max_batch_size)
