"""What `serve` remembers of one model version from check to check."""

from dataclasses import dataclass, replace

from validator.check.options import new_seed
from validator.core.results import ModelResult, Verdict
from validator.core.tensors import is_float
from validator.inputs.batches import row_budget, unswept_sizes
from validator.inputs.roles import is_structural
from validator.repository.config import ModelConfig
from validator.repository.config.traits import signature_of
from validator.runners.cached import AnswerCache
from validator.runners.clients import ClientMemory
from validator.serve.loads import LoadedModel


@dataclass(frozen=True)
class Totals:
    checks: int = 0
    errors: int = 0
    rows: int = 0
    probe_seconds: float = 0.0
    duration: float | None = None
    finished_at: float | None = None


class History:
    def __init__(self) -> None:
        self.checked: ModelResult | None = None
        self.load: int | None = None
        """The load that `checked` is about."""
        self.hash_in_doubt = False
        """That load may have been of another plan than the one that was hashed."""
        self.totals = Totals()
        self.evidenced: object = None
        self.announced: object = None
        """The last findings that were written out and logged, so that neither is repeated at every check."""
        self._troubled_size: int | None = None
        self._rotated_to = 0
        self.tried: set[str] = set()
        """The unlikely cases that checks of this load have got to."""
        self.answers = AnswerCache()
        self._seed: int | None = None
        """The seed that `answers` are for."""
        self._clients: tuple[int | None, ClientMemory] = None, ClientMemory()

    def clients_of(self, engine: LoadedModel) -> ClientMemory:
        if self._clients[0] != engine.load:
            self._clients = engine.load, ClientMemory()
        return self._clients[1]

    def choose_seed(self, engine: LoadedModel, given: int | None, room: int) -> int:
        """The last seed again, if that spares running the reference. Otherwise fresh inputs, which find more."""
        may_repeat = given is not None or not needs_fresh_inputs(engine.model.config)
        if not (may_repeat and given in (None, self._seed) and self.load == engine.load and self.answers.is_usable()):
            self.answers, self._seed = AnswerCache(), given
        self.answers.room = room if may_repeat else 0
        self._seed = new_seed() if self._seed is None else self._seed
        return self._seed

    def extra_sizes(self, limit: int, rotate: bool) -> tuple[int, ...]:
        """The size that was suspect before and, with `rotate`, the next few that a check leaves out."""
        sizes = set(self._next_sizes(limit) if rotate else ())
        if self._troubled_size and self._troubled_size <= limit:
            sizes.add(self._troubled_size)
        return tuple(sorted(sizes))

    def count_probe(self, rows: int, seconds: float) -> None:
        self.totals = replace(
            self.totals, rows=self.totals.rows + rows, probe_seconds=self.totals.probe_seconds + seconds
        )

    def count_error(self) -> None:
        self.totals = replace(self.totals, checks=self.totals.checks + 1, errors=self.totals.errors + 1)

    def count_check(self, result: ModelResult) -> None:
        self.totals = replace(
            self.totals,
            checks=self.totals.checks + 1,
            errors=self.totals.errors + result.errored,
            duration=result.finished_at - result.started_at,
            finished_at=result.finished_at,
        )

    def pipeline_fault(self, engine: LoadedModel) -> Verdict | None:
        """A pipeline has no hash to keep a finding under. Its fault stands until a reload or another decided check."""
        known = self.checked if self.load == engine.load else None
        return known.verdict if known and known.is_pipeline and known.verdict.faulty else None

    def record(self, fresh: ModelResult, engine: LoadedModel, rotated: bool) -> None:
        self.count_check(fresh)
        if not (fresh.verdict.undecided and self.pipeline_fault(engine)):
            self.checked, self.load, self.hash_in_doubt = without_arrays(fresh), engine.load, engine.has_late_files
        if fresh.verdict is not Verdict.HEALTHY or fresh.errored or fresh.reference is None:
            self.answers.clear()  # A doubt is settled by other inputs, and by a reference that really runs.
        if rotated and fresh.verdict is not Verdict.INCONCLUSIVE:
            self._rotated_to = max(self._next_sizes(engine.model.config.max_batch_size), default=0)
        if fresh.verdict is Verdict.SUSPECT and fresh.measurements:
            worst = max(fresh.measurements, key=lambda seen: max(seen.row_errors, default=0) / (seen.limit or 1))
            self._troubled_size = worst.size

    def _next_sizes(self, limit: int) -> list[int]:
        """As many as a check's own allowance of rows, so that a repeat check costs at most twice the first."""
        unswept = unswept_sizes(limit)
        sizes, rows = [], 0
        for size in [size for size in unswept if size > self._rotated_to] or unswept:
            if (rows := rows + size) > row_budget(limit):
                break
            sizes.append(size)
        return sizes


def needs_fresh_inputs(config: ModelConfig) -> bool:
    """Probes get past a response cache by the last bits of fractions, which integers and masks lack."""
    has_fractions = (is_float(spec.dtype) and not is_structural(spec.name) for spec in signature_of(config).inputs)
    return config.response_cache.enable and not all(has_fractions)


def without_arrays(result: ModelResult) -> ModelResult:
    """Evidence holds whole batches, too much to keep for every model."""
    return replace(result, evidence=None, measurements=())
