"""Keys, and the arguments that put Triton behind TLS and restricted protocols."""

import shutil
import subprocess

import pytest

SECRET = "made-up-for-this-test-7f3a"
GROUPS = "health,metadata,inference,model-config,model-repository,statistics"


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("openssl, which makes the certificates, is not installed")
    folder = tmp_path_factory.mktemp("keys")
    for name in ("server", "client"):
        request = (
            f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 -subj /CN={name} "
            f"-addext subjectAltName=DNS:triton.test -keyout {name}.key -out {name}.pem"
        )
        subprocess.run(["openssl", *request.split()], cwd=folder, check=True, capture_output=True)
    (folder / "token").write_bytes(b"\xef\xbb\xbf" + SECRET.encode() + b"\r\n")
    return folder


def tls_arguments(keys):
    return [f"--grpc-server-cert={keys}/server.pem", f"--grpc-server-key={keys}/server.key", "--grpc-use-ssl=true"]
