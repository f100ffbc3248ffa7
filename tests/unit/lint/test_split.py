"""lint on a repository that holds a split."""

import shutil

import pytest

from tests.support.quarantine import FAULTY, command, write_ensemble
from validator.core.settings import Settings
from validator.demo.toy_model import write_model
from validator.lint.rules import lint, read_repository


@pytest.fixture
def second(repository, tmp_path, monkeypatch):
    """Splits m, a member of an ensemble, and gives the folder of its second model."""
    monkeypatch.setattr("validator.lint.plans.why_no_tensorrt", lambda: "the plans are stand-ins")
    write_model(repository, "m", FAULTY)
    write_ensemble(repository, "outer", "m")
    (settings := tmp_path / "settings.yaml").write_text("has_python_backend: true\n")
    code, output = command(
        "quarantine", "m", "--action=split", "--offline", "--repository", repository, "--config", settings
    )
    assert code == 0, output
    return next(repository.glob("m__capped_*"))


def found(repository):
    """Without the warning that every stand-in gets."""
    findings = lint(read_repository(repository), Settings())
    return [(each.model, each.code) for each in findings if (each.model, each.code) != ("m", "engine-on-cpu")]


def test_a_sound_split_has_no_finding(repository, second):
    assert found(repository) == []


def test_the_models_own_files_are_checked_under_its_name(repository, second):
    (repository / "m/1/model.onnx").unlink()
    (repository / "m/1/model.plan").write_bytes(b"")
    assert found(repository) == [("m", "empty-plan"), ("m", "no-reference")]


def test_a_copy_that_would_not_load_is_an_error(repository, second):
    (second / "1/model.plan").unlink()
    assert found(repository) == [(second.name, "missing-file")]


@pytest.mark.parametrize("lost", ["folder", "config"])
def test_a_missing_second_model_is_an_error(repository, second, lost):
    if lost == "folder":
        shutil.rmtree(second)
    else:
        (second / "config.pbtxt").unlink()
    assert found(repository) == [("m", "split-engine")]


def test_a_damaged_parameter_is_that_models_error(repository, second):
    with (repository / "m/config.pbtxt").open("a") as config:
        config.write('parameters { key: "triton_validator_version_policy" value { string_value: "al { }" } }')
    assert ("m", "config-syntax") in found(repository)
    code, output = command("lint", repository)
    assert (code, "`triton_validator_version_policy` parameter is damaged" in output) == (1, True), output
