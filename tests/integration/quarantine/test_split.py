"""`split` on a real Triton, whose Python backend runs the real splitter. The engines are simulated."""

import shutil
from contextlib import suppress

import numpy as np
import pytest
import tritonclient.grpc

from tests.support.product import NO_AUTO_COMPLETE, client_infer, connect, wait_until
from tests.support.quarantine import (
    CACHE,
    FAULTY,
    HEALTHY,
    LOAD_ALL,
    command,
    is_right,
    losing_no_request,
    on_disk,
    served,
    tree,
    write_ensemble,
    write_nested,
)
from validator import check_triton
from validator.core.settings import Settings
from validator.demo.standin import Fault, StandIn, cpu_session
from validator.demo.toy_model import toy_config, toy_onnx, write_model
from validator.repair.problem import find_served
from validator.repository.config import read_config
from validator.repository.config.splitting import engine_behind
from validator.repository.files import onnx_file
from validator.serve.model_check import Reloaded

slow = pytest.mark.slow
SPLIT = ("quarantine", "m", "--action", "split")
RELEASE = ("release", "m", "--force")
SPLITTING = {"defaults": {"on_batch_divergent": "split"}}
OTHER_WEIGHTS = StandIn(toy_onnx(seed=7))
FROM_FIVE = StandIn(toy_onnx(), faults=(Fault(from_size=5),))


def ready(triton):
    with connect(triton) as server:
        return sorted(entry.name for entry in server.index() if entry.ready)


def write_plan(repository, version, standin):
    (repository / "m" / version).mkdir(exist_ok=True)
    (repository / "m" / version / "model.plan").write_bytes(standin.to_plan())
    (repository / "m/1").touch()  # Or the splitter is updated in place: harmless, but its log reads like the engine's.


def weights_served(triton):
    x = np.ones((1, 64), np.float32)
    with tritonclient.grpc.InferenceServerClient(triton.address) as client:
        answer = client_infer(client, "m", x)
    graphs = {"old": FAULTY.onnx, "new": OTHER_WEIGHTS.onnx}
    return next(name for name in graphs if np.allclose(answer, cpu_session(graphs[name]).run(None, {"x": x})[0]))


def second_name(repository):
    return engine_behind(read_config(repository / "m/config.pbtxt"))


@pytest.fixture
def vouched(tmp_path):
    (path := tmp_path / "settings.yaml").write_text("has_python_backend: true\n")
    return "--config", path


@pytest.fixture
def start(repository, start_triton):
    def started(mode="explicit", standin=FAULTY, load=LOAD_ALL, extra=""):
        write_model(repository, "m", standin, toy_config(extra=f"dynamic_batching {{}} {extra}"))
        return start_triton(mode, NO_AUTO_COMPLETE, *[load] * (mode == "explicit"))

    return started


@pytest.mark.parametrize("mode", ["explicit", pytest.param("poll", marks=slow), pytest.param("auto", marks=slow)])
def test_full_batches_through_an_ensemble_are_never_refused(repository, start_triton, online, mode):
    write_nested(repository)
    before = tree(repository)
    triton = start_triton(*(("explicit", CACHE, LOAD_ALL) if mode == "explicit" else ("poll", CACHE)))
    flags = ("--control-mode", mode)
    assert not is_right(triton, "inner", 8)
    with losing_no_request(triton, "outer", "m", rows=8):
        code, output = online(triton, *SPLIT, *flags)
        assert code == 0, output
        assert "Clients keep their limit of 8" in output
        assert all(is_right(triton, name, size) for name in ("m", "outer") for size in (2, 8))
    assert on_disk(repository, "m", "inner", "outer", second_name(repository)) == [8, 8, 8, 1]

    triton.restart()
    assert is_right(triton, "outer", 8)
    with losing_no_request(triton, "outer", "m", rows=8):
        code, output = online(triton, *RELEASE, *flags)
        assert code == 0, output
        wait_until(lambda: ready(triton) == ["inner", "m", "outer"])
    assert tree(repository) == before
    assert not is_right(triton, "inner", 8)


@slow
def test_in_mode_none_it_waits_for_a_restart(repository, start, online):
    triton, flags = start("none"), ("--control-mode", "none")
    before = tree(repository)
    code, output = online(triton, *SPLIT, *flags)
    assert (code, "Restart Triton" in output) == (3, True)
    assert is_right(triton.restart(), "m", 8)
    assert online(triton, *RELEASE, *flags)[0] == 3
    assert is_right(triton, "m", 8)
    assert tree(repository) == before


@slow
def test_a_triton_that_loads_only_the_original_name_still_answers(start, online):
    triton = start(load="--load-model=m")
    assert online(triton, *SPLIT)[0] == 0
    assert is_right(triton.restart(), "m", 8)


@slow
def test_serve_splits_and_goes_on_checking_the_engine_under_its_own_name(repository, start, watch):
    triton = start(standin=FROM_FIVE)
    write_ensemble(repository, "outer", "m")
    sidecar = watch(triton, **SPLITTING)
    sidecar.server.load("outer")
    sidecar.check()
    sidecar.look()
    verdict, (engine,) = sidecar.check(), sidecar.loads.engines["m"]
    assert (verdict.verdict, verdict.safe_batch_size, verdict.capped_from) == ("batch_divergent", 4, 8)
    assert "larger requests are split" in verdict.reason
    assert (list(sidecar.loads.engines), engine.ensembles) == (["m"], ("outer",))
    assert (engine.model.config.max_batch_size, engine.sha256) == (4, verdict.engine_sha256)
    assert sidecar.loads.counters["m", "1"] == sidecar.server.statistics(second_name(repository))[0]
    assert (sidecar.table.statuses()["m"].action, sidecar.table.statuses()["m"].in_effect) == ("split", True)
    assert is_right(triton, "outer", 7)

    (checked,) = check_triton(triton.address, repository=repository).models
    assert (checked.name, checked.verdict, checked.capped_from) == ("m", "healthy", 8)


@slow
def test_a_cap_becomes_a_split_and_a_split_is_lowered(repository, start, online):
    write_ensemble(repository, "outer", "m")
    triton = start(standin=FROM_FIVE)
    assert online(triton, "quarantine", "m", "--max-batch-size", 4)[0] == 0
    assert online(triton, *SPLIT)[0] == 0
    assert on_disk(repository, "m", "outer", second_name(repository)) == [8, 8, 4]
    with losing_no_request(triton, "outer", rows=8):
        assert online(triton, *SPLIT, "--max-batch-size", 3)[0] == 0
        assert is_right(triton, "outer", 8)
    assert (
        ready(triton) == sorted(path.name for path in repository.iterdir()) == ["m", second_name(repository), "outer"]
    )
    assert on_disk(repository, second_name(repository)) == [3]
    assert "already capped at 3" in online(triton, *SPLIT, "--max-batch-size", 4)[1]


@slow
@pytest.mark.parametrize("lost", ["everything", "the copy"])
def test_a_revert_is_counted_and_mended(repository, start, watch, lost):
    triton = start()
    original, sidecar = (repository / "m/config.pbtxt").read_bytes(), watch(triton, **SPLITTING)
    sidecar.check()
    sidecar.look()
    whole = tree(repository)
    shutil.rmtree(repository / second_name(repository))
    if lost == "everything":
        (repository / "m/config.pbtxt").write_bytes(original)
        shutil.rmtree(repository / "m/triton_validator")
        sidecar.server.load("m")
    wait_until(lambda: sidecar.look() is not None and tree(repository) == whole)
    assert (sidecar.table.statuses()["m"].reverts, sidecar.table.statuses()["m"].in_effect) == (1, True)
    assert is_right(triton, "m", 8)


@slow
@pytest.mark.parametrize("version", ["1", "2"])
def test_in_explicit_mode_a_new_engine_waits_for_its_release(repository, start, watch, online, version):
    triton = start()
    sidecar = watch(triton, **SPLITTING)
    faulty = sidecar.check().engine_sha256
    with losing_no_request(triton, "m", rows=8):
        shutil.rmtree(repository / "m" / version, ignore_errors=True)
        write_plan(repository, version, OTHER_WEIGHTS)
        sidecar.look()
        sidecar.server.load("m")
        sidecar.look()
        assert (sidecar.table.known_faults("m")[0].engine_sha256, weights_served(triton)) == (faulty, "old")
        assert version == "2" or sidecar.check().engine_sha256 == faulty
        assert "a new engine is on disk" in sidecar.table.statuses()["m"].detail
        assert "a new engine is on disk" in online(triton, *SPLIT)[1]
    assert weights_served(triton.restart()) == "old"
    write_model(repository, "m", OTHER_WEIGHTS, version=version)
    with connect(triton) as server:
        server.load("m")
    sidecar = watch(triton, **SPLITTING)
    sidecar.look()
    assert (sidecar.check().verdict, weights_served(triton), ready(triton)) == ("healthy", "new", ["m"])


@slow
@pytest.mark.parametrize("mode", ["explicit", "poll"])
def test_a_version_beside_the_faulty_one_joins_the_split_when_it_is_loaded(repository, start, watch, mode):
    triton = start(mode, extra="version_policy { latest { num_versions: 2 } }")
    sidecar = watch(triton, control_mode=mode, **SPLITTING)
    sidecar.check()
    wait_until(lambda: sidecar.look() is not None and sidecar.table.statuses()["m"].in_effect)
    first = second_name(repository)
    with losing_no_request(triton, "m", rows=8):
        write_plan(repository, "2", OTHER_WEIGHTS)
        wait_until(lambda: sidecar.look() is not None and first not in ready(triton))
        if mode == "explicit":
            assert weights_served(triton) == "old"
            sidecar.server.load("m")
        assert weights_served(triton) == "new"
        sidecar.look()
    assert [engine.model.config.max_batch_size for engine in sidecar.loads.engines["m"]] == [1, 1]
    assert sidecar.table.statuses()["m"].in_effect


@slow
def test_an_offline_release_gives_a_polling_triton_time(repository, start, online, offline, tmp_path):
    triton = start("poll")
    before = tree(repository)
    assert online(triton, *SPLIT)[0] == 0
    with losing_no_request(triton, "m", rows=8):
        assert offline("release", "--all", "--force")[0] == 0
        wait_until(lambda: ready(triton) == ["m"])
    assert tree(repository) == before


@slow
def test_an_unload_after_a_split_leaves_no_trace_either(repository, start, online):
    triton, flags = start("poll"), ("--control-mode", "poll")
    before = tree(repository)
    for order in (SPLIT, ("quarantine", "m", "--action", "unload"), RELEASE):
        assert online(triton, *order, *flags)[0] == 0
    assert tree(repository) == before


@slow
@pytest.mark.parametrize("version", ["1", "2"])
def test_under_polling_a_new_engine_ends_it(repository, start, watch, version):
    triton = start("poll")
    before, sidecar = tree(repository), watch(triton, control_mode="poll", **SPLITTING)
    sidecar.check()
    wait_until(lambda: sidecar.look() is not None and sidecar.table.statuses()["m"].in_effect)
    with losing_no_request(triton, "m", rows=8):
        write_plan(repository, version, HEALTHY)
        wait_until(lambda: sidecar.look() is not None and ready(triton) == ["m"])
        while sidecar.table.statuses():
            with suppress(Reloaded):  # A poll reloads the model once more, as our files leave its folder.
                assert not sidecar.check().verdict.faulty
            sidecar.look()
    assert tree(repository).keys() == {*before, f"m/{version}", f"m/{version}/model.plan"}
    assert served(sidecar.server, "m") == [8]


@slow
def test_the_rate_limit_holds_a_split_back(repository, start, watch):
    sidecar = watch(start(), max_quarantines_per_hour=0, **SPLITTING)
    before = tree(repository)
    sidecar.check()
    assert "split refused: the rate limit is reached" in sidecar.table.statuses()["m"].detail
    assert tree(repository) == before


@slow
def test_a_triton_without_the_python_backend_rejects_it(repository, start, online):
    """Simulated: the stand-ins need that backend too, so an empty library hides it from this model alone."""
    triton = start()
    before = tree(repository)
    (repository / "m/libtriton_python.so").touch()
    code, output = online(triton, *SPLIT)
    (repository / "m/libtriton_python.so").unlink()
    assert (code, "Triton would not load m" in output) == (1, True), output
    assert (tree(repository), ready(triton)) == (before, ["m"])


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (toy_config(extra="sequence_batching { oldest {} }"), "sequence model"),
        (toy_config(extra="sequence_batching { direct {} }"), "sequence model"),
        (toy_config().replace('name: "x"', 'name: "x" allow_ragged_batch: true'), "ragged inputs"),
        (toy_config().replace('name: "x"', 'name: "x" is_shape_tensor: true'), "x is a shape tensor"),
        (toy_config().replace("TYPE_FP32", "TYPE_STRING", 1), "x is text"),
        (toy_config(0), "static batch"),
    ],
)
def test_what_cannot_be_cut_is_refused(repository, offline, vouched, config, reason):
    write_model(repository, "m", FAULTY, config)
    before = tree(repository)
    code, output = offline(*SPLIT, *vouched)
    assert (code, reason in output, tree(repository)) == (1, True, before), output


def test_it_is_refused_where_the_backend_is_unknown_or_no_file_may_be_written(repository, offline, tmp_path):
    write_model(repository, "m", FAULTY, toy_config())
    before = tree(repository)
    (settings := tmp_path / "settings.yaml").write_text("has_python_backend: true\nedit_files: false\n")
    assert "set `has_python_backend: true`" in offline(*SPLIT)[1]
    write_model(repository.parent / "odd", "a $b", FAULTY)
    assert (
        "only names of" in command("quarantine", "a $b", *SPLIT[2:], "--offline", "--repository", tmp_path / "odd")[1]
    )
    assert "must write to the repository, and `edit_files` is false" in offline(*SPLIT, "--config", settings)[1]
    assert tree(repository) == before


def test_the_queue_policy_and_labels_stay_with_clients_and_repair_gets_them_back(repository, offline, vouched):
    batcher = "dynamic_batching { max_queue_delay_microseconds: 50 default_queue_policy { max_queue_size: 4 } }"
    config = toy_config(extra=f"{batcher} version_policy {{ all {{}} }}").replace(
        'name: "y"', 'name: "y" label_filename: "labels.txt"'
    )
    write_model(repository, "m", FAULTY, config)
    capped = read_config(repository / "m/config.pbtxt")
    capped.max_batch_size = 1
    assert offline(*SPLIT, *vouched)[0] == 0
    front, back = (read_config(repository / name / "config.pbtxt") for name in ("m", second_name(repository)))
    assert [each.dynamic_batching.default_queue_policy.max_queue_size for each in (front, back)] == [4, 0]
    assert [each.dynamic_batching.max_queue_delay_microseconds for each in (front, back)] == [0, 50]
    assert [each.output[0].label_filename for each in (front, back)] == ["labels.txt", ""]
    assert capped.FromString(find_served(repository / "m/1/model.onnx", None, None, Settings()).config) == capped


def test_a_dry_run_shows_the_edit_and_no_patch_offers_it(repository, offline, vouched):
    write_nested(repository)
    before = tree(repository)
    code, output = offline(*SPLIT, *vouched, "--dry-run")
    assert (code, 'backend: "python"' in output, tree(repository)) == (0, True, before)
    assert offline(*SPLIT, *vouched)[0] == 0
    patch = command("status", "--patch")[1]
    assert [line for line in patch.splitlines() if line.startswith("+++")] == ["+++ b/outer/config.pbtxt"]


@slow
@pytest.mark.parametrize("action", ["cap", "split"])
@pytest.mark.parametrize("by_hand", [True, False], ids=["release", "serve"])
def test_an_ensemble_in_the_engines_place_ends_the_quarantine(repository, start, watch, online, action, by_hand):
    write_ensemble(repository, "outer", "m")
    triton = start()
    sidecar = watch(triton, defaults={"on_batch_divergent": action})
    sidecar.check()
    shutil.rmtree(repository / "m")
    write_model(repository, "m_plan", HEALTHY)
    write_ensemble(repository, "m", "m_plan")
    assert "needs proof" in online(triton, "release", "m")[1]
    sidecar.server.load("m")
    if by_hand:
        assert online(triton, "release", "m")[0] == 0
    else:
        sidecar.look()
    assert command("status")[1] == "Nothing is quarantined.\n"
    assert ready(triton) == sorted(path.name for path in repository.iterdir()) == ["m", "m_plan", "outer"]
    assert is_right(triton, "outer", 8)


def test_an_accelerated_onnx_model_is_copied_with_its_weights_and_stays_its_own_reference(repository, offline, vouched):
    accelerator = 'optimization { execution_accelerators { gpu_execution_accelerator { name: "tensorrt" } } }'
    config = toy_config(platform="onnxruntime_onnx", extra=f'default_model_filename: "net.onnx" {accelerator}')
    (version := repository / "m/1").mkdir(parents=True)
    (version.parent / "config.pbtxt").write_text(config)
    (version / "net.onnx").write_bytes(toy_onnx())
    (version / "weights.bin").write_bytes(b"weights")
    assert offline(*SPLIT, *vouched)[0] == 0
    assert tree(repository / second_name(repository) / "1") == tree(version)
    assert onnx_file(Settings(repository=[repository]), "m", "1") == version / "net.onnx"


@slow
@pytest.mark.parametrize("mode", ["explicit", "poll"])
def test_the_copy_goes_once_a_deleted_model_is_no_longer_served(repository, start, watch, online, mode):
    triton, flags = start(mode), ("--control-mode", mode)
    assert online(triton, *SPLIT, *flags)[0] == 0
    sidecar = watch(triton, control_mode=mode, **SPLITTING)
    shutil.rmtree(repository / "m")
    if mode == "explicit":
        sidecar.look()
        assert (sidecar.table.statuses()["m"].in_effect, sidecar.table.statuses()["m"].pending) == (True, False)
        code, output = online(triton, *RELEASE, *flags)
        assert (code, "once it is unloaded" in output) == (3, True), output
        assert is_right(triton, "m", 8)
        sidecar.server.unload("m")
    wait_until(lambda: online(triton, *RELEASE, *flags)[0] == 0)
    assert list(repository.iterdir()) == []
    wait_until(lambda: ready(triton) == [])
