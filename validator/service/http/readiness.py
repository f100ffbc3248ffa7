"""The one thing that takes readiness back: Triton has lost a quarantine that only its memory held.

Triton is asked at each request, since it can restart and answer wrongly before the worker looks again.
"""

import time

from validator.errors import TritonError
from validator.modelconfig import ModelConfig
from validator.modelconfig.traits import uses_tensorrt
from validator.quarantine.effects.triton import TritonControl
from validator.quarantine.state.record import Measure
from validator.service.snapshot import Snapshot
from validator.settings import Settings
from validator.triton.server import TritonServer

_SECONDS = 3.0
"""For all the calls together, well inside a probe's timeout."""


def why_unguarded(snapshot: Snapshot, server: TritonServer, settings: Settings) -> str | None:
    deadline = time.monotonic() + _SECONDS
    for name, measure in snapshot.overrides.items():
        seconds = max(0.001, deadline - time.monotonic())
        views = [view for view in snapshot.views if view.result.name == name]
        # Another plan on disk is a deployment, which reaches all replicas at once and must not drain them.
        versions = [view.result.version for view in views if not (view.engine and view.engine.has_successor(settings))]
        try:
            served = [TritonControl(server).config(name, version, seconds) for version in (versions if views else [""])]
        except TritonError as error:
            if error.code == "DEADLINE_EXCEEDED":  # Busy, and so not restarted.
                return None
            return f"Triton will come back without the {measure} of {name}: {error}"
        if any(config and not _holds(measure, config) for config in served):
            return f"Triton has lost the {measure} of {name}, and it is not back yet"
    return None


def _holds(measure: Measure, served: ModelConfig) -> bool:
    if measure.action == "fallback":
        return not uses_tensorrt(served)
    return measure.action == "cap" and 0 < int(served.max_batch_size) <= measure.limit
