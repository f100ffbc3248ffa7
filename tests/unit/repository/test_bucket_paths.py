"""URLs and credentials. Nothing here opens a connection."""

import sys
from pathlib import Path

import pytest

from tests.support.quarantine import command
from tests.support.s3 import READER, as_reader  # noqa: F401 (a fixture)
from validator.core.errors import UsageError
from validator.core.paths import locate, shown, url_of
from validator.core.settings import load_settings
from validator.repository.buckets.client import Bucket, Version
from validator.repository.buckets.mirror import layout_of


@pytest.mark.parametrize(
    ("typed", "url", "location"),
    [
        ("s3://b", "s3://b", ("s3", "", "b", "")),
        ("S3://b.c//my models/v1/", "s3://b.c/my models/v1", ("s3", "", "b.c", "my models/v1")),
        ("s3://minio:9000/b/m", "s3://minio:9000/b/m", ("s3", "http://minio:9000", "b", "m")),
        ("s3://https://minio:443/b", "s3://https://minio:443/b", ("s3", "https://minio:443", "b", "")),
        ("gs://b_c/m", "gs://b_c/m", ("gs", "", "b_c", "m")),
        ("as://team/c/m", "as://team/c/m", ("as", "team", "c", "m")),
        ("as://team.blob.core.windows.net/c", "as://team.blob.core.windows.net/c", ("as", "team", "c", "")),
    ],
)
def test_tritons_urls_are_read_from_a_flag_a_variable_or_the_file(tmp_path, typed, url, location):
    (tmp_path / "settings.yaml").write_text(f"repository: {typed}")
    ways = (
        load_settings(None, {"repository": (Path(typed),)}),
        load_settings(None, {}, {"TRITON_VALIDATOR_REPOSITORY": typed}),
        load_settings(tmp_path / "settings.yaml"),
    )

    (root,) = {root for settings in ways for root in settings.repository}

    assert root.is_relative_to(ways[0].state_dir)
    assert (shown(root), shown(root / "m/1"), locate(url)) == (url, f"{url}/m/1", location)


@pytest.mark.parametrize("folder", ["models", "/buckets/trees/models", "/mnt/s3/b", "s3", "/a/s3:/b"])
def test_a_folder_is_no_bucket(folder):
    assert url_of(load_settings(None, {"repository": (folder,)}).repository[0]) is None


@pytest.mark.parametrize(
    "url",
    [
        "s3://",
        "s3://key:hunter2@b/m",
        "as://team/c/m?sig=hunter2",
        "as://team",
        "s3://b/../m",
        "s3://https://minio/b",
        "s3://minio:9000",
        "https://b.example/m",
        "pvc://models",
    ],
)
def test_another_url_is_refused_with_the_right_forms_and_is_not_quoted(url):
    with pytest.raises(UsageError, match=r"--repository.*give a folder, or s3://BUCKET/PATH") as refusal:
        load_settings(None, {"repository": (url,)})
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("state_dir: s3://b/state", "only `repository` and `reference` can be in a bucket"),
        ("models: {m: {samples: 's3://b/x.npy'}}", "only `repository` and `reference` can be in a bucket"),
        ("models: {m: {reference: 's3://b'}}", "add the file's path"),
        (f"repository: s3://b/{'x' * 250}", "use a shorter prefix"),
        ("repository: s3://127.0.0.1:99999/b", "a port is at most 65535"),
    ],
)
def test_what_cannot_be_in_a_bucket_is_refused(tmp_path, line, said):
    (tmp_path / "settings.yaml").write_text(line)
    with pytest.raises(UsageError, match=said):
        load_settings(tmp_path / "settings.yaml")


@pytest.mark.parametrize(
    ("url", "variable"),
    [
        ("s3://127.0.0.1:1/b", "AWS_ACCESS_KEY_ID"),
        ("gs://b", "GOOGLE_APPLICATION_CREDENTIALS"),
        ("as://team/c", "AZURE_STORAGE_KEY"),
    ],
)
def test_without_credentials_no_client_is_made(monkeypatch, url, variable):
    for name in READER:
        monkeypatch.setenv(name, "")  # As Compose passes a variable that is not set.
    with pytest.raises(UsageError, match=f"no credentials for {url}: set {variable}"):
        Bucket(url)


@pytest.mark.parametrize("variable", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_REGION"])
@pytest.mark.parametrize("stray", ["\n", "\r", " ", "\ufeff"])
def test_a_stray_character_in_a_variable_is_named(monkeypatch, variable, stray):
    monkeypatch.setenv(variable, f"hunter2{stray}")  # As `echo | base64` leaves in a Secret.
    code, output = command("lint", "s3://127.0.0.1:1/b")
    assert (code, f"{variable} holds a space, a line break" in output, "hunter2" in output) == (2, True, False)


def test_an_endpoint_that_the_client_cannot_parse_gives_a_message(monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:99999")
    code, output = command("lint", "s3://b")
    assert (code, "cannot read s3://b: check its address, and the variables" in output) == (3, True)


def test_without_the_extra_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    code, output = command("lint", "s3://127.0.0.1:1/b")
    assert (code, "pip install '.[buckets]'" in output) == (2, True)


def test_markers_are_folders():
    sizes = {"m": 0, "m/1": 0, "m/1/model.plan": 9, "m/config.pbtxt": 0, "ensemble/1": 0}
    found = layout_of("s3://b", ((key, Version(size, "", 0)) for key, size in sizes.items()))
    assert (set(found.files), found.folders) == (
        {"m/1/model.plan", "m/config.pbtxt"},
        {"m", "m/1", "ensemble", "ensemble/1"},
    )
