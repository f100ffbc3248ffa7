"""Scripted lives of one model on a real Triton. lives/ has what users see after each step.

Beside a running `serve` each step is one rename, load or command, so that no race decides what it does.
"""

from contextlib import ExitStack

import numpy as np
import pytest
import tritonclient.grpc

from tests.support.life import Life
from tests.support.quarantine import tree
from tests.support.sidecar import put_model, replace_plan
from tests.support.tap import Tap
from validator.demo.standin import Fault

ENSEMBLE = """platform: "ensemble"
max_batch_size: 8
input [{ name: "x" data_type: TYPE_FP32 dims: [64] }]
output [{ name: "y" data_type: TYPE_FP32 dims: [64] }]
ensemble_scheduling { step [{
  model_name: "m" model_version: -1 input_map { key: "x" value: "x" } output_map { key: "y" value: "y" }
}] }
"""


@pytest.fixture
def begin(repository, tmp_path, start_triton, start_serve):
    """begin(name, fault) serves `m` under the ensemble `outer`, and returns its Life."""

    def start(name, fault, **model):
        put_model(repository, "m", fault, **model)
        (repository / "outer/1").mkdir(parents=True)
        (repository / "outer/config.pbtxt").write_text(ENSEMBLE)
        triton = start_triton("explicit", "--load-model=*")
        return Life(name, triton, stack.enter_context(Tap(triton)), tmp_path, start_serve)

    with ExitStack() as stack:
        yield start


def send(life, model, *sizes):
    with tritonclient.grpc.InferenceServerClient(life.triton.address) as client:
        for size in sizes:
            x = tritonclient.grpc.InferInput("x", [size, 64], "FP32")
            x.set_data_from_numpy(np.ones((size, 64), np.float32))
            client.infer(model, [x])


def load(life, model):
    with tritonclient.grpc.InferenceServerClient(life.triton.address) as client:
        client.load_model(model)


def restore(repository, before, model):
    (repository.parent / "new").write_bytes(before[f"{model}/config.pbtxt"])
    (repository.parent / "new").replace(repository / model / "config.pbtxt")


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_batch_fault_is_found_capped_mended_and_fixed(repository, begin):
    life, before = begin("batch_fault", Fault(from_size=3)), tree(repository)
    send(life, "m", 1, 2, 8)
    send(life, "outer", 4)
    life.start("--dry-run")
    life.step("a dry run finds it")
    life.stop()
    assert tree(repository) == before

    life.start()
    life.step("serve caps it")
    restore(repository, before, "m")
    life.step("a deploy tool reverts its file")
    life.stop()
    for model in ("m", "outer"):
        restore(repository, before, model)
    load(life, "outer")
    life.start()
    life.step("both files were reverted and loaded while serve was down")

    replace_plan(repository, "m", seed=1)
    life.step("a fixed plan arrives")
    restore(repository, before, "m")
    life.step("its config follows")
    load(life, "m")
    life.step("it is loaded")
    life.stop()
    life.step("serve stops")
    assert {name for name, _ in tree(repository).items() ^ before.items()} == {"m/1/model.plan"}
    life.end()


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_wrong_engine_is_alerted_on_and_handled_by_hand(repository, begin):
    life, before = begin("wrong", Fault("scale", 0.5, from_size=1), reference=True), tree(repository)
    send(life, "m", 1, 4)
    life.start(defaults={"on_wrong": "alert"})
    life.step("serve only alerts")
    assert tree(repository) == before
    life.run("quarantine m --action fallback")
    life.run("release m")
    life.run("release m --force")
    life.stop()  # An unload takes a while, and `serve` could look at any point of it.
    life.run("quarantine m --action unload")
    life.start(defaults={"on_wrong": "alert"})
    life.step("serve starts with it unloaded")
    life.stop()
    life.run("release m --forget")
    assert tree(repository) == before
    life.end()


def test_commands_alone_cap_split_and_release(repository, begin):
    life, before = begin("by_hand", Fault(from_size=3)), tree(repository)
    send(life, "m", 2, 8)
    life.step("nothing is known")
    life.run("check")
    life.run("quarantine m --max-batch-size 16")
    assert tree(repository) == before
    life.run("quarantine m --max-batch-size 2")
    life.run("quarantine m --dry-run")
    life.run("quarantine m --max-batch-size 2 --action split")
    life.run("release m")
    life.run("release m --force")
    assert tree(repository) == before
    life.end()
