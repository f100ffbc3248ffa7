"""What `check`, `quarantine` and `release` say of clients, and leave for `incident`."""

import json
import shlex
import shutil
import time

import pytest

from tests.support.incidents import counts, incident, send
from tests.support.paths import DATA
from tests.support.product import run_cli
from tests.support.quarantine import LOAD_ALL, command, is_right, result, write_ensemble
from tests.support.sidecar import put_model, replace_plan
from validator.core.results import Report, Verdict
from validator.core.results_json import report_json
from validator.demo.standin import Fault
from validator.quarantine.effects.triton import TritonControl


def test_from_a_check_through_a_cap_by_hand_our_probes_are_never_clients(repository, start_triton, tmp_path):
    put_model(repository, "m", Fault())
    write_ensemble(repository, "outer", "m")
    triton, state = start_triton("explicit", LOAD_ALL), tmp_path / "state"
    flags = "--triton", triton.address, "--repository", repository, "--state-dir", state

    def check(*flags):
        code, output = command("check", *flags, "--json", tmp_path / "report.json")
        assert code == 1
        return output, json.loads((tmp_path / "report.json").read_text())["models"][0]["cap_impact"]

    assert "whom a cap hits is not known" in check(*flags)[0]
    send(triton, "m", 1, 1, 1)
    output, impact = check(*flags)
    assert (impact["refuses_clients"], impact["ensembles_lowered"], "split" in output) == (False, ["outer"], False)

    send(triton, "outer", 1, 8)
    said = (
        "Clients of m send 2.4 rows a request on average, and 67% of their 12 rows ran in batches above 1",
        "some would be refused",
        "Clients of outer send 4.5 rows a request on average, and 89% of their 9 rows",
        "lowered from 8 to 1",
        "an estimate",
        "--action split",
    )
    output, impact = check(*flags)
    assert [(each["model"], each["rows"], each["rows_above_cap"]) for each in impact["clients"]] == [
        ("m", 12, 8),
        ("outer", 9, 8),
    ]
    for text in (output, command("quarantine", "m", *flags)[1]):
        assert [words for words in said if words not in text] == []
    found = incident(state)
    assert (found["verdict"], found["state"], counts(state)) == ("batch_divergent", "contained", (12, 8))

    assert command("release", "m", "--force", *flags)[0] == 0
    send(triton, "m", 2, 2)
    before = {path: path.read_bytes() for path in state.glob("*.json*")}
    assert "Clients of m send 2 rows a request" in command("quarantine", "m", "--dry-run", *flags)[1]
    assert {path: path.read_bytes() for path in state.glob("*.json*")} == before
    again = incident(state)
    assert (again["state"], again["contained_at"]) == ("exposed", found["contained_at"])
    assert again["exposed_again_at"] > again["contained_at"]


@pytest.mark.slow
@pytest.mark.parametrize(("action", "exposed", "lost"), [("cap", 4, None), ("unload", 5, 1)])
def test_by_hand_with_no_verdict_it_counts_what_ran_above_what_is_kept(
    repository, start_triton, tmp_path, action, exposed, lost
):
    put_model(repository, "m")
    triton, state = start_triton("explicit", LOAD_ALL), tmp_path / "state"
    send(triton, "m", 1, 4)
    flags = "--triton", triton.address, "--repository", repository, "--state-dir", state
    assert command("quarantine", "m", "--action", action, *flags)[0] == 0
    found = incident(state)
    assert (found["verdict"], found["detected_at"], found["state"], counts(state)) == (
        None,
        None,
        "contained",
        (5, exposed),
    )
    assert (found["cost"]["throughput_lost"] if lost else None) == lost
    assert any("no fault on record" in each for each in found["unknown"])


@pytest.mark.slow
def test_a_verified_release_of_a_new_engine_ends_the_incident(repository, start_triton, tmp_path):
    put_model(repository, "m", Fault())
    triton, state = start_triton("explicit", LOAD_ALL), tmp_path / "state"
    flags = "--triton", triton.address, "--repository", repository, "--state-dir", state
    send(triton, "m", 1, 4)
    assert [command("check", *flags)[0], command("quarantine", "m", *flags)[0]] == [1, 0]
    replace_plan(repository, "m")
    proof = report_json(Report((result(repository, verdict=Verdict.HEALTHY),)))
    (tmp_path / "proof.json").write_text(json.dumps(proof))
    release = incident(state)["next_steps"][-1]["command"].replace("proof.json", str(tmp_path / "proof.json"))
    assert command(*shlex.split(release)[1:])[0] == 0
    send(triton, "m", 8)
    assert command("check", *flags)[0] == 0
    found = incident(state)
    assert (found["state"], found["next_step"], counts(state)) == ("over", None, (5, 4))
    assert found["detected_at"] < found["contained_at"] < found["ended_at"]


@pytest.mark.slow
def test_a_check_that_is_given_no_state_folder_writes_none(repository, start_triton, tmp_path):
    put_model(repository, "m", Fault())
    triton = start_triton()
    send(triton, "m", 4)
    assert "Clients of m send 4 rows a request" in command("check", "--triton", triton.address)[1]
    assert not (tmp_path / "xdg-state").exists()


def test_the_state_of_an_earlier_release_gives_an_incident_without_counts(tmp_path):
    state = shutil.copytree(DATA / "format-1/state", tmp_path / "state")
    found = incident(state, "member")
    assert (found["schema"], found["verdict"], found["state"]) == (1, "batch_divergent", "contained")
    assert [found[key] for key in ("loaded_at", "last_healthy_at", "client_rows", "exposed_rows")] == [None] * 4
    assert found["changes"][0]["what"] == "quarantine: cap at 1"
    assert incident(state, "by_hand")["verdict"] is None
    assert incident(state, "member", "--model-version", "2") == incident(state, "member", "--triton", "other:1") == {}


def test_an_unknown_model_exits_1_and_makes_no_folder(tmp_path):
    done = run_cli("incident", "m", "--state-dir", tmp_path / "state")
    assert (done.returncode, done.stdout, (tmp_path / "state").exists()) == (1, "", False)
    assert "nothing is known of m" in done.stderr


def test_users_text_stays_text(repository, tmp_path):
    name, state = "<b>m\x1b[2J", tmp_path / "state"
    put_model(repository, name)
    flags = "--offline", "--repository", repository, "--state-dir", state
    assert command("quarantine", name, "--reason", "<script>x</script>", *flags)[0] == 0
    code, text = command("incident", name, "--state-dir", state, "--html", tmp_path / "page.html")
    html = (tmp_path / "page.html").read_text()
    assert (code, text.splitlines()[0]) == (0, r"<b>m\x1b[2J: not checked, NOT contained")
    assert ("<b>" in html, "<script" in html, "\x1b" in html + text) == (False, False, False)
    assert "&lt;script&gt;x&lt;/script&gt;" in html


@pytest.mark.slow
@pytest.mark.parametrize("action", ["cap", "split"])
def test_rows_between_the_loads_of_a_release_are_counted(repository, start_triton, tmp_path, monkeypatch, action):
    put_model(repository, "m", Fault())
    triton, state = start_triton("explicit", LOAD_ALL), tmp_path / "state"
    flags = "--triton", triton.address, "--repository", repository, "--state-dir", state
    assert command("quarantine", "m", "--action", action, *flags)[0] == 0
    load, loads = TritonControl.load, []

    def load_and_be_used(*arguments):
        loads.append(load(*arguments))
        send(triton, "m", 8)
        time.sleep(1)

    monkeypatch.setattr(TritonControl, "load", load_and_be_used)
    assert command("release", "m", "--force", *flags)[0] == 0
    expected = 3 if action == "split" else 2  # The copy leaves as a placeholder.
    assert (len(loads), counts(state)) == (expected, (8 * expected, 8 * expected))


@pytest.mark.slow
@pytest.mark.parametrize("action", ["cap", "split"])
def test_the_release_of_a_deleted_model_exposes_nobody(repository, start_triton, tmp_path, action):
    put_model(repository, "m", Fault())
    triton, state = start_triton("explicit", LOAD_ALL), tmp_path / "state"
    flags = "--triton", triton.address, "--repository", repository, "--state-dir", state
    assert command("quarantine", "m", "--action", action, *flags)[0] == 0
    shutil.rmtree(repository / "m")
    assert command("release", "m", "--force", *flags)[0] == {"cap": 0, "split": 3}[action]
    assert is_right(triton, "m", 8 if action == "split" else 1)
    found = incident(state)
    assert (found["state"], found["exposed_again"]) == ("contained", [])


@pytest.mark.slow
@pytest.mark.parametrize("is_checked", [True, False])
def test_forgetting_ends_the_incident_until_the_fault_is_found_again(repository, start_triton, tmp_path, is_checked):
    put_model(repository, "m", Fault())
    triton, state = start_triton("explicit", LOAD_ALL), tmp_path / "state"
    flags = "--triton", triton.address, "--repository", repository, "--state-dir", state
    send(triton, "m", 1, 4)
    assert not is_checked or command("check", *flags)[0] == 1
    assert [command("quarantine", "m", *flags)[0], command("release", "m", "--forget", *flags)[0]] == [0, 0]
    found = incident(state)
    assert (found["state"], found["exposed_again_at"], found["next_step"]) == ("over", None, None)
    assert (found["contained_at"] < found["ended_at"], counts(state)) == (True, (5, 4))
    assert "replaced or cleared" in command("incident", "m", "--state-dir", state)[1].splitlines()[0]
    time.sleep(1)  # The audit log has whole seconds.
    assert command("check", *flags)[0] == 1
    assert (incident(state)["state"], incident(state)["ended_at"]) == ("exposed", None)


@pytest.mark.slow
@pytest.mark.parametrize("has_sidecar", [False, True])
def test_the_request_of_a_dry_run_is_no_client_of_the_next(
    repository, start_triton, start_serve, tmp_path, has_sidecar
):
    put_model(repository, "m")
    triton, state = start_triton("explicit", LOAD_ALL), tmp_path / "state"
    if has_sidecar:
        serve = start_serve(triton.address, "--repository", repository)
        serve.wait_for_verdict("m", "healthy")
        state = serve.state_dir
    flags = "--triton", triton.address, "--repository", repository, "--state-dir", state
    for cap in (4, 2, 1):
        output = command("quarantine", "m", "--max-batch-size", cap, "--dry-run", *flags)[1]
        assert "Triton has counted no client's request" in output
        time.sleep(1.5 * has_sidecar)  # For its next look.
    assert (incident(state)["state"], incident(state)["quarantine"], counts(state)) == ("no_fault", None, (0, None))
    assert command("status", "--state-dir", state)[1].strip() == "Nothing is quarantined."


@pytest.mark.slow
@pytest.mark.parametrize("is_mounted", [True, False])
def test_forgetting_ends_no_incident_of_another_triton(repository, start_triton, tmp_path, is_mounted):
    put_model(repository, "m", Fault())
    other_repository, state = shutil.copytree(repository, tmp_path / "other"), tmp_path / "state"
    ours, other = start_triton("explicit", LOAD_ALL), start_triton("explicit", LOAD_ALL, repository=other_repository)

    def flags(triton):
        return "--triton", triton.address, "--state-dir", state, *["--repository", triton.repository] * is_mounted

    assert [command("check", *flags(each))[0] for each in (ours, other)] == [1, 1]
    assert [command("quarantine", "m", *flags(ours))[0], command("release", "m", "--forget", *flags(ours))[0]] == [0, 0]
    assert [incident(state, "m", "--triton", each.address)["state"] for each in (ours, other)] == ["over", "exposed"]
