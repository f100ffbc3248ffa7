"""Canary refuses a Docker engine that may be on another machine, however it was chosen."""

import os
import socket

import pytest
from docker.context import ContextAPI

from tests.support.lint_cases import engine, write_files
from validator.canary.container import container_triton
from validator.canary.launch import Launch, StartFailed
from validator.core.errors import UsageError


@pytest.fixture(autouse=True)
def own_docker_settings(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("DOCKER_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setattr("validator.canary.container._DOCKER_SECONDS", 1)
    # Should a test's own choice be passed over, this keeps it from the machine's engine.
    monkeypatch.setattr("docker.utils.utils.DEFAULT_UNIX_SOCKET", f"http+unix://{tmp_path}/default.sock")
    (tmp_path / "config.json").write_text("{}")


@pytest.fixture
def elsewhere():
    """Our own loopback port, under a spelling that canary takes for another machine. Nothing may connect to it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"127.1:{listener.getsockname()[1]}"
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def start(repository):
    with container_triton(Launch(image="any"), write_files(repository, engine())):
        pytest.fail("there is no engine to start it")


@pytest.mark.parametrize("chosen_by", ["config.json", "DOCKER_CONTEXT"])
def test_a_remote_context(repository, elsewhere, monkeypatch, chosen_by):
    ContextAPI.create_context("builder", host=f"tcp://{elsewhere}", skip_tls_verify=True)
    if chosen_by == "config.json":
        ContextAPI.set_current_context("builder")
    else:
        monkeypatch.setenv(chosen_by, "builder")
    with pytest.raises(UsageError, match="the Docker context 'builder' names another machine"):
        start(repository)


@pytest.mark.parametrize("scheme", ["tcp://", ""])
def test_a_remote_host(repository, elsewhere, monkeypatch, scheme):
    monkeypatch.setenv("DOCKER_HOST", scheme + elsewhere)
    with pytest.raises(UsageError, match="DOCKER_HOST names another machine"):
        start(repository)


def test_a_local_host_beats_a_remote_context(repository, elsewhere, monkeypatch, tmp_path):
    ContextAPI.create_context("builder", host=f"tcp://{elsewhere}", skip_tls_verify=True)
    ContextAPI.set_current_context("builder")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent.sock")
    with pytest.raises(StartFailed, match="cannot reach Docker"):
        start(repository)


def test_a_local_context_passes_and_a_damaged_or_missing_one_is_named(repository, monkeypatch, tmp_path):
    ContextAPI.create_context("desktop", host=f"unix://{tmp_path}/absent.sock")
    monkeypatch.setenv("DOCKER_CONTEXT", "desktop")
    with pytest.raises(StartFailed, match="cannot reach Docker"):
        start(repository)
    (description,) = tmp_path.rglob("meta.json")
    for spoil in (lambda: description.write_text("{"), description.unlink):
        spoil()
        with pytest.raises(UsageError, match="context 'desktop' is missing or damaged"):
            start(repository)
