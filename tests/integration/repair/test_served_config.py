"""The config that `repair` keeps, and what it must not keep of it."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc

from tests.support.paths import PROJECT
from tests.support.product import client_infer
from tests.support.simulated_compiler import Bug, Engine
from validator.core.errors import UsageError
from validator.core.settings import Settings
from validator.demo.standin import StandIn
from validator.demo.toy_model import compile_graph, toy_config, toy_onnx, write_model
from validator.engines.facts import Toolchain, as_declared
from validator.repair.compiler import version_warning
from validator.repair.model_folder import write_models
from validator.repair.problem import Request, find_served, pose
from validator.repository.config import parse_config, read_config

LINES = "g (float[n, w] x) => (float[n, w] y) { y = Neg(x) }"
STATEFUL = """g (float[n, w] x, float[n, 1] start, float[n, 1] s) => (float[n, w] y, float[n, 1] t) {
  y = Add(x, s)\n t = Add(s, start) }"""
X, Y = (
    f'{kind} {{ name: "{name}" data_type: TYPE_FP32 dims: -1 }}' for kind, name in (("input", "x"), ("output", "y"))
)
WARMUP = """model_warmup {{ name: "w" batch_size: 1
  inputs {{ key: "x" value {{ data_type: {} dims: {} zero_data: true }} }} }}"""
GRAPH_SPEC = (
    'optimization {{ cuda {{ graphs: true graph_spec {{ batch_size: 2 input {{ key: "x" value {{ dim: {} }} }} }} }} }}'
)
NO_GRAPH_SPEC = "optimization { cuda { graphs: true } }"
SEQUENCES = """sequence_batching {
  control_input { name: "start" control { kind: CONTROL_SEQUENCE_START fp32_false_true: [0, 1] } }
  state { input_name: "s" output_name: "t" data_type: TYPE_FP32 dims: 1 } }"""

# The plan takes FP32 rows of 16. Each case is the served config, then what is left of it.
CONTRADICTED = {
    "another type": (X.replace("FP32", "FP16") + Y + WARMUP.format("TYPE_FP16", 16), X + Y),
    "another rank": (X.replace("-1", "[3, 4, 4] format: FORMAT_NCHW") + Y, X + Y),
    "a size outside the profile": ((X + Y).replace("-1", "32"), X + Y),
    "tensors that the plan lacks": (X + X.replace('"x"', '"mask"') + Y + Y.replace('"y"', '"aux"'), X + Y),
    "the old plan's format": (X + Y.replace("dims", "is_non_linear_format_io: true dims"), X + Y),
    "an optional input": (X.replace("dims", "optional: true dims") + Y, X + Y),
    "a warmup outside the profile": (X + Y + WARMUP.format("TYPE_FP32", 32), X + Y),
    "a CUDA graph outside the profile": (X + Y + GRAPH_SPEC.format(32), X + Y + NO_GRAPH_SPEC),
    "a state that the plan lacks": (X + Y + SEQUENCES, X + Y + "sequence_batching {}"),
}
SOUND = {
    "sizes that the config fixes": (X + Y).replace("-1", "16"),
    "a reshape": X.replace("-1", "[4, 4] reshape { shape: 16 }") + Y,
    "a warmup and a CUDA graph": X + Y + WARMUP.format("TYPE_FP32", 16) + GRAPH_SPEC.format(16),
}


def write_repaired(folder, request, graph, settings=None, **options):
    problem = pose(request, settings or Settings())
    plan = folder.parent / "new.plan"
    plan.write_bytes(StandIn(graph).to_plan())
    signature = as_declared(Engine(plan.read_bytes()).signature, request.max_batch_size)
    write_models(folder, problem, signature, plan, **options)


def repaired(repository, served, name="net", graph=LINES, limit=4, **options):
    source, file = repository.parent / "net.onnx", repository.parent / "served.pbtxt"
    source.write_bytes(compile_graph(graph))
    file.write_text(f"max_batch_size: 8 {served}")
    request = Request(source, limit, ["x:16" if limit else "x:2x16"], name=name, model_config=file)
    write_repaired(repository, request, compile_graph(graph), **options)
    return read_config(repository / name / "config.pbtxt")


def as_written(text, limit=4):
    return parse_config(f'name: "net" platform: "tensorrt_plan" max_batch_size: {limit} {text}'.encode())


@pytest.mark.parametrize(("served", "left"), CONTRADICTED.values(), ids=CONTRADICTED)
def test_what_the_new_plan_contradicts_is_corrected(served, left, repository):
    assert repaired(repository, served) == as_written(left)


@pytest.mark.parametrize("served", SOUND.values(), ids=SOUND)
def test_what_the_new_plan_takes_is_kept(served, repository):
    assert repaired(repository, served) == as_written(served)


def test_tensors_that_triton_supplies_are_not_asked_of_clients(repository):
    assert repaired(repository, X + Y + SEQUENCES, graph=STATEFUL) == as_written(X + Y + SEQUENCES)


@pytest.mark.parametrize("batcher", ["dynamic_batching {{ {} }}", "sequence_batching {{ oldest {{ {} }} }}"])
def test_a_plan_without_batches_keeps_its_labels_and_no_batch_size(batcher, repository):
    labelled = X + Y.replace("dims", 'label_filename: "l.txt" dims')
    served = labelled + batcher.format("preferred_batch_size: [1, 4]") + GRAPH_SPEC.format(16).replace(": 2", ": 1")
    left = labelled.replace("-1", "[-1, -1]") + batcher.format("") + NO_GRAPH_SPEC
    assert repaired(repository, served, limit=0) == as_written(left, 0)


def test_the_user_learns_what_clients_will_notice(repository):
    changes = []
    repaired(repository, CONTRADICTED["another type"][0] + Y.replace('"y"', '"aux"'), on_changes=changes.extend)
    assert changes == [
        "output aux is gone",
        "input x is TYPE_FP32 [-1], and was TYPE_FP16 [-1]",
        "the warmup 'w' is gone",
    ]


@pytest.mark.slow
def test_triton_loads_each_corrected_config(repository, start_triton):
    for number, (served, _) in enumerate(CONTRADICTED.values()):
        repaired(repository, served, f"m{number}")
    repaired(repository, X + Y + "sequence_batching { oldest { preferred_batch_size: 1 } }", "unbatched", limit=0)
    with tritonclient.grpc.InferenceServerClient(start_triton().address) as client:
        assert {model.state for model in client.get_model_repository_index().models} == {"READY"}
        assert client_infer(client, "m0", np.ones((4, 16))).sum() == -64


@pytest.fixture
def with_named_config(repository):
    folder = write_model(repository, "net", StandIn(toy_onnx()))
    (folder / "configs").mkdir()
    named = toy_config(max_batch_size=32, extra="dynamic_batching { max_queue_delay_microseconds: 70 }")
    (folder / "configs/h100.pbtxt").write_text(named.replace('"y"', '"y" label_filename: "l.txt"'))
    (folder / "l.txt").write_text("cat\n")
    return folder


@pytest.mark.parametrize("by_path", [False, True])
def test_a_named_config_is_replaced_when_the_repair_is_copied_over_it(by_path, with_named_config, tmp_path):
    folder, output = with_named_config, tmp_path / "out"
    request = Request(folder / "1/model.onnx", 4, model_config=folder / "configs/h100.pbtxt" if by_path else None)

    write_repaired(output, request, toy_onnx(), Settings(model_config_name=None if by_path else "h100"))

    assert (output / "net/l.txt").read_text() == "cat\n"
    shutil.copytree(output, folder.parent, dirs_exist_ok=True)
    for file in ("configs/h100.pbtxt", "config.pbtxt"):
        config = read_config(folder / file)
        assert (config.max_batch_size, config.dynamic_batching.max_queue_delay_microseconds) == (4, 70)


def test_the_placeholders_of_a_bucket_are_never_taken_for_the_models_files(repository, tmp_path):
    settings = Settings(repository="s3://ml/models", state_dir=tmp_path / "state")
    settings.repository[0].mkdir(parents=True)
    mirrored, downloaded = (
        write_model(each, "net", StandIn(toy_onnx())) for each in (*settings.repository, repository)
    )

    assert pose(Request(downloaded / "1/model.onnx", 4, name="net"), settings).served.folder == downloaded
    for path in (Path("s3://ml/models/net/1/model.onnx"), mirrored / "1/model.onnx"):
        with pytest.raises(UsageError, match=r"^s3://ml/models/net/1/model\.onnx is in a bucket; download"):
            pose(Request(path, 4), settings)


def simulated_plan(*version):
    return b"ftrt" + bytes(20) + bytes(version) + bytes(36)


@pytest.mark.parametrize(
    ("plan", "ours", "advice"),
    [
        (simulated_plan(10, 5, 0, 18), "11.4.0.106", "install the extra `triton-24-10`"),
        (simulated_plan(11, 1, 0, 106), "10.5.0", "install the extra `triton-26-07`"),
        (simulated_plan(10, 13, 2, 6), "10.13.3.9", "install that version"),
        (simulated_plan(10, 5, 0, 18), "10.5.0", None),
        (simulated_plan(0, 0, 0, 0), "10.5.0", None),
        (b"ftrt", "10.5.0", None),
        (b"version https://git-lfs.github.com/spec/v1", "10.5.0", None),
    ],
)
def test_another_tensorrt_than_the_served_plans_gets_a_warning(plan, ours, advice, repository):
    folder = write_model(repository, "net", StandIn(toy_onnx()))
    (folder / "1/model.plan").write_bytes(plan)
    served = find_served(folder / "1/model.onnx", None, None, Settings())
    warning = version_warning(served.built_with, Toolchain("TensorRT", ours, "L4"))
    assert (warning and warning.rpartition("; ")[2]) == advice


@pytest.mark.parametrize("command", ["repair", "locate"])
def test_the_commands_warn_about_the_plan_that_the_named_config_serves(command, with_named_config, tmp_path):
    folder = with_named_config
    (folder / "configs/h100.pbtxt").write_text(toy_config(extra='default_model_filename: "h100.plan"'))
    (folder / "1/h100.plan").write_bytes(simulated_plan(10, 5, 0, 18))
    flags = ["--max-batch-size=4", "--model-config-name=h100", "--time-limit=0.001", "--json=-"]
    arguments = Bug().command(command, folder / "1/model.onnx", "--output", tmp_path / "out", *flags)

    done = subprocess.run(arguments, cwd=PROJECT, capture_output=True, text=True, timeout=240)

    assert done.stderr.startswith("warning: the served plan was built with version 10.5.0.18, and this is Simulated")
    report = json.loads(done.stdout)
    assert (report["served_built_with"], "`triton-24-10`" in report["message"]) == ("10.5.0.18", True)
