"""Seeded checks of healthy stand-ins, with simulated rounding at the level of each healthy GPU recording.

`python -m benchmarks.false_alarms N` runs N checks at every level, instead of 1,000 over all of them.
"""

import csv
import sys
from collections import Counter
from pathlib import Path

from benchmarks.table import Row, markdown
from tests.support.graphs import weights
from tests.support.in_process import check_standin
from validator.core.results import Verdict
from validator.demo.standin import StandIn
from validator.demo.toy_model import compile_graph

_LABELS = Path(__file__).parents[1] / "tests/data/recordings/labels.tsv"
_WIDTHS = (1, 10, 512)
"""The fewer elements a row has, the less its rounding averages out."""


def noise_levels() -> list[tuple[float, float]]:
    rows = csv.DictReader(_LABELS.read_text().splitlines(), delimiter="\t")
    return sorted(
        {(float(r["alone_vs_reference"]), float(r["batched_vs_alone"])) for r in rows if r["label"] == "healthy"}
    )


def tally(checks: int) -> Counter[Verdict]:
    levels = noise_levels()
    graphs = [
        compile_graph(f"g (float[n, 64] x) => (float[n, {width}] y) {{ y = MatMul(x, w) }}", w=weights(64, width))
        for width in _WIDTHS
    ]
    verdicts: Counter[Verdict] = Counter()
    for seed in range(checks):
        turn, level = divmod(seed, len(levels))
        standin = StandIn(graphs[turn % len(graphs)], noise=levels[level][0], batch_noise=levels[level][1])
        verdicts[check_standin(standin, reference=turn // len(graphs) % 2 == 0, seed=seed).verdict] += 1
    return verdicts


def run(checks: int = 1000) -> list[Row]:
    verdicts = tally(checks)
    faulty = sum(count for verdict, count in verdicts.items() if verdict.faulty)
    detail = ", ".join(f"{count:,} {verdict}" for verdict, count in verdicts.most_common())
    what = f"{checks:,} checks of healthy stand-ins at {len(noise_levels())} noise levels"
    return [Row(what, "no quarantine", f"{faulty} called faulty", faulty == 0, detail)]


if __name__ == "__main__":
    print(markdown(run(int(sys.argv[1]) * len(noise_levels()))))
