"""The engines and loads of the `busy` benchmark, each with the verdict and the limit that are true of it."""

import itertools
import random
from dataclasses import dataclass
from pathlib import Path

from validator.demo.standin import Fault, StandIn
from validator.demo.toy_model import toy_config, toy_onnx, write_model

LIMIT = 8
_STARTS = 50
_NESTED_EVERY = 6


@dataclass(frozen=True)
class Engine:
    name: str
    faults: tuple[Fault, ...]
    verdict: str
    limit: int
    """What Triton should end up serving."""


@dataclass(frozen=True)
class Load:
    name: str
    clients: int
    pause: float


SOUND = Engine("sound", (), "healthy", LIMIT)
FROM_TWO = Engine("wrong in every batch", (Fault(),), "batch_divergent", 1)
FROM_FIVE = Engine("wrong from 5", (Fault(from_size=5),), "batch_divergent", 4)
ALWAYS_OFF = Engine("25% off", (Fault("scale", 0.25, from_size=1),), "wrong", LIMIT)
_LOADS = (Load("light", 1, 0.05), Load("steady", 3, 0.01), Load("saturating", 16, 0))


@dataclass(frozen=True)
class Case:
    engine: Engine
    load: Load
    reference: bool
    nested: bool = False
    """The batcher prefers sizes 4 and 8, and the clients reach it through an ensemble within an ensemble."""

    @property
    def verdict(self) -> str:
        """Only a reference can show an error that is the same at every size."""
        return "healthy" if self.engine is ALWAYS_OFF and not self.reference else self.engine.verdict

    def __str__(self) -> str:
        reference = "with reference" if self.reference else "no reference"
        return f"{self.engine.name}, {self.load.name}, {reference}{', nested' * self.nested}"

    def write(self, repository: Path, name: str) -> str:
        """Returns the model that clients call."""
        batcher = f"dynamic_batching {{ {'preferred_batch_size: [4, 8]' * self.nested} }}"
        standin = StandIn(toy_onnx(), self.engine.faults, noise=1e-3, seconds=0.002)
        write_model(repository, name, standin, toy_config(LIMIT, batcher), reference=self.reference)
        if self.nested:
            _write_ensemble(repository / f"{name}_inner", name)
            _write_ensemble(repository / f"{name}_outer", f"{name}_inner")
        return f"{name}_outer" if self.nested else name


def all_cases() -> list[Case]:
    """In a fixed, mixed order, so that the first few are a fair sample."""
    engines = (SOUND, FROM_TWO, FROM_FIVE, ALWAYS_OFF)
    grid = [Case(*choice) for choice in itertools.product(engines, _LOADS, (True, False))]
    random.Random(0).shuffle(grid)
    nested, others = Case(FROM_TWO, Load("six steady", 6, 0.01), True, nested=True), itertools.cycle(grid)
    return [next(others) if number % _NESTED_EVERY else nested for number in range(_STARTS)]


def _write_ensemble(folder: Path, member: str) -> None:
    (folder / "1").mkdir(parents=True)
    (folder / "config.pbtxt").write_text(
        f'platform: "ensemble"\nmax_batch_size: {LIMIT}\n'
        'input [{ name: "x" data_type: TYPE_FP32 dims: [64] }]\n'
        'output [{ name: "y" data_type: TYPE_FP32 dims: [64] }]\n'
        f'ensemble_scheduling {{ step {{ model_name: "{member}" model_version: -1\n'
        '  input_map { key: "x" value: "x" } output_map { key: "y" value: "y" } } }\n'
    )
