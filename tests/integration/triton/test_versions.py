import shutil

from tests.support.product import connect
from validator.demo.standin import StandIn
from validator.demo.toy_model import toy_config, toy_onnx, write_model
from validator.repository.files import versions_on_disk, versions_to_serve
from validator.repository.folder import read_folder

CASES = {
    "leading_zero": (["1", "02"], "", ["1"]),
    "zero": (["0", "00"], "", ["0"]),
    "other_digits": (["1", "\N{ARABIC-INDIC DIGIT TWO}", "v3"], "", ["1"]),
    "by_number": (["2", "9", "10", "10-old"], "version_policy { latest { num_versions: 2 } }", ["9", "10"]),
    "empty_policy": (["1", "2"], "version_policy {}", ["1", "2"]),
    "specific": (["1", "02", "3"], "version_policy { specific { versions: [1, 2] } }", ["1"]),
    "latest_none": (["1"], "version_policy { latest {} }", []),
}


def test_the_versions_to_serve_are_those_that_triton_serves(repository, start_triton):
    for name, (subfolders, policy, _) in CASES.items():
        folder = write_model(repository, name, StandIn(toy_onnx()), toy_config(extra=policy), version=99)
        for subfolder in subfolders:
            shutil.copytree(folder / "99", folder / subfolder)
        shutil.rmtree(folder / "99")

    with connect(start_triton("none", "--exit-on-error=false", "--strict-readiness=false")) as server:
        index = server.index()

    for name, (_, _, expected) in CASES.items():
        model = read_folder(repository / name, None)
        served = sorted((entry.version for entry in index if entry.name == name and entry.ready), key=int)
        assert served == expected, name
        assert versions_to_serve(model.folder, model.written) == list(map(str, model.versions)) == expected, name


def test_a_folder_that_is_gone_has_no_versions(tmp_path):
    assert versions_on_disk(tmp_path / "gone") == []
