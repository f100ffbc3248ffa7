"""The protocols that the probing loop knows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Protocol, runtime_checkable

from validator.core.files import Stamp, stamp
from validator.core.results import ReferenceInfo
from validator.core.tensors import Signature, Tensors


class AsSent(Enum):
    """Whether a request ran at its own batch size. The value is its weight as evidence of that."""

    SURE = 4
    LIKELY = 2
    """Unless a burst of clients slipped in between its guards, and another ran at its size."""
    POSSIBLY = 1
    """Something ran at its size, and something at a larger one."""
    MERGED = 0
    CACHED = -1


@dataclass(frozen=True)
class Reply:
    outputs: Tensors
    as_sent: AsSent = AsSent.SURE
    extra_rows: int = 0
    """Rows sent besides the request, to keep it from being merged."""
    clients: int = 0
    """The largest batch that others' requests were seen to make by themselves. 0 if none could join ours."""
    parts: Sequence[Tensors] = ()
    """In place of `outputs`, those of each request that was sent together with others."""


class Runner(Protocol):
    def infer(self, inputs: Tensors) -> Reply:
        """Run one request, batch axis included. Raises `InferenceError` if it is refused or fails."""


@runtime_checkable
class SharedRunner(Runner, Protocol):
    """A model that has other users. It raises `Unsafe` for a request that would cost them too much."""

    holds_requests: bool
    """Its batcher waits for company, so even a lone client is nearly always there to be joined."""

    def infer_apart(self, inputs: Tensors) -> Reply:
        """As `infer`, but at some cost it tries to keep the request out of the others' batches."""


@runtime_checkable
class MergingRunner(Runner, Protocol):
    most_together: int
    """How many requests of ours its batcher may hold at once. 0 if it merges none."""

    def infer_together(self, requests: Sequence[Tensors], least_ahead: int) -> Reply:
        """Send them at once, behind up to this many full batches. It is `MERGED` if any surely shared an execution."""


@runtime_checkable
class OverlappingRunner(Runner, Protocol):
    overlap_at_limit: bool
    """Its batcher would merge smaller requests, so only full batches are sure to overlap unmerged."""

    def infer_overlapping(self, requests: Sequence[Tensors]) -> Reply:
        """Send them at once, for several instances to run at the same time. It is `SURE` if none was merged."""


class Reference(Protocol):
    """A trusted implementation of a model. Every member raises `ReferenceUnusable` if it cannot be started."""

    @property
    def info(self) -> ReferenceInfo: ...

    @property
    def signature(self) -> Signature:
        """With `max_batch_size` 0, so the shapes include any batch axis."""

    def infer(self, inputs: Tensors) -> Reply: ...


@runtime_checkable
class Roundable(Protocol):
    def infer_rounded(self, inputs: Tensors) -> Reply:
        """As `Reference.infer`, with the graph rounded to bf16 after every operator."""


@dataclass(frozen=True)
class OnnxSource:
    """What the file tells without a session."""

    path: Path
    signature: Signature
    stamps: Mapping[Path, Stamp | None]
    """Of the file and its external weights, each taken before it was read."""

    def is_unchanged(self) -> bool:
        return all(stamp(path) == before for path, before in self.stamps.items())
