"""`check` as an operator runs it, against the real Triton."""

import json
import os
import pty
import re
import shlex
import signal
import subprocess
import sys

import pytest

from tests.support.graphs import accelerated, write_served, write_shadow
from tests.support.in_process import TOY
from tests.support.product import NO_AUTO_COMPLETE, connect, run_cli
from validator import ValidatorError, Verdict, check_triton
from validator.core.files import file_sha256
from validator.demo.local_triton import LocalTriton
from validator.demo.standin import Fault, StandIn
from validator.demo.toy_model import toy_onnx
from validator.triton.process import free_port

SCALED = StandIn(TOY, (Fault("scale", 0.25, from_size=1),))
ACCELERATED = accelerated(trt_profile_min_shapes="x:1x64", trt_profile_max_shapes="x:8x64")
ODD_NAME = "[bold]odd"


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    folder = tmp_path_factory.mktemp("check")
    models = folder / "models"
    write_served(models, "good", StandIn(TOY))
    write_served(models, ODD_NAME, StandIn(TOY, (Fault(),)))
    write_served(models, "scaled_trt", SCALED, reference=False)
    write_shadow(models, "scaled_onnx", TOY)
    write_shadow(models, "accelerated", TOY, extra=ACCELERATED)
    for version in (1, 2):
        every_version = "version_policy { all {} }"
        write_served(
            models, "retrained", StandIn(toy_onnx(seed=version)), reference=False, version=version, extra=every_version
        )
    write_shadow(models, "retrained_shadow", toy_onnx(seed=2), version=2)
    write_served(models, "stateful", StandIn(TOY), extra="sequence_batching { oldest { max_candidate_sequences: 4 } }")
    write_served(models, "streaming", StandIn(TOY), extra="model_transaction_policy { decoupled: true }")
    (write_served(models, "corrupt", StandIn(TOY)) / "1/model.onnx").write_text("not a graph")
    with LocalTriton(models, folder, "none", [NO_AUTO_COMPLETE]) as started:
        yield started


def check(triton, *arguments):
    done = run_cli("check", "--triton", triton.address, "--json", "-", *arguments)
    assert "Traceback" not in done.stderr
    return done, {(model["name"], model["version"]): model for model in json.loads(done.stdout)["models"]}


def test_an_address_is_all_it_needs(triton):
    done, models = check(triton)
    assert done.returncode == 1
    assert {key: model["verdict"] for key, model in models.items()} == {
        (ODD_NAME, "1"): "batch_divergent",
        ("accelerated", "1"): "healthy",
        ("corrupt", "1"): "healthy",
        ("good", "1"): "healthy",
        ("retrained", "1"): "healthy",
        ("retrained", "2"): "healthy",
        ("scaled_trt", "1"): "wrong",
        ("stateful", "1"): "skipped",
        ("streaming", "1"): "skipped",
    }
    assert models["good", "1"]["reference"] is None
    assert "no reference" in models["good", "1"]["reason"]
    assert models["good", "1"]["sizes_confirmed"] == list(range(1, 9))
    assert models["scaled_trt", "1"]["reference"]["provider"] == "triton"
    assert models["scaled_trt", "1"]["reference_divergence"] == pytest.approx(0.25, rel=1e-3)
    # The shadow has version 2's weights, so it must not judge version 1.
    assert [bool(models["retrained", version]["reference"]) for version in "12"] == [False, True]


def test_every_format_names_the_models_left_out_and_a_pass_with_no_reference(triton, tmp_path):
    files = ["--json", tmp_path / "r.json", "--html", tmp_path / "r.html"]
    blind = run_cli("check", "--triton", triton.address, "--exclude", "stateful", *files).stdout
    # A model that was skipped has a result, which says why.
    assert json.loads((tmp_path / "r.json").read_text())["left_out"] == ["retrained_shadow", "scaled_onnx"]
    for text in (blind, (tmp_path / "r.html").read_text()):
        assert re.search(r"Left out, .*: retrained_shadow, scaled_onnx\.", text)
    page = re.sub(r"<[^>]*>", " ", (tmp_path / "r.html").read_text())
    for text in (blind, page):
        labels = dict(re.findall(r"retrained v(\d)\s+(healthy(?: \(batches only\))?)", text))
        assert labels == {"1": "healthy (batches only)", "2": "healthy"}


def test_the_table_gives_commands_that_can_be_pasted(triton, tmp_path):
    files = {"--json": tmp_path / "r.json", "--junit": tmp_path / "r.xml", "--html": tmp_path / "r.html"}
    flags = [part for pair in files.items() for part in pair]
    done = run_cli("check", "--triton", triton.address, "--repository", triton.repository, "--model", ODD_NAME, *flags)
    cap, repair = (
        shlex.split(line[line.index("triton-validator ") :])
        for line in done.stdout.splitlines()
        if " triton-validator " in line
    )
    assert f"{ODD_NAME} v1  batch_divergent  1/8" in done.stdout
    assert (cap[1:4], cap[-1]) == (["quarantine", "--max-batch-size", "1"], ODD_NAME)
    source = triton.repository / ODD_NAME / "1/model.onnx"
    assert repair[1:7] == ["repair", str(source), "--shape", "x:64", "--max-batch-size", "8"]
    (result,) = json.loads(files["--json"].read_text())["models"]
    assert result["engine_sha256"] == file_sha256(source.with_name("model.plan"))
    assert all(path.stat().st_size for path in files.values())


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["--model", "good"], 0, "1 healthy"),
        (["--model", "good", "--require-reference"], 3, "A reference is required"),
        (["--model", "goood"], 3, "did you mean good?"),
        (["--model", "stateful"], 3, "nothing was checked"),
        (["--model", "good", "--model", "scaled_trt", "--exclude", "scaled_trt"], 0, "1 healthy, 1 skipped"),
        (["--model", "good", "--junit", "/dev/null/report.xml"], 2, "cannot write"),
        (["--repository", "/dev/null/models"], 2, "is not a readable folder"),
        (["--seed", "many"], 2, "--seed: Input should be a valid integer"),
    ],
)
def test_exit_codes(triton, arguments, code, words):
    done = run_cli("check", "--triton", triton.address, *arguments)
    assert done.returncode == code
    assert words in done.stdout + done.stderr


def test_progress_shows_on_a_terminal(triton):
    terminal, far_end = pty.openpty()
    command = [sys.executable, "-m", "validator", "check", "--triton", triton.address, "--model", "good"]
    subprocess.run(command, stderr=far_end, stdout=subprocess.DEVNULL, env={**os.environ, "TERM": "xterm"}, check=True)
    os.close(far_end)
    assert b"good v1: batch" in os.read(terminal, 2**16)
    os.close(terminal)


def test_a_corrupt_file_beside_the_plan_is_named_and_the_batch_check_runs(triton):
    result = check_triton(triton.address, repository=triton.repository, model="corrupt")["corrupt"]
    assert (result.verdict, result.reference) == (Verdict.HEALTHY, None)
    assert "cannot load" in result.reason


@pytest.mark.parametrize(
    ("reference", "words"),
    [
        ("absent.onnx", "is missing"),
        ({"model": "absent"}, "does not serve absent"),
        ({"model": "accelerated"}, "may share the fault"),
        ({"model": "scaled_onnx", "triton": f"127.0.0.1:{free_port()}"}, "cannot reach Triton"),
    ],
    ids=["file", "model", "accelerated", "server"],
)
def test_a_named_reference_that_cannot_run_is_never_a_pass(triton, reference, words):
    report = check_triton(triton.address, model=["good", ODD_NAME], defaults={"reference": reference})
    assert (report["good"].verdict, report[ODD_NAME].verdict) == (Verdict.INCONCLUSIVE, Verdict.BATCH_DIVERGENT)
    assert words in report["good"].reason


def test_a_shadow_on_another_triton(triton, repository, start_triton):
    write_shadow(repository, "truth", TOY, limit=0)
    reference = {"model": "truth", "triton": start_triton().address}
    report = check_triton(triton.address, model=["good", "scaled_trt"], defaults={"reference": reference})
    assert [result.verdict for result in report.models] == [Verdict.HEALTHY, Verdict.WRONG]
    assert not report.passed


def test_triton_down():
    address = f"127.0.0.1:{free_port()}"
    done = run_cli("check", "--triton", address, "--json", "-")
    assert done.returncode == 3
    assert f"{address}: nothing listens there" in json.loads(done.stdout)["error"]
    with pytest.raises(ValidatorError, match="nothing listens there"):
        check_triton(address)


def test_triton_frozen(triton):
    os.kill(triton.process.pid, signal.SIGSTOP)
    try:
        done = run_cli("check", "--triton", triton.address, "--timeout", "0.5")
    finally:
        os.kill(triton.process.pid, signal.SIGCONT)
    assert done.returncode == 3
    assert f"Triton at {triton.address} did not answer in 0.5 s" in done.stderr


def test_one_hanging_model_does_not_stop_the_others(repository, start_triton):
    write_served(repository, "a_hangs", StandIn(TOY, seconds=60))
    write_served(repository, "b_works", StandIn(TOY))
    report = check_triton(start_triton().address, timeout=3)
    assert [result.verdict for result in report.models] == [Verdict.INCONCLUSIVE, Verdict.HEALTHY]
    assert report.models[0].summary.startswith("It did not answer in time, though Triton does")


def test_load_takes_only_what_was_never_loaded(repository, start_triton):
    for name in ("new", "unloaded", "broken"):
        write_served(repository, name, StandIn(TOY), reference=False)
    (repository / "broken/1/model.plan").unlink()
    triton = start_triton("explicit", "--load-model=unloaded")
    with connect(triton) as server:
        server.unload("unloaded")
    report = check_triton(triton.address, repository=repository, load=True)
    assert {result.name: result.verdict for result in report.models} == {
        "broken": Verdict.INCONCLUSIVE,
        "new": Verdict.HEALTHY,
        "unloaded": Verdict.SKIPPED,
    }
