"""Pipelines whose members merge, queue and cache. Real Triton and real clients; the engines are simulated."""

import pytest

from tests.support.pipelines import (
    BATCHER,
    CACHED,
    PER_TOKEN,
    POOLED,
    text_traffic,
    write_encoder,
    write_pipeline,
    write_tokenizer,
)
from tests.support.product import connect
from tests.support.quarantine import CACHE, LOAD_ALL
from validator import check_triton
from validator.demo.standin import Fault

slow = pytest.mark.slow
TRUSTED = {"reference": {"model": "trusted"}}


def check(triton, texts, seed=None, **own):
    return check_triton(triton.address, model="embed", models={"embed": {"samples": texts, **own}}, seed=seed)["embed"]


@pytest.mark.parametrize("own", [{}, pytest.param(TRUSTED, marks=slow)], ids=["by itself", "with a reference"])
def test_clients_texts_that_pad_ours_raise_no_alarm(repository, start_triton, texts, own):
    write_tokenizer(repository, extra="dynamic_batching { max_queue_delay_microseconds: 2000 }")
    write_encoder(repository, noise=1e-3, batch_noise=1e-3)
    write_pipeline(repository, outputs=POOLED | PER_TOKEN)
    if own:
        write_encoder(repository, name="source", platform="onnxruntime_onnx")
        write_pipeline(repository, "trusted", encoder="source", outputs=POOLED | PER_TOKEN)
    triton = start_triton()
    with text_traffic(triton.address, "embed", clients=3, pause=0.03) as failures:
        result = check(triton, texts, **own)
    assert (result.verdict, failures) == ("healthy", []), result.reason


@slow
def test_a_fault_is_placed_beside_clients(repository, start_triton, texts):
    write_tokenizer(repository, flaw="does not mask its padding", extra=BATCHER)
    write_encoder(repository)
    write_pipeline(repository)
    triton = start_triton()
    with text_traffic(triton.address, "embed", clients=3, pause=0.03):
        result = check(triton, texts)
    assert (result.verdict, result.at_fault) == ("batch_divergent", ("embed",)), result.reason


@slow
def test_a_member_that_merges_every_probe_leaves_it_undecided(repository, start_triton, texts):
    write_tokenizer(repository, extra="dynamic_batching { max_queue_delay_microseconds: 50000 }")
    write_encoder(repository)
    write_pipeline(repository, outputs=PER_TOKEN)
    triton = start_triton()
    with text_traffic(triton.address, "embed", clients=2, pause=0):
        result = check(triton, texts)
    assert (result.verdict, result.unchecked[0]) == ("inconclusive", "all batch sizes"), result.reason


@slow
def test_no_probe_takes_a_clients_place_in_a_members_queue(repository, start_triton, texts):
    write_tokenizer(repository)
    write_encoder(repository, extra="dynamic_batching { default_queue_policy { max_queue_size: 4 } }", seconds=0.02)
    write_pipeline(repository)
    triton = start_triton()
    with text_traffic(triton.address, "embed", clients=4, pause=0) as failures:
        result = check(triton, texts)
    assert (result.verdict, result.rows_sent, failures) == ("inconclusive", 0, [])
    assert "`max_queue_size` of its member encoder" in result.reason


@slow
@pytest.mark.parametrize("cached", ["tokenizer", "encoder", "embed"])
def test_a_response_cache_is_named_and_its_old_answers_prove_no_fault(repository, start_triton, texts, cached):
    write_tokenizer(repository, extra=CACHED * (cached == "tokenizer"))
    write_encoder(repository, extra=BATCHER + CACHED * (cached == "encoder"))
    write_pipeline(repository, extra=CACHED * (cached == "embed"))
    triton = start_triton("explicit", LOAD_ALL, CACHE)
    for seed in (1, 2):
        result = check(triton, texts, seed)
        assert result.verdict == "healthy", result.reason
        assert f"{cached} behind its response cache" in result.unchecked
    if cached == "embed":
        assert "No probe got past the cache" in check(triton, texts, seed=2).reason
    # As after retraining: every answer is another, at every size.
    if cached == "tokenizer":
        write_tokenizer(repository, flaw="has another vocabulary", extra=CACHED)
    else:
        write_encoder(repository, Fault("scale", from_size=1), extra=BATCHER + CACHED * (cached == "encoder"))
    with connect(triton) as server:
        server.load("embed")
    result = check(triton, texts, seed=3)
    assert (result.verdict, "A cache outlives a reload" in result.reason) == ("suspect", True), result.reason


@slow
def test_a_fault_shows_through_an_empty_cache(repository, start_triton, texts):
    write_tokenizer(repository, flaw="does not mask its padding", extra=CACHED)
    write_encoder(repository)
    write_pipeline(repository, extra=CACHED)
    assert check(start_triton("none", CACHE), texts).verdict == "batch_divergent"
