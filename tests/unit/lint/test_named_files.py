"""Label files, and the files and models that the settings name."""

import pytest

from tests.support.lint_cases import FLOATS, config, python, write_files
from tests.support.product import run_cli
from validator.core.settings import Settings
from validator.lint.rules import lint, read_repository

LABELS = "label\n" * 64
SECOND = {"model": "source", "triton": "127.0.0.1:1"}


def labelled(name="labels.txt", dims="[64]"):
    return python(y=f'data_type: TYPE_FP32 dims: {dims} label_filename: "{name}"')


def found(repository, release=None, **settings):
    return lint(read_repository(repository), Settings(**settings), release)


def codes_by_release(repository):
    return [[finding.code for finding in found(repository, release)] for release in ("24.10", "26.07", None)]


@pytest.mark.parametrize("name", ["labels.txt", "linked/all.txt", "../all.txt"])
def test_labels_may_not_leave_the_folder_on_26_07(repository, name):
    write_files(repository, labelled(name) | {"all.txt": LABELS})
    (repository / "m/labels.txt").symlink_to("../all.txt")
    (repository / "m/linked").symlink_to("..")
    assert codes_by_release(repository) == [[], ["missing-file"], ["labels-outside"]]


def test_links_that_stay_in_a_linked_folder_are_fine(repository, tmp_path):
    """A ConfigMap is mounted this way."""
    write_files(tmp_path, labelled("../m/labels.txt") | {"@/..data/labels.txt": LABELS})
    (tmp_path / "m/labels.txt").symlink_to("..data/labels.txt")
    (repository / "m").symlink_to(tmp_path / "m")
    assert codes_by_release(repository) == [[], [], []]


@pytest.mark.parametrize(
    ("content", "dims", "count"),
    [
        (LABELS, "[64]", None),
        (LABELS.strip(), "[1, 64, 1]", None),
        (LABELS, "[65]", "64 of the 65"),
        (LABELS, "[-1, 1000]", "64 of the 1000"),
        ("cat;dog", "[2]", "1 of the 2"),
        ("", "[2]", "0 of the 2"),
        ("cat\n" * 4, "[100, 9]", "4 of the 900"),
        (LABELS, "[8, 8]", None),
        ("cat\n", "[-1]", None),
    ],
    ids=range(9),
)
def test_a_label_file_that_is_too_short_is_a_warning(repository, content, dims, count):
    write_files(repository, labelled(dims=dims) | {"@/labels.txt": content})
    findings = [(each.severity, each.code, str(count) in each.message) for each in found(repository)]
    assert findings == ([("warning", "labels-short", True)] if count else [])


def test_a_list_of_class_ids_may_be_longer_than_its_labels(repository):
    write_files(repository, labelled(dims="[100]") | {"@/labels.txt": LABELS})
    (config,) = repository.glob("*/config.pbtxt")
    config.write_text(config.read_text().replace("TYPE_FP32", "TYPE_INT32"))
    assert found(repository) == []


@pytest.mark.parametrize(("shared", "codes"), [("false", ["state-order"]), ("true", [])])
def test_states_whose_names_sort_differently(repository, shared, codes):
    states = (
        f'state {{ input_name: "{i}" output_name: "{o}" {FLOATS} use_same_buffer_for_input_output: {shared} }}'
        for i, o in (("cache", "next_cache"), ("offset", "moved_offset"))
    )
    write_files(repository, {**python(), "@/config.pbtxt": config(f"sequence_batching {{ {' '.join(states)} }}")})
    assert [finding.code for finding in found(repository)] == codes


def test_the_command_warns_of_a_missing_samples_file_and_a_misspelt_model(repository, tmp_path):
    write_files(repository, python(), "detector")
    (tmp_path / "settings.yaml").write_text("models: {detector: {samples: absent.npz}, detecter: {precision: fp16}}")
    finished = run_cli("lint", repository, "--config", tmp_path / "settings.yaml")
    misspelt, missing, summary = finished.stdout.splitlines()
    assert (finished.returncode, summary) == (0, "1 model, 0 errors, 2 warnings")
    assert "detecter" in misspelt and "nearest model is `detector`" in misspelt
    assert f"detector: `samples` names {tmp_path}/absent.npz, which does not exist" in missing


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"models": {"m": {"samples": ["good.txt", "full"]}}, "tls_ca": "good.txt"}, None),
        ({"defaults": {"samples": "absent"}}, "under `defaults`, `samples` names"),
        ({"models": {"m": {"samples": "empty"}}}, "is empty"),
        ({"models": {"m": {"samples": "pointer.npz"}}}, "git lfs pull"),
        ({"models": {"m": {"reference": "absent.onnx"}}}, "absent.onnx, which does not exist"),
        ({"models": {"m": {"reference": {"model": "absent"}}}}, "'absent', which is not in this repository"),
        ({"models": {"m": {"reference": {"model": "absent", "triton": "127.0.0.1:1"}}}}, None),
        ({"defaults": {"reference": SECOND | {"tls_ca": "SECRET"}}}, "`defaults`, the file of `reference.tls_ca` does"),
        (
            {"models": {"m": {"reference": SECOND | {"headers": {"admin": {"file": "SECRET"}}}}}},
            "`reference.headers.admin` does not exist",
        ),
        ({"tls_certificate": "good.txt", "tls_key": "SECRET"}, "`tls_key` does not exist"),
        ({"headers": {"admin": {"file": "SECRET" * 99}}}, "`headers.admin` cannot be read"),
    ],
)
def test_each_file_that_the_settings_name(repository, tmp_path, monkeypatch, settings, message):
    write_files(repository, python())
    files = {"good.txt": "a", "full/a.txt": "a", "empty/": None, "pointer.npz": "version https://git-lfs"}
    monkeypatch.chdir(write_files(tmp_path / "files", files))
    findings = found(repository, **settings)
    assert [(each.code, str(message) in each.message) for each in findings] == [("settings-file", True)] * bool(message)
    assert "SECRET" not in str(findings)
