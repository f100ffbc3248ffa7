"""canary on the real Triton as a child process. The engines are simulated."""

import hashlib
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.canary import listening_hosts, processes_naming, snapshot, write_slow_model
from tests.support.lint_cases import ensemble, python, write_files
from tests.support.product import run_cli, wait_until
from validator.demo.standin import Fault, StandIn
from validator.demo.toy_model import toy_config, toy_onnx, write_model

HEALTHY = StandIn(toy_onnx())
DIVERGENT = StandIn(toy_onnx(), (Fault(from_size=3),))
WRONG = StandIn(toy_onnx(), (Fault(from_size=1),))


def shared_memory_prefix(triton):
    prefix = Path(f"/proc/{triton}/cmdline").read_text().rstrip("\0").rpartition("=")[2]
    assert prefix.startswith("triton_validator_")
    return prefix


def verdicts(models):
    return {name: model["verdict"] for name, model in models.items()}


def test_passes_with_a_shadow_and_leaves_out_what_is_excluded(repository, canary, tmp_path):
    write_model(repository, "m", HEALTHY, reference=False)
    shadow = {"@/config.pbtxt": toy_config(platform="onnxruntime_onnx"), "@/1/model.onnx": HEALTHY.onnx}
    write_files(repository, shadow, "m_shadow")
    write_files(repository, {**python(), "@/1/model.py": "raise SystemExit"}, "unrelated_a")
    write_files(repository, ensemble(), "unrelated")
    write_model(repository, "left_out", WRONG)
    # These describe the production Triton.
    (tmp_path / "settings.yaml").write_text("tls: true\ntriton: 127.0.0.1:1\n")
    excluded = ("--exclude=left_out", "--exclude=unrelated_a")
    finished, models = canary(*excluded, "--config", tmp_path / "settings.yaml", "--junit", tmp_path / "j")
    assert (finished.returncode, verdicts(models)) == (
        0,
        {"m": "healthy", "left_out": "skipped", "unrelated": "skipped"},
    )
    assert "holds unrelated_a, which is excluded" in models["unrelated"]["reason"]
    assert models["m"]["reference"]["source"].startswith("model m_shadow v1")
    assert "<testcase" in (tmp_path / "j").read_text()
    assert processes_naming(repository) == []


@pytest.mark.slow
def test_everything_must_load_unless_models_are_chosen(repository, canary, tmp_path):
    write_model(repository, "m", HEALTHY, reference=False)
    write_files(repository, {**python(), "@/1/model.py": "import no_such_tokenizers"}, "tokenizer")
    write_files(repository, python(), "sound")
    (tmp_path / "settings.yaml").write_text("model: [m]\nmodels: {tokenizer: {precision: fp32}}")
    finished, models = canary("--config", tmp_path / "settings.yaml")
    assert (finished.returncode, verdicts(models)) == (3, {"m": "healthy", "tokenizer": "inconclusive"})
    assert models["tokenizer"]["reason"].endswith("No module named 'no_such_tokenizers'")
    finished, models = canary("--model=m")
    assert (finished.returncode, verdicts(models)) == (0, {"m": "healthy"})


@pytest.mark.slow
def test_an_ensemble_that_is_only_loaded_leaves_a_raised_limit_alone(repository, canary, tmp_path):
    write_model(repository, "chain_a", DIVERGENT, toy_config(1), reference=False)
    write_files(repository, ensemble(limit=1), "chain")
    reports = [f"--{kind}={tmp_path / kind}" for kind in ("html", "junit", "evidence")]
    finished, models = canary("--max-batch-size=8", "--seed=5", *reports)
    assert (finished.returncode, verdicts(models)) == (1, {"chain_a": "batch_divergent"})
    assert "Loading 'chain'" in finished.stderr
    assert f"triton-validator canary {repository} --model=chain_a --seed=5" in (tmp_path / "html").read_text()


@pytest.mark.parametrize("flag", ["--lint", "--no-lint"])
def test_warns_of_a_misspelt_model_in_the_settings(repository, canary, tmp_path, flag):
    write_model(repository, "detector", HEALTHY)
    (tmp_path / "settings.yaml").write_text("models: {detecter: {precision: fp16}}")
    finished, _ = canary(flag, "--config", tmp_path / "settings.yaml", "--model=detector", "--exclude=detector")
    assert finished.stderr.count("nearest model is `detector`") == 1


@pytest.mark.slow
def test_tests_above_a_cap_without_touching_the_files(repository, canary):
    write_model(repository, "fixed", HEALTHY, toy_config(1))
    write_model(repository, "larger", HEALTHY, toy_config(12), reference=False)
    write_model(repository, "chain_a", DIVERGENT, toy_config(1), reference=False)
    write_files(repository, ensemble(limit=1), "chain")
    write_files(repository, python(), "script")
    before = snapshot(repository)
    chosen = [f"--model={name}" for name in ("fixed", "larger", "chain", "script", "larger2")]
    finished, models = canary("--max-batch-size", 8, *chosen)
    sizes = {
        name: (model["verdict"], model["safe_batch_size"], model["max_batch_size"]) for name, model in models.items()
    }
    assert finished.returncode == 1
    assert sizes == {
        "fixed": ("healthy", 8, 8),
        "larger": ("healthy", 12, 12),
        "chain": ("batch_divergent", 2, 8),
        "script": ("inconclusive", None, 8),
        "larger2": ("inconclusive", None, None),
    }
    assert 8 in models["fixed"]["sizes_confirmed"]
    assert models["fixed"]["engine_sha256"] == hashlib.sha256(HEALTHY.to_plan()).hexdigest()
    assert snapshot(repository) == before


def test_a_failed_load_is_reported_in_tritons_words(repository, canary):
    write_model(repository, "good", HEALTHY, reference=False)
    write_model(repository, "too_small", StandIn(toy_onnx(), profiles=((1, 4),)))
    write_model(repository, "refused", HEALTHY, toy_config(2, "dynamic_batching { preferred_batch_size: 4 }"))
    finished, models = canary("--no-lint")
    assert finished.returncode == 3
    assert verdicts(models) == {"good": "healthy", "too_small": "inconclusive", "refused": "inconclusive"}
    assert "engine only supports max-batch 4" in models["too_small"]["reason"]
    # The load call's own error says only "failed to poll".
    assert "preferred size must be <= max batch size" in models["refused"]["reason"]


@pytest.mark.slow
def test_compares_a_version_with_the_one_it_replaces(repository, canary):
    new_versions = {
        # Its batch noise would be a fault if the old engine, which it matches closely alone, set the limit.
        "rebuilt": (StandIn(toy_onnx(), noise=1e-3, batch_noise=0.012), toy_config()),
        "changed": (WRONG, toy_config()),
        "single": (HEALTHY, toy_config(1)),
    }
    for name, (standin, config) in new_versions.items():
        write_model(repository, name, HEALTHY, config, version=1, reference=False)
        write_model(repository, name, standin, config, version=3, reference=False)
    finished, models = canary()
    assert finished.returncode == 3
    assert verdicts(models) == {"rebuilt": "healthy", "changed": "suspect", "single": "healthy"}
    assert models["rebuilt"]["reference"]["source"] == "version 1 of rebuilt"
    assert "--retrained" in models["changed"]["reason"]


@pytest.mark.slow
def test_a_retrained_version_is_not_compared(repository, canary):
    write_model(repository, "m", HEALTHY, version=1, reference=False)
    write_model(repository, "m", StandIn(toy_onnx(seed=1)), version=2, reference=False)
    finished, models = canary("--retrained")
    assert (finished.returncode, models["m"]["reference"]) == (0, None)


@pytest.mark.slow
def test_an_old_version_that_no_longer_loads_is_no_alarm(repository, canary):
    write_model(repository, "m", StandIn(toy_onnx(), profiles=((1, 2),)), version=1, reference=False)
    write_model(repository, "m", HEALTHY, version=2, reference=False)
    finished, models = canary()
    assert finished.returncode == 0 and "could not be compared with version 1" in models["m"]["reason"]


@pytest.mark.slow
def test_its_report_releases_a_cap(repository, canary, tmp_path):
    write_model(repository, "m", HEALTHY)
    assert run_cli("quarantine", "m", "--offline", "--repository", repository).returncode == 0
    for flags, exit_code in (([], 1), (["--max-batch-size=8"], 0)):
        (tmp_path / "canary.json").write_text(canary(*flags)[0].stdout)
        release = run_cli(
            "release", "m", "--offline", "--repository", repository, "--verified", tmp_path / "canary.json"
        )
        assert release.returncode == exit_code, release.stderr
    assert (repository / "m/config.pbtxt").read_text() == toy_config()


def test_lint_stops_it_before_any_server_starts(repository, canary):
    write_model(repository, "m", HEALTHY)
    (repository / ".git").mkdir()
    finished, models = canary()
    assert (finished.returncode, verdicts(models)) == (1, {".git": "inconclusive"})
    assert "stray-folder" in models[".git"]["reason"] and "Loading" not in finished.stderr


@pytest.mark.parametrize(
    ("extra", "flags"),
    [(None, []), ("", ["--exclude=m"]), ("", ["--model=n"]), ("sequence_batching {}", [])],
    ids=["empty", "excluded", "misspelt", "skipped"],
)
def test_never_passes_having_checked_nothing(repository, canary, extra, flags):
    if extra is not None:
        write_model(repository, "m", HEALTHY, toy_config(extra=extra))
    finished, _ = canary(*flags)
    assert finished.returncode == 3
    assert "error: nothing was checked" in finished.stderr


def test_a_server_that_does_not_start_is_explained(repository, canary):
    write_model(repository, "m", HEALTHY)
    finished, _ = canary("--server-arg=--no-such-flag")
    assert finished.returncode == 3
    assert "exited with status 1" in finished.stderr and "unrecognized option '--no-such-flag'" in finished.stderr


def test_reports_may_not_land_in_the_repository(repository, local_server):
    finished = run_cli("canary", repository, *local_server, "--evidence", repository / "evidence")
    assert finished.returncode == 2 and "inside the repository" in finished.stderr


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM], ids=lambda stop: stop.name)
def test_listens_on_loopback_alone_and_leaves_nothing_when_stopped(repository, local_server, stop):
    write_slow_model(repository)
    command = [sys.executable, "-m", "validator", "canary", repository, *local_server, "--server-arg=--allow-http=true"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: processes_naming(repository / "slow"))
            triton = min(processes_naming(f"--model-repository={repository}"))
            prefix = shared_memory_prefix(triton)
            hosts, regions = listening_hosts(triton), list(Path("/dev/shm").glob(f"{prefix}*"))
        finally:
            process.send_signal(stop)
        _, stderr = process.communicate(timeout=60)
    assert [host[-8:] for host in hosts] == ["0100007F"]
    assert process.returncode == 128 + stop and "Traceback" not in stderr
    assert wait_until(lambda: not processes_naming(repository))
    assert regions and not list(Path("/dev/shm").glob(f"{prefix}*"))


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["triton", "canary"])
def test_when_either_side_is_killed(repository, local_server, tmp_path, victim):
    write_slow_model(repository)
    command = [sys.executable, "-m", "validator", "canary", repository, *local_server]
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        wait_until(lambda: processes_naming(repository / "slow"))
        triton = min(processes_naming(f"--model-repository={repository}"))
        prefix = shared_memory_prefix(triton)
        os.kill(triton if victim == "triton" else process.pid, signal.SIGKILL)
        _, stderr = process.communicate(timeout=60)
    assert wait_until(lambda: triton not in processes_naming(repository))
    if victim == "triton":
        assert process.returncode == 3 and "Triton was ended by signal 9" in stderr
    # A Python backend process that was still starting does not notice that Triton is gone.
    with suppress(ProcessLookupError):
        os.killpg(triton, signal.SIGKILL)
    for region in Path("/dev/shm").glob(f"{prefix}*"):
        region.unlink()
