"""Prometheus metrics, derived from one snapshot at each scrape, so that a removed model leaves no series."""

import importlib.metadata
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from validator.core.paths import is_writable
from validator.core.results import UNCHANGED, ModelResult, Verdict
from validator.core.settings import Settings
from validator.core.text import percent
from validator.repository.config.splitting import own_name
from validator.serve.snapshot import ModelView, Snapshot
from validator.state.status import QuarantineStatus

_REMEDIES = {(True, True): "split", (True, False): "cap", (False, True): "cap", (False, False): "patch"}
"""By whether we may write the repository, and whether Triton takes load calls."""
PREFIX = "triton_validator_"
_MODEL = ("model", "version")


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
            remedy = "rollback" if view.can_roll_back else remedy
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
    if view.engine and status and status.action == "rollback":  # It is about another version.
        return ""
    return status.action if status and status.in_effect else ""


def _error(result: ModelResult) -> str:
    """Empty where no measure broke its limit, as when only the predictions differ."""
    measures = [(result.batch_divergence, result.batch_limit), (result.reference_divergence, result.reference_limit)]
    measures += [(check.error, check.limit) for check in result.checks if check.name == UNCHANGED]
    broken = [error for error, limit in measures if error is not None and not error <= (limit or 0)]
    if not all(map(math.isfinite, broken)):
        return "unbounded"
    return percent(max(broken)) if broken else ""


@dataclass(frozen=True)
class _PerVersion:
    name: str
    help: str
    value: Callable[[ModelView, Snapshot], float | None]
    """None leaves the series out."""


_PER_VERSION = (
    _PerVersion(
        "batch_divergence_ratio",
        "Worst relative error, batched against alone, at the last check.",
        lambda view, _: view.result.batch_divergence,
    ),
    _PerVersion(
        "batch_divergence_limit_ratio", "The limit for batch divergence.", lambda view, _: view.result.batch_limit
    ),
    _PerVersion(
        "reference_divergence_ratio",
        "Worst relative error against the reference, at the last check.",
        lambda view, _: view.result.reference_divergence,
    ),
    _PerVersion(
        "reference_divergence_limit_ratio",
        "The limit for reference divergence.",
        lambda view, _: view.result.reference_limit,
    ),
    _PerVersion(
        "baseline_divergence_ratio",
        "Worst relative error against the baseline, or else against the previous engine's answers.",
        lambda view, _: view.result.baseline_divergence,
    ),
    _PerVersion(
        "answers_changed_timestamp_seconds",
        "When its answers were found to differ from the previous engine's, by more than rounding.",
        lambda view, _: (
            view.result.previous.compared_at if view.result.previous and view.result.has_other_answers else None
        ),
    ),
    _PerVersion(
        "agreement_ratio",
        "The share of predictions that are the reference's, on real samples or else a baseline's probes.",
        lambda view, _: view.result.agreement.ratio if view.result.agreement else None,
    ),
    _PerVersion(
        "safe_batch_size",
        "One below the smallest size seen wrong, the served limit if none was, or 0 if no cap would help.",
        # An alert offers to cap a model at this size, and a pipeline's limit does not bind its members' batchers.
        lambda view, _: (
            0 if view.result.is_pipeline and view.result.verdict.faulty else view.result.safe_batch_size or 0
        ),
    ),
    _PerVersion("served_batch_size", "The max_batch_size served now.", lambda view, _: view.served_batch_size),
    _PerVersion(
        "contained",
        "1 while the verdict is faulty and what Triton serves keeps the fault from clients.",
        lambda view, snapshot: snapshot.is_contained(view),
    ),
    _PerVersion(
        "last_check_timestamp_seconds",
        "When the last check finished.",
        lambda view, _: view.totals.finished_at or view.result.finished_at or None,
    ),
    _PerVersion("check_duration_seconds", "How long the last check took.", lambda view, _: view.totals.duration),
    _PerVersion(
        "check_interval_seconds",
        "The time between checks, after the compute budget stretched it.",
        lambda _, snapshot: snapshot.interval,
    ),
    _PerVersion("checks_total", "Checks that ended.", lambda view, _: view.totals.checks),
    _PerVersion("check_errors_total", "Checks in which a request or file failed.", lambda view, _: view.totals.errors),
    _PerVersion("probe_rows_total", "Rows sent as probes.", lambda view, _: view.totals.rows),
    _PerVersion("probe_seconds_total", "Time spent waiting for probes.", lambda view, _: view.totals.probe_seconds),
    _PerVersion(
        "served_rows_total",
        "Rows that Triton ran since it loaded the model, probes included.",
        lambda view, _: view.counters.rows if view.counters else None,
    ),
    _PerVersion(
        "exposed_rows_total",
        "Clients' rows that ran at a batch size not known right, on an engine found faulty.",
        lambda view, _: view.exposed_rows,
    ),
)


class _SnapshotCollector(Collector):
    def __init__(self, latest: Callable[[], Snapshot], label_faults: FaultLabeller) -> None:
        self._latest, self._label_faults = latest, label_faults
        self._version = _own_version()

    def collect(self) -> Iterator[Metric]:
        snapshot = self._latest()
        checked = [view for view in snapshot.views if view.result.verdict is not Verdict.SKIPPED]
        yield _verdicts(snapshot)
        for metric in _PER_VERSION:
            family = _family(metric.name, metric.help, *_MODEL)
            for view in checked:
                if (value := metric.value(view, snapshot)) is not None:
                    family.add_metric(view.key, float(value))
            yield family
        references = _family("reference_info", "What the last check compared the engine with.", *_MODEL, "provider")
        for view in checked:
            references.add_metric((*view.key, view.result.reference.provider if view.result.reference else "none"), 1)
        yield references
        faults = _family("fault_info", "What the alerts say of a faulty model.", *FaultLabels._fields)
        for labels in self._label_faults(snapshot):
            faults.add_metric(labels, 1)
        yield faults
        yield from _quarantines(snapshot)
        models = len({view.result.name for view in checked})
        yield GaugeMetricFamily(PREFIX + "models", "Models with a verdict other than skipped.", models)
        yield GaugeMetricFamily(PREFIX + "triton_up", "1 while Triton answers.", int(snapshot.triton_error is None))
        build = _family("build_info", "The version of triton-validator.", "version")
        build.add_metric((self._version,), 1)
        yield build


def registry_for(latest: Callable[[], Snapshot], label_faults: FaultLabeller) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_SnapshotCollector(latest, label_faults))
    ProcessCollector(registry=registry)
    return registry


def _family(name: str, help: str, *labels: str) -> GaugeMetricFamily | CounterMetricFamily:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    return kind(PREFIX + name, help, labels=labels)


def _verdicts(snapshot: Snapshot) -> Metric:
    family = _family("verdict", "1 for the verdict of the last check, 0 for the others.", *_MODEL, "verdict")
    for view in snapshot.views:
        for verdict in Verdict:
            family.add_metric((*view.key, verdict.value), int(verdict is view.result.verdict))
    return family


def _quarantines(snapshot: Snapshot) -> Iterator[Metric]:
    in_effect = _family("quarantined", "1 only while Triton is seen serving the change.", "model")
    pending = _family("quarantine_pending", "1 while a change is wanted and not in effect.", "model")
    reverts = _family("quarantine_reverts_total", "Times that something else undid the change.", "model")
    for name in sorted({*(view.result.name for view in snapshot.views), *snapshot.quarantines}):
        status = snapshot.quarantines.get(name)
        in_effect.add_metric((name,), int(bool(status and status.in_effect)))
        pending.add_metric((name,), int(bool(status and status.pending)))
        reverts.add_metric((name,), status.reverts if status else 0)
    yield from (in_effect, pending, reverts)


def _own_version() -> str:
    try:
        return importlib.metadata.version("triton-validator")
    except importlib.metadata.PackageNotFoundError:
        return "unknown"
