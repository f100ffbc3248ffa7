"""The local tree and the cache, against a real S3 server."""

import hashlib
import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.s3 import BUCKET
from validator.core.errors import BucketError
from validator.core.files import stamp
from validator.core.paths import local_path
from validator.repository.buckets import mirror as layout
from validator.repository.buckets.files import changed_at, readable, refresh, sha256_of
from validator.repository.buckets.mirror import Mirror

MIB = 2**20


@pytest.fixture
def tree(bucket, tmp_path):
    return local_path(Path(bucket.url), tmp_path / "state")


def room_taken(folder):
    return sum(path.stat().st_blocks * 512 for path in folder.rglob("*") if path.is_file())


@pytest.mark.slow
def test_the_tree_follows_the_bucket_and_leaves_the_rest_untouched(bucket, tree):
    for key in ("a/config.pbtxt", "a/1/model.plan", "a/1/model.onnx", "b/1/model.plan", "é 100%+#/labels.txt"):
        bucket.put(key, b"old" * 1000)
    refresh([tree], MIB)
    before = {name: stamp(tree / name) for name in ("a/config.pbtxt", "a/1/model.plan")}
    assert readable(tree / "a/1/model.plan").read_bytes() == readable(tree / "a/1/model.onnx").read_bytes()

    bucket.put("a/1/model.plan", b"new" * 1000)
    for key in ("b/1/model.plan", "a/1/model.onnx"):
        bucket.delete(key)
    bucket.put("a/1/model.onnx/model.onnx", b"dir" * 1000)
    refresh([tree], MIB)

    assert stamp(tree / "a/config.pbtxt") == before["a/config.pbtxt"]
    assert stamp(tree / "a/1/model.plan") != before["a/1/model.plan"]
    assert not (tree / "b/1/model.plan").exists()
    assert (tree / "é 100%+#/labels.txt").read_bytes() == b"old" * 1000
    assert readable(tree / "a/1/model.plan").read_bytes() == b"new" * 1000
    assert readable(tree / "a/1/model.onnx/model.onnx").read_bytes() == b"dir" * 1000


def test_an_engine_is_hashed_once_and_takes_no_room(bucket, relay, tree, tmp_path):
    plan = os.urandom(9 * MIB)
    bucket.put("m/1/model.plan", plan)
    refresh([tree], MIB)

    assert sha256_of(tree / "m/1/model.plan") == hashlib.sha256(plan).hexdigest()
    assert Mirror(tree).sha256(tree / "m/1/model.plan") == hashlib.sha256(plan).hexdigest()  # As after a restart.
    assert relay.reads_of("model.plan") == 1
    assert (tree / "m/1/model.plan").stat().st_size == len(plan)
    assert room_taken(tmp_path / "state") < MIB


def test_bytes_of_a_later_upload_are_not_filed_under_the_earlier(bucket, tree):
    bucket.put("m/1/model.plan", b"old" * 1000)
    refresh([tree], MIB)
    bucket.put("m/1/model.plan", b"new" * 1000)

    assert sha256_of(tree / "m/1/model.plan") is None
    with pytest.raises(BucketError, match="replaced just now"):
        readable(tree / "m/1/model.plan")


def test_the_cache_drops_what_was_used_longest_ago(bucket, relay, tree, tmp_path):
    for name in "abc":
        bucket.put(f"{name}/1/model.onnx", os.urandom(2 * MIB))
    refresh([tree], 5 * MIB)

    for name in "abacab":
        assert readable(tree / name / "1/model.onnx").read_bytes().strip(b"\0")
        assert room_taken(tmp_path / "state") < 5 * MIB

    assert [relay.reads_of(f"{name}/1/model.onnx") for name in "abc"] == [1, 2, 1]


def test_a_download_leaves_room_for_the_state(bucket, tree, monkeypatch):
    """The nearly full disk is simulated."""
    bucket.put("m/1/model.onnx", os.urandom(2 * MIB))
    refresh([tree], 5 * MIB)
    nearly_full = shutil.disk_usage(tree)._replace(free=10 * MIB)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: nearly_full)

    with pytest.raises(BucketError, match="give --state-dir more room"):
        readable(tree / "m/1/model.onnx")


@pytest.mark.parametrize("lost", ["listings", "trees", "cache"])
def test_any_part_may_be_deleted(bucket, tree, tmp_path, lost):
    bucket.put("m/config.pbtxt", b"max_batch_size: 8")
    bucket.put("m/1/model.onnx", b"x" * 2000)
    refresh([tree], MIB)
    readable(tree / "m/1/model.onnx")
    shutil.rmtree(tmp_path / "state/buckets" / lost)

    refresh([tree], MIB)

    assert (tree / "m/config.pbtxt").read_bytes() == b"max_batch_size: 8"
    assert readable(tree / "m/1/model.onnx").read_bytes() == b"x" * 2000


def test_several_readers_share_one_download(bucket, relay, tree):
    bucket.put("m/1/model.onnx", b"x" * 2 * MIB)

    def read(mirror):
        mirror.cache_size = 3 * MIB
        mirror.refresh()
        return mirror.fetch([tree / "m/1/model.onnx"])[0].read_bytes()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(read, [Mirror(tree) for _ in range(4)])) == {b"x" * 2 * MIB}
    assert relay.reads_of("model.onnx") == 1


def test_a_file_is_as_old_as_its_upload(bucket, tree):
    bucket.put("m/1/model.onnx", b"x" * 2000)
    uploaded = time.time()
    time.sleep(1.1)

    refresh([tree], MIB)

    assert uploaded - 60 < changed_at(tree / "m/1/model.onnx") <= uploaded + 1


@pytest.mark.skipif(not shutil.which("curl"), reason="the client library cannot upload such a name")
def test_an_object_that_cannot_be_listed_is_named(bucket, s3, tree):
    """macOS keeps a folder's icon in such a file."""
    signed = "--aws-sigv4", "aws:amz:us-east-1:s3", "-u", "writer:writer-secret"
    upload = "-X", "PUT", "-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD", "-d", "x"
    url = f"http://127.0.0.1:{s3.port}/{BUCKET}/{bucket.name}/Icon%0D"
    subprocess.run(["curl", "--fail", "--noproxy", "*", "--path-as-is", *signed, *upload, url], check=True)

    with pytest.raises(BucketError, match=r"Icon.*has a name that no file can have; rename or delete it"):
        refresh([tree], MIB)


def test_a_prefix_that_holds_far_more_than_models_is_refused(bucket, tree, monkeypatch):
    monkeypatch.setattr(layout, "MOST_OBJECTS", 2)
    for name in "abc":
        bucket.put(f"{name}/config.pbtxt", b"")

    with pytest.raises(BucketError, match="holds over 2 objects"):
        refresh([tree], MIB)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_root_leaves_the_files_to_the_owner_of_the_state_folder(bucket, tree, tmp_path):
    bucket.put("m/1/model.onnx", b"x" * 2000)
    (tmp_path / "state").mkdir()
    os.chown(tmp_path / "state", 1000, 1000)

    refresh([tree], MIB)
    readable(tree / "m/1/model.onnx")

    assert {path.stat().st_uid for path in (tmp_path / "state").rglob("*")} == {1000}
