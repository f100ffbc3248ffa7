"""A reference on another real Triton, behind TLS. The engine is simulated."""

import pytest
import yaml

from tests.support.lint_cases import onnx_model, write_files
from tests.support.tls import GROUPS, SECRET, tls_arguments
from validator.demo.standin import Fault, StandIn
from validator.demo.toy_model import toy_onnx, write_model


@pytest.mark.slow
def test_the_second_triton_has_its_own_tls(repository, canary, start_triton, keys, tmp_path):
    write_model(repository, "m", StandIn(toy_onnx(), (Fault(from_size=1),)), reference=False)
    second = start_triton("none", *tls_arguments(keys), repository=write_files(tmp_path / "b", onnx_model(), "source"))
    tls = {"tls_ca": f"{keys}/server.pem", "tls_server_name": "triton.test"}
    settings = {"tls_ca": "absent.pem", "defaults": {"reference": {"model": "source", "triton": second.address, **tls}}}
    (tmp_path / "settings.yaml").write_text(yaml.safe_dump(settings))
    finished, models = canary("--config", tmp_path / "settings.yaml")
    assert (finished.returncode, models["m"]["verdict"]) == (1, "wrong"), models["m"]["reason"]
    assert models["m"]["reference"]["source"] == f"model source v1 on {second.address}"


@pytest.mark.slow
def test_the_throwaway_triton_never_gets_productions_header(repository, canary, keys, tmp_path):
    """It asks for the same header, so it would load the model if that were sent."""
    write_model(repository, "m", StandIn(toy_onnx()), reference=False)
    (tmp_path / "settings.yaml").write_text(yaml.safe_dump({"headers": {"admin": {"file": f"{keys}/token"}}}))
    restricted = f"--server-arg=--grpc-restricted-protocol={GROUPS}:admin={SECRET}"
    finished, _ = canary("--config", tmp_path / "settings.yaml", restricted)
    assert (finished.returncode, "protocol is restricted" in finished.stdout) == (3, True)
