"""What the recorder costs, and which readings it trusts. Triton is a table of counters."""

import copy
import threading
import time
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
from tritonclient.grpc.model_config_pb2 import ModelConfig

from tests.support.incidents import FAULTY, counts, ran
from validator.core.settings import Settings
from validator.state.history import files as archive
from validator.state.history.files import HistoryFiles
from validator.state.history.recorder import Recorder
from validator.state.store import Store
from validator.triton.statistics import SentLog


class Counters:
    """What the recorder uses of a `TritonServer`."""

    def __init__(self, names):
        self.sent, self.calls = SentLog(), Counter()
        self.sizes, self.limits, self.readings = {}, {}, {}
        for name in names:
            self.load(name)

    def load(self, name, limit=8):
        self.sizes[name], self.limits[name] = [], limit
        self.run(name)

    def run(self, name, *sizes):
        self.sizes[name] += sizes
        self.readings[name] = replace(ran(*self.sizes[name]), name=name)

    def probing(self, name, size, through=()):
        request = SimpleNamespace(model_name=name, model_version="1", inputs=[SimpleNamespace(shape=(size, 4))])
        return self.sent.sending([request], through)

    def statistics(self, name=""):
        self.calls[name] += 1
        return [each for each in self.readings.values() if name in ("", each.name)]

    def config(self, name, version=""):
        self.calls[name] += 1
        return ModelConfig(name=name, backend="tensorrt", max_batch_size=self.limits[name])


@pytest.fixture
def start(tmp_path):
    def start(faulty=1, sound=0, server=None, is_sidecar=True):
        names = [f"m{number}" for number in range(faulty + sound)]
        server = server or Counters(names)
        recorder = Recorder(server, HistoryFiles(Settings(state_dir=tmp_path), is_sidecar))
        recorder.follow(names)
        recorder.read_all()
        for name in names[:faulty]:
            recorder.judge(replace(FAULTY, name=name), is_tensorrt=True)
        recorder.save_changes()
        server.calls.clear()
        return server, recorder

    return start


def look(server, recorder):
    asked_at = time.monotonic()
    recorder.read_all(list(server.readings.values()), asked_at)
    recorder.save_changes()


def test_idle_models_cost_no_call_to_triton_and_one_to_the_disk(start, monkeypatch):
    server, recorder = start(faulty=20, sound=1000)
    stamped = []
    for name in server.sizes:
        server.run(name, 1)
    for _ in range(8):
        look(server, recorder)
    server.calls.clear()
    monkeypatch.setattr(archive, "stamp", stamped.append)
    look(server, recorder)
    assert (server.calls, len(stamped)) == ({}, 1)


def test_the_counter_waits_for_the_probes_of_a_command_that_is_at_work(start, tmp_path):
    server, sidecar = start()
    other = copy.copy(server)
    other.sent = SentLog()
    _, command = start(server=other, is_sidecar=False)
    with Store(tmp_path).locked(wait=0):
        server.run("m0", 4)
        with other.probing("m0", 8):
            server.run("m0", 8)
        look(server, sidecar)
        command.save_probed()
    look(server, sidecar)
    assert sidecar.exposed_rows("m0", "1") == 4


def test_many_faults_take_turns_to_show_a_reload_that_traffic_hides(start):
    server = Counters(f"m{number}" for number in range(20))
    for name in server.sizes:
        server.run(name, 1)
    _, recorder = start(faulty=20, server=server)
    for _ in range(8):
        for name in server.sizes:
            server.run(name, 2)
        before = server.calls.total()
        look(server, recorder)
        assert server.calls.total() - before <= 6
    assert server.calls.keys() == server.sizes.keys()
    assert {recorder.exposed_rows(name, "1") for name in server.sizes} == {16}


@pytest.mark.parametrize(
    ("faulty", "reloading", "watched"), [(2, [], {"m0", "m1"}), (20, [], set()), (20, ["m7"], {"m7"})]
)
def test_of_many_exposed_models_only_those_that_we_reload_are_watched(start, faulty, reloading, watched):
    server, recorder = start(faulty)
    for name in reloading:
        recorder.expect_reload(name)
    with recorder.watching():
        time.sleep(0.5)
    assert set(server.calls) == watched


def test_a_request_in_flight_holds_up_only_the_models_that_it_goes_to(start):
    server, recorder = start(faulty=3)
    with server.probing("m0", 4, through=[("m1", "")]):
        for name, sizes in {"m0": (4, 2), "m1": (4, 2), "m2": (2,)}.items():
            server.run(name, *sizes)
        look(server, recorder)
        assert [recorder.exposed_rows(name, "1") for name in server.sizes] == [0, 0, 2]
    look(server, recorder)
    assert [recorder.exposed_rows(name, "1") for name in server.sizes] == [2, 2, 2]


@pytest.mark.parametrize("overtaken_by", ["a probe", "another reading"])
def test_a_reading_that_was_overtaken_is_not_counted(start, tmp_path, overtaken_by):
    server, recorder = start()
    server.run("m0", 4)
    asked_at, readings = time.monotonic(), server.statistics()
    if overtaken_by == "a probe":
        with server.probing("m0", 4):
            server.run("m0", 4)
    else:
        server.run("m0", 1)
        recorder.read("m0")
    recorder.read_all(readings, asked_at)
    look(server, recorder)
    assert counts(tmp_path, "m0") == (4 if overtaken_by == "a probe" else 5, 4)


@pytest.mark.parametrize("is_probing", [False, True])
def test_a_commands_probes_come_off_whenever_the_sidecar_counts_them(start, tmp_path, is_probing):
    server, sidecar = start(faulty=0, sound=1)
    other = Counters([])
    other.sizes, other.limits, other.readings = server.sizes, server.limits, server.readings
    _, command = start(faulty=0, sound=1, server=other, is_sidecar=False)
    with other.probing("m0", 4):
        other.run("m0", 4, 2)
    with server.probing("m0", 1) if is_probing else nullcontext():
        look(server, sidecar)
        command.save_probed()
        look(server, sidecar)
        server.run("m0", *[1] * is_probing)
    look(server, sidecar)
    sidecar.judge(replace(FAULTY, name="m0"), is_tensorrt=True)
    sidecar.save_changes()
    assert counts(tmp_path, "m0") == (2, 2)


def test_it_says_how_long_a_thread_has_waited_for_its_answer():
    server, own = Counters([]), threading.get_ident()
    with server.probing("m", 1):
        time.sleep(0.02)
        assert (server.sent.waited(own) >= 0.02, server.sent.waited(own + 1)) == (True, 0)
    assert server.sent.waited(own) == 0
