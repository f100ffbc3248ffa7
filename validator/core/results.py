"""What a check found. The terminal, JSON, JUnit, HTML and metrics are all derived from these values."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from validator.core.errors import ExitCode
from validator.core.impact import CapImpact
from validator.core.text import percent

MERGED_REQUESTS = "merged requests"
BASELINE = "baseline"
"""As a reference's provider."""
UNCHANGED = "unchanged"
"""The check of an engine against its own earlier answers."""

if TYPE_CHECKING:
    from validator.core.tensors import Tensors
else:  # Decoding resolves every annotation, and `status` has no time to import NumPy.
    Tensors = dict

PROVISIONAL = "Too few single rows ran alone beside the clients, so it may be wrong at every size."
UNPROVEN = "Its batches agree with each other, so single rows may be the wrong ones, and a cap is unproven."

Likeness = Literal["same", "in_doubt", "changed", "new", "missing", "not_compared"]
"""Of a model's answers to earlier ones."""
AgreementKind = Literal["top1", "cosine", "rank", "pixels", "detections", "labels"]
SAME_DIRECTION = 0.99
"""The cosine from which two embeddings agree."""
_AGREES: Mapping[str, str] = {
    "top1": "top-1 agrees on {} predictions",
    "cosine": f"the cosine is at least {SAME_DIRECTION} on {{}} samples",
    "rank": "the rank order agrees on {} pairs",
    "pixels": "the class agrees on {} pixels",
    "detections": "{} detections agree",
    "labels": "all labels agree on {} samples",
}


class Outcome(str, Enum):
    """From the least grave to the most."""

    NOT_RUN = "not_run"
    PASSED = "passed"
    DOUBTFUL = "doubtful"
    FAILED = "failed"

    def __str__(self) -> str:
        return self.value

    @property
    def gravity(self) -> int:
        return list(Outcome).index(self)


@dataclass(frozen=True)
class CheckSummary:
    """One check at its worst, over all the inputs that were tried."""

    name: str
    result: Outcome
    error: float | None = None
    limit: float | None = None
    why: str | None = None
    """Why it did not run."""
    safe_batch_size: int | None = None
    """For a failure, the cap that cures it."""


@dataclass(frozen=True)
class Covered:
    shape: Mapping[str, tuple[int, ...]]
    """Of one row of each input."""
    inputs: str
    """Where the values came from, in words."""
    batch_sizes: tuple[int, ...]


class GapKind(str, Enum):
    BATCHES = "batches"
    """Batch sizes that the load or their bytes kept from being sent."""
    MERGES = "merges"
    REFERENCE = "reference"
    OPEN = "open"
    """Left for a later check."""
    OTHER = "other"


@dataclass(frozen=True)
class Gap:
    """Something that a verdict does not cover."""

    what: str
    why: str
    kind: GapKind = GapKind.OTHER

    def __str__(self) -> str:
        return f"Not checked: {self.what}" + f" ({self.why})" * bool(self.why)


class Verdict(str, Enum):
    HEALTHY = "healthy"
    BATCH_DIVERGENT = "batch_divergent"
    WRONG = "wrong"
    SUSPECT = "suspect"
    INCONCLUSIVE = "inconclusive"
    SKIPPED = "skipped"

    def __str__(self) -> str:
        return self.value

    @property
    def faulty(self) -> bool:
        return self in (Verdict.BATCH_DIVERGENT, Verdict.WRONG)

    @property
    def undecided(self) -> bool:
        return self in (Verdict.SUSPECT, Verdict.INCONCLUSIVE)


@dataclass(frozen=True)
class ReferenceInfo:
    source: str
    provider: str
    """ONNX Runtime's; `triton` or `previous_version` for a served model; `baseline`, or `recorded` for samples."""
    onnx_path: Path | None = None
    is_engine: bool = field(default=False, compare=False)
    """Its answers may be rounded as an engine's are, unlike plain ONNX Runtime's."""
    is_earlier: bool = field(default=False, compare=False)
    """It stands for how this very model answered before a change."""
    knows_side: bool = field(default=True, compare=False)
    """False for an engine's answers that no batch has confirmed. Its single rows may have been the wrong side."""
    baseline_path: Path | None = field(default=None, compare=False)

    @property
    def is_onnx_runtime(self) -> bool:
        return self.provider != "recorded" and not self.is_engine


@dataclass(frozen=True)
class Previous:
    """How an engine's answers compare with those of the one that was served before it."""

    version: str
    answers: Likeness
    divergence: float | None = None
    """None if they were not compared, or are for other tensors."""
    compared_at: float = 0.0

    def __str__(self) -> str:
        before = f"the previous engine (version {self.version})"
        if self.answers != "changed":
            return f"Its answers {'are' if self.answers == 'same' else 'were not compared with'} those of {before}."
        if self.divergence is None or math.isinf(self.divergence):
            return f"It takes other inputs, or gives other outputs, than {before}. That is no fault if it is meant."
        apart = percent(self.divergence)
        return f"Its answers differ by {apart} from those of {before}. That is no fault if it was retrained."


@dataclass(frozen=True)
class Measurement:
    """One batch that was sent, seen through the output and statistic that came nearest to its limit."""

    size: int
    kind: str
    """`alone` (compared with the reference), or `twin` or `mixed` (compared with the sample alone)."""
    shape: str
    output: str
    row_errors: tuple[float, ...]
    """Relative to the signal. Infinite for NaN or a wrong shape."""
    limit: float


@dataclass(frozen=True)
class Agreement:
    """How many predictions are the reference's, for the output that agrees least."""

    kind: str
    agreed: int
    of: int
    output: str = ""
    batch_size: int = 1
    """At which the samples were sent."""
    differing: tuple[str, ...] = ()
    """The few samples that differ most."""

    @property
    def ratio(self) -> float:
        return self.agreed / self.of

    def __str__(self) -> str:
        where = "alone" if self.batch_size == 1 else f"at batch {self.batch_size}"
        counts = _AGREES.get(self.kind, "{} predictions agree").format(f"{self.agreed:,} of {self.of:,}")
        return f"{where}, {counts}" + (f" (output {self.output})" if self.output else "")


@dataclass(frozen=True)
class Evidence:
    """A batch that went wrong, exactly as sent and answered."""

    inputs: Tensors
    outputs: Tensors
    expected: Tensors
    expected_from: str
    """`reference` or `alone`."""
    output: str
    row: int
    size: int
    has_batch_axis: bool = True
    """False when the tensors are one whole request to a model that has no rows."""
    sources: tuple[str, ...] = ()
    """For each row, as in `Sample`."""

    @property
    def failing_sample(self) -> str:
        return self.sources[self.row] if self.sources else ""


@dataclass(frozen=True)
class ModelResult:
    """The verdict on one version of one model."""

    name: str
    version: str
    verdict: Verdict
    summary: str
    """What is wrong, from which size, and what is safe."""
    safe_batch_size: int | None = None
    max_batch_size: int | None = None
    """What Triton served during the check."""
    sizes_confirmed: tuple[int, ...] = ()
    reference: ReferenceInfo | None = None
    engine_sha256: str | None = None
    engine_path: Path | None = None
    batch_divergence: float | None = None
    batch_limit: float | None = None
    reference_divergence: float | None = None
    reference_limit: float | None = None
    next_step: str | None = None
    """A command that the operator can paste."""
    seed: int | None = None
    started_at: float = 0.0
    finished_at: float = 0.0
    rows_sent: int = 0
    busy_seconds: float = 0.0
    """Time spent waiting for answers to probes: an upper bound on the compute that they took."""
    errored: bool = False
    """A request or a file failed, as opposed to answers that could not be judged."""
    measurements: tuple[Measurement, ...] = field(default=(), repr=False)
    evidence: Evidence | None = field(default=None, repr=False, compare=False)
    capped_from: int | None = None
    """The limit before a quarantine lowered it."""
    sizes_wrong: tuple[int, ...] = ()
    """The batch sizes at which a fault or a gross error was seen."""
    gross_errors: tuple[int, ...] = ()
    """For `suspect`, the size of each request whose answer no rounding could explain. They add up across checks."""
    sizes_in_doubt: tuple[int, ...] = ()
    """For `suspect`, the batch sizes with more error than rounding usually gives."""
    details: tuple[str, ...] = ()
    gaps: tuple[Gap, ...] = ()
    checks: tuple[CheckSummary, ...] = ()
    covered: tuple[Covered, ...] = ()
    needs_merge: bool = False
    """A fault showed only when Triton merged requests."""
    blames_export: bool = False
    """The ONNX file has the fault too."""
    provisional: bool = False
    """For `batch_divergent`: clients' requests hid whether it is right alone, which a check under the cap will show."""
    unproven: bool = False
    """For `batch_divergent`: nothing shows that single rows are the right side, so a cap may be no cure."""

    is_pipeline: bool = field(default=False, compare=False)
    """An ensemble, which has no engine of its own to replay or repair."""
    at_fault: tuple[str, ...] = ()
    """For a faulty pipeline, the members to blame, or its own name. Empty if that is not known."""
    agreement: Agreement | None = None
    failing_sample: str | None = None
    """The user's file in the failing row."""
    cap_impact: CapImpact | None = field(default=None, compare=False)
    """Whom a cap at the safe size would hit. Only a one-off check says."""
    against_baseline: Likeness | None = None
    """None unless a baseline, or the same model on another Triton, is the reference."""
    baseline_divergence: float | None = None
    """Alone, against that or else against the answers that `serve` remembers."""
    previous: Previous | None = None

    @property
    def lines(self) -> tuple[str, ...]:
        doubts = [PROVISIONAL] * self.provisional + [UNPROVEN] * self.unproven
        news = [str(self.previous)] if self.previous and self.previous.answers != "same" else []
        return self.summary, *self.details, *doubts, *news, *(f"{gap}." for gap in self.gaps)

    @property
    def reason(self) -> str:
        """For people. No code reads it."""
        return "\n".join(self.lines)

    @property
    def one_line(self) -> str:
        return " ".join(f"{line.removesuffix('.')}." for line in self.lines)

    @property
    def unchecked(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(gap.what for gap in self.gaps))

    @property
    def cap(self) -> int | None:
        """The limit that its failed checks call for. An engine that is `wrong` can have a fault in batches too."""
        if self.verdict is Verdict.BATCH_DIVERGENT:
            return self.safe_batch_size
        caps = (check.safe_batch_size for check in self.checks if check.safe_batch_size)
        return min(caps, default=None) if self.verdict is Verdict.WRONG else None

    @property
    def is_right_so_far(self) -> bool:
        """Checks ran, and none had anything against it, though they may be too few for `healthy`."""
        outcomes = {check.result for check in self.checks}
        return outcomes - {Outcome.NOT_RUN} == {Outcome.PASSED} and not self.errored

    @property
    def has_other_answers(self) -> bool:
        """Than the previous engine."""
        return self.previous is not None and self.previous.answers == "changed"

    def has_gap(self, kind: GapKind) -> bool:
        return any(gap.kind is kind for gap in self.gaps)

    def leaving(self, what: str, why: str = "", kind: GapKind = GapKind.OTHER) -> ModelResult:
        return replace(self, gaps=tuple(dict.fromkeys((*self.gaps, Gap(what, why, kind)))))

    def remarking(self, sentence: str) -> ModelResult:
        return replace(self, details=(*self.details, f"{sentence.rstrip('.')}."))

    def overruled(self, verdict: Verdict, summary: str) -> ModelResult:
        """By something that the check could not know. What it found becomes the first detail."""
        return replace(self, verdict=verdict, summary=f"{summary.rstrip('.')}.", details=(self.summary, *self.details))

    def after(self, previous: Previous | None) -> ModelResult:
        """A baseline's error goes before the previous engine's."""
        divergence = previous.divergence if previous and self.baseline_divergence is None else self.baseline_divergence
        return replace(self, previous=previous, baseline_divergence=divergence)

    def without_files(self) -> ModelResult:
        """For an engine that turns out not to be the one on disk."""
        return replace(self, engine_sha256=None, engine_path=None, next_step=None)

    def under_cap(self, former_limit: int) -> ModelResult:
        """Right answers under a cap are a smaller claim, and must read as one."""
        if self.capped_from or not 0 < (self.max_batch_size or 0) < former_limit:
            return self
        why = f"a quarantine lowered its limit from {former_limit} to a cap of {self.max_batch_size}"
        return replace(
            self.leaving(f"batches above {self.max_batch_size}", why, GapKind.BATCHES), capped_from=former_limit
        )


@dataclass(frozen=True)
class Report(Mapping[str, ModelResult]):
    """The verdicts of one pass over a server, by model name. `models` has every version."""

    models: tuple[ModelResult, ...]
    triton: str = ""
    versions: Mapping[str, str] = field(default_factory=dict)
    """Of the software involved, for bug reports."""
    error: str | None = None
    """Why the pass could not run at all."""
    named: tuple[str, ...] = ()
    """The models that were asked for by name."""
    left_out: tuple[str, ...] = ()
    """The served models that have no result."""

    def __getitem__(self, name: str) -> ModelResult:
        """The result for a model; of several versions, the newest."""
        matches = [result for result in self.models if result.name == name]
        if not matches:
            raise KeyError(f"{name!r} is not among the results: {sorted(self)}")
        return matches[-1]

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(result.name for result in self.models))

    def __len__(self) -> int:
        return len({result.name for result in self.models})

    def __bool__(self) -> bool:
        """A report of no models still says why, so it must not be taken for a missing one."""
        return True

    @property
    def unanswered(self) -> list[str]:
        """Those that were asked for by name, and skipped."""
        checked = {result.name for result in self.models if result.verdict is not Verdict.SKIPPED}
        return [name for name in self.named if name not in checked]

    @property
    def exit_code(self) -> ExitCode:
        verdicts = {result.verdict for result in self.models}
        if any(verdict.faulty for verdict in verdicts):
            return ExitCode.FAULTY
        is_partial = self.error or self.unanswered or any(verdict.undecided for verdict in verdicts)
        if is_partial or Verdict.HEALTHY not in verdicts:
            return ExitCode.UNDECIDED
        return ExitCode.OK

    @property
    def passed(self) -> bool:
        """At least one model was checked, and every checked model is healthy."""
        return self.exit_code is ExitCode.OK
