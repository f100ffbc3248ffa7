"""`serve` and the commands that act, on a real Triton and a real S3 server. The engines are simulated."""

import subprocess
import time

import pytest

from tests.support.product import connect, wait_until
from tests.support.quarantine import (
    FAULTY,
    HEALTHY,
    LOAD_ALL,
    SteppedSidecar,
    command,
    is_right,
    losing_no_request,
    served,
    write_ensemble,
)
from tests.support.s3 import lose_bucket
from tests.support.sidecar import EAGER, Sidecar
from validator.core.files import file_sha256
from validator.core.results import Verdict
from validator.core.settings import Settings
from validator.demo.standin import Fault, StandIn
from validator.demo.toy_model import toy_onnx, write_model
from validator.repository.files import open_repositories
from validator.state.store import Store

pytestmark = pytest.mark.slow

WRONG = StandIn(toy_onnx(), faults=(Fault("scale", 0.25, from_size=1),))
RETRAINED = StandIn(toy_onnx(seed=1))
ANOTHER_FAULTY = StandIn(toy_onnx(seed=2), faults=(Fault(),))


@pytest.fixture
def stepped(bucket, tmp_path):
    def start(triton, **more):
        settings = Settings(triton=triton.address, repository=bucket.url, state_dir=tmp_path / "state", **more)
        open_repositories(settings)
        return SteppedSidecar(settings)

    return start


def status(tmp_path, *arguments):
    return command("status", "--state-dir", tmp_path / "state", *arguments)[1]


def deploy_unseen(bucket, relay, server, serve, engine):
    lose_bucket(relay, serve)
    time.sleep(1)  # Triton loads only what is newer, and S3 counts in seconds.
    write_model(bucket.folder, "m", engine, reference=False)
    bucket.upload()
    server.load("m")


def is_found_without_hash(serve):
    result = serve.result("m")
    return result.get("verdict") == "batch_divergent" and result["engine_sha256"] is None


def test_serve_finds_a_wrong_engine_and_caps_a_batch_fault_by_override(bucket, repository, start_triton, tmp_path):
    write_model(repository, "upscaler", WRONG)
    write_model(repository, "m", FAULTY)
    write_ensemble(repository, "outer", "m")
    (repository / "outer/1/.keep").touch()  # A bucket has no empty folders.
    bucket.upload()
    before, triton = bucket.listing(), start_triton("explicit", LOAD_ALL, repository=bucket.for_triton)

    with connect(triton) as server, Sidecar(triton.address, tmp_path, "--repository", bucket.url) as serve:
        with losing_no_request(triton, "m", "outer"):
            serve.wait_for(lambda: serve.metric("contained", model="m") == 1)
        assert (
            serve.wait_for_verdict("upscaler", "wrong")["reference"]["source"] == f"{bucket.url}/upscaler/1/model.onnx"
        )
        assert served(server, "m", "outer", "upscaler") == [1, 1, 8]
        assert f"since {bucket.url} is a bucket, which is never written" in status(tmp_path, "--repository", bucket.url)
        assert [s.labels["remedy"] for s in serve.samples() if s.labels.get("remedy")] == ["cap", "cap"]

        triton.restart()
        serve.wait_for(
            lambda: serve.metric("quarantine_reverts_total", model="m") and served(server, "m", "outer") == [1, 1]
        )
        assert bucket.listing() == before

        write_model(repository, "m", RETRAINED)
        time.sleep(1)  # Triton loads only what is newer than the override, and S3 counts in seconds.
        bucket.upload("m/**/*")
        server.load("m")
        healed = serve.wait_for_verdict("m", "healthy")
        assert healed["engine_sha256"] == file_sha256(repository / "m/1/model.plan")
        serve.wait_for(lambda: served(server, "m", "outer") == [8, 8])
        assert is_right(triton, "outer", 8)


def test_under_polling_it_alerts_with_a_patch_that_caps_once_uploaded(bucket, repository, start_triton, tmp_path):
    write_model(repository, "m", FAULTY, reference=False)
    bucket.upload()
    triton = start_triton("poll", repository=bucket.for_triton)

    with connect(triton) as server, Sidecar(triton.address, tmp_path, "--repository", bucket.url) as serve:
        serve.wait_for(lambda: "prints to a copy and upload it" in status(tmp_path))
        serve.wait_for(lambda: serve.metric("quarantine_pending", model="m") == 1)
        assert (served(server, "m"), serve.metric("contained", model="m")) == ([8], 0)
        assert [s.labels["remedy"] for s in serve.samples() if s.labels.get("remedy")] == ["patch"]

        subprocess.run(["git", "apply"], input=status(tmp_path, "--patch"), text=True, cwd=repository, check=True)
        bucket.upload("m/config.pbtxt")
        serve.wait_for(lambda: serve.metric("contained", model="m") == 1)
        assert served(server, "m") == [1]

        time.sleep(1)  # S3 counts in seconds.
        write_model(repository, "m", RETRAINED, reference=False)
        bucket.upload("m/1/*")
        bucket.upload("m/config.pbtxt")
        serve.wait_for_verdict("m", "healthy")
        serve.wait_for(lambda: not serve.metric("quarantine_pending", model="m"))
        assert served(server, "m") == [8]
        assert "ERROR" not in serve.log()


def test_nothing_passes_while_the_bucket_is_lost(bucket, relay, repository, start_triton, tmp_path):
    write_model(repository, "m", HEALTHY, reference=False)
    bucket.upload()
    triton = start_triton("explicit", LOAD_ALL, repository=bucket.for_triton)

    with connect(triton) as server, Sidecar(triton.address, tmp_path, "--repository", bucket.url, **EAGER) as serve:
        serve.wait_for(lambda: serve.json("/gate")["passed"])
        relay.is_cut = True
        gate = serve.json("/gate")
        assert (gate["passed"], gate["decided"]) == (False, False)
        assert f"cannot read {bucket.url}" in gate["reason"]

        write_model(repository, "m", WRONG)
        bucket.upload()
        server.load("m")
        unknown = serve.wait_for(lambda: (r := serve.result("m")) and r["engine_sha256"] is None and r)
        assert unknown["verdict"] == "inconclusive"
        assert f"cannot read {bucket.url}" in unknown["reason"]

        relay.is_cut = False
        serve.wait_for(lambda: serve.result("m").get("engine_sha256") == file_sha256(repository / "m/1/model.plan"))
        serve.wait_for_verdict("m", "wrong")


@pytest.mark.parametrize("was_hashed", [True, False])
def test_a_cap_waits_for_the_bucket_and_says_so(bucket, relay, repository, start_triton, stepped, was_hashed):
    write_model(repository, "m", FAULTY, reference=False)
    bucket.upload()
    sidecar = stepped(start_triton("explicit", LOAD_ALL, repository=bucket.for_triton))
    sidecar.look()
    if was_hashed:
        sidecar.loads.identify("m")
    relay.is_cut = True

    assert sidecar.check().verdict is Verdict.BATCH_DIVERGENT
    assert served(sidecar.server, "m") == [8]
    assert sidecar.table.statuses()["m"].pending
    assert f"cannot read {bucket.url}" in sidecar.table.statuses()["m"].detail

    relay.is_cut = False
    wait_until(lambda: sidecar.look() is not None and served(sidecar.server, "m") == [1])
    assert not sidecar.table.statuses()["m"].pending
    (record,) = Store(sidecar.settings.state_dir).read().quarantines
    assert file_sha256(repository / "m/1/model.plan") in str(record.desired.engines)


def test_a_cap_in_force_outlasts_a_lost_bucket(bucket, relay, repository, start_triton, tmp_path):
    write_model(repository, "m", FAULTY, reference=False)
    bucket.upload()
    triton = start_triton("explicit", LOAD_ALL, repository=bucket.for_triton)

    with connect(triton) as server, Sidecar(triton.address, tmp_path, "--repository", bucket.url, **EAGER) as serve:

        def standing():
            return serve.metric("contained", model="m"), serve.metric("quarantine_pending", model="m")

        serve.wait_for(lambda: standing() == (1, 0))
        relay.is_cut = True
        assert not serve.json("/gate")["passed"]
        for _ in range(4):
            serve.wait_for_checks("m", 1)
            assert standing() == (1, 0)

        triton.restart()
        serve.wait_for(lambda: standing() == (0, 1) and f"cannot read {bucket.url}" in status(tmp_path))
        assert served(server, "m") == [8]
        assert "The change waits for the bucket." in status(tmp_path)

        relay.is_cut = False
        serve.wait_for(lambda: standing() == (1, 0))
        assert served(server, "m") == [1]
        serve.wait_for(lambda: serve.result("m").get("engine_sha256") == file_sha256(repository / "m/1/model.plan"))


@pytest.mark.parametrize("first", [HEALTHY, FAULTY], ids=["healthy", "capped"])
def test_a_fault_that_came_during_an_outage_is_capped_by_its_hash(
    bucket, relay, repository, start_triton, tmp_path, first
):
    write_model(repository, "m", first, reference=False)
    bucket.upload()
    triton = start_triton("explicit", LOAD_ALL, repository=bucket.for_triton)

    with connect(triton) as server, Sidecar(triton.address, tmp_path, "--repository", bucket.url) as serve:
        serve.wait_for(
            lambda: serve.metric("contained", model="m") if first is FAULTY else serve.json("/gate")["passed"]
        )
        deploy_unseen(bucket, relay, server, serve, ANOTHER_FAULTY)
        serve.wait_for(lambda: serve.metric("quarantine_pending", model="m") and is_found_without_hash(serve))
        assert "undone" not in serve.log()

        relay.is_cut = False
        serve.wait_for(lambda: serve.metric("contained", model="m") == 1)
        assert served(server, "m") == [1]
        serve.wait_for(lambda: serve.result("m").get("engine_sha256") == file_sha256(repository / "m/1/model.plan"))
        assert "cannot read" not in status(tmp_path) + status(tmp_path, "--patch")


@pytest.mark.parametrize(
    ("upload", "verdict", "limit"),
    [(RETRAINED, "healthy", 8), (ANOTHER_FAULTY, "batch_divergent", 1)],
    ids=["fix", "faulty"],
)
def test_a_cap_does_not_deploy_what_was_uploaded_during_an_outage(
    bucket, relay, repository, start_triton, tmp_path, upload, verdict, limit
):
    write_model(repository, "m", HEALTHY, reference=False)
    bucket.upload()
    triton = start_triton("explicit", LOAD_ALL, repository=bucket.for_triton)

    with connect(triton) as server, Sidecar(triton.address, tmp_path, "--repository", bucket.url) as serve:
        serve.wait_for_verdict("m", "healthy")
        deploy_unseen(bucket, relay, server, serve, FAULTY)
        serve.wait_for(lambda: is_found_without_hash(serve))
        time.sleep(1)  # S3 counts in seconds.
        write_model(repository, "m", upload, reference=False)
        bucket.upload("m/1/*")

        relay.is_cut = False
        serve.wait_for(lambda: "serves another engine as m" in status(tmp_path))
        assert (served(server, "m"), is_right(triton, "m", 1)) == ([8], True)
        assert is_found_without_hash(serve)

        server.load("m")
        serve.wait_for(lambda: serve.result("m").get("engine_sha256") == file_sha256(repository / "m/1/model.plan"))
        serve.wait_for_verdict("m", verdict)
        serve.wait_for(lambda: not serve.metric("quarantine_pending", model="m"))
        assert served(server, "m") == [limit]


def test_a_fault_that_came_and_went_during_an_outage_is_not_capped(bucket, relay, repository, start_triton, tmp_path):
    write_model(repository, "m", HEALTHY, reference=False)
    bucket.upload()
    triton = start_triton("explicit", LOAD_ALL, repository=bucket.for_triton)

    with connect(triton) as server, Sidecar(triton.address, tmp_path, "--repository", bucket.url, **EAGER) as serve:
        serve.wait_for_verdict("m", "healthy")
        deploy_unseen(bucket, relay, server, serve, FAULTY)
        serve.wait_for(lambda: is_found_without_hash(serve))
        deploy_unseen(bucket, relay, server, serve, RETRAINED)
        serve.wait_for_checks("m", 4)  # Triton's counts pass those of the faulty load.

        relay.is_cut = False
        assert serve.wait_for_verdict("m", "healthy")["engine_sha256"] == file_sha256(repository / "m/1/model.plan")
        assert served(server, "m") == [8]
        assert "quarantining" not in serve.log()


def test_a_bucket_that_hangs_holds_up_no_model_on_a_disk(bucket, relay, repository, start_triton, tmp_path):
    write_model(repository, "remote", HEALTHY, reference=False)
    bucket.upload()
    write_model(disk := tmp_path / "disk", "m", HEALTHY, reference=False)
    triton = start_triton("explicit", LOAD_ALL, f"--model-repository={disk}", repository=bucket.for_triton)
    flags = "--repository", bucket.url, "--repository", disk

    with connect(triton) as server, Sidecar(triton.address, tmp_path, *flags, **EAGER) as serve:
        serve.wait_for(lambda: serve.json("/gate")["passed"])
        relay.hangs = True
        write_model(disk, "m", FAULTY, reference=False)
        server.load("m")
        serve.wait_for(lambda: serve.metric("contained", model="m") == 1)
        assert served(server, "m") == [1]
        serve.wait_for_verdict("remote", "inconclusive")

        began = time.monotonic()
        assert f"cannot read {bucket.url}" in serve.json("/gate")["reason"]
        assert time.monotonic() - began < 5  # A request to the bucket gives up after 10 s.

        serve.process.terminate()
        assert serve.process.wait(30) == 0


def test_a_reference_that_was_lost_at_the_start_is_used_once_back(bucket, relay, repository, start_triton, tmp_path):
    write_model(repository, "m", WRONG, reference=False)
    bucket.put("sources/m.onnx", WRONG.onnx)
    models, relay.is_cut = {"m": {"reference": f"{bucket.url}/sources/m.onnx"}}, True

    with Sidecar(start_triton().address, tmp_path, "--repository", repository, models=models, **EAGER) as serve:
        assert f"cannot read {bucket.url}" in serve.wait_for_verdict("m", "inconclusive")["reason"]
        relay.is_cut = False
        serve.wait_for_verdict("m", "wrong")


@pytest.mark.parametrize("version", [1, 2])
def test_a_cap_does_not_deploy_what_was_uploaded_a_moment_ago(bucket, repository, start_triton, stepped, version):
    write_model(repository, "m", FAULTY, reference=False)
    bucket.upload()
    sidecar = stepped(start_triton("explicit", LOAD_ALL, repository=bucket.for_triton), dry_run=False)
    sidecar.look()
    sidecar.loads.identify("m")
    write_model(repository, "m", RETRAINED, version=version, reference=False)
    bucket.upload(f"m/{version}/*")

    sidecar.check()

    if version == 1:
        assert served(sidecar.server, "m") == [8]
        assert "serves another engine as m" in sidecar.table.statuses()["m"].detail
    else:
        assert served(sidecar.server, "m") == [1]
        assert [entry.version for entry in sidecar.server.index() if entry.ready] == ["1"]


def test_a_source_uploaded_ahead_of_its_engine_is_no_fault(bucket, repository, start_triton, stepped):
    write_model(repository, "m", HEALTHY)
    bucket.upload()
    sidecar = stepped(start_triton(repository=bucket.for_triton))
    sidecar.look()
    bucket.put("m/1/model.onnx", RETRAINED.onnx)
    open_repositories(sidecar.settings)

    result = sidecar.check()

    assert not result.verdict.faulty
    assert "Its reference changed after the engine was loaded" in result.reason


def test_repeat_checks_download_nothing_again(bucket, relay, repository, start_triton, tmp_path):
    write_model(repository, "a", HEALTHY)
    write_model(repository, "b", RETRAINED)
    bucket.upload()
    triton, room_for_one = start_triton(repository=bucket.for_triton), len(HEALTHY.onnx) + 100

    with Sidecar(
        triton.address, tmp_path, "--repository", bucket.url, bucket_cache_size=room_for_one, **EAGER
    ) as serve:
        for name in "ab":
            serve.wait_for_checks(name, 3)
        downloads = relay.reads_of("model.onnx")
        for name in "ab":
            serve.wait_for_checks(name, 3)
            assert serve.result(name)["reference"]

    assert (relay.reads_of("model.plan"), relay.reads_of("model.onnx")) == (2, downloads)
    assert len(list((tmp_path / "state/buckets/cache").rglob("*.onnx"))) == 1


@pytest.mark.parametrize("action", ["cap", "fallback", "unload"])
def test_by_hand_in_explicit_mode(bucket, repository, start_triton, action):
    write_model(repository, "m", FAULTY)
    bucket.upload()
    triton = start_triton("explicit", LOAD_ALL, repository=bucket.for_triton)

    with connect(triton) as server:
        code, output = command(
            "quarantine", "m", "--action", action, "--triton", triton.address, "--repository", bucket.url
        )
        assert code == 0, output
        if action == "unload":
            wait_until(lambda: not any(entry.ready for entry in server.index()))
        else:
            assert served(server, "m") == [1] if action == "cap" else is_right(triton, "m", 8)

        code, output = command("release", "m", "--force", "--triton", triton.address)
        assert (code, served(server, "m")) == (0, [8]), output
        assert not is_right(triton, "m", 8)


@pytest.mark.parametrize("how", ["--offline", "--action split", "--action unload"])
def test_what_needs_a_write_is_refused(bucket, repository, start_triton, how):
    write_model(repository, "m", FAULTY)
    bucket.upload()
    triton = start_triton("poll", repository=bucket.for_triton)
    flags = "--triton", triton.address, "--repository", bucket.url, "--control-mode", "poll"

    code, output = command("quarantine", "m", *how.split(), *flags)

    assert code == 1
    assert "never written" in output
    assert "trees" not in output


def test_a_split_is_not_advised(bucket, repository, start_triton):
    write_model(repository, "m", FAULTY, reference=False)
    bucket.upload()
    triton = start_triton("explicit", LOAD_ALL, repository=bucket.for_triton)
    flags = "--triton", triton.address, "--repository", bucket.url
    for _ in range(50):
        is_right(triton, "m", 8)

    for _, output in (command("check", *flags), command("quarantine", "m", *flags)):
        assert "Clients of m send" in output
        assert "--action split" not in output


def test_an_offline_release_claims_no_write(bucket, repository, start_triton):
    write_model(repository, "m", FAULTY, reference=False)
    bucket.upload()
    triton = start_triton("explicit", LOAD_ALL, repository=bucket.for_triton)
    flags = "--triton", triton.address, "--repository", bucket.url
    assert command("quarantine", "m", *flags)[0] == 0

    _, output = command("release", "m", "--force", "--offline", *flags)

    assert "The bucket's configs need no change" in output
