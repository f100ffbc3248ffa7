import pytest

from tests.support.lint_cases import FLOATS, config, engine, python, write_files
from validator.canary.process import shield


def test_a_repository_without_python_is_served_as_it_is(repository, tmp_path):
    assert shield(write_files(repository, engine()), tmp_path / "mirror") == repository


def test_only_folders_with_code_are_copied_and_a_link_loop_ends(repository, tmp_path):
    write_files(repository, engine() | python(folder="script") | {"script/1/__pycache__/model.pyc": b""})
    (repository / "script/1/up").symlink_to("..")
    (repository / "script/2").symlink_to("1")
    mirror = shield(repository, tmp_path / "mirror")
    assert (mirror / "m").readlink() == repository / "m"
    for version in (mirror / "script/1", mirror / "script/2"):
        assert version.resolve() == version
        assert sorted(entry.name for entry in version.iterdir()) == ["model.py", "up"]


@pytest.mark.parametrize("config_file", ["config.pbtxt", "configs/h100.pbtxt"])
@pytest.mark.parametrize(
    ("name", "stays_inside"),
    [("labels.txt", True), ("/data/labels.txt", True), ("inner.txt", True), ("outer.txt", False)],
)
def test_labels_leave_the_folder_only_where_they_do_in_the_repository(
    repository, tmp_path, config_file, name, stays_inside
):
    """Triton 26.07 follows links, and refuses a label file that is then outside the model's folder."""
    files = {f"@/{config_file}": config(y=f'{FLOATS} label_filename: "{name}"')}
    write_files(repository, python() | files | dict.fromkeys(("@/labels.txt", "@/data/labels.txt", "all.txt"), "cat"))
    (repository / "m/inner.txt").symlink_to("data/labels.txt")
    (repository / "m/outer.txt").symlink_to("../all.txt")
    folder = shield(repository, tmp_path / "mirror") / "m"
    served = (folder / name.lstrip("/")).resolve()
    assert (served.is_relative_to(folder.resolve()), served.read_text()) == (stays_inside, "cat")


def test_a_models_own_backend_library_stays_in_its_folder(repository, tmp_path):
    write_files(repository, python() | {"@/1/libtriton_python.so": b"library", "@/config.pbtxt": "does not parse"})
    library = shield(repository, tmp_path / "mirror") / "m/1/libtriton_python.so"
    assert (library.resolve(), library.read_bytes()) == (library, b"library")
