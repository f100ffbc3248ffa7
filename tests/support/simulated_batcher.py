"""A simulated dynamic batcher, which merges probes with the requests of simulated clients."""

from typing import NamedTuple

import numpy as np

from validator.demo.standin import StandInRunner
from validator.runners.base import AsSent, Reply

SURE, LIKELY, POSSIBLY, MERGED = AsSent.SURE, AsSent.LIKELY, AsSent.POSSIBLY, AsSent.MERGED


class Load(NamedTuple):
    """The chance, in percent, of each pair: what the statistics say, and whether clients' rows really joined."""

    clients: int
    bare: dict
    guarded: dict


# The first three are rounded from what a real Triton did on two cores.
ONE_WAITING = Load(1, {(MERGED, True): 88, (POSSIBLY, True): 12}, {(SURE, False): 85, (POSSIBLY, True): 15})
STEADY = Load(
    3,
    {(SURE, False): 35, (POSSIBLY, False): 20, (POSSIBLY, True): 34, (MERGED, True): 11},
    {(SURE, False): 22, (POSSIBLY, False): 51, (POSSIBLY, True): 16, (MERGED, True): 11},
)
SATURATED = Load(
    8,
    {(MERGED, True): 100},
    {(LIKELY, False): 38, (POSSIBLY, False): 7, (LIKELY, True): 2, (POSSIBLY, True): 9, (MERGED, True): 44},
)
NEVER_ALONE = Load(3, {(POSSIBLY, True): 70, (MERGED, True): 30}, {(POSSIBLY, True): 70, (MERGED, True): 30})


class Busy(StandInRunner):
    def __init__(self, standin, load, seed):
        super().__init__(standin)
        self.load, self.rng = load, np.random.default_rng(seed)
        self.holds_requests = load is ONE_WAITING
        self.sent, self.merged_at = [], []

    def infer(self, inputs, apart=False):
        size, chances = len(inputs["x"]), self.load.guarded if apart else self.load.bare
        self.sent.append(size)
        as_sent, merged = list(chances)[self.rng.choice(len(chances), p=np.array([*chances.values()]) / 100)]
        as_sent, merged = (SURE, False) if size == 8 else (as_sent, merged)
        others = min(self.rng.integers(1, self.load.clients + 1), 8 - size) * merged
        self.merged_at += [size + others] * merged
        outputs = super().infer({"x": np.concatenate([inputs["x"], np.ones((others, 64), np.float32)])}, merged).outputs
        outputs = {name: self.reply(rows[:size], merged) for name, rows in outputs.items()}
        return Reply(outputs, as_sent, clients=self.load.clients)

    def infer_apart(self, inputs):
        return self.infer(inputs, apart=True)

    def reply(self, rows, merged):
        return rows


LOADS = {"one": ONE_WAITING, "steady": STEADY, "saturated": SATURATED, "never alone": NEVER_ALONE}
