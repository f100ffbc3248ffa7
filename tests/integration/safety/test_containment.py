"""A cap is called containment only once nothing else can be wrong under it."""

import json
import shlex

import pytest

from tests.support.clients import LOAD_ALL, limit
from tests.support.graphs import config_for
from tests.support.in_process import TOY
from tests.support.quarantine import command
from tests.support.sidecar import EAGER, put_model
from validator.demo.standin import Fault

TWO_FAULTS = (Fault("scale", 0.25, from_size=1), Fault(from_size=3))
RACE = Fault("zeros", from_size=1, only_overlapping=True)
TWO_INSTANCES = config_for(TOY, instances=2)


def watch_until_wrong(serve):
    """Returns every value that `contained` had meanwhile."""
    seen = set()

    def is_wrong():
        seen.add(serve.metric("contained", model="m"))
        return serve.result("m").get("verdict") == "wrong"

    serve.wait_for(is_wrong)
    return seen - {None} | {serve.metric("contained", model="m")}


def incident_state(cli):
    return json.loads(cli("incident", "m", "--json", "-")[1])["state"]


def test_after_a_cap_the_log_says_contained_even_with_nothing_left_to_compare(repository, start_triton, start_serve):
    put_model(repository, "m", Fault())
    serve = start_serve(start_triton("explicit", LOAD_ALL).address, "--repository", repository)
    serve.wait_for(lambda: "under quarantine" in serve.log() and serve.metric("contained", model="m"))
    assert "under quarantine, m version 1 is contained" in serve.log()
    assert "inconclusive" not in serve.log()


def test_and_under_an_unproven_cap_it_says_that(repository, start_triton, watch, caplog):
    put_model(repository, "m", Fault("scale"))
    sidecar = watch(start_triton("explicit", LOAD_ALL))
    assert [sidecar.check().unproven for _ in range(2)] == [True, True]
    (line,) = (each for each in caplog.messages if each.startswith("under quarantine"))
    assert line.startswith("under quarantine, m version 1 is capped, but the cap is unproven")


def test_serve_caps_an_engine_that_is_wrong_alone_too(repository, start_triton, start_serve, cli):
    put_model(repository, "m", *TWO_FAULTS, reference=True)
    triton = start_triton("explicit", LOAD_ALL)
    serve = start_serve(triton.address, "--repository", repository, **EAGER)
    assert watch_until_wrong(serve) == {0}
    serve.wait_for(lambda: "under quarantine" in serve.log())
    serve.wait_for_checks("m", 1)
    result = serve.result("m")
    assert (limit(triton), result["verdict"], result["safe_batch_size"], result["capped_from"]) == (2, "wrong", None, 8)
    cures = {each["name"]: each["safe_batch_size"] for each in result["checks"] if each["result"] == "failed"}
    assert (cures["accuracy"], cures["batch"]) == (None, 2)
    assert (serve.metric("contained", model="m"), serve.request("/readyz")[0], incident_state(cli)) == (
        0,
        503,
        "exposed",
    )
    assert "is contained" not in serve.log()
    assert "still served under its cap" in cli("status")[1]


def test_the_command_that_check_prints_caps_it_too(repository, start_triton, cli, tmp_path):
    put_model(repository, "m", *TWO_FAULTS, reference=True)
    triton = start_triton("explicit", LOAD_ALL)
    code, output = cli("check", triton=triton)
    assert (code, "1 wrong." in output, "Roll it back" in output) == (1, True, True), output
    (line,) = (line for line in output.splitlines() if "triton-validator quarantine" in line)
    verb, *arguments = shlex.split(line.partition("triton-validator ")[2])
    assert command(verb, "--state-dir", tmp_path / "sidecar/state", *arguments)[0] == 0
    assert (limit(triton), incident_state(cli)) == (2, "exposed")


@pytest.mark.parametrize(
    ("faults", "failing"),
    [((RACE,), ["repeatable"]), ((RACE, Fault()), ["repeatable", "batch"])],
    ids=["by itself", "behind a fault in batches"],
)
def test_no_cap_contains_instances_that_spoil_each_other(repository, start_triton, start_serve, cli, faults, failing):
    put_model(repository, "m", *faults, config=TWO_INSTANCES, seconds=0.02)
    triton = start_triton("explicit", LOAD_ALL)
    serve = start_serve(triton.address, "--repository", repository, probe_duty=1)
    assert watch_until_wrong(serve) == {0}
    failed = [each["name"] for each in serve.result("m")["checks"] if each["result"] == "failed"]
    assert (failed, limit(triton), serve.request("/readyz")[0]) == (failing, 1 if "batch" in failing else 8, 503)
    assert "is contained" not in serve.log()
    serve.wait_for(lambda: incident_state(cli) == "exposed", 20)
