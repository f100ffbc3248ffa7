"""A throwaway Triton as a child process, kept from writing into the repository.

Its Python backend leaves a __pycache__ beside each module that it imports, and ignores PYTHONDONTWRITEBYTECODE.
"""

import ctypes
import os
import shutil
import signal
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from validator.canary.launch import Launch, Throwaway, gpu_variables
from validator.core.errors import UsageError
from validator.core.processes import signals_held
from validator.lint.tensors import is_inside, label_path
from validator.repository.config import ConfigError, read_config
from validator.triton.process import LOOPBACK, TritonProcess, free_port

_PR_SET_PDEATHSIG = 1


def shield(repository: Path, mirror: Path) -> Path:
    """The path to serve. In the mirror, the folders that lead to Python code or to a copy are real, the rest links."""
    with_code = _folders_with_code(repository)
    models = (repository / folder for folder in with_code if len(folder.parts) == 1)
    copies = {path.relative_to(repository) for model in models for path in _never_linked(model)}
    real = with_code.union(*(path.parents for path in copies))
    for folder in sorted(real):
        (mirror / folder).mkdir()
        for entry in (repository / folder).iterdir():
            if (path := folder / entry.name) in copies:
                shutil.copy(entry, mirror / path)
            elif path not in real and entry.name != "__pycache__":
                (mirror / path).symlink_to(entry)
    return mirror if with_code else repository


def _never_linked(model: Path) -> Iterator[Path]:
    """Triton 26.07 refuses these if a link takes them out of their folder. Those that it would refuse stay links."""
    homes = {library: library.parent for library in (*model.glob("libtriton_*.so"), *model.glob("*/libtriton_*.so"))}
    for config in (model / "config.pbtxt", *model.glob("configs/*.pbtxt")):
        with suppress(ConfigError, OSError):
            names = (output.label_filename for output in read_config(config).output)
            homes |= {Path(os.path.normpath(label_path(model, name))): model for name in names}
    for path, home in homes.items():
        with suppress(OSError):
            if path.is_relative_to(model) and path.is_file() and os.access(path, os.R_OK) and is_inside(path, home):
                yield path


def _folders_with_code(repository: Path) -> set[Path]:
    found: set[Path] = set()
    for parent, folders, files in os.walk(repository, followlinks=True):
        here = Path(parent).relative_to(repository)
        if Path(parent).is_symlink() and any((repository / above).samefile(parent) for above in here.parents):
            folders.clear()  # A link back up the tree.
        elif any(name.endswith(".py") for name in files):
            found.update((here, *here.parents))
    return found


@contextmanager
def child_triton(launch: Launch, repository: Path) -> Iterator[Throwaway]:
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="canary-")))
        models = shield(repository, scratch / "models")
        with signals_held():
            triton = _spawn(launch, models, scratch / "triton.log")
            stack.callback(_kill, triton)
        yield triton


def _spawn(launch: Launch, models: Path, log_path: Path) -> TritonProcess:
    port, prctl = free_port(), ctypes.CDLL(None).prctl
    command = [*launch.command, *launch.triton_arguments(str(models), LOOPBACK, port)]
    variables = {**os.environ, **gpu_variables(launch.gpus), **launch.variables}
    try:
        # So that it frees the GPU even if we are killed outright.
        return TritonProcess(command, port, variables, log_path, lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL))
    except OSError as error:
        raise UsageError(
            f"--server-command: cannot run {command[0]}: {error.strerror}; "
            "in NVIDIA's image it is /opt/tritonserver/bin/tritonserver"
        ) from None


def _kill(triton: TritonProcess) -> None:
    with signals_held():
        triton.kill()
