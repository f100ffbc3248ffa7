"""Restart Triton's container, for a change that mode none would otherwise leave pending."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

import docker
from docker.models.containers import Container

from validator.core.errors import TritonUnreachable, ValidatorError
from validator.core.processes import wait_for
from validator.core.settings import Settings
from validator.triton.server import TritonServer

_STOP_SECONDS = 40
"""Triton gives requests in flight 30 seconds."""


class RestartFailed(ValidatorError):
    """Docker would not do it."""


def restart(settings: Settings, server: TritonServer) -> bool:
    """False if Triton exits instead of coming back."""
    with _container(settings) as container:
        container.restart(timeout=_STOP_SECONDS)
        container.reload()
        crashes = container.attrs["RestartCount"]

        def exited() -> bool:
            container.reload()
            return container.status != "running" or container.attrs["RestartCount"] > crashes

        wait_for(lambda: _answers(server) or exited(), settings.load_timeout)
        return not exited()


def require_container(settings: Settings) -> None:
    with _container(settings):
        pass


@contextmanager
def _container(settings: Settings) -> Iterator[Container]:
    try:
        client = docker.DockerClient(settings.docker_host) if settings.docker_host else docker.from_env()
        with closing(client):
            container = client.containers.get(settings.restart_container or "")
            yield container
    except (docker.errors.DockerException, OSError) as error:
        raise RestartFailed(
            f"cannot restart the container {settings.restart_container}: {error}. "
            "Check `restart_container` and `docker_host`, or restart Triton yourself"
        ) from None


def _answers(server: TritonServer) -> bool:
    try:
        server.index()
    except TritonUnreachable:
        return False
    return True
