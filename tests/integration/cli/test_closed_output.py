"""A reader that leaves, as `| head -1` does, changes neither the files nor the exit code."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.graphs import write_served
from tests.support.in_process import TOY
from tests.support.paths import PROJECT
from tests.support.simulated_compiler import Bug
from validator.demo.standin import StandIn

COMMAND = [sys.executable, "-m", "validator"]


def run_unread(command, *streams):
    """The reader has left before the first line, so no test depends on timing."""
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as unread:
        targets = {name: unread if name in streams else subprocess.PIPE for name in ("stdout", "stderr")}
        return subprocess.run(list(map(str, command)), cwd=PROJECT, text=True, timeout=240, **targets)


def test_lint_keeps_its_file_and_passes(repository, tmp_path):
    write_served(repository, "good", StandIn(TOY))
    done = run_unread([*COMMAND, "lint", repository, "--json", tmp_path / "r.json"], "stdout")
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads((tmp_path / "r.json").read_text())


def test_an_error_that_nobody_reads_keeps_its_exit_code():
    assert run_unread([*COMMAND, "check", "--no-such-flag"], "stderr").returncode == 2


@pytest.mark.parametrize(("config", "code"), [("", 2), ("max_batch_size: -1", 1)])
def test_output_lost_to_a_full_disk_is_an_error_that_hides_no_fault(config, code, repository, tmp_path):
    folder = write_served(repository, "m", StandIn(TOY))
    if config:
        (folder / "config.pbtxt").write_text(config)
    with Path("/dev/full").open("w") as full:
        command = [*COMMAND, "lint", repository, "--json", tmp_path / "r.json"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, timeout=240)
    assert (done.returncode, done.stderr) == (code, "error: cannot write standard output: No space left on device\n")
    assert json.loads((tmp_path / "r.json").read_text())


@pytest.mark.slow
def test_check_keeps_its_reports_and_passes(repository, tmp_path, start_triton):
    write_served(repository, "good", StandIn(TOY))
    files = ["--json", tmp_path / "r.json", "--junit", tmp_path / "r.xml"]
    done = run_unread([*COMMAND, "check", "--triton", start_triton().address, *files], "stdout", "stderr")
    assert done.returncode == 0
    assert [model["verdict"] for model in json.loads((tmp_path / "r.json").read_text())["models"]] == ["healthy"]
    assert "good" in (tmp_path / "r.xml").read_text()


@pytest.mark.slow
def test_a_search_outlives_its_reader(tmp_path):
    (tmp_path / "net.onnx").write_bytes(TOY)
    flags = ["--max-batch-size", 4, "--output", tmp_path / "out", "--json", tmp_path / "r.json"]
    done = run_unread(Bug(pair=("Conv", "Relu")).command("repair", tmp_path / "net.onnx", *flags), "stdout", "stderr")
    assert (done.returncode, json.loads((tmp_path / "r.json").read_text())["status"]) == (0, "healthy")
