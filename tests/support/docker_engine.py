"""A real Docker engine of the tests' own, and an image that runs the real Triton.

The engine has its own socket, data, mounts and process tree, so several can run at once and none outlives its test.
"""

import contextlib
import fcntl
import io
import json
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import docker
import pytest

from tests.support.paths import PROJECT
from validator.demo.local_triton import cache_folder, triton_environment, triton_home, write_backends

_PACKAGES = ("docker.io", "containerd", "runc", "libseccomp2", "libdevmapper1.02.1")
_SYSTEM_FOLDERS = tuple(map(Path, ("/usr", "/bin", "/lib", "/lib64")))
_IMAGE = "triton-validator-test/tritonserver:stand-in"
_START_SECONDS = 120

# Run first in a new network namespace, whose loopback interface starts down.
_LOOPBACK_UP = "import fcntl, socket, struct; fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH14x', b'lo', 0x41))"


@dataclass(frozen=True)
class DockerRig:
    host: str
    """A value for DOCKER_HOST."""
    client: docker.DockerClient
    scratch: Path
    enter: tuple[str, ...]
    """Put before a command that must reach this engine's published ports. Empty with host networking."""

    @property
    def mounts(self):
        """What the image needs from this machine, as `SOURCE:TARGET:ro`. Give them to `volumes=` or `--volume`."""
        folders = {folder for folder in _SYSTEM_FOLDERS if folder.is_dir() and not folder.is_symlink()}
        folders |= {Path(sys.base_prefix), Path(sys.prefix), PROJECT, triton_home().parents[1]}
        folders.add(write_backends(self.scratch / "backends"))
        outermost = [folder for folder in folders if not folders.intersection(folder.parents)]
        return [f"{folder}:{folder}:ro" for folder in sorted(outermost)]

    def triton_image(self):
        """Its `tritonserver` is the real one, with the stand-in backends. It runs only with `mounts`."""
        if not self.client.images.list(_IMAGE):
            repository, tag = _IMAGE.split(":")
            self.client.api.import_image_from_data(self._root_file_system(), repository=repository, tag=tag)
        return _IMAGE

    def _root_file_system(self):
        home = triton_home()
        needed = ("LD_LIBRARY_PATH", "PATH", "OPENBLAS_NUM_THREADS")
        variables = [f"{name}={triton_environment(home)[name]}" for name in needed]
        server = [
            str(home / "bin/tritonserver"),
            f"--backend-directory={self.scratch / 'backends'}",
            f"--cache-directory={home / 'caches'}",
            "--backend-config=python,stub-timeout-seconds=120",
        ]
        script = f'#!/bin/sh\nexec {shlex.join(["env", *variables, *server])} "$@"\n'.encode()
        content = io.BytesIO()
        with tarfile.open(fileobj=content, mode="w") as archive:
            for link in filter(Path.is_symlink, _SYSTEM_FOLDERS):
                archive.add(link, link.name)
            folder = tarfile.TarInfo("tmp")
            folder.type, folder.mode = tarfile.DIRTYPE, 0o1777
            archive.addfile(folder)
            # /sbin is on Docker's default PATH, and no mount hides it.
            program = tarfile.TarInfo("sbin/tritonserver")
            program.size, program.mode = len(script), 0o755
            archive.addfile(program, io.BytesIO(script))
        return content.getvalue()


@contextlib.contextmanager
def private_docker(bridge=False):
    """Containers get the `host` or `none` network. With `bridge`, the engine has an ordinary bridge network too, in a
    network namespace of its own that `rig.enter` leads into."""
    _skip_unless_possible(bridge)
    binaries = _engine_binaries()
    # Not pytest's folder, whose path is too long for a socket.
    with tempfile.TemporaryDirectory(prefix="docker-rig-", dir="/tmp") as folder:
        scratch = Path(folder)
        engine = _start_engine(binaries, scratch, bridge)
        try:
            host = f"unix://{scratch}/docker.sock"
            with contextlib.closing(_connect(host, engine, scratch / "dockerd.log")) as client:
                enter = ("nsenter", f"--net=/proc/{engine.pid}/ns/net") if bridge else ()
                try:
                    yield DockerRig(host, client, scratch, enter)
                finally:
                    for container in client.containers.list(all=True, ignore_removed=True):
                        with contextlib.suppress(docker.errors.APIError):
                            container.remove(force=True)
        finally:
            engine.kill()
            engine.wait()
            _wait_for_quiet(scratch)


def _skip_unless_possible(bridge):
    if os.geteuid() != 0:
        pytest.skip("a private Docker engine needs root")
    for program in ("unshare", "nsenter", "setpriv", "apt-get", "dpkg"):
        if not shutil.which(program):
            pytest.skip(f"a private Docker engine needs {program}")
    if not bridge and Path("/sys/class/net/docker0").exists():
        pytest.skip("this machine has a docker0 interface, which an engine started with no bridge would delete")


def _engine_binaries():
    """Debian's packages, unpacked and not installed: installing would start a service."""
    unpacked = cache_folder() / "docker-engine"
    unpacked.parent.mkdir(parents=True, exist_ok=True)
    with (unpacked.parent / "docker-engine.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not unpacked.exists():
            with tempfile.TemporaryDirectory(dir=unpacked.parent) as folder:
                _download(Path(folder))
                for package in Path(folder).glob("*.deb"):
                    subprocess.run(["dpkg", "-x", package, Path(folder, "root")], check=True)
                Path(folder, "root").rename(unpacked)
    return unpacked


def _download(folder):
    def apt(*arguments):
        return subprocess.run(["apt-get", *arguments], cwd=folder, capture_output=True, text=True, check=False)

    if apt("download", *_PACKAGES).returncode == 0:
        return
    # A fresh machine has no package lists. These stay in the scratch folder.
    (folder / "lists/partial").mkdir(parents=True)
    own_lists = ("-o", f"Dir::State::Lists={folder / 'lists'}", "-o", f"Dir::Cache={folder}")
    apt(*own_lists, "update")
    if (download := apt(*own_lists, "download", *_PACKAGES)).returncode:
        pytest.skip(f"cannot download the Docker engine: {download.stderr.strip()[-300:]}")


def _start_engine(binaries, scratch, bridge):
    (scratch / "daemon.json").write_text(json.dumps({"deprecated-key-path": str(scratch / "key.json")}))
    dockerd = [
        "dockerd",
        f"--host=unix://{scratch}/docker.sock",
        f"--config-file={scratch}/daemon.json",
        f"--data-root={scratch}/data",
        f"--exec-root={scratch}/exec",
        f"--pidfile={scratch}/docker.pid",
        "--storage-driver=vfs",
        "--exec-opt=native.cgroupdriver=cgroupfs",
        "--iptables=false",
        "--ip-forward=false",
        "--ip-masq=false",
        *([] if bridge else ["--bridge=none"]),
    ]
    steps = [
        # An empty /run keeps the engine away from any containerd that the machine runs.
        "mount -t tmpfs tmpfs /run",
        *([shlex.join([sys.executable, "-c", _LOOPBACK_UP])] if bridge else []),
        shlex.join(dockerd),
        # The shell stays as process 1, to reap the engine's orphans.
        "true",
    ]
    namespaces = ["--mount", "--pid", "--fork", "--kill-child", "--mount-proc", *(["--net"] if bridge else [])]
    environment = {
        "PATH": f"{binaries}/usr/sbin:{binaries}/usr/bin:/usr/sbin:/usr/bin:/sbin:/bin",
        "LD_LIBRARY_PATH": ":".join(map(str, binaries.glob("**/*-linux-gnu"))),
    }
    with (scratch / "dockerd.log").open("wb") as log:
        return subprocess.Popen(
            ["setpriv", "--pdeathsig=KILL", "unshare", *namespaces, "sh", "-c", " && ".join(steps)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=environment,
            start_new_session=True,
        )


def _connect(host, engine, log):
    deadline = time.monotonic() + _START_SECONDS
    while engine.poll() is None and time.monotonic() < deadline:
        if "API listen on" in log.read_text(errors="replace"):
            return docker.DockerClient(base_url=host, timeout=120)
        time.sleep(0.1)
    pytest.skip(f"dockerd does not start here: {log.read_text(errors='replace')[-500:]}")


def _wait_for_quiet(scratch):
    """The kernel ends the engine's processes a moment after their parent, and until then they may write."""
    for _ in range(100):
        shutil.rmtree(scratch / "data", ignore_errors=True)
        shutil.rmtree(scratch / "exec", ignore_errors=True)
        if not (scratch / "data").exists() and not (scratch / "exec").exists():
            return
        time.sleep(0.1)
