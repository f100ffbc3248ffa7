"""A real Triton behind TLS, mutual TLS and a restricted-protocol header."""

import json
import subprocess
import sys
import urllib.request

import pytest
import yaml

from tests.support.lint_cases import onnx_model, write_files
from tests.support.product import NO_AUTO_COMPLETE, run_cli, wait_until
from tests.support.quarantine import FAULTY, LOAD_ALL, command
from tests.support.tls import GROUPS, SECRET, tls_arguments
from validator.demo.local_triton import LocalTriton
from validator.demo.toy_model import write_model
from validator.triton.process import free_port


def secured_arguments(keys):
    mutual = ["--grpc-use-ssl-mutual=true", f"--grpc-root-cert={keys}/client.pem"]
    return [*tls_arguments(keys), *mutual, f"--grpc-restricted-protocol={GROUPS}:admin={SECRET}"]


@pytest.fixture(scope="module")
def triton(keys, tmp_path_factory):
    folder = tmp_path_factory.mktemp("secured")
    write_model(folder / "models", "m", FAULTY)
    arguments = [*secured_arguments(keys), LOAD_ALL]
    with LocalTriton(folder / "models", folder / "scratch", "explicit", [*arguments, NO_AUTO_COMPLETE]) as started:
        yield started


@pytest.fixture
def settings_file(triton, keys, tmp_path):
    def write(**changes):
        values = {
            "triton": triton.address,
            "tls_ca": f"{keys}/server.pem",
            "tls_server_name": "triton.test",
            "tls_certificate": f"{keys}/client.pem",
            "tls_key": f"{keys}/client.key",
            "headers": {"Admin": {"file": f"{keys}/token"}},
        }
        (tmp_path / "settings.yaml").write_text(yaml.safe_dump(values | changes))
        return tmp_path / "settings.yaml"

    return write


def require_no_secret(keys, *texts):
    key_line = (keys / "client.key").read_text().splitlines()[1]
    assert not any(SECRET in text or key_line in text for text in texts)


def test_plain_tls(keys, repository, start_triton, settings_file):
    write_model(repository, "m", FAULTY)
    address = start_triton("none", *tls_arguments(keys)).address
    settings = settings_file(triton=address, tls_certificate=None, tls_key=None, headers=None)
    assert command("check", "--config", settings)[0] == 1


@pytest.mark.parametrize(
    ("changes", "expected", "advice"),
    [
        ({"tls_certificate": None, "tls_key": None}, 3, "tls_*"),
        ({"tls_server_name": "other.test"}, 3, "tls_*"),
        ({"tls_certificate": None, "tls_key": None, "tls_ca": None}, 3, "tls: true"),
        ({"headers": None}, 3, "`headers`"),
        ({"headers": {"admin": {"env": "WRONG_TOKEN"}}}, 3, "`headers`"),
        ({"headers": {"admin": {"env": "TWO_LINES"}}}, 2, "one line"),
        ({"headers": {"admin": SECRET}}, 2, "{file: PATH}"),
        ({"headers": {"admin": {"env": SECRET}}}, 2, "headers.admin"),
        ({"headers": {"admin": {"file": SECRET}}}, 2, "headers.admin"),
        ({"tls_key": f"-----BEGIN PRIVATE KEY-----\n{SECRET}"}, 2, "tls_key"),
    ],
)
def test_each_mistake_is_explained_without_the_secret(keys, settings_file, monkeypatch, changes, expected, advice):
    monkeypatch.setenv("WRONG_TOKEN", SECRET + "x")
    monkeypatch.setenv("TWO_LINES", f"{SECRET}\n{SECRET}")
    code, output = command("quarantine", "m", "--dry-run", "--config", settings_file(**changes))
    assert (code, advice in output) == (expected, True), output
    require_no_secret(keys, output)


def test_a_second_triton_gets_its_own_credentials_and_none_of_ours(keys, start_triton, settings_file, tmp_path):
    """It asks for the same header and certificate as ours, so it answers only if they are sent."""
    repository = write_files(tmp_path / "second", onnx_model(), "source")
    second = start_triton("none", *secured_arguments(keys), repository=repository)
    ours = yaml.safe_load(settings_file().read_text()) | {"triton": second.address}

    def check(*without, **changes):
        reference = {"model": "source", **{key: ours[key] for key in ours if key not in without}, **changes}
        settings = settings_file(defaults={"reference": reference})
        _, output = command("check", "--config", settings, "--json", tmp_path / "check.json")
        require_no_secret(keys, output)
        (result,) = json.loads((tmp_path / "check.json").read_text())["models"]
        return result["reference"] and result["reference"]["source"], result["reason"]

    for without, refusal in (
        (set(ours) - {"triton"}, "cannot reach"),
        (("headers",), "protocol is restricted"),
        (("tls_certificate", "tls_key"), "cannot reach"),
    ):
        source, reason = check(*without)
        assert (source, refusal in reason, "inside `reference`" in reason) == (None, True, True), reason
    assert "reference.headers.admin: its variable" in check(headers={"admin": {"env": SECRET}})[1]
    assert check()[0] == f"model source v1 on {second.address}"


def test_checking_serving_and_capping_leave_the_secret_nowhere(triton, keys, settings_file, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", SECRET)
    out = tmp_path / "out"
    flags = ["--config", settings_file(headers={"admin": {"env": "TOKEN"}}), "--repository", triton.repository]
    reports = [f"--{kind}={out / kind}" for kind in ("json", "junit", "html", "evidence")]
    checked = run_cli("check", *flags, *reports)
    assert checked.returncode == 1, checked.stderr
    listen = f"127.0.0.1:{free_port()}"

    def get(route):
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{listen}/{route}") as reply:
                return reply.read().decode()
        except OSError:
            return ""

    with (out / "serve.log").open("w") as log:
        arguments = [
            sys.executable,
            "-m",
            "validator",
            "serve",
            *flags,
            "--listen",
            listen,
            "--state-dir",
            out / "state",
        ]
        sidecar = subprocess.Popen(arguments, stdout=log, stderr=log)
        try:
            wait_until(lambda: 'triton_validator_quarantined{model="m"} 1' in get("metrics"), 120)
            pages = [get("metrics"), get("verdicts")]
        finally:
            sidecar.terminate()
            sidecar.wait()
    assert json.loads(pages[1])["models"][0]["verdict"] == "batch_divergent"
    code, released = command("release", "m", "--force", *flags, "--state-dir", out / "state")
    assert code == 0
    files = [path.read_text(errors="replace") for path in out.rglob("*") if path.is_file()]
    assert len(files) > 6
    require_no_secret(keys, checked.stdout, checked.stderr, released, *pages, *files)
