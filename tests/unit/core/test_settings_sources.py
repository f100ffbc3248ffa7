from pathlib import Path

import pytest

from tests.support.product import run_cli
from validator.core.errors import UsageError
from validator.core.settings import load_settings

CLEAN = """\
interval: 60
defaults:
  on_wrong: unload
  limits: {batch: 0.001}
models:
  detector:
    reference: onnx/detector.onnx
    precision: fp16
    shapes: {images: [[3, 640, 640]]}
    inputs: {images: {range: [0, 1]}}
    outputs:
      boxes: {valid_count: count, unordered: true}
"""
MERGED_TWICE = """\
models:
  first: &half {precision: fp16, on_wrong: unload}
  second: &full {<<: *half, precision: fp32}
  <<: {007: {<<: *full, on_wrong: alert}}
defaults: {<<: *full}
"""


@pytest.fixture
def load(tmp_path):
    def load(content, flags=None, **variables):
        (tmp_path / "settings.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_settings(tmp_path / "settings.yaml", flags, variables)

    return load


def test_a_model_takes_its_own_keys_and_the_defaults_for_the_rest(load, tmp_path):
    detector = load(CLEAN).for_model("detector")
    assert (detector.precision, detector.on_wrong, detector.on_batch_divergent) == ("fp16", "unload", "cap")
    assert detector.reference.path == tmp_path / "onnx/detector.onnx"
    assert load(CLEAN).for_model("other").precision is None


def test_flags_beat_variables_which_beat_the_file(load):
    assert load(CLEAN).interval == 60
    assert load(CLEAN, {"interval": None}, TRITON_VALIDATOR_INTERVAL="30").interval == 30
    assert load(CLEAN, {"interval": "10"}, TRITON_VALIDATOR_INTERVAL="30").interval == 10
    assert load("dry_run: true", {"dry_run": False}).dry_run is False


def test_only_paths_in_the_file_are_relative_to_it(load, tmp_path):
    assert load("repository: a").repository == (tmp_path / "a",)
    assert load("", TRITON_VALIDATOR_REPOSITORY="a, /b").repository == (Path.cwd() / "a", Path("/b"))


def test_variables_that_kubernetes_injects_for_a_service_are_no_error(load):
    assert load(CLEAN, TRITON_VALIDATOR_PORT="tcp://127.0.0.1:8003") == load(CLEAN)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("fp16", "FP16").replace("unload", "Unload").replace("true", "TRUE"),
        CLEAN.replace("0.001", "1e-3"),
        CLEAN.replace("[[3, 640, 640]]", "[3, 640, 640]"),
        CLEAN + "exclude:\n#  - old\n",
    ],
    ids=["byte-order mark", "UTF-16", "CRLF", "letter case", "1e-3", "one shape", "emptied key"],
)
def test_files_as_people_save_them(load, content):
    assert load(content) == load(CLEAN)


def test_an_anchor_that_overrides_a_merged_key_can_be_merged_again(load):
    settings = load(MERGED_TWICE)
    assert {name: (own.precision, own.on_wrong) for name, own in settings.models.items()} == {
        "first": ("fp16", "unload"),
        "second": ("fp32", "unload"),
        "007": ("fp32", "alert"),
    }
    assert settings.defaults == settings.models["second"]


def test_model_names_stay_text(load):
    assert set(load("models: {no: {precision: fp16}, 007: {precision: fp16}}").models) == {"no", "007"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("intervall: 3", "intervall: unknown key; the nearest known key is `interval`"),
        ("models: {m: {outputs: {y: {unorderd: true}}}}", "models.m.outputs.y.unorderd: unknown key; .* `unordered`"),
        ("defaults: {reference: {modle: x}}", "defaults.reference.modle: unknown key; .* `model`"),
        ("defaults: {reference: {model: m, tls: true}}", "defaults.reference: .* only with `triton`"),
        ("defaults: {reference: {model: m, triton: 'b:1', tls_key: k}}", "defaults.reference: mutual TLS needs both"),
        ("defaults: {precision: fp8}", "defaults.precision: Input should be 'fp32'"),
        ("defaults: {inputs: {x: {range: [1, 0]}}}", r"write \[0, 1\]"),
        ("on_batch_divergent: split", "on_batch_divergent: .* belongs under `defaults` or `models: NAME`"),
        ("limits: {batch: 0.1}", "limits: .* belongs under `defaults` or `models: NAME`"),
        ("triton: http://localhost:8001", "not HOST:PORT"),
        ("model: {m: {precision: fp16}}", "go under `models`"),
        ("defaults:\n\tprecision: fp16", "line 2: .* spaces, not tabs"),
        ("seed:\u00a01\ninterval: 2", "line 2: .* no-break spaces"),
        ("seed: 1\nseed: 2", "line 2: `seed` is given twice"),
        ("defaults: {<<: {precision: fp16, precision: fp32}}", "`precision` is given twice"),
        ("defaults: {<<: {precision: fp16}, on_wrong: alert, on_wrong: unload}", "`on_wrong` is given twice"),
        ("timeout: .nan", "timeout: Input should be"),
        ("timeout: .inf", "timeout: Input should be"),
        ("- a", "must hold `key: value` pairs"),
        ("a: &a [*a]", "nested over 32 deep"),
        ("a: " + "[" * 5000, "settings.yaml"),
        ("#" * (2**20 + 1), "over 1 MiB"),
        (b"seed: \xe9\xff", "save it as UTF-8"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_names_the_key_and_the_fix(load, content, message):
    with pytest.raises(UsageError, match=message):
        load(content)


def test_a_secret_in_the_wrong_place_is_not_echoed(load):
    with pytest.raises(UsageError, match="file: PATH") as caught:
        load("headers: {admin: hunter2}")
    assert "hunter2" not in str(caught.value)


def test_a_bad_file_exits_2_with_no_traceback(tmp_path):
    (tmp_path / "bad.yaml").write_text("modles: {}")
    done = run_cli("check", "--triton", "127.0.0.1:0", "--config", tmp_path / "bad.yaml")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "modles" in done.stderr


def test_a_variable_adds_a_header_to_the_files_and_an_empty_one_adds_none(tmp_path):
    (tmp_path / "own.yaml").write_text("headers: {own: {env: OWN}}")
    variables = {"TRITON_VALIDATOR_HEADERS_ADMIN": "made-up", "TRITON_VALIDATOR_HEADERS_OTHER": ""}
    headers = load_settings(tmp_path / "own.yaml", environ=variables).headers
    assert {key: secret.env for key, secret in headers.items()} == {
        "own": "OWN",
        "admin": "TRITON_VALIDATOR_HEADERS_ADMIN",
    }
