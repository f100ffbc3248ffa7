"""The answers that `serve` remembers, on simulated engines in this process."""

from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

from tests.support import graphs
from tests.support.in_process import TOY, check_standin
from validator.check.unchanged import Unchanged
from validator.core.errors import Unsafe
from validator.core.results import Outcome, Previous, Verdict
from validator.core.settings import Settings
from validator.demo.standin import Fault, StandIn
from validator.demo.toy_model import compile_graph, toy_onnx
from validator.inputs import source
from validator.inputs.remembered import Recall
from validator.state.answers import AnswerFile, Identity, Memory, Remembered
from validator.state.record import Key

PICTURES = compile_graph("g (float[n, 3, 512, 512] x) => (float[n, 3, 512, 512] y) { y = Tanh(x) }")
A_LITTLE_RANDOM = compile_graph(
    "g (float[n, 64] x) => (float[n, 64] y) { r = RandomNormalLike<scale=0.01>(x) y = Add(x, r) }"
)
QUERIES = compile_graph(
    """g (float[n, 64] x) => (float[n, 300, 80] logits, float[n, 300, 4] boxes) {
        flat = MatMul(x, w) logits = Reshape(flat, wide) corners = MatMul(x, v) boxes = Reshape(corners, narrow) }""",
    w=graphs.weights(64, 24000),
    v=graphs.weights(64, 1200),
    wide=graphs.integers(-1, 300, 80),
    narrow=graphs.integers(-1, 300, 4),
)
"""A list that cannot be thinned, of which only the boxes fit."""
KINDS = {
    "queries": QUERIES,
    **{name: getattr(graphs, name) for name in ("SEQUENCE", "LOGARITHM", "MASKED", "TEXT", "WIDE", "ONE_NUMBER")},
    **{make.__name__: make() for make in (graphs.class_map, graphs.top_k, graphs.detector)},
    "pictures": PICTURES,
}


def remember(standin, limit=2, **options):
    kept = []
    check_standin(standin, limit, False, options={"recall": Recall(None, False, keep=kept.append)}, **options)
    return kept[0] if kept else None


def recall(answers, standin, is_own, limit=2):
    return check_standin(standin, limit, False, options={"recall": Recall(answers, is_own, "1")}, seed=7)


def spoilt(graph):
    return StandIn(graph, (Fault("scale", from_size=1, output="det_boxes" if graph is KINDS["detector"] else None),))


@pytest.mark.parametrize("kind", KINDS)
def test_other_answers_are_a_fault_of_the_same_engine_and_news_of_a_new_one(kind):
    answers = remember(sound := StandIn(KINDS[kind]))
    same, drifted = (recall(answers, each, is_own=True) for each in (sound, spoilt(sound.onnx)))
    assert [(each.verdict, each.checks[-1].result) for each in (same, drifted)] == [
        (Verdict.HEALTHY, Outcome.PASSED),
        (Verdict.WRONG, Outcome.FAILED),
    ]
    rebuilt, retrained = (recall(answers, each, is_own=False) for each in (sound, spoilt(sound.onnx)))
    assert [(each.verdict, each.previous.answers) for each in (rebuilt, retrained)] == [
        (Verdict.HEALTHY, "same"),
        (Verdict.HEALTHY, "changed"),
    ]


def test_a_difference_that_clients_keep_from_being_confirmed_is_in_doubt(monkeypatch):
    answers = remember(StandIn(TOY))
    monkeypatch.setattr(Unchanged, "_steady", Mock(side_effect=Unsafe("merged")))
    assert [recall(answers, each, True).verdict for each in (StandIn(TOY), spoilt(TOY))] == ["healthy", "suspect"]


def test_rounding_is_no_change():
    assert recall(remember(StandIn(TOY)), StandIn(TOY, noise=0.01), is_own=False).previous.answers == "same"


def test_remembered_answers_make_no_pass_by_themselves():
    assert recall(remember(StandIn(TOY), 1), StandIn(TOY), True, limit=1).verdict is Verdict.INCONCLUSIVE


@pytest.mark.parametrize(
    "standin",
    [
        StandIn(graphs.RANDOM),
        StandIn(A_LITTLE_RANDOM),
        StandIn(TOY, (Fault(),)),
        StandIn(TOY, (Fault("nan", from_size=1),)),
    ],
    ids=["random", "a little random", "faulty", "nan"],
)
def test_nothing_is_remembered_of_a_model_that_is_random_or_faulty(standin):
    assert remember(standin) is None


def test_the_users_samples_are_never_remembered(tmp_path):
    np.save(tmp_path / "x.npy", 50 + np.random.default_rng(0).random((8, 64), np.float32))
    assert remember(StandIn(TOY), model={"samples": tmp_path / "x.npy", "generated_inputs": False}) is None
    answers = remember(StandIn(TOY), model={"samples": tmp_path / "x.npy"})
    assert max(each.tensors["x"].max() for each in answers.inputs) < 10


def test_a_release_that_generates_other_probes_raises_no_alarm_and_still_compares(monkeypatch):
    answers = remember(StandIn(TOY))
    monkeypatch.setattr(source, "_guessed", lambda spec, shape, *rest: rest[-1].random(shape))
    assert [recall(answers, each, True).verdict for each in (StandIn(TOY), spoilt(TOY))] == ["healthy", "wrong"]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (StandIn(TOY), StandIn(toy_onnx(width=32))),
        (StandIn(graphs.SEQUENCE), StandIn(graphs.SEQUENCE, length_range=(4, 8))),
    ],
    ids=["tensors", "profile"],
)
def test_other_tensors_are_news_of_a_new_engine_and_never_a_fault(before, after):
    new, reconfigured = (recall(remember(before), after, is_own) for is_own in (False, True))
    assert (new.verdict, new.previous.answers, new.previous.divergence) == (Verdict.HEALTHY, "changed", None)
    assert (reconfigured.verdict, reconfigured.previous) == (Verdict.HEALTHY, None)


def test_a_models_file_has_at_most_a_megabyte(tmp_path):
    file, answers = AnswerFile(Settings(state_dir=tmp_path), "m"), remember(StandIn(PICTURES))
    for number in range(5):
        file.write(file.read().serving(Remembered(Identity("1", f"{number}", True), answers, None)))
    assert [each.engine.sha256 for each in file.read().engines] == ["2", "3", "4"]
    assert 100_000 < file.path.stat().st_size <= 10**6


def memory_of(*engines, previous=None):
    return Memory(Key("m", "", "t"), tuple(Remembered(each, None, previous) for each in engines))


SURE, OTHER = Identity("1", "a", True, 1.0, 0), Identity("2", "b", True, 2.0, 1)
UNHASHED, DOUBTED = replace(SURE, sha256=None, is_sure=False), replace(SURE, is_sure=False)


def reloaded(engine, **changes):
    return replace(engine, loaded_at=9.0, load=9, **changes)


@pytest.mark.parametrize(
    ("known", "served", "is_own"),
    [
        ([SURE], reloaded(SURE), True),
        ([SURE], reloaded(SURE, version="5"), True),
        ([SURE, OTHER], reloaded(SURE), True),
        ([SURE], reloaded(DOUBTED), True),
        ([UNHASHED], UNHASHED, True),
        ([DOUBTED], DOUBTED, True),
        ([SURE], OTHER, False),
        ([UNHASHED], reloaded(UNHASHED), False),
        ([UNHASHED], replace(UNHASHED, load=1), False),
        ([DOUBTED], reloaded(SURE), False),  # Its answers may be those of the plan before.
        ([SURE, OTHER], reloaded(DOUBTED), False),  # A rollback that Triton may not have loaded.
    ],
)
def test_which_engine_is_the_same(known, served, is_own):
    assert bool(memory_of(*known).own(served)) == is_own


@pytest.mark.parametrize(
    ("known", "served", "saw_load", "answers"),
    [
        (UNHASHED, reloaded(UNHASHED), False, "changed"),  # The sidecar restarted.
        (UNHASHED, replace(UNHASHED, load=1), True, "changed"),  # Its connection was lost.
        (DOUBTED, reloaded(SURE), True, "changed"),
        (UNHASHED, reloaded(UNHASHED), True, "same"),
        (SURE, OTHER, False, "same"),
    ],
)
def test_a_change_is_not_lost_by_comparing_an_engine_with_itself(known, served, saw_load, answers):
    memory = memory_of(known, previous=Previous("0", "changed", 0.3))
    assert memory.previous_for(served, Previous("1", "same", 0), saw_load).answers == answers
