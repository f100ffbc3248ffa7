"""Configs near the size limit. Work that grows with the square of their length would take many minutes."""

import pytest

from tests.support.graphs import accelerated
from tests.support.lint_cases import engine, onnx_model, write_files
from tests.support.product import run_cli
from validator.repository.config import read_config

SECONDS = 40
PAIRS = 500_000
BACKSLASHES = 'parameters { key: "k" value { string_value: "\\xa' + "\\\\" * PAIRS + '" } }'
LINTED = {
    "escaped backslashes": (engine(BACKSLASHES), 0),
    "a string that never ends": ({**engine(), "@/config.pbtxt": '"' + '\\"' * PAIRS + "\r"}, 1),
    "one mistake many times": (engine(f"dynamic_batching {{ preferred_batch_size: [{'+1,' * 5000}1] }}"), 1),
}


@pytest.mark.parametrize(("files", "errors"), LINTED.values(), ids=LINTED)
def test_lint(repository, files, errors):
    done = run_cli("lint", write_files(repository, files), timeout=SECONDS)
    assert f"1 model, {errors} error" in done.stdout[-100:]


def test_a_cap_keeps_the_long_string(repository):
    write_files(repository, engine(BACKSLASHES))
    flags = ["--offline", "--triton=127.0.0.1:0", "--repository", repository, "--max-batch-size=1"]
    run_cli("quarantine", "m", *flags, timeout=SECONDS)
    capped = read_config(repository / "m/config.pbtxt")
    assert (capped.max_batch_size, capped.parameters["k"].string_value == "\n" + "\\" * PAIRS) == (1, True)


@pytest.mark.slow
@pytest.mark.parametrize("shapes", [" " * PAIRS, "x:" + "1" * PAIRS], ids=["spaces", "digits"])
def test_check_reads_a_long_profile_as_none(repository, start_triton, shapes):
    write_files(repository, onnx_model(accelerated(trt_profile_min_shapes=shapes)))
    done = run_cli("check", "--triton", start_triton().address, "--json", "-", timeout=SECONDS)
    assert (done.returncode, "allow_rebuild" in done.stdout) == (3, True), done.stderr[-500:]
