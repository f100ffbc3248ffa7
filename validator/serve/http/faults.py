"""What an alert says of a fault. Grafana's templates cannot run queries, so these facts travel as labels."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from validator.core.paths import is_writable
from validator.core.results import ModelResult
from validator.core.settings import Settings
from validator.core.text import percent
from validator.repository.config.splitting import own_name
from validator.serve.snapshot import ModelView, Snapshot
from validator.state.status import QuarantineStatus

_REMEDIES = {(True, True): "split", (True, False): "cap", (False, True): "cap", (False, False): "patch"}
"""By whether we may write the repository, and whether Triton takes load calls."""


class FaultLabels(NamedTuple):
    model: str
    version: str
    error: str
    ensembles: str
    action: str
    remedy: str


class FaultLabeller:
    """A label that changes ends its alert and starts another, so the error and the remedy are settled once a load."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._settled: dict[object, tuple[str, str]] = {}

    def __call__(self, snapshot: Snapshot) -> Iterator[FaultLabels]:
        faults = {_identity(view): view for view in snapshot.views if view.result.verdict.faulty}
        known = self._settled
        remedy = self._remedy(snapshot) if faults.keys() - known.keys() else ""
        self._settled = settled = {key: known.get(key) or (_error(view.result), remedy) for key, view in faults.items()}
        for key, view in faults.items():
            status, (error, remedy) = snapshot.quarantines.get(view.result.name), settled[key]
            if view.result.unproven and view.served_batch_size == view.result.safe_batch_size:
                remedy = "reference"
            ensembles = {*(view.engine.ensembles if view.engine else ()), *(status.ensembles if status else ())}
            yield FaultLabels(*view.key, error, ", ".join(sorted(ensembles)), _action(view, status), remedy)

    def _remedy(self, snapshot: Snapshot) -> str:
        """The most that a command run beside us can do about a batch fault."""
        settings, roots = self._settings, self._settings.repository
        writes = bool(roots) and settings.edit_files and all(map(is_writable, roots))
        # A split is made only where Triton can try the Python backend, or is known to have it.
        if writes and (settings.has_python_backend or settings.control_mode == "poll"):
            return "split"
        # Where the mode is not known, the command that caps finds it out, and names the patch if it needs one.
        loads = snapshot.takes_load_calls
        return _REMEDIES[writes, loads] if roots and loads is not None else "cap"


def _identity(view: ModelView) -> object:
    return view.key, view.result.verdict, view.engine and view.engine.load, view.stale


def _action(view: ModelView, status: QuarantineStatus | None) -> str:
    """A split by hand is served a moment before its record is read, and must not pass for a cap meanwhile."""
    if view.engine and own_name(name := view.engine.model.config.name) != name:
        return "split"
    return status.action if status and status.in_effect else ""


def _error(result: ModelResult) -> str:
    """Empty where no measure broke its limit, as when only the predictions differ."""
    measures = (result.batch_divergence, result.batch_limit), (result.reference_divergence, result.reference_limit)
    broken = [error for error, limit in measures if error is not None and not error <= (limit or 0)]
    if not all(map(math.isfinite, broken)):
        return "unbounded"
    return percent(max(broken)) if broken else ""
