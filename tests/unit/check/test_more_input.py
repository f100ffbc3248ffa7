"""Whatever the user adds, the result is no milder. Engines, faults and inputs are drawn from a seed, and simulated."""

import itertools
import math

import numpy as np
import pytest

from tests.support import graphs
from tests.support.encoders import PER_TOKEN, POOLED, encoder
from tests.support.in_process import TOY, InProcessReference, check_standin
from validator.demo.standin import Fault, StandIn

GRAVITY = {"healthy": 0, "inconclusive": 0, "suspect": 1, "batch_divergent": 2, "wrong": 3}
ADDITIONS = ("reference", "samples", "shapes")
FIXED, OF_ANY_LENGTH = (TOY, graphs.MAJOR_AND_MINOR), (graphs.SEQUENCE, encoder(POOLED), encoder(PER_TOKEN))


def draw_fault(rng, limit, lengths):
    def one_of(*choices):
        return choices[rng.integers(len(choices))]

    first = one_of(1, 2, 2, int(rng.integers(2, limit + 1)))
    return Fault(
        one_of("garbage", "garbage", "scale", "scale", "zeros", "nan", "leak"),
        one_of(0.02, 0.045, 0.1, 0.25, 1),
        first,
        one_of(None, None, None, first),
        one_of("all", "all", "later", "last"),
        lengths=one_of((), (), (int(rng.choice(lengths)),)) if lengths else (),
        same_at_every_size=one_of(False, False, True),
    )


def draw(seed, folder):
    """An engine, its limit, and what the user could add."""
    rng = np.random.default_rng(seed)
    graph = (*FIXED, *OF_ANY_LENGTH)[rng.integers(5)]
    limit, longest = int(rng.choice([2, 4, 8])), int(rng.choice([96, 160]))
    sample_length, shape_length = map(int, rng.choice(range(4, longest), 2, replace=False))
    lengths = (16, longest, sample_length, shape_length) if graph in OF_ANY_LENGTH else ()
    faults = tuple(draw_fault(rng, limit, lengths) for _ in range(rng.choice([0, 1, 1, 1, 2, 2])))
    noise = rng.choice([0, 0.001, 0.01])
    batch_noise = rng.choice([0, 0.001, noise])
    engine = StandIn(graph, faults, noise, batch_noise, length_range=(1, longest) if lengths else None)
    row, count = sample_length if lengths else 64, rng.choice([1, 4, 12])
    samples = {"x": rng.normal(size=(count, row)).astype(np.float32)}
    if graph in OF_ANY_LENGTH[1:]:
        samples = {"input_ids": rng.integers(1, 64, (count, row)), "attention_mask": np.ones((count, row), int)}
    np.savez(folder / "samples.npz", **samples)
    reference = {"is_engine": rng.random() < 0.3, "length_range": (1, 64) if lengths and rng.random() < 0.3 else None}
    shapes = {name: [[shape_length if lengths else 64]] for name in samples}
    return engine, limit, {"reference": reference, "samples": str(folder / "samples.npz"), "shapes": shapes}


def shows_single_rows_to_be_the_wrong_side(result):
    """The one exception to "never less containment" that these draws can meet."""
    checks = {check.name: check.result for check in result.checks}
    return checks["accuracy"] in ("failed", "doubtful") and checks["batch"] == "not_run"


def holds_for(seed, folder):
    engine, limit, offers = draw(seed, folder)
    results = {}
    for given in (each for count in range(4) for each in itertools.combinations(ADDITIONS, count)):
        reference = "reference" in given and InProcessReference(engine.onnx, **offers["reference"])
        model = {name: offers[name] for name in given if name != "reference"}
        results[frozenset(given)] = check_standin(engine, limit, reference, model, seed=seed)
    for (less, before), (more, after) in itertools.permutations(results.items(), 2):
        if less < more:
            story = f"{engine}\n{sorted(less)}: {before.reason}\n{sorted(more)}: {after.reason}"
            assert GRAVITY[after.verdict] >= GRAVITY[before.verdict], story
            if not shows_single_rows_to_be_the_wrong_side(after):
                assert (after.cap or math.inf) <= (before.cap or math.inf), story
    if not engine.faults:
        assert {result.verdict for result in results.values()} == {"healthy"}, engine


@pytest.mark.parametrize("seed", range(16))
def test_more_input_never_gives_a_milder_result(seed, tmp_path):
    holds_for(seed, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(16, 400))
def test_nor_on_many_more_draws(seed, tmp_path):
    holds_for(seed, tmp_path)
