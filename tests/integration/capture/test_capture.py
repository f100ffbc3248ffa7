"""`capture` beside clients of a real Triton. The engines and their faults are simulated."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc
import yaml

from tests.support import pipelines
from tests.support.clients import LOAD_ALL, client
from tests.support.product import NO_AUTO_COMPLETE, connect, run_cli, wait_until
from tests.support.samples import read
from validator.core.tensors import TRITON_NAMES
from validator.demo.local_triton import LocalTriton
from validator.demo.standin import Fault, StandIn
from validator.demo.toy_model import toy_onnx, write_model
from validator.inputs.layout import layout_of
from validator.repository.config.traits import signature_of
from validator.triton.wire import digest, encode

SINK = """
import time
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        time.sleep(sum(request.request_id() == "slow" for request in requests))
        return [pb.InferenceResponse([]) for _ in requests]
"""
ANY_INPUT = {
    "file": "STRING [-1] optional: true",
    "raw": "UINT8 [-1] optional: true",
    "small": "INT8 [-1] optional: true",
    "ids": "UINT64 [-1] optional: true allow_ragged_batch: true",
    "flags": "BOOL [-1] optional: true",
    "grid": "FP32 [2, -1] reshape { shape: [2, 1, -1] } optional: true",
    "half": "FP16 [1] optional: true",
}
INHERIT = {key: [] for key in ("trace_level", "trace_rate", "trace_count", "log_frequency")}
TAKES_TEXT = sys.version_info < (3, 13)
RNG = np.random.default_rng(0)


def write_sink(repository, name, inputs, limit=8):
    (repository / name / "1").mkdir(parents=True)
    (repository / name / "1/model.py").write_text(SINK)
    folder = pipelines.numpy_1_environment() if "file" in inputs and TAKES_TEXT else None
    extra = f'parameters {{ key: "EXECUTION_ENV_PATH" value {{ string_value: "{folder}" }} }}' if folder else ""
    text = pipelines.config('backend: "python"', inputs, {"y": "FP32 [1]"}, limit, extra)
    (repository / name / "config.pbtxt").write_text(text)


class Rig:
    def __init__(self, triton, traces, scratch):
        self.triton, self.traces, self.output, self.scratch = triton, traces, scratch / "samples", scratch
        self.server = connect(triton)

    def arguments(self, model, *more):
        folders = ("--trace-dir", self.traces, "--output", self.output)
        return ["capture", model, "--triton", self.triton.address, *folders, "--allow-crash-risk", *more]

    def capture(self, model, *more):
        finished = run_cli(*self.arguments(model, "--max-seconds=60", *more))
        assert "Traceback" not in finished.stderr
        return finished

    @contextmanager
    def waiting_capture(self, model):
        command = [sys.executable, "-m", "validator", *map(str, self.arguments(model))]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
            try:
                wait_until(lambda: "TENSORS" in self.server.trace_settings(model)["trace_level"])
                yield process
            finally:
                process.kill()

    def check(self, model, settings=""):
        (config := self.scratch / "settings.yaml").write_text(settings)
        finished = run_cli("check", "--triton", self.triton.address, "--model", model, "--config", config, "--json=-")
        return next(each for each in json.loads(finished.stdout)["models"] if each["name"] == model)

    def send(self, model, tensors, label=""):
        inputs = []
        for name, values in tensors.items():
            inputs.append(tritonclient.grpc.InferInput(name, values.shape, TRITON_NAMES[values.dtype]))
            inputs[-1].set_data_from_numpy(values)
        with client(self.triton) as connection:
            connection.infer(model, inputs, request_id=label, client_timeout=60)

    @contextmanager
    def repeating(self, action):
        stop = threading.Event()

        def run():
            while not stop.wait(0.005):
                action()

        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(run)
            try:
                yield
            finally:
                stop.set()
        running.result()

    def traffic(self, model="m", rows=1):
        """Far larger values than any probe has."""
        return self.repeating(lambda: self.send(model, {"x": RNG.normal(20, 1, (rows, 64)).astype(np.float32)}))

    def send_traced(self, model, tensors, label=""):
        wait_until(lambda: self.server.trace_settings(model)["trace_count"] == ["1"])
        self.send(model, tensors, label)

    def samples(self, model):
        return read(self.output, *layout_of(signature_of(self.server.config(model))).inputs)

    def files(self):
        return {path.name: path.is_dir() or path.read_bytes() for path in self.traces.iterdir()}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("capture")
    write_model(folder / "models", "m", StandIn(toy_onnx(), (Fault(first_value_above=10),)))
    write_sink(folder / "models", "any", ANY_INPUT)
    pipelines.write_chain(folder / "models", "chain", [{"x": "FP32 [64]"}, {"y": "FP32 [64]"}], ["m"])
    write_sink(folder / "models", "wide", {"x": "FP32 [3, 2048, 2048]"})
    (folder / "traces").mkdir()
    flags = (NO_AUTO_COMPLETE, LOAD_ALL, f"--trace-config=triton,file={folder}/traces/trace.json")
    with LocalTriton(folder / "models", folder, "explicit", flags) as triton:
        yield triton, folder / "traces"


@pytest.fixture
def rig(shared, tmp_path):
    made = Rig(*shared, tmp_path)
    with made.server:
        yield made
        for name in ("", "m", "any", "chain"):
            made.server.trace_settings(name, INHERIT)
    shutil.rmtree(made.traces)
    made.traces.mkdir()


@pytest.fixture
def own_rig(start_triton, tmp_path):
    def start(*flags):
        (traces := tmp_path / "traces").mkdir(exist_ok=True)
        triton = start_triton("none", *(flags or [f"--trace-config=triton,file={traces}/trace.json"]))
        return Rig(triton, traces, tmp_path)

    return start


def test_a_fault_that_needs_real_inputs_is_found_only_after_a_capture(rig):
    before = rig.server.trace_settings("m")
    assert rig.check("m")["verdict"] == "healthy"
    with rig.traffic(rows=3):
        captured = rig.capture("m", "--count=4")
    assert captured.returncode == 0, captured.stderr
    assert captured.stderr.splitlines()[1].startswith("Cost to clients")
    assert (rig.server.trace_settings("m"), rig.files(), len(rig.samples("m"))) == (before, {}, 12)
    assert [path.stat().st_mode & 0o777 for path in (rig.output, *rig.output.iterdir())] == [0o700, *[0o600] * 4]
    assert rig.check("m", captured.stdout)["verdict"] == "batch_divergent"


@pytest.mark.skipif(not TAKES_TEXT, reason="Triton 2.51 hands text to a Python model only under NumPy 1")
def test_inputs_come_back_as_sent_and_unusable_requests_are_skipped(rig):
    def texts(*strings):
        return np.array([strings], object)

    kept = [
        {"file": texts(b'a, "b"\n', "wört".encode(), b"", b"\xff\0\0"), "raw": np.arange(256, dtype=np.uint8)[None]},
        {"file": texts(b'\\",\\" }]","shape":"1","dtype":"BYTES"}} {"id":1,"model_name":"m"},\\')},
        {"small": np.array([[-128, 44, 34, 0]], np.int8), "ids": np.array([[2**64 - 1, 0]], np.uint64)},
        {"flags": np.array([[True, False]]), "grid": np.array([[[1.5, -np.inf, 3e-30], [4, 5, 6]]], np.float32)},
    ]
    unusable = [{"grid": np.full((1, 2, 1), -np.nan, np.float32)}, {"file": texts(b'a\\",\\"b', b"c")}]
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(rig.capture, "any", f"--count={len(kept)}")
        wait_until(lambda: rig.server.trace_settings("any")["trace_count"] == ["1"])
        rig.server.infer(encode("any", "", kept[2]))
        for request in (*unusable, *kept):
            rig.send_traced("any", request | {"half": np.ones((1, 1), np.float16)}, label='a "quoted"},\nid')
    assert [digest(sample.inputs) for sample in rig.samples("any")] == [
        digest({name: values[0] for name, values in request.items()}) for request in kept
    ]
    assert [running.result().stderr.count(words) for words in ("Skipped 1", "own probes", "NaN")] == [3, 1, 1]
    assert rig.files() == {}


def test_the_users_settings_and_traces_survive(rig):
    rig.server.trace_settings("", {"trace_level": ["TIMESTAMPS"], "trace_rate": ["1"], "log_frequency": ["1"]})
    rig.server.trace_settings("chain", {"trace_rate": ["1000000"], "trace_count": ["77"]})
    before = rig.server.trace_settings("chain")
    # As from before a restart. Triton is about to use some of these numbers again.
    for number in range(1000):
        (rig.traces / f"trace.json.{number}").write_text(f"older {number}")
    older = set(rig.files().values())
    with rig.waiting_capture("chain") as process:
        for _ in range(3):
            rig.send("m", {"x": np.ones((1, 64), np.float32)})
            rig.send_traced("chain", {"x": np.ones((1, 64), np.float32)})
        wait_until(lambda: len(list(rig.output.glob("request*"))) == 3)
        process.terminate()
        process.wait(30)
    newer = [json.loads(content)[0]["model_name"] for content in set(rig.files().values()) - older]
    assert older <= set(rig.files().values()) and newer == ["m"] * 3
    assert rig.server.trace_settings("chain") == before
    rig.server.trace_settings("", {"log_frequency": ["9"], "trace_rate": ["9"]})
    assert rig.server.trace_settings("chain") == before | {"log_frequency": ["9"]}


@pytest.mark.parametrize(
    "stop", [signal.SIGINT, *(pytest.param(each, marks=pytest.mark.slow) for each in (signal.SIGTERM, signal.SIGHUP))]
)
def test_a_signal_waits_for_the_trace_in_flight_and_leaves_nothing(rig, stop):
    before = rig.server.trace_settings("any")
    with rig.waiting_capture("any") as process, ThreadPoolExecutor(1) as pool:
        pool.submit(rig.send, "any", {"raw": np.ones((1, 1), np.uint8)}, "slow")
        wait_until(lambda: rig.server.trace_settings("any")["trace_count"] == ["0"])
        process.send_signal(stop)
        assert process.wait(30) == 128 + stop
    assert (rig.server.trace_settings("any"), rig.files()) == (before, {})


def test_a_second_capture_waits_its_turn_and_cleans_up_after_a_killed_one(rig):
    rig.server.trace_settings("m", {"trace_rate": ["7"]})
    (rig.traces / "trace.json.100000").write_text("the user's")
    before = rig.server.trace_settings("m"), rig.files()
    with rig.waiting_capture("m"):
        assert "another capture" in rig.capture("any").stderr
    for _ in range(5):
        rig.send("m", {"x": np.ones((1, 64), np.float32)})
    assert len(wait_until(lambda: list(rig.traces.glob("trace.json.*")))) == 1
    with rig.traffic():
        assert rig.capture("m", "--count=1").returncode == 0
    assert (rig.server.trace_settings("m"), rig.files()) == before


@pytest.mark.slow
def test_a_wrong_folder_is_named_with_the_files_that_were_left(rig, tmp_path):
    before = rig.server.trace_settings("m")
    assert "No such file" in rig.capture("m", "--trace-dir", tmp_path / "absent").stderr
    with rig.traffic():
        finished = rig.capture("m", "--trace-dir", tmp_path)
    assert finished.returncode == 2
    assert f"left their data in {rig.traces}/trace.json.N" in finished.stderr
    assert (len(rig.files()), rig.server.trace_settings("m")) == (3, before)


@pytest.mark.slow
def test_a_request_that_triton_refuses_does_not_stall_it(rig):
    with rig.waiting_capture("m"):
        with suppress(tritonclient.grpc.InferenceServerException):
            rig.send("m", {"x": np.ones((1, 3), np.float32)})
        assert rig.server.trace_settings("m")["trace_count"] == ["0"]
        with rig.traffic():
            wait_until(lambda: len(list(rig.output.glob("request*"))) == 32)
            wait_until(lambda: not rig.files())


@pytest.mark.slow
def test_time_and_bytes_are_bounded(rig):
    idle = rig.capture("m", "--max-seconds=1")
    assert (idle.returncode, idle.stdout, rig.files()) == (3, "", {})
    assert "through an ensemble" in idle.stderr
    with rig.repeating(lambda: rig.send("any", {"raw": np.ones((1, 200_000), np.uint8)})):
        full = rig.capture("any", "--max-mib=1")
    assert (full.returncode, len(rig.samples("any")), rig.files()) == (3, 3, {})
    assert str(rig.output) in full.stdout


@pytest.mark.slow
def test_earlier_samples_are_kept_on_disk_and_in_the_settings(rig, tmp_path):
    (config := tmp_path / "own.yaml").write_text("models: {m: {samples: own.npz}}")
    np.savez(tmp_path / "own.npz", x=np.ones((1, 64)))
    with rig.traffic():
        _, second = (rig.capture("m", "--count=2", "--config", config) for _ in range(2))
    assert len(rig.samples("m")) == 4
    assert yaml.safe_load(second.stdout)["models"]["m"]["samples"] == [str(tmp_path / "own.npz"), str(rig.output)]
    (rig.output / "queries.txt").touch()
    assert "queries.txt" in rig.capture("m").stderr


@pytest.mark.slow
def test_refusals_change_nothing(rig):
    rig.server.trace_settings("m", {"trace_level": ["TENSORS"]})
    before = rig.server.trace_settings("m")
    assert "already traces the tensors" in rig.capture("m").stderr
    assert "raise --max-delay-ms" in rig.capture("wide").stderr
    assert [rig.capture(name).returncode for name in ("absent", "")] == [2, 2]
    assert (rig.server.trace_settings("m"), rig.files()) == (before, {})


def test_a_risk_of_a_crash_needs_consent(rig):
    without_consent = rig.arguments("m", "--max-seconds=1")
    without_consent.remove("--allow-crash-risk")
    assert "Triton 2.51.0 crashes" in (refusal := run_cli(*without_consent).stderr) and "shared" not in refusal
    region = SharedMemory(create=True, size=256)
    with client(rig.triton) as connection:
        try:
            connection.register_system_shared_memory("out", f"/{region.name}", 256)
            assert "shared memory" in run_cli(*without_consent).stderr
        finally:
            connection.unregister_system_shared_memory()
            region.unlink()
    assert not rig.output.exists()


def test_a_count_that_had_run_out_still_traces_nothing(rig):
    rig.server.trace_settings("m", {"trace_level": ["TIMESTAMPS"], "trace_rate": ["1"], "trace_count": ["1"]})
    with rig.traffic():
        wait_until(rig.files)
        before = rig.server.trace_settings("m"), rig.files().keys()
        finished = rig.capture("m", "--count=1")
    assert finished.returncode == 0, finished.stderr
    assert (rig.server.trace_settings("m"), rig.files().keys()) == (before[0] | {"trace_level": ["OFF"]}, before[1])


@pytest.mark.slow
def test_settings_that_someone_changes_meanwhile_stay(rig):
    with rig.waiting_capture("m") as process:
        theirs = rig.server.trace_settings("m", {"trace_rate": ["5"]})
        assert "changed meanwhile" in process.communicate(timeout=30)[1]
    assert rig.server.trace_settings("m") == theirs


@pytest.mark.slow
def test_a_model_that_was_unloaded_meanwhile_is_restored_by_the_next_capture(rig):
    before = rig.server.trace_settings("any")
    with rig.waiting_capture("any") as process:
        rig.server.unload("any")
        assert "cannot restore" in process.communicate(timeout=30)[1]
    rig.server.load("any")
    rig.capture("any", "--max-seconds=1")
    assert (rig.server.trace_settings("any"), rig.files()) == (before, {})


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_files_that_cannot_be_deleted_end_it_at_the_first(own_rig, repository):
    write_model(repository, "m", StandIn(toy_onnx()))
    rig = own_rig()
    os.chown(rig.traces, 4321, 4321)
    rig.traces.chmod(0o1777)
    before = rig.server.trace_settings("m")
    # Another user, who may read everything, such as this checkout.
    other = ["setpriv", "--reuid=1234", "--securebits=+no_setuid_fixup"]
    other += ["--inh-caps=+dac_override", "--ambient-caps=+dac_override"]
    with rig.traffic():
        command = [*other, sys.executable, "-B", "-m", "validator", *map(str, rig.arguments("m"))]
        finished = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (finished.returncode, rig.server.trace_settings("m")) == (2, before)
    assert f"{rig.traces}/trace.json.0: Operation not permitted" in finished.stderr
    assert [path.name for path in rig.traces.glob("trace.json.*")] == ["trace.json.0"]


@pytest.mark.slow
def test_a_triton_without_the_flag_is_named(own_rig, repository):
    write_model(repository, "m", StandIn(toy_onnx()))
    assert "restart it with `--trace-config triton,file=" in own_rig("--log-info=true").capture("m").stderr


@pytest.mark.slow
def test_text_and_pictures_at_an_ensembles_entry_can_be_checked(own_rig, repository, tmp_path):
    pipelines.write_tokenizer(repository, flaw="does not mask its padding")
    pipelines.write_encoder(repository)
    pipelines.write_pipeline(repository)
    write_model(repository, "m", StandIn(toy_onnx(), (Fault(),)))
    pixels, answer = {"x": "FP32 [64]"}, {"y": "FP32 [64]"}
    for name, kind in (("bytes", "STRING [1]"), ("uint8", "UINT8 [-1]")):
        pipelines.write_step(repository, f"decode_{name}", "decode", {"file": kind}, pixels)
        pipelines.write_chain(repository, name, [{"file": kind}, pixels, answer], [f"decode_{name}", "m"])
    pictures = [path.read_bytes() for path in Path(pipelines.write_pictures(tmp_path)).iterdir()]
    texts = [f'{pipelines.sentence(RNG)}, "so"\n'.encode() for _ in range(10)]
    rig = own_rig()
    for model, name, rows in (
        ("embed", "text", [np.array([text], object) for text in texts]),
        ("bytes", "file", [np.array([picture], object) for picture in pictures]),
        ("uint8", "file", [np.frombuffer(picture, np.uint8) for picture in pictures]),
    ):
        rig.output = tmp_path / f"samples-{model}"
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(rig.capture, model, f"--count={len(rows)}")
            for row in rows:
                rig.send_traced(model, {name: row[None]})
        assert [each.inputs[name].tolist() for each in rig.samples(model)] == [row.tolist() for row in rows]
        result = rig.check(model, running.result().stdout)
        assert result["verdict"] == "batch_divergent", result["reason"]
    assert rig.files() == {}


@pytest.mark.slow
def test_a_model_that_does_not_batch(own_rig, repository):
    write_sink(repository, "whole", {"a": "FP32 [-1, 2]", "b": "INT32 [-1, 3]"}, limit=0)
    (config := repository / "whole/config.pbtxt").write_text(config.read_text().replace("[1]", "[-1]"))
    rig, request = own_rig(), {"a": np.ones((4, 2), np.float32), "b": np.ones((5, 3), np.int32)}
    with rig.repeating(lambda: rig.send("whole", request)):
        finished = rig.capture("whole", "--count=1")
    assert yaml.safe_load(finished.stdout)["models"]["whole"]["batch_axis"] is False
    (sample,) = read(rig.output, *signature_of(rig.server.config("whole")).inputs)
    assert digest(sample.inputs) == digest(request)
