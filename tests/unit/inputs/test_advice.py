"""Someone who has given samples is never told to give samples."""

import re

import numpy as np
import pytest

from tests.support.in_process import TOY, check_standin
from validator.demo.standin import Fault, StandIn
from validator.demo.toy_model import compile_graph

LOOKUP = compile_graph("g (int64[batch, 1] x) => (float[batch, 1] y) { y = Cast<to = 1>(x) }")
LOGARITHM = compile_graph("g (float[batch, 64] x) => (float[batch, 64] y) { a = Abs(x)\n b = Neg(a)\n y = Log(b) }")
ROW = np.random.default_rng(0).standard_normal((1, 64), np.float32)
GIVE_SAMPLES = r"give [^;]*`samples`|in noise"

CASES = {
    "one id, which has no variations": (StandIn(LOOKUP), np.array([[7]]), "inconclusive", "at least two"),
    "a blank picture, many times": (StandIn(TOY), np.zeros((9, 64), np.float32), "inconclusive", "at least two"),
    "a doubt": (StandIn(TOY, (Fault("scale", 0.1, from_size=1),)), ROW, "suspect", "set `precision` or `limits`"),
    "NaN in the reference": (StandIn(LOGARITHM), ROW, "inconclusive", "use other `samples`"),
}


@pytest.mark.parametrize(("standin", "x", "verdict", "advice"), CASES.values(), ids=CASES)
def test_the_advice_is_to_add_or_change_them(standin, x, verdict, advice, tmp_path):
    np.savez(tmp_path / "x.npz", x=x)
    result = check_standin(standin, model={"samples": tmp_path / "x.npz", "generated_inputs": False})
    assert (result.verdict, advice in result.reason) == (verdict, True), result.reason
    assert not re.search(GIVE_SAMPLES, result.reason)


@pytest.mark.parametrize(
    ("case", "verdict"),
    list(zip(CASES.values(), ["healthy", "healthy", "suspect", "inconclusive"], strict=True)),
    ids=CASES,
)
def test_nor_are_they_asked_for_when_generated_inputs_run_too(case, verdict, tmp_path):
    np.savez(tmp_path / "x.npz", x=case[1])
    result = check_standin(case[0], model={"samples": tmp_path / "x.npz"})
    assert (result.verdict, re.search(GIVE_SAMPLES, result.reason)) == (verdict, None), result.reason


def test_without_samples_the_advice_is_to_give_some():
    constant = compile_graph("g (float[batch, 4] x) => (float[batch, 4] y) { y = Sub(x, x) }")
    assert "finds nothing in noise; give real `samples`" in check_standin(StandIn(constant)).reason
