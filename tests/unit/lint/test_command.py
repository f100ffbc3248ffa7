import json
import shutil

import pytest

from tests.support.lint_cases import ONNX, config, engine, python, write_files
from tests.support.product import run_cli
from validator.core.settings import Settings
from validator.lint.findings import Caution, Error
from validator.lint.rules import lint, read_repository

FILE_CODES = {"missing-file", "no-version"}


def test_a_sound_repository_has_no_finding(repository):
    # Where TensorRT is not installed, the plan's bytes are nobody's business.
    write_files(repository, {**engine(), "@/1/model.onnx": ONNX})
    finished = run_cli("lint", repository, "--json", "-", env={"CUDA_VISIBLE_DEVICES": ""})
    assert (finished.returncode, json.loads(finished.stdout)) == (0, {"schema": 1, "findings": []})
    assert finished.stderr == "1 model, 0 errors, 0 warnings\n"


def test_errors_name_the_line_and_column_and_do_not_hide_each_other(repository, tmp_path):
    write_files(repository, python("dynamic_batching { delay: 5 }", "a") | python(limit="+8", folder="b") | engine())
    (repository / "bad\x1b\udcff.name").mkdir()
    finished = run_cli("lint", repository, "--json", tmp_path / "lint.json")
    findings = json.loads((tmp_path / "lint.json").read_text())["findings"]
    assert finished.returncode == 1
    assert [(found["model"], found["severity"], found["code"]) for found in findings][:4] == [
        ("a", "error", "unknown-field"),
        ("b", "error", "config-syntax"),
        ("bad\x1b\udcff.name", "error", "stray-folder"),
        ("m", "warning", "no-reference"),
    ]
    assert "a/config.pbtxt, line 5, column 20" in findings[0]["message"]
    assert "b/config.pbtxt, line 2, column 17" in findings[1]["message"]
    assert "\x1b" not in finished.stdout


def test_a_wrong_path_is_explained(repository):
    empty = run_cli("lint", repository)
    assert empty.returncode == 3 and "holds no model folder" in empty.stdout
    missing = run_cli("lint", repository / "absent")
    assert missing.returncode == 2 and "No such file" in missing.stderr
    one_model = run_cli("lint", write_files(repository, python()) / "m")
    assert one_model.returncode == 2 and f"give the repository that holds it, {repository}" in one_model.stderr


@pytest.mark.parametrize(
    ("release", "codes"), [("24.10", ["unknown-field"]), ("26.07", []), (None, ["newer-field"])], ids=str
)
def test_fields_depend_on_the_release(repository, release, codes):
    control = 'metric_identifier { family: "f" } histogram_options { buckets: [1, 2] }'
    write_files(repository, python(f"model_metrics {{ metric_control {{ {control} }} }}"))
    assert [found.code for found in lint(read_repository(repository), Settings(), release)] == codes


@pytest.mark.parametrize(
    ("files", "code"),
    [
        (python(head='backend: "inhouse"'), "custom-backend"),
        ({"@/1/model.py": "", "@/config.pbtxt.txt": config()}, "ignored-file"),
        ({"@/1/model.py": "", "@/1/config.pbtxt": config()}, "ignored-file"),
        ({**python(), "@/v2/model.py": ""}, "ignored-version"),
        ({**engine(), "@/1/model.plan": b""}, "empty-plan"),
        (engine("instance_group [{ kind: KIND_CPU }]"), "engine-on-cpu"),
    ],
)
def test_warnings_are_not_errors(repository, files, code):
    findings = lint(read_repository(write_files(repository, files)), Settings())
    assert code in [found.code for found in findings]
    assert not any(found.is_error for found in findings)


def test_files_that_an_agent_supplies_are_not_missed(repository):
    write_files(repository, {"@/config.pbtxt": config('model_repository_agents { agents { name: "decrypt" } }')})
    assert lint(read_repository(repository), Settings()) == []


def test_every_code_is_documented(request):
    page = (request.config.rootpath / "docs/canary.md").read_text()
    assert [code.value for code in (*Error, *Caution) if f"| `{code.value}` |" not in page] == []


def test_collected_configs_have_no_error(configs, tmp_path):
    """The collection has no model files or version folders, so only those may be missed."""
    repositories = [shutil.copytree(found, tmp_path / found.name) for found in (configs / "ensembles").iterdir()]
    for path in configs.glob("*.pbtxt"):
        probe = write_files(tmp_path / "probe", {"@/config.pbtxt": path.read_bytes()})
        name = read_repository(probe).models["m"].written.name or "m"
        files = {"@/config.pbtxt": path.read_bytes(), "@/1/model.plan": b"for a config that names no backend"}
        repositories.append(write_files(tmp_path / path.stem, files, name))
    errors = [
        f"{root.name}: {found}"
        for root in repositories
        for found in lint(read_repository(root), Settings(), "24.10")
        if found.is_error and found.code not in FILE_CODES
    ]
    assert len(repositories) > 15
    assert errors == []


def test_templates_are_refused_with_a_place(configs, repository):
    for number, path in enumerate((configs / "unparsable").iterdir()):
        write_files(repository, {"@/config.pbtxt": path.read_bytes()}, f"m{number}")
    findings = lint(read_repository(repository), Settings())
    assert [(found.code, ", line " in found.message) for found in findings] == [("config-syntax", True)] * 2
