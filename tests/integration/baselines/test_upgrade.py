"""`record` and `--baseline` on a real Triton. The engines are stand-ins."""

import json
import shutil
import time

import pytest

from tests.support.product import NO_AUTO_COMPLETE, run_cli
from tests.support.quarantine import command
from tests.support.sidecar import EAGER, put_model
from validator import check_triton
from validator.demo.local_triton import LocalTriton
from validator.demo.standin import Fault
from validator.triton.process import free_port

OFF = Fault("scale", 0.3, from_size=1)
AFTER = {
    "same": ("healthy", "same"),
    "single": ("healthy", "same"),
    "changed": ("wrong", "changed"),
    "gone": ("inconclusive", "missing"),
    "new": ("healthy", "new"),
}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """Two Tritons, from before and after an upgrade, and the baselines of the first."""
    folder = tmp_path_factory.mktemp("upgrade")
    for side, own in (("old", "gone"), ("new", "new")):
        put_model(folder / side, "same", noise=0.005 * (side == "new"), version=1 + (side == "new"))
        put_model(folder / side, "single", limit=1)
        put_model(folder / side, "changed", *[OFF] * (side == "new"))
        put_model(folder / side, own)
    old, new = (
        LocalTriton(folder / side, folder / f"{side}-triton", "none", [NO_AUTO_COMPLETE]) for side in ("old", "new")
    )
    with old, new:
        recorded = run_cli("record", "--triton", old.address, "--output", folder / "baselines")
        assert (recorded.returncode, "4 recorded, 0 not" in recorded.stdout) == (0, True), recorded.stderr
        yield old, new, folder / "baselines"


def outcomes(models):
    return {each["name"]: (each["verdict"], each["against_baseline"]) for each in models}


def check(triton, *flags):
    code, output = command("check", "--triton", triton.address, "--json", "-", *flags)
    return code, json.loads(output[output.index("{\n") :])["models"]


def test_one_table_says_what_is_the_same_changed_new_and_missing(servers, tmp_path):
    _, new, baselines = servers
    run = run_cli("check", "--triton", new.address, "--baseline", baselines, "--json", tmp_path / "report.json")
    assert (run.returncode, outcomes(json.loads((tmp_path / "report.json").read_text())["models"])) == (1, AFTER)
    (row,) = (line for line in run.stdout.splitlines() if line.startswith("changed v1  "))
    assert ("changed by 30%" in row, "8/8 top1" in row) == (True, True)
    assert "Answers: 2 same, 1 changed, 1 new, 1 missing" in run.stdout


def test_the_old_server_can_stand_for_the_baseline(servers):
    old, new, _ = servers
    report = check_triton(new.address, defaults={"reference": {"triton": old.address}})
    assert {each.name: (each.verdict, each.against_baseline) for each in report.models} == AFTER
    assert report["changed"].baseline_divergence == pytest.approx(0.3, rel=0.01)


def test_an_old_server_that_is_down_gives_no_pass(servers):
    report = check_triton(
        servers[1].address, model="same", defaults={"reference": {"triton": f"127.0.0.1:{free_port()}"}}
    )
    assert (report["same"].verdict, "cannot reach" in report["same"].summary.lower()) == ("inconclusive", True)


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        (["--exclude=changed"], 3),
        (["--exclude=changed", "--exclude=gone"], 0),
        (["--exclude=changed", "--exclude=gone", "--require-reference"], 3),
        (["--model=same", "--require-reference"], 0),
        (["--model=new"], 3),
    ],
)
def test_a_missing_model_or_no_comparison_at_all_is_no_pass(servers, flags, code):
    assert check(servers[1], "--baseline", servers[2], *flags)[0] == code


@pytest.mark.parametrize("verb", ["check", "serve"])
def test_a_folder_with_no_baseline_is_an_error(servers, tmp_path, verb):
    for folder in (tmp_path, tmp_path / "absent"):
        code, output = command(verb, "--triton", servers[1].address, "--baseline", folder)
        assert (code, "give what `record` wrote" in output) == (2, True)


def test_a_baseline_beside_the_plan_is_found_without_settings(servers, tmp_path):
    _, new, baselines = servers
    repository = shutil.copytree(new.repository, tmp_path / "copy")
    shutil.copy(baselines / "changed/1/baseline.npz", repository / "changed/1")
    assert outcomes(check(new, "--repository", repository, "--model=changed")[1]) == {"changed": ("wrong", "changed")}
    warned = [line for line in command("lint", repository)[1].splitlines() if "no-reference" in line]
    assert (len(warned), any("changed" in line for line in warned)) == (3, False)


def test_the_baseline_takes_the_place_of_an_onnx_file(servers, tmp_path):
    _, new, baselines = servers
    repository = shutil.copytree(new.repository, tmp_path / "copy")
    (repository / "same/2/model.onnx").write_text("It is never opened.")
    code, (result,) = check(new, "--repository", repository, "--model=same", "--baseline", baselines)
    assert (code, result["reference"]["provider"], result["errored"]) == (0, "baseline", False)


def test_record_takes_the_onnx_source_and_says_what_it_refuses(repository, start_triton, tmp_path):
    put_model(repository, "miscompiled", OFF, reference=True)
    put_model(repository, "broken", Fault("nan", from_size=1))
    triton, output = start_triton(), tmp_path / "baselines"
    code, said = command("record", "--triton", triton.address, "--repository", repository, "--output", output)
    assert (code, "broken v1 is not recorded" in said, [each.name for each in output.iterdir()]) == (
        1,
        True,
        ["miscompiled"],
    )
    assert check(triton, "--baseline", output, "--model=miscompiled")[0] == 1
    assert command("record", "--repository", repository, "--output", repository / "baselines")[0] == 2


def test_canary_compares_a_candidate_with_the_baseline(servers, repository, canary):
    put_model(repository, "same", version=7)
    put_model(repository, "changed", OFF)
    run, results = canary("--baseline", servers[2], "--exclude=single")
    assert (run.returncode, outcomes(results.values())) == (
        1,
        {name: AFTER[name] for name in ("same", "changed", "gone")},
    )


@pytest.mark.slow
def test_serve_holds_a_new_version_to_the_baseline_until_it_is_recorded(
    repository, start_triton, start_serve, tmp_path
):
    put_model(repository, "m")
    triton, baselines = start_triton("poll", "--repository-poll-secs=1"), tmp_path / "baselines"
    record = "record", "--triton", triton.address, "--output", baselines
    assert command(*record)[0] == 0
    serve = start_serve(triton.address, "--repository", repository, "--baseline", baselines, **EAGER)
    serve.wait_for(lambda: serve.json("/gate?require_reference=true")["passed"])
    put_model(repository, "m", OFF, version=2)
    serve.wait_for_verdict("m", "wrong", "2")
    assert serve.metric("baseline_divergence_ratio", version="2") == pytest.approx(0.3, rel=0.01)
    assert not serve.children()
    assert command(*record)[0] == 0
    serve.wait_for_verdict("m", "healthy", "2")


@pytest.mark.slow
def test_forty_models_take_two_commands_and_linear_time(fleet, tmp_path):
    seconds = {}
    for count in (10, 40):
        fleet.write_many("sound", count - len(list(fleet.triton.repository.iterdir())))
        fleet.start()
        started, flags = time.monotonic(), ("--triton", fleet.triton.address)
        assert run_cli("record", *flags, "--output", tmp_path / f"{count}").returncode == 0
        compared = run_cli("check", *flags, "--baseline", tmp_path / f"{count}")
        seconds[count] = time.monotonic() - started
        assert (compared.returncode, f"Answers: {count} same." in compared.stdout) == (0, True)
    print(seconds)
    assert seconds[40] < 5 * seconds[10]
