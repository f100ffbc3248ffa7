"""A real S3 server (SeaweedFS) on loopback, and a relay through which the validator alone can lose it."""

import json
import os
import select
import socket
import socketserver
import subprocess
import threading
import uuid
from contextlib import suppress

import pytest
from obstore.exceptions import BaseError
from obstore.store import S3Store

from tests.support.product import wait_until
from tests.support.tools import conda_program
from validator.triton.process import free_port

BUCKET = "models"
READER = {"AWS_ACCESS_KEY_ID": "reader", "AWS_SECRET_ACCESS_KEY": "reader-secret"}
"""May list and read, and nothing else."""
_IDENTITIES = {"reader": ["Read", "List"], "lister": ["List"], "writer": ["Admin", "Read", "List", "Write"]}


class S3Server:
    def __init__(self, folder):
        identities = [
            {"name": name, "credentials": [{"accessKey": name, "secretKey": f"{name}-secret"}], "actions": actions}
            for name, actions in _IDENTITIES.items()
        ]
        (folder / "s3.json").write_text(json.dumps({"identities": identities}))
        free = set()
        while len(free) < 8:  # The kernel may offer a port twice.
            free.add(free_port())
        ports = {
            f"{part}.port{kind}": free.pop() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
        }
        flags = {
            **ports,
            "dir": folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.raftHashicorp": "true",  # It elects itself sooner.
            "master.volumeSizeLimitMB": 64,
            "volume.max": 32,
            "volume.minFreeSpace": 0,
            "s3.config": folder / "s3.json",
            "s3.port.iceberg": 0,
            "s3.localSocket": folder / "s3.sock",
            "filer.localSocket": folder / "filer.sock",
        }
        command = [conda_program("seaweedfs", "weed"), "server", "-s3", *(f"-{k}={v}" for k, v in flags.items())]
        self.port, self.log = ports["s3.port"], folder / "log"
        one_volume = {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}  # It waits 15 s before it makes more.
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(command, cwd=folder, env=os.environ | one_volume, stdout=log, stderr=log)
        self.store = S3Store(
            BUCKET,
            endpoint=f"http://127.0.0.1:{self.port}",
            access_key_id="writer",
            secret_access_key="writer-secret",
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )

    def wait(self):
        """An administrator's first upload makes the bucket."""

        def takes_uploads():
            assert self.process.poll() is None, self.log.read_text()[-3000:]
            with suppress(BaseError):
                return self.store.put("started", b"x" * 4096)

        wait_until(takes_uploads, 120)

    def stop(self):
        self.process.kill()
        self.process.wait()


class Relay(socketserver.ThreadingTCPServer):
    """Notes each request's first line. While `is_cut`, it drops every connection; while `hangs`, it never answers."""

    hangs = False
    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), None)
        self.target, self.port, self.is_cut, self.requests = port, self.server_address[1], False, []
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def finish_request(self, client, _address):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.target)) as server:
            while True:
                for end in select.select([client, server], [], [])[0]:
                    if not (data := end.recv(2**16)) or self.is_cut:
                        return
                    if end is client:
                        self.requests.append(data.partition(b" HTTP/")[0].decode(errors="replace"))
                    if not self.hangs:
                        (server if end is client else client).sendall(data)

    def reads_of(self, ending):
        return sum(request.endswith(ending) for request in self.requests)


class Prefix:
    """One test's repository. It is written in `folder`, and uploaded from there."""

    def __init__(self, s3, relay, folder):
        self.store, self.folder, self.name = s3.store, folder, f"team/{uuid.uuid4().hex}"
        self.for_triton = f"s3://127.0.0.1:{s3.port}/{BUCKET}/{self.name}"
        self.url = self.through(relay)

    def through(self, relay):
        return f"s3://127.0.0.1:{relay.port}/{BUCKET}/{self.name}"

    def upload(self, pattern="**/*"):
        for path in filter(lambda path: path.is_file(), self.folder.glob(pattern)):
            self.put(path.relative_to(self.folder), path.read_bytes())

    def put(self, key, content):
        self.store.put(f"{self.name}/{key}", content)

    def delete(self, key):
        self.store.delete(f"{self.name}/{key}")

    def listing(self):
        return self.store.list(self.name).collect()


def lose_bucket(relay, serve):
    relay.is_cut = True
    serve.json("/gate")  # It lists the bucket at once.


@pytest.fixture(autouse=True)
def as_reader(monkeypatch):
    for name, value in {**READER, "AWS_DEFAULT_REGION": "us-east-1"}.items():
        monkeypatch.setenv(name, value)
