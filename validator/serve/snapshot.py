"""What the worker knows at one moment. HTTP answers are derived from it, and it never changes."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from validator.core.results import GapKind, ModelResult, Verdict
from validator.serve.history import Totals
from validator.serve.loads import LoadedModel, VersionKey
from validator.state.record import Mitigation, Stale
from validator.state.status import QuarantineStatus
from validator.triton.statistics import Statistics


@dataclass(frozen=True)
class ModelView:
    result: ModelResult
    engine: LoadedModel | None = None
    """What Triton serves under this name and version now, if it is ours to check."""
    stale: bool = False
    """The engine was loaded after `result` was reached."""
    retrying: bool = False
    counters: Statistics | None = None
    totals: Totals = field(default_factory=Totals)
    may_be_other: bool = False
    """`result` is stale, and no sure hash says that it is about this engine."""
    exposed_rows: int | None = None
    """Clients' rows that ran at a size not known right, if the engine was found faulty. No reload makes it fall."""
    can_roll_back: bool = False

    @property
    def key(self) -> VersionKey:
        return self.result.name, self.result.version

    @property
    def served_batch_size(self) -> int:
        return int(self.engine.model.config.max_batch_size) if self.engine else 0


@dataclass(frozen=True)
class Snapshot:
    views: tuple[ModelView, ...] = ()
    waiting: tuple[VersionKey, ...] = ()
    """Served engines with no verdict yet."""
    quarantines: Mapping[str, QuarantineStatus] = field(default_factory=dict)
    undone: frozenset[str] = frozenset()
    """Models that Triton serves without their quarantine, whatever `views` still has of them."""
    overrides: Mapping[str, Mitigation] = field(default_factory=dict)
    """The quarantines that only Triton's memory holds."""
    outages: int = 0
    """How often Triton has gone away."""
    stale_caches: Mapping[str, Stale] = field(default_factory=dict)
    """By released model."""
    takes_load_calls: bool | None = None
    held_back: frozenset[str] = frozenset()
    loading: bool = False
    triton_error: str | None = "Triton has not answered yet"
    versions: Mapping[str, str] = field(default_factory=dict)
    interval: float = 0.0

    def is_contained(self, view: ModelView) -> bool:
        """Whether the verdict is faulty and yet no client can get a wrong answer from that engine."""
        result, status = view.result, self.quarantines.get(view.result.name)
        if not result.verdict.faulty or result.is_pipeline or result.name in self.undone:
            return False
        is_proven = not (result.unproven or result.has_gap(GapKind.OPEN))
        is_curable = result.verdict is Verdict.BATCH_DIVERGENT and is_proven
        if view.engine is None:
            # A split answers for a new version with its copy of the old engine.
            return is_curable or not (status and status.action == "split" and (status.in_effect or status.pending))
        if status and status.in_effect and status.action == "fallback":
            return True
        if view.may_be_other:
            return False  # The cap may cure nothing of another engine.
        capped = 0 < view.served_batch_size <= (result.safe_batch_size or 0)
        # A split that is served holds, even while a new engine waits for its release.
        is_settled = view.engine.model.config.name != result.name or not (status and status.pending)
        return is_curable and capped and is_settled

    def why_not_ready(self) -> str | None:
        if self.triton_error:
            return self.triton_error
        if self.loading:
            return "models are still being loaded"
        for name, version in (*self.waiting, *(view.key for view in self.views if view.stale or view.retrying)):
            return f"{name} version {version} is still being checked"
        for view in self.views:
            if view.result.verdict.faulty and not self.is_contained(view):
                return f"{view.result.name} is {view.result.verdict}, and no quarantine contains that"
        if not any(view.totals.rows or view.result.verdict.faulty for view in self.views):
            return "no model has been checked; /verdicts says why, if Triton has any TensorRT model"
        return None
