"""What the probes of one case showed. It only ever grows, and it holds errors, never tensors."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from functools import cached_property

from validator.check.arithmetic.agreement import Mark, Term
from validator.check.arithmetic.grades import Row, level
from validator.check.arithmetic.limits import Limits
from validator.check.arithmetic.outputs import OutputKey, OutputScale
from validator.core.results import Evidence
from validator.core.settings import ModelSettings
from validator.core.tensors import Noise
from validator.inputs.layout import Layout
from validator.runners.base import AsSent

MOST_ROUNDS = 4
"""Of fresh samples."""


class Kind(Enum):
    ALONE = auto()
    """Each sample by itself, and on the reference. Any other probe does this first for a sample that is new."""
    BATCH = auto()
    """One request, again until it can be said to have run as sent."""
    BARE = auto()
    """One request, which the batcher is free to join to clients'."""
    TOGETHER = auto()
    """Several requests at once, for the batcher to merge."""
    OVERLAPPING = auto()
    """Several requests at once, for several instances to run."""
    NUDGED = auto()
    """A sample alone, with each float moved by one step of rounding."""
    ROUNDED = auto()
    """A sample on the reference, under simulated rounding."""
    ON_REFERENCE = auto()
    """One request to the reference."""


class Need(IntEnum):
    ALWAYS = 0
    SPARE = 1
    """Not if it could put a client's request into a batch that looks wrong."""
    LATER = 2
    """Nor while a cap is waiting."""


@dataclass(frozen=True)
class Probe:
    samples: tuple[int, ...]
    """The sample in each row."""
    kind: Kind = Kind.BATCH
    purpose: str = ""
    turn: int = 0
    """Equal probes are sent once, so a repeat needs another purpose or turn."""
    need: Need = field(default=Need.ALWAYS, compare=False)
    patience: int = field(default=1, compare=False)
    """How many tries may fail to run as intended."""

    @property
    def size(self) -> int:
        return len(self.samples)


@dataclass(frozen=True, eq=False)
class Answer:
    """One request, and the errors of its rows. A row with nothing to be compared with is left out."""

    probe: Probe
    rows: Sequence[Row]
    as_sent: AsSent = AsSent.SURE
    clients: int = 0
    """The largest batch that clients were seen to make by themselves."""
    is_reshaped: bool = False
    """An output has another shape than it has alone."""

    @property
    def may_be_padded(self) -> bool:
        """By a client's longer row in the same batch."""
        return self.is_reshaped and self.clients > 0 and not self.is_sure

    @property
    def size(self) -> int:
        return self.probe.size

    @property
    def is_sure(self) -> bool:
        return self.as_sent is AsSent.SURE

    def is_wrong(self, limits: Limits) -> bool:
        return any(key in limits and error > limits[key].fault for key, error in self._levels.items())

    def looks_off(self, limits: Limits) -> bool:
        return any(key in limits and error > limits[key].suspect for key, error in self._worst.items())

    @cached_property
    def _worst(self) -> dict[OutputKey, float]:
        keys = {key for row in self.rows for key in row.difference.errors}
        return {key: max(row.difference.errors.get(key, 0) for row in self.rows) for key in keys}

    @cached_property
    def _levels(self) -> dict[OutputKey, float]:
        return {key: level(self.rows, key) or 0.0 for key in self._worst}


class Cause(Enum):
    PROFILE = auto()
    """No client can send this size either."""
    LOAD = auto()
    MERGED = auto()
    ERROR = auto()


@dataclass(frozen=True)
class Refusal:
    probe: Probe
    cause: Cause
    why: str


@dataclass(frozen=True)
class Setup:
    """What is known of a case before its first batch."""

    layout: Layout
    settings: ModelSettings
    scales: Mapping[OutputKey, OutputScale]
    """Of every statistic of every output that is judged."""
    pool: int
    """How many samples there are to start with, and in each later round."""
    largest: int
    """The largest batch within the memory limit."""
    sweep: Sequence[Probe] = ()
    is_thorough: bool = True
    """Otherwise the sweep has only the smallest and the largest batch."""
    required: Sequence[int] = ()
    """Sizes that were wrong once."""
    instances: int = 1
    merge_size: int = 0
    """The rows to send as separate requests. 0 if no merge is to be tried."""
    overlaps: Sequence[int] = ()
    """The sizes at which requests are to overlap."""
    is_obvious: bool = False
    """A full batch was plainly wrong for every sample, so more samples would only cost time."""
    real_samples: int = 0
    """How many of the samples are the user's. They come first."""
    is_mixed: bool = False
    """The samples have several shapes, so no request can hold two of them."""
    are_tokens_rare: bool = False
    """They are the lowest ids of a large vocabulary."""
    has_pictures: bool = False
    floats: Collection[str] = ()
    """The outputs of a float type that are not lists."""
    lists_vary: bool = False
    """An output's length follows the sample's values."""
    outputs_vary: bool = True

    @property
    def is_real(self) -> bool:
        return self.real_samples > 0

    @property
    def base(self) -> int:
        """The smallest batch that the engine takes, which stands for "alone"."""
        return self.layout.smallest


@dataclass
class Table:
    """Each row is measured against its sample alone. Nothing here comes from a reference."""

    setup: Setup
    available: int
    """How many samples can be had at most."""
    answers: list[Answer] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)
    asked: set[Probe] = field(default_factory=set)
    skipped: set[Probe] = field(default_factory=set)
    """Those of the asked that were not needed enough to be sent."""

    def of_kind(self, *kinds: Kind) -> list[Answer]:
        return [answer for answer in self.answers if answer.probe.kind in kinds and answer.rows]

    def refused(self, *causes: Cause) -> dict[int, Refusal]:
        """By batch size."""
        batches = (each for each in self.refusals if each.probe.kind is Kind.BATCH)
        return {each.probe.size: each for each in batches if each.cause in causes}

    @property
    def crash_when_together(self) -> str | None:
        """Of requests that were sent together, if it came more than once."""
        whys = [each.why for each in self.refusals if each.probe.kind is Kind.TOGETHER and each.cause is Cause.ERROR]
        return whys[0] if whys[1:] else None

    def is_alone(self, answer: Answer) -> bool:
        return answer.probe.samples == answer.probe.samples[:1] * self.setup.base

    def alone(self, sample: int, purpose: str, turn: int = 0, need: Need = Need.ALWAYS) -> Probe:
        """A sample by itself once more."""
        return Probe((sample,) * self.setup.base, Kind.BATCH, purpose, turn, need)

    def round(self, number: int) -> tuple[int, ...]:
        """Its samples. Where they run out, the last ones serve again."""
        end = min(self.available, (number + 1) * self.setup.pool)
        return tuple(range(max(0, end - self.setup.pool), end))


@dataclass
class Comparison:
    """The reference's columns of the table."""

    scales: Mapping[OutputKey, OutputScale] = field(default_factory=dict)
    is_onnx_runtime: bool = False
    can_simulate: bool = False
    is_earlier: bool = False
    knows_side: bool = True
    """Both as in `ReferenceInfo`."""
    noise: list[Noise] = field(default_factory=list)
    """What a baseline has for the samples so far, in place of simulations."""
    samples: set[int] = field(default_factory=set)
    """Those that the reference answered."""
    answers: list[Answer] = field(default_factory=list)
    """The engine's, measured against the reference."""
    own: list[Answer] = field(default_factory=list)
    """The reference's to other requests, measured against its own answers alone."""

    def of_kind(self, kind: Kind) -> list[Answer]:
        return [answer for answer in (*self.answers, *self.own) if answer.probe.kind is kind and answer.rows]


@dataclass(frozen=True)
class Prediction:
    """What one row of an answer predicts for one of the user's samples, beside what the reference does."""

    source: str
    size: int
    is_alone: bool
    is_sure: bool
    marks: Mapping[Term, Mark]


@dataclass
class Predictions:
    """Over all the cases of a model, since its samples can have many shapes."""

    minimum: float | None = None
    terms: Sequence[Term] | None = None
    """None until a sample has a right answer."""
    sources: list[str] = field(default_factory=list)
    """Of all the user's samples or, if there are none, of a baseline's probes."""
    are_real: bool = True
    expected: set[str] = field(default_factory=set)
    """Those that may have a right answer."""
    numbers: dict[str, int] = field(default_factory=dict)
    """Of the samples of the present case."""
    rows: list[Prediction] = field(default_factory=list)
    shown: dict[str, Evidence] = field(default_factory=dict)
    """The first few that differ alone."""


def rows_of(answers: Iterable[Answer]) -> list[Row]:
    return [row for answer in answers for row in answer.rows]
