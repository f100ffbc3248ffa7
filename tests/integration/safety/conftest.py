"""These tests use only the command line, HTTP and a real Triton. The engines and their faults are simulated."""

import pytest

from tests.support.quarantine import command


@pytest.fixture
def cli(repository, tmp_path):
    """cli(verb, *arguments, triton=None) runs a command on the sidecar's state. Returns (exit code, output)."""

    def run(verb, *arguments, triton=None):
        where = ["--triton", triton.address] if triton else ["--offline"] * (verb in ("quarantine", "release"))
        repositories = ["--repository", repository] * (verb != "incident")
        return command(verb, "--state-dir", tmp_path / "sidecar/state", *repositories, *where, *arguments)

    return run
