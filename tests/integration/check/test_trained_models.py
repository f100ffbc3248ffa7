"""Trained models in fp16 behind the real Triton, against their fp32 ONNX files, with no settings.

The engines are simulated: ONNX Runtime on a CPU does the arithmetic, rounded to fp16 after every operator.
"""

import json

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.support.graphs import write_served
from tests.support.hub_networks import in_fp16, in_int8, minilm, resnet18
from tests.support.product import run_cli
from validator.demo.standin import Fault, StandIn

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


@pytest.fixture(scope="module", params=[resnet18, minilm])
def graphs(request):
    source = request.param()
    return source, in_fp16(source)


@pytest.fixture
def check(graphs, repository, start_triton):
    def check(*faults, engine=graphs[1], **settings):
        write_served(repository, "trained", StandIn(engine, faults), truth=graphs[0])
        (config := repository.parent / "settings.yaml").write_text(json.dumps({"defaults": settings}))
        flags = ["--repository", repository, "--config", config, "--json", "-"]
        run = run_cli("check", "--triton", start_triton().address, *flags, timeout=1100)
        (result,) = json.loads(run.stdout)["models"]
        print(result["reason"])
        return run.returncode, result

    return check


def test_the_rounding_survives_onnx_runtimes_optimiser(graphs, tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "as-run.onnx"), 3
    onnxruntime.InferenceSession(graphs[1], options, providers=["CPUExecutionProvider"])
    nodes = onnx.load(tmp_path / "as-run.onnx").graph.node
    casts = [node for node in nodes if node.op_type == "Cast"]
    rounded = [node for node in casts if onnx.helper.get_node_attr_value(node, "to") == onnx.TensorProto.FLOAT16]
    products = [node for node in onnx.load_from_string(graphs[1]).graph.node if node.op_type in ("Conv", "MatMul")]
    assert len(rounded) > 3 * len(products) > 0


def test_fp16_is_healthy(check):
    code, result = check()
    assert (code, result["verdict"], result["safe_batch_size"]) == (0, "healthy", 8), result["reason"]
    assert result["sizes_confirmed"] == list(range(1, 9))
    # Rounding only the final answer would give about a quarter of the lower bound.
    assert np.finfo(np.float16).eps < result["reference_divergence"] < 0.02


def test_a_small_fault_stands_out_of_the_same_rounding(check):
    code, result = check(Fault(amount=0.05, from_size=3, rows="last"))
    assert (code, result["verdict"], result["safe_batch_size"]) == (1, "batch_divergent", 2), result["reason"]


@pytest.mark.parametrize("graphs", [resnet18], indirect=True)
@pytest.mark.parametrize(("settings", "verdict"), [({}, "suspect"), ({"precision": "fp16"}, "wrong")])
def test_four_percent_at_every_size_is_seen(check, settings, verdict):
    _, result = check(Fault(amount=0.04, from_size=1), **settings)
    assert result["verdict"] == verdict, result["reason"]


def test_int8_is_not_wrong_for_being_undeclared(check, graphs, tmp_path):
    _, result = check(engine=in_int8(graphs[0], tmp_path))
    assert result["verdict"] == "suspect", result["reason"]
