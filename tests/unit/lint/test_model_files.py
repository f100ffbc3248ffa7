"""A config against its model file. The rules come from the C++ backends' source, which cannot be run here."""

import numpy as np
import onnx
import pytest

from tests.support.lint_cases import (
    BARE_MEMBER,
    FLOATS,
    ONNX,
    engine,
    ensemble,
    member,
    network,
    onnx_model,
    step,
    write_files,
)
from validator.core.settings import Settings
from validator.core.tensors import TensorSpec
from validator.demo.toy_model import compile_graph
from validator.engines.facts import PlanFacts, ShapeRange
from validator.lint.plans import against_plan
from validator.lint.rules import lint, read_repository

EXTRA_OUTPUT = f'output [{{ name: "z" {FLOATS} }}]'
WHOLE = {"limit": 0, "x": "data_type: TYPE_FP32 dims: [1, 64]", "y": "data_type: TYPE_FP32 dims: [1, 64]"}


def graph(x="float[n, 64] x", y="float[n, 64] y", body="y = Relu(x)"):
    return compile_graph(f"g ({x}) => ({y}) {{ {body} }}")


def codes(repository, files, **settings):
    findings = lint(read_repository(write_files(repository, files)), Settings(**settings))
    return sorted({found.code for found in findings} - {"plan-unreadable"})


FIXED = graph("float[1, 64] x", "float[1, 64] y")
SERVED = {
    "fixed batch, whole dims": (onnx_model(content=FIXED, **WHOLE), []),
    "an output left out": (
        onnx_model(content=graph(y="float[n, 64] y, float[3] z", body="y = Relu(x) z = Relu(x)")),
        [],
    ),
    "an input narrowed": (onnx_model(content=graph(x="float[n, width] x")), []),
    "no config": ({"@/1/model.onnx": ONNX}, []),
    "reshaped": (onnx_model(x="data_type: TYPE_FP32 dims: [8, 8] reshape { shape: [64] }"), []),
    "fixed batch": (onnx_model(content=FIXED), ["onnx-mismatch"]),
    "batch axis in dims": (onnx_model(x="data_type: TYPE_FP32 dims: [-1, 64]"), ["onnx-mismatch"]),
    "batch axis nowhere": (onnx_model(limit=0), ["onnx-mismatch"]),
    "other size": (onnx_model(y="data_type: TYPE_FP32 dims: [32]"), ["onnx-mismatch"]),
    "variable where fixed": (onnx_model(x="data_type: TYPE_FP32 dims: [-1]"), ["onnx-mismatch"]),
    "other type": (onnx_model(x="data_type: TYPE_FP16 dims: [64]"), ["onnx-mismatch"]),
    "no such output": (onnx_model(EXTRA_OUTPUT), ["onnx-mismatch"]),
    "an input left out": (onnx_model(content=graph(x="float[n, 64] x, float[n] mask")), ["onnx-mismatch"]),
    "an output narrowed": (onnx_model(content=graph(y="float[n, width] y")), ["onnx-shape"]),
}


@pytest.mark.parametrize(("files", "expected"), SERVED.values(), ids=SERVED)
def test_a_served_onnx_file(repository, files, expected):
    assert codes(repository, files) == expected


def test_weights_kept_in_another_file_must_be_there(repository):
    write_files(repository, onnx_model())
    path = repository / "m/1/model.onnx"
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.bin")
    assert codes(repository, {}) == []
    (path.parent / "weights.bin").unlink()
    assert codes(repository, {}) == ["bad-model-file"]


def test_an_ensemble_is_checked_against_a_member_that_has_only_an_onnx_file(repository):
    bare = {"@_a/config.pbtxt": "max_batch_size: 8", "@_a/1/model.onnx": ONNX}
    assert codes(repository, ensemble() | bare) == []
    assert codes(repository, ensemble(step(reads="other"))) == ["ensemble-tensor"]
    assert codes(repository, ensemble(x="data_type: TYPE_FP32 dims: [32]")) == ["ensemble-tensor"]


def test_an_ensemble_above_a_member_that_takes_the_servers_default_limit(repository):
    models = read_repository(write_files(repository, ensemble() | BARE_MEMBER))
    (finding,) = lint(models, Settings())
    assert (finding.model, finding.code) == ("m", "ensemble-batch-size")
    assert "default-max-batch-size, 4; write `max_batch_size: 8` in the member's config" in finding.message
    assert lint(models, Settings(), default_max_batch_size=8) == []


BF16 = "data_type: TYPE_BF16 dims: [64]"
FOR_26_07 = (["onnx-version"], [], ["newer-onnx"])
FOR_NEITHER = (["onnx-version"],) * 3
VERSIONS = {
    "ir 10, opset 21": (onnx_model(content=network(ir=10, opset=21)), ([], [], [])),
    "ir 11": (onnx_model(content=network(ir=11)), FOR_26_07),
    "opset 22": (onnx_model(content=network(opset=22)), FOR_26_07),
    "ir 13, opset 26": (onnx_model(content=network(ir=13, opset=26)), FOR_26_07),
    "bf16": (onnx_model(content=network(element="bfloat16"), x=BF16, y=BF16), FOR_26_07),
    "bf16 with no config": ({"@/1/model.onnx": network(element="bfloat16")}, FOR_26_07),
    "ir 14": (onnx_model(content=network(ir=14)), FOR_NEITHER),
    "opset 27": (onnx_model(content=network(opset=27)), FOR_NEITHER),
}


@pytest.mark.parametrize(("files", "expected"), VERSIONS.values(), ids=VERSIONS)
def test_what_each_releases_onnx_runtime_reads(repository, files, expected):
    models = read_repository(write_files(repository, files))
    found = ([finding.code for finding in lint(models, Settings(), release)] for release in ("24.10", "26.07", None))
    assert tuple(found) == expected


def test_an_invalid_node_is_named(repository):
    write_files(repository, onnx_model(content=network("y = Add(x, nothing)")))
    (finding,) = lint(read_repository(repository), Settings())
    assert finding.code == "onnx-node" and "'nothing'" in finding.message and str(repository) not in finding.message


ACCELERATED = 'optimization { execution_accelerators { gpu_execution_accelerator { name: "tensorrt" } } }'
LOADABLE = {
    "a library": onnx_model('model_operations { op_library_filename: "a.so" }', network("y = com.example.Op(x)")),
    "a plugin": onnx_model(ACCELERATED, network("y = EfficientNMS_TRT(x)")),
    "unsorted, and no kernel for a cpu": onnx_model(
        content=network("y = Cast<to = 1>(t) t = Tanh(h) h = Cast<to = 16>(x)")
    ),
}


@pytest.mark.parametrize("files", LOADABLE.values(), ids=LOADABLE)
def test_a_node_that_the_server_may_know_is_no_error(repository, files):
    assert codes(repository, files) == []


def test_an_ensemble_that_lets_batches_through_to_a_capped_member(repository):
    open_ended = {"x": "data_type: TYPE_FP32 dims: [-1, 64]", "y": "data_type: TYPE_FP32 dims: [-1, 64]"}
    assert codes(repository, ensemble(limit=0, **open_ended) | member(limit=1)) == ["ensemble-unbounded"]


REFERENCES = {
    "none": (engine(), ["no-reference"]),
    "a sibling": (engine() | {"@_shadow/1/model.onnx": ONNX}, []),
    "exported for one row": (engine() | {"@/1/model.onnx": FIXED}, []),
    "an engine with more outputs": (engine(EXTRA_OUTPUT) | {"@/1/model.onnx": ONNX}, []),
    "renamed": (engine() | {"@/1/model.onnx": graph(y="float[n, 64] z", body="z = Relu(x)")}, ["reference-mismatch"]),
    "other size": (engine() | {"@/1/model.onnx": graph("float[n, 32] x")}, ["reference-mismatch"]),
    "corrupt": (engine() | {"@/1/model.onnx": b"junk"}, ["reference-mismatch"]),
    "left to the backend": (engine(x="", y="") | {"@/1/model.onnx": ONNX}, []),
}


@pytest.mark.parametrize(("files", "expected"), REFERENCES.values(), ids=REFERENCES)
def test_an_engines_reference(repository, files, expected):
    assert codes(repository, files) == expected


def test_a_reference_named_in_the_settings(repository, tmp_path):
    named = {"models": {"m": {"reference": tmp_path / "source.onnx"}}}
    assert codes(repository, engine(), **named) == ["reference-mismatch"]
    (tmp_path / "source.onnx").write_bytes(ONNX)
    assert codes(repository, engine(), **named) == []


def simulated_plan(*batches, widths=(64, 64), outputs="y"):
    """What TensorRT would say of an engine with one profile for each range of batches."""
    shape = (-1, 64 if widths == (64, 64) else -1)
    specs = [TensorSpec(name, np.dtype("float32"), shape) for name in f"x{outputs}"]
    ranges = [ShapeRange((low, widths[0]), (high, widths[1]), (high, widths[1])) for low, high in batches]
    return PlanFacts("10.5.0.18", tuple(specs[:1]), tuple(specs[1:]), tuple({"x": span} for span in ranges))


BOTH = 'instance_group [{ profile: ["0", "1"] }]'
PLANS = {
    "fits": (engine(), simulated_plan((1, 8)), None),
    "limit left to the backend": (engine(limit=0), simulated_plan((1, 8)), None),
    "tensors left to the backend": (engine(x="", y=""), simulated_plan((1, 8)), None),
    "whole dims": (engine(**WHOLE), simulated_plan((1, 8)), None),
    "two profiles": (engine(BOTH), simulated_plan((1, 2), (3, 8)), None),
    "limit above the profile": (engine(), simulated_plan((1, 4)), "the largest batch is 4"),
    "the large profile is not listed": (engine(), simulated_plan((1, 2), (3, 8)), "the largest batch is 2"),
    "cap below a profile": (engine(BOTH, limit=1), simulated_plan((1, 2), (3, 8)), "starts at batch 3"),
    "no such profile": (engine(BOTH), simulated_plan((1, 8)), "there is no profile 1"),
    "no single rows": (engine(), simulated_plan((2, 8)), "the smallest batch is 2"),
    "width outside the profile": (engine(), simulated_plan((1, 8), widths=(8, 32)), "from [1, 8] to [8, 32]"),
    "output left out": (engine(), simulated_plan((1, 8), outputs="yz"), "output 'z' is missing from the config"),
    "other type": (engine(y="data_type: TYPE_FP16 dims: [64]"), simulated_plan((1, 8)), "is TYPE_FP32"),
    "other size": (engine(y="data_type: TYPE_FP32 dims: [3]"), simulated_plan((1, 8)), "makes it [-1, 3]"),
}


@pytest.mark.parametrize(("files", "facts", "expected"), PLANS.values(), ids=PLANS)
def test_a_plan(repository, files, facts, expected):
    model = read_repository(write_files(repository, files)).models["m"]
    messages = [message for _, message in against_plan(model, facts)]
    assert [expected in message for message in messages] == ([True] if expected else [])
