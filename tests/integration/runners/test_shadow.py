"""A served reference that is wrong in batches and has clients. Real Triton and real clients; the fault is simulated."""

import json

import numpy as np
import pytest

from tests.support.busy import CACHED, IDS, SATURATED, STEADY
from tests.support.graphs import write_served, write_shadow
from tests.support.in_process import TOY
from tests.support.product import NO_AUTO_COMPLETE, connect, run_cli
from tests.support.quarantine import CACHE
from validator.core.errors import InferenceError
from validator.demo.clients import fresh_samples, is_spoilt, traffic
from validator.demo.local_triton import LocalTriton
from validator.demo.standin import Fault, StandIn
from validator.runners.base import AsSent, Reply
from validator.runners.references import ShadowReference
from validator.triton.served import served_model

OLD = StandIn(TOY, (Fault(same_at_every_size=True),), seconds=0.004)
ENSEMBLE = """platform: "ensemble" max_batch_size: 8
input { name: "x" data_type: TYPE_FP32 dims: [64] } output { name: "y" data_type: TYPE_FP32 dims: [%d] }
ensemble_scheduling { step { model_name: "%s" model_version: -1
  input_map { key: "x" value: "x" } output_map { key: "y" value: "y" } } }"""
SAMPLES = fresh_samples(TOY)


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    models = tmp_path_factory.mktemp("shadow") / "models"
    write_served(models, "new", StandIn(TOY, noise=1e-3), reference=False)
    write_served(models, "old", OLD)
    write_served(models, "no_batcher", OLD, extra="")
    write_served(models, "cached", OLD, extra=CACHED)
    write_served(models, "cached_ids", StandIn(IDS, OLD.faults), extra=CACHED)
    write_shadow(models, "plain", TOY, extra="dynamic_batching {}")
    for member in ("old", "plain"):
        (models / f"around_{member}/1").mkdir(parents=True)
        width = SAMPLES(np.random.default_rng(0))[1].size
        (models / f"around_{member}/config.pbtxt").write_text(ENSEMBLE % (width, member))
    with LocalTriton(models, models.parent, "none", [NO_AUTO_COMPLETE, CACHE]) as started:
        yield started


@pytest.fixture
def shadow(triton):
    with connect(triton) as server:
        yield lambda name: ShadowReference(server, served_model(server, name, "1"), guard_bytes=2**24)


@pytest.mark.parametrize(("load", "verdicts"), [(STEADY, {"healthy"}), (SATURATED, {"healthy", "inconclusive"})])
def test_a_sound_successor_is_not_wrong(triton, tmp_path, load, verdicts):
    (config := tmp_path / "settings.yaml").write_text("models: {new: {reference: {model: old}}}")
    with traffic(triton.address, "old", SAMPLES, **load) as clients:
        finished = run_cli("check", "--triton", triton.address, "--model", "new", "--config", config, "--json", "-")
    (result,) = json.loads(finished.stdout)["models"]
    assert (result["verdict"] in verdicts, clients.failed) == (True, 0), result["reason"]


@pytest.mark.parametrize("model", ["old", "cached", "around_old"])
def test_no_answer_is_spoilt(triton, shadow, model):
    reference, rng, spoilt = shadow(model), np.random.default_rng(), []
    with traffic(triton.address, model, SAMPLES, **STEADY):
        for x, truth in (SAMPLES(rng) for _ in range(30)):
            try:
                spoilt.append(is_spoilt(reference.infer({"x": x}).outputs["y"], truth))
            except InferenceError as error:
                assert "too busy" in str(error)
    assert not any(spoilt)
    assert spoilt or model == "around_old", "an ensemble has no guards, but an engine must get through"


@pytest.mark.parametrize(
    ("model", "is_engine"), [("plain", False), ("around_plain", False), ("no_batcher", True), ("old", True)]
)
def test_with_no_risk_of_a_merge_a_question_is_one_row(shadow, model, is_engine):
    reference = shadow(model)
    before = reference.server.statistics(model)[0].requests
    reference.infer({"x": np.ones((1, 64), np.float32)})
    assert reference.server.statistics(model)[0].requests - before <= 1
    assert (reference.info.is_engine, reference.must_run_as_sent) == (is_engine, model == "old")


def test_a_question_may_be_asked_twice_but_an_older_cache_entry_does_not_count(shadow):
    reference, inputs = shadow("cached_ids"), {"x": np.arange(64)[None]}
    for _ in range(2):
        assert reference.infer(inputs).outputs["y"] == pytest.approx(np.sin(inputs["x"]), abs=1e-5)
    with pytest.raises(InferenceError, match="response cache"):
        shadow("cached_ids").infer(inputs)


def test_doubtful_answers_never_count_and_clients_are_spared_after_a_failure(shadow):
    reference, asked = shadow("old"), []

    def doubtful(inputs):
        asked.append(inputs)
        return Reply({"y": np.ones(1)}, AsSent.LIKELY, extra_rows=16)

    for question in ({"x": 1}, {"x": 2}):
        with pytest.raises(InferenceError, match="too busy"):
            reference.retry_until_as_sent(doubtful, question)
    assert asked == [{"x": 1}] * 12 + [{"x": 2}]


def test_where_a_guard_can_overtake_it_takes_two_answers_that_agree(shadow):
    replies = (Reply({"y": np.array([value])}, clients=1) for value in (9.0, 1.0, 1.001))
    assert shadow("cached").retry_until_as_sent(lambda _: next(replies), {}).outputs["y"] == 1.001
