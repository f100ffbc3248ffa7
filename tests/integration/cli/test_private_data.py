"""What holds a user's samples, or the answers to them, is theirs alone. Triton is real and the engines simulated."""

import json
import os
import stat

import numpy as np
import pytest
import yaml

from tests.support.lint_cases import FLOATS, warmup
from tests.support.product import run_cli
from tests.support.quarantine import FAULTY, HEALTHY
from tests.support.repair_commands import network, run
from tests.support.sidecar import Sidecar
from tests.support.simulated_compiler import Bug
from validator.demo.toy_model import toy_config, write_model


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def samples(tmp_path):
    np.savez(path := tmp_path / "samples.npz", x=np.random.default_rng(0).standard_normal((8, 64), np.float32))
    path.chmod(0o600)
    return {"samples": str(path)}


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def modes_in(folder, pattern):
    (bundle,) = folder.glob(pattern)
    return mode(bundle), {mode(file) for file in bundle.iterdir()}


def test_check_keeps_private_only_what_holds_samples(repository, start_triton, samples, tmp_path):
    for name, engine in (("real", FAULTY), ("generated", FAULTY), ("sound", HEALTHY)):
        write_model(repository, name, engine, reference=False)
    settings = {"triton": start_triton().address, "models": {"real": samples, "sound": samples}}
    (config := tmp_path / "settings.yaml").write_text(yaml.safe_dump(settings))
    files = {kind: tmp_path / "reports" / kind for kind in ("json", "junit", "html", "evidence")}
    flags = ["--config", config, *(f"--{kind}={path}" for kind, path in files.items())]

    assert run_cli("check", *flags, "--exclude=real").returncode == 1
    assert [mode(path) for path in files.values()] == [0o644, 0o644, 0o644, 0o755]
    assert modes_in(files["evidence"], "generated-*") == (0o755, {0o644})

    assert run_cli("check", *flags, "--model=real").returncode == 1
    assert "Largest differences" in files["html"].read_text()
    assert [mode(path) for path in files.values()] == [0o644, 0o644, 0o600, 0o755]
    assert modes_in(files["evidence"], "real-*") == (0o700, {0o600})


def test_a_sample_that_is_refused_is_not_quoted(repository, start_triton, tmp_path):
    """A reason goes into every report, and to whoever asks `serve`."""
    contents = {"syntax": "'4711 Elm Street'", "text": '["4711 Elm Street"]', "range": f"[4.711e60{', 0' * 63}]"}
    for name, content in contents.items():
        write_model(repository, name, HEALTHY, reference=False)
        (tmp_path / f"{name}.json").write_text(f'{{"data": [{{"x": {content}}}]}}')
    settings = {"triton": start_triton().address, "models": {name: {"samples": f"{name}.json"} for name in contents}}
    (tmp_path / "settings.yaml").write_text(yaml.safe_dump(settings))
    results = json.loads(run_cli("check", "--config", tmp_path / "settings.yaml", "--json=-").stdout)["models"]
    reasons = {each["name"]: each["reason"].partition(f"{each['name']}.json")[2] for each in results}
    assert [name for name in contents if not reasons[name] or "711" in reasons[name]] == []


@pytest.mark.slow
def test_serve_keeps_its_evidence_private(repository, start_triton, samples, tmp_path):
    write_model(repository, "m", FAULTY, reference=False)
    evidence, address = tmp_path / "evidence", start_triton().address
    with Sidecar(address, tmp_path / "serve", "--dry-run", evidence=str(evidence), defaults=samples) as serve:
        serve.wait_for(lambda: list(evidence.glob("m-*/README.txt")))
    assert modes_in(evidence, "m-*") == (0o700, {0o600})


@pytest.mark.slow
@pytest.mark.parametrize("exists", [False, True], ids=["a new folder", "a shared folder"])
def test_locate_keeps_its_batch_private(samples, tmp_path, exists):
    (tmp_path / "net.onnx").write_bytes(network("b = Tanh(x)\n y = MatMul(b, w)"))
    (config := tmp_path / "settings.yaml").write_text(yaml.safe_dump({"defaults": samples}))
    output = tmp_path / "out"
    if exists:
        output.mkdir()
    assert run(Bug(), "locate", tmp_path / "net.onnx", output, "--config", config)[0] == 0
    assert mode(output) == (0o755 if exists else 0o700)
    assert [mode(path) for path in (output / "inputs.npz", *output.glob("polygraphy-*"))] == [0o600] * 4
    assert "polygraphy run" in (output / "bug-report.md").read_text()


@pytest.mark.slow
def test_repair_opens_no_file_to_others_and_leaves_its_models_fit_to_deploy(repository, tmp_path):
    config = toy_config(extra=warmup(data=f'{FLOATS} input_data_file: "x"'))
    folder = write_model(repository, "m", HEALTHY, config)
    (folder / "warmup").mkdir()
    for name, content in (("warmup/x", bytes(256)), ("1/model.onnx", network("b = Tanh(x)\n y = MatMul(b, w)"))):
        (folder / name).write_bytes(content)
        (folder / name).chmod(0o640)
    assert run(Bug(), "repair", folder / "1/model.onnx", tmp_path / "out")[0] == 0
    engine = tmp_path / "out/models/m_plan"
    assert [mode(path) for path in (tmp_path / "out", engine.parent, engine)] == [0o700, 0o755, 0o755]
    assert [mode(engine / name) for name in ("warmup/x", "1/model.onnx", "1/model.plan")] == [0o640, 0o640, 0o644]
