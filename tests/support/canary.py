"""What a canary must leave as it found it: files, processes and ports."""

import shlex
from contextlib import suppress
from pathlib import Path

from validator.demo.local_triton import triton_environment, triton_home, write_backends
from validator.demo.standin import StandIn
from validator.demo.toy_model import toy_onnx, write_model


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


def write_slow_model(repository):
    """Its check outlasts any test."""
    write_model(repository, "slow", StandIn(toy_onnx(), seconds=20), reference=False)


def processes_naming(text):
    """The ids of the live processes that have this in their command line."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if str(text).encode() in (folder / "cmdline").read_bytes():
                found.append(int(folder.name))
    return found


def listening_hosts(pid):
    """Each address on which this process listens, in the kernel's hexadecimal."""
    sockets = set()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            sockets.add(link.readlink().name)
    tables = [table for name in ("tcp", "tcp6") if (table := Path(f"/proc/{pid}/net/{name}")).exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return [row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]


def local_server(folder):
    home = triton_home()
    command = [str(home / "bin/tritonserver"), f"--backend-directory={write_backends(folder / 'backends')}"]
    command.append("--backend-config=python,stub-timeout-seconds=120")
    variables = [f"--env={name}={triton_environment(home)[name]}" for name in ("LD_LIBRARY_PATH", "PATH")]
    return shlex.join(["--server-command", shlex.join(command), *variables, "--gpus=none"])
