"""Compose's one-shot step. A script simulates trtexec: it stores the graph as a stand-in."""

import shutil
import sys

import pytest

from tests.support.paths import PROJECT
from tests.support.product import run_cli
from validator.check.server import check_server
from validator.core.settings import Settings
from validator.demo import examples
from validator.demo.standin import MAGIC

SHIPPED = PROJECT / "model_repository"
TRTEXEC = f"""#!{sys.executable}
import sys
from pathlib import Path

flags = dict(argument.partition("=")[::2] for argument in sys.argv[1:])
if "--loadEngine" in flags:
    sys.exit(not Path(flags["--loadEngine"]).read_bytes().startswith({MAGIC!r}))
Path(flags["--saveEngine"]).write_bytes({MAGIC!r} + b'{{"faults": []}}\\n' + Path(flags["--onnx"]).read_bytes())
"""


@pytest.fixture
def trtexec(tmp_path, monkeypatch):
    (tmp_path / "trtexec").write_text(TRTEXEC)
    (tmp_path / "trtexec").chmod(0o755)
    monkeypatch.setenv("TRTEXEC", str(tmp_path / "trtexec"))
    monkeypatch.setattr(examples, "why_no_tensorrt", lambda: "TensorRT is not installed")
    return tmp_path / "trtexec"


def test_the_shipped_configs_are_the_generated_ones():
    generated = {model: text for name in examples.EXAMPLES for model, text in examples.example_configs(name).items()}
    assert {path.parent.name: path.read_text() for path in SHIPPED.glob("*/config.pbtxt")} == generated


def test_a_second_run_keeps_a_cap_and_rebuilds_only_a_plan_that_does_not_load(trtexec, tmp_path):
    models = shutil.copytree(SHIPPED, tmp_path / "models", ignore=shutil.ignore_patterns("1"))
    assert examples.main([str(models)]) == 0
    (models / "drill/config.pbtxt").write_text(examples.example_configs("drill")["drill"].replace(": 8", ": 1"))
    (models / "window_attention/1/model.plan").write_bytes(b"from another TensorRT")
    before = {path: path.stat().st_mtime_ns for path in models.rglob("*") if path.is_file()}

    assert examples.main([str(models)]) == 0

    changed = [path for path, stamp in before.items() if path.stat().st_mtime_ns != stamp]
    assert changed == [models / "window_attention/1/model.plan"]
    lint = run_cli("lint", models)
    assert lint.returncode == 0 or "cannot load the plan" in lint.stdout, lint.stdout


def test_the_drill_diverges_in_batches_with_a_faultless_compiler(trtexec, repository, start_triton):
    examples.build_examples(repository, ["drill"], local=True)
    result = check_server(Settings(triton=start_triton().address, repository=repository))["drill"]
    assert (result.verdict, result.safe_batch_size) == ("batch_divergent", 1)


def test_a_failed_build_shows_the_builders_errors(trtexec, repository, capsys):
    trtexec.write_text("#!/bin/sh\necho '[I] starting'; echo '[E] no CUDA-capable device' >&2; exit 1\n")
    assert examples.main([str(repository)]) == 3
    assert "[E] no CUDA-capable device" in capsys.readouterr().err
    assert not list(repository.rglob("model.plan"))
