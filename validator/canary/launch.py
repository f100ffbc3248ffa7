"""How the throwaway Triton is to be started, and what its log says went wrong."""

import itertools
import os
import re
import shlex
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, TypeVar

from validator.core.errors import UsageError, ValidatorError
from validator.triton.process import LISTENING

_OTHER_LISTENERS = ("--allow-sagemaker", "--allow-vertex-ai")
_GPU_ID = r"(?:[0-9]+|(?:GPU|MIG)-[\w/-]+)"

_CHATTER = re.compile(r"I\d{4} |\S+Z I |[+|]|\s*$")
"""Information in either of Triton's log formats, and the tables that go with it."""
_LINES = 20
_LINE_LENGTH = 1000
_LAG_SECONDS = 3
_Answer = TypeVar("_Answer")


class StartFailed(ValidatorError):
    """There is no Triton to check the repository on."""


class Throwaway(Protocol):
    """A Triton that has been started, and may not listen yet."""

    def address(self) -> str: ...

    def log(self) -> str: ...

    def why_ended(self) -> str | None:
        """None while it runs."""


@dataclass(frozen=True)
class Volume:
    source: Path
    target: str
    read_only: bool = True


@dataclass(frozen=True)
class Launch:
    """Has either an image or a command."""

    image: str | None = None
    command: tuple[str, ...] = ()
    arguments: tuple[str, ...] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    volumes: tuple[Volume, ...] = ()
    gpus: tuple[str, ...] | None = None
    """Device numbers or UUIDs. None stands for all."""
    network: str | None = None

    def __post_init__(self) -> None:
        if bool(self.image) == bool(self.command):
            raise UsageError(
                "give either --image, the Triton image that will serve these models, "
                "or --server-command, to start a tritonserver that is installed here"
            )
        if self.command and (self.volumes or self.network):
            raise UsageError("--volume and --network need --image; --server-command already sees this machine")
        for word in (*self.command, *self.arguments):
            flag, _, value = word.partition("=")
            if flag in _OTHER_LISTENERS and value.lower() not in ("false", "0", "off"):
                raise UsageError(f"{flag} would open the throwaway Triton to the network; leave it out")

    def flag_value(self, flag: str) -> str | None:
        """What the user gave Triton for this flag, in either of its two spellings."""
        values = self._flag_values(flag)
        return values[-1] if values else None

    def _flag_values(self, flag: str) -> list[str]:
        words = (*self.command, *self.arguments)
        parts = [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]
        return [value for word, value in itertools.pairwise(parts) if word == flag]

    @property
    def default_max_batch_size(self) -> int | None:
        """For ONNX Runtime's models. A setting for that backend beats one for all."""
        given = dict(value.partition("=")[::2] for value in self._flag_values("--backend-config"))
        size = given.get("onnxruntime,default-max-batch-size", given.get("default-max-batch-size", ""))
        return int(size) if re.fullmatch("[0-9]{1,9}", size) else None

    def triton_arguments(self, repository: str, host: str, port: int) -> list[str]:
        """Ours come last, where they beat the ports and modes of a command line pasted from production."""
        return [
            *self.arguments,
            f"--model-repository={repository}",
            "--model-control-mode=explicit",
            "--allow-http=false",
            "--allow-metrics=false",
            "--allow-grpc=true",
            "--grpc-use-ssl=false",
            f"--grpc-address={host}",
            f"--grpc-port={port}",
            "--log-info=true",
            "--log-error=true",
            "--log-file=",
        ]


def parse_words(flag: str, text: str) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(text))
    except ValueError as error:
        raise UsageError(f"{flag}: {str(error).lower()}; quote it as for a shell") from None


def parse_variables(entries: Sequence[str]) -> dict[str, str]:
    """As for Docker, a bare name passes on its value here, which keeps a secret off the command line."""
    variables = {}
    for entry in entries:
        name, equals, value = entry.partition("=")
        if not name or not (equals or name in os.environ):
            raise UsageError(f"--env {name}: give NAME=VALUE, or the name of a variable that is set")
        variables[name] = value if equals else os.environ[name]
    return variables


def parse_volume(text: str, repository: Path) -> Volume:
    source, target, mode, *rest = [*text.split(":"), "", ""]
    if not source or not target.startswith("/") or mode not in ("", "ro", "rw") or any(rest):
        raise UsageError(f"--volume {text}: write SOURCE:/TARGET, with :rw after it if Triton must write there")
    path, repository = Path(source).expanduser().resolve(), repository.resolve()
    if not os.access(path, os.F_OK):
        raise UsageError(f"--volume {text}: {path} does not exist")
    if mode == "rw" and (path.is_relative_to(repository) or repository.is_relative_to(path)):
        raise UsageError(f"--volume {text} would let Triton write into the repository; leave out :rw")
    return Volume(path, target, read_only=mode != "rw")


def parse_gpus(text: str) -> tuple[str, ...] | None:
    choice = text.strip("\"' ").removeprefix("device=").replace(" ", "")
    if choice.lower() in ("all", "none"):
        return None if choice.lower() == "all" else ()
    if not re.fullmatch(f"{_GPU_ID}(,{_GPU_ID})*", choice):
        raise UsageError(f"--gpus {text}: give all, none, or the numbers or UUIDs that nvidia-smi lists, such as 0,1")
    return tuple(choice.split(","))


def gpu_variables(gpus: tuple[str, ...] | None) -> dict[str, str]:
    """Confines a process on this machine to these GPUs, numbered as nvidia-smi and Docker number them."""
    return {} if gpus is None else {"CUDA_VISIBLE_DEVICES": ",".join(gpus), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def wait_for_address(triton: Throwaway, seconds: float) -> str:
    deadline = time.monotonic() + seconds
    while LISTENING not in triton.log():
        if ending := triton.why_ended():
            raise StartFailed(_with_log(f"Triton {ending} before it served anything", triton))
        if time.monotonic() > deadline:
            raise StartFailed(_with_log(f"Triton did not start in {seconds:g} s; raise `load_timeout`", triton))
        time.sleep(0.1)
    return triton.address()


def _with_log(message: str, triton: Throwaway) -> str:
    log = triton.log()
    lines = _complaints(log) or log.splitlines()[-_LINES:]
    return "\n  ".join([f"{message}. The end of its log:", *lines]) if lines else f"{message}, and logged nothing"


def complaints_since(triton: Throwaway, offset: int) -> list[str]:
    """Docker passes a line on a moment after Triton wrote it."""
    return _soon(lambda: _complaints(triton.log()[offset:]))


def explain_silence(triton: Throwaway, error: str) -> str:
    """A crashed Triton closes its connections a moment before it can be seen to have ended."""
    ending = _soon(triton.why_ended)
    return _with_log(f"Triton {ending}" if ending else error, triton)


def _soon(ask: Callable[[], _Answer]) -> _Answer:
    deadline = time.monotonic() + _LAG_SECONDS
    while not (answer := ask()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return answer


def _complaints(log: str) -> list[str]:
    lines = [line[:_LINE_LENGTH] for line in log.splitlines() if not _CHATTER.match(line)]
    # A bad flag is named first, and followed by pages of usage.
    return lines if len(lines) <= _LINES else [*lines[:3], "...", *lines[4 - _LINES :]]
