"""A real `serve` beside a real Triton, whose engine is wrong at every size by a simulated fault."""

import pytest

from tests.support.product import connect
from tests.support.sidecar import put_model
from validator.demo.standin import Fault
from validator.demo.toy_model import toy_config, toy_onnx

pytestmark = pytest.mark.slow

REQUIRING = "/gate?require_reference=true"
READY = "/readyz?require_reference=true"


def outcome(serve, path):
    gate = serve.json(path)
    return gate["passed"], gate["decided"]


def test_it_passes_only_the_default_gate_and_only_until_a_shadow_comes(repository, start_triton, start_serve):
    put_model(repository, "m", Fault(from_size=1))
    triton = start_triton("explicit", "--load-model=m")
    serve = start_serve(triton.address, "--dry-run")
    serve.wait_for(lambda: outcome(serve, "/gate") == (True, True))
    assert outcome(serve, REQUIRING) == (False, True)
    assert [serve.request(path)[0] for path in ("/readyz", READY)] == [200, 503]
    assert "there was none for m;" in serve.request(READY)[1]

    (repository / "m_shadow/1").mkdir(parents=True)
    (repository / "m_shadow/1/model.onnx").write_bytes(toy_onnx())
    (repository / "m_shadow/config.pbtxt").write_text(toy_config(platform="onnxruntime_onnx"))
    with connect(triton) as server:
        server.load("m_shadow")
    gate = serve.wait_for(lambda: (gate := serve.json(REQUIRING + "&model=m"))["decided"] and gate)
    assert (gate["passed"], gate["reason"].split(":")[0]) == (False, "m is wrong")
    assert [serve.request(path)[0] for path in ("/readyz", READY)] == [200, 503]


def test_a_reference_that_does_not_run_is_no_reference(repository, start_triton, start_serve):
    (put_model(repository, "m", Fault(from_size=1)) / "1/model.onnx").write_text("half a download")
    serve = start_serve(start_triton().address, "--dry-run", "--repository", repository)
    serve.wait_for(lambda: outcome(serve, "/gate") == (True, True))
    assert outcome(serve, REQUIRING) == (False, False)
    assert "the reference did not run" in serve.json(REQUIRING)["reason"]
    assert "the reference did not run" in serve.request(READY)[1]


@pytest.mark.parametrize("reference", [True, False])
def test_a_capped_engine_needs_one_too_and_readiness_then_stays(repository, start_triton, start_serve, reference):
    put_model(repository, "m", Fault(), reference=reference)
    triton = start_triton("explicit", "--load-model=m")
    serve = start_serve(triton.address, "--repository", repository)
    serve.wait_for(lambda: serve.request("/readyz")[0] == 200)
    serve.wait_for(lambda: ("there was none for m;", "ready\n")[reference] in serve.request(READY)[1])

    put_model(repository, "later")
    with connect(triton) as server:
        server.load("later")
    serve.wait_for_verdict("later", "healthy")
    assert serve.request(READY)[0] == (200 if reference else 503)


@pytest.mark.parametrize(
    ("fault", "settings", "said"),
    [
        (Fault("crash", from_size=1), {}, "m is inconclusive"),
        (Fault("scale", 0.12, from_size=1), {}, "m is suspect"),
        (Fault(from_size=1), {"on_wrong": "unload"}, "m is wrong, and out of service"),
        (Fault(from_size=1), {"on_wrong": "fallback"}, "ready\n"),
    ],
    ids=["fails", "suspect", "unloaded", "served from its source"],
)
def test_readiness_wants_every_model_served_rightly(repository, start_triton, start_serve, fault, settings, said):
    put_model(repository, "neighbour", reference=True)
    put_model(repository, "m", fault, reference=True)
    triton = start_triton("explicit", "--load-model=*")
    serve = start_serve(triton.address, "--repository", repository, defaults=settings)
    serve.wait_for(lambda: serve.request("/readyz")[0] == 200)
    serve.wait_for(lambda: said in serve.request(READY)[1])
    assert (serve.request(READY)[0] == 200) == (said == "ready\n")


def test_a_passing_gate_names_the_engines_that_it_cannot_check(repository, start_triton, start_serve):
    put_model(repository, "good", reference=True)
    put_model(repository, "stateful", config=toy_config(extra="sequence_batching {}"))
    serve = start_serve(start_triton().address, "--repository", repository)
    serve.wait_for(lambda: outcome(serve, REQUIRING) == (True, True))
    assert serve.json(REQUIRING)["reason"] == "healthy: good; served, but of a kind that cannot be checked: stateful"
