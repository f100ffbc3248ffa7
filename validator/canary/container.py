"""A throwaway Triton in a Docker container."""

import logging
import os
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

import docker
from docker.context import ContextAPI
from docker.context.config import get_current_context_name
from docker.errors import APIError, DockerException, ImageNotFound, NotFound
from docker.models.containers import Container
from docker.models.images import Image
from docker.types import DeviceRequest, LogConfig, Mount
from docker.utils import parse_host

from validator.canary.launch import Launch, StartFailed, Throwaway
from validator.core.errors import UsageError
from validator.core.processes import signals_held
from validator.triton.process import LOOPBACK, free_port

LABEL = "triton-validator.canary"
_MODELS = "/models"
_GRPC_PORT = 8001
_DOCKER_SECONDS = 120
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Running:
    container: Container
    host_port: int | None
    """None where Docker chose the port."""

    def address(self) -> str:
        with _asking("ask Docker about the container"):
            self.container.reload()
        if self.host_port:
            return f"{LOOPBACK}:{self.host_port}"
        if not (published := self.container.ports.get(f"{_GRPC_PORT}/tcp")):
            raise StartFailed("Docker published no port for the container; use --network host")
        return f"{LOOPBACK}:{published[0]['HostPort']}"

    def log(self) -> str:
        with _asking("read the container's log"):
            return self.container.logs().decode(errors="replace")

    def why_ended(self) -> str | None:
        with _asking("ask Docker about the container"):
            self.container.reload()
        state = self.container.attrs["State"]
        if state["Running"]:
            return None
        return "ran out of memory" if state["OOMKilled"] else f"exited with status {state['ExitCode']}"


@contextmanager
def container_triton(launch: Launch, repository: Path) -> Iterator[Throwaway]:
    require_local_engine(*_chosen_engine())
    with ExitStack() as stack:
        with _asking("reach Docker", "start it, set DOCKER_HOST, or use --server-command"):
            client = stack.enter_context(closing(docker.from_env(timeout=_DOCKER_SECONDS)))
            network = launch.network or _usual_network(client)
        image = _image(client, str(launch.image))
        host_port = free_port() if network == "host" else None
        name = f"triton-validator-canary-{uuid.uuid4().hex[:12]}"
        with _asking("start the container"):
            # By name, because a call that timed out may still have made the container.
            stack.callback(_remove, client, name)
            options = _options(launch, repository, image, host_port)
            container = client.containers.create(image, name=name, network_mode=network, **options)
            container.start()
        yield _Running(container, host_port)


def _chosen_engine() -> tuple[str, str]:
    """The address that `docker.from_env` will take, and what chose it."""
    if host := os.environ.get("DOCKER_HOST"):
        return host, "DOCKER_HOST"
    name = os.environ.get("DOCKER_CONTEXT") or get_current_context_name()
    try:
        context = ContextAPI.get_context(name)
    except Exception:  # For a damaged file, the library raises a bare `Exception`.
        context = None
    if context is None:
        raise UsageError(f"the Docker context {name!r} is missing or damaged; choose another, or set DOCKER_HOST")
    return context.Host or "", f"the Docker context {name!r}"


def require_local_engine(docker_host: str, chosen_by: str = "DOCKER_HOST") -> None:
    try:
        address = urlsplit(parse_host(docker_host))
    except (DockerException, ValueError):
        raise UsageError(f"{chosen_by} gives no address of a Docker engine; write it like unix:///PATH") from None
    if address.scheme in ("ssh", "http", "https") and address.hostname not in ("localhost", LOOPBACK, "::1"):
        raise UsageError(
            f"{chosen_by} names another machine, which has neither this repository nor this loopback interface; "
            "run canary on that machine, or inside the Triton image with --server-command"
        )


def _usual_network(client: docker.DockerClient) -> str:
    return "bridge" if any(network.name == "bridge" for network in client.networks.list()) else "host"


def _image(client: docker.DockerClient, name: str) -> Image:
    with _explained(f"get the image {name}", "check --image, or pull it first"):
        try:
            return client.images.get(name)
        except ImageNotFound:
            _log.info("Pulling %s", name)
            return client.images.pull(name)


def _options(launch: Launch, repository: Path, image: Image, host_port: int | None) -> dict[str, Any]:
    # On a bridge, Triton must listen on the container's own interface, which Docker publishes on loopback alone.
    listen = (LOOPBACK, host_port) if host_port else ("0.0.0.0", _GRPC_PORT)
    entrypoint = image.attrs.get("Config", {}).get("Entrypoint") or []
    # NVIDIA's entry point runs its arguments. A derived image may have made Triton itself the entry point.
    program = [word for word in entrypoint if PurePosixPath(word).name == "tritonserver"]
    return {
        "entrypoint": entrypoint[: entrypoint.index(program[0]) + 1] if program else None,
        "command": [*([] if program else ["tritonserver"]), *launch.triton_arguments(_MODELS, *listen)],
        "ports": {} if host_port else {f"{_GRPC_PORT}/tcp": (LOOPBACK, None)},
        "mounts": [
            Mount(_MODELS, str(repository), "bind", read_only=True),
            *(Mount(volume.target, str(volume.source), "bind", volume.read_only) for volume in launch.volumes),
        ],
        # Where NVIDIA's runtime is the default, the image's own variable would hand it every GPU.
        "environment": {**({"NVIDIA_VISIBLE_DEVICES": "void"} if launch.gpus == () else {}), **launch.variables},
        "device_requests": device_requests(launch.gpus),
        "shm_size": "1g",
        # The engine's default driver may keep no log that can be read back.
        "log_config": LogConfig(type="json-file"),
        "labels": {LABEL: str(repository)},
    }


def device_requests(gpus: tuple[str, ...] | None) -> list[DeviceRequest]:
    if gpus is None:
        return [DeviceRequest(count=-1, capabilities=[["gpu"]])]
    return [DeviceRequest(device_ids=list(gpus), capabilities=[["gpu"]])] if gpus else []


def _remove(client: docker.DockerClient, name: str) -> None:
    with signals_held():
        try:
            client.api.remove_container(name, v=True, force=True)
        except NotFound:
            pass
        except (DockerException, OSError) as error:
            _log.warning("The container could not be removed (%s). Run: docker rm --force %s", error, name)


@contextmanager
def _asking(action: str, advice: str = "") -> Iterator[None]:
    """For all but a pull, which is long. An exit in mid-call can leave the client's connection pool locked for good."""
    with signals_held(), _explained(action, advice):
        yield


@contextmanager
def _explained(action: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except (DockerException, OSError) as error:
        cause = str(error.explanation if isinstance(error, APIError) else error)
        if "could not select device driver" in cause or "failed to discover GPU vendor" in cause:
            advice = "install the NVIDIA Container Toolkit, or use --gpus none for models that need no GPU"
        raise StartFailed(f"cannot {action}: {cause}" + (f"; {advice}" if advice else "")) from None
