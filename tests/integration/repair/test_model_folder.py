import numpy as np
import tritonclient.grpc

from tests.support.simulated_compiler import Engine
from validator.core.settings import Settings
from validator.demo.standin import StandIn
from validator.demo.toy_model import compile_graph, toy_config, toy_onnx, write_model
from validator.engines.facts import as_declared
from validator.repair.model_folder import write_models
from validator.repair.problem import Request, find_served, pose
from validator.repository.config import read_config

GRAPH = "g (float[batch] x) => (float[batch] y{}) {{ h = Neg(x)\n y = Abs(h) }}"


def test_triton_serves_tensors_with_one_number_a_row_under_a_smaller_limit(repository, tmp_path, start_triton):
    (tmp_path / "net.onnx").write_bytes(compile_graph(GRAPH.format("")))
    (tmp_path / "served.pbtxt").write_text("max_batch_size: 32\ndynamic_batching { preferred_batch_size: [2, 32] }")
    problem = pose(Request(tmp_path / "net.onnx", 4, name="net", model_config=tmp_path / "served.pbtxt"), Settings())
    plan = tmp_path / "model.plan"
    plan.write_bytes(StandIn(compile_graph(GRAPH.format(", float[batch] h"))).to_plan())

    write_models(repository, problem, as_declared(Engine(plan.read_bytes()).signature, 4), plan)

    request = tritonclient.grpc.InferInput("x", [3, 1], "FP32")
    request.set_data_from_numpy(np.array([[1], [-2], [3]], np.float32))
    with tritonclient.grpc.InferenceServerClient(start_triton().address) as client:
        reply = client.infer("net", [request], client_timeout=60)
    assert [entry.name for entry in reply.get_response().outputs] == ["y"]
    assert reply.as_numpy("y").tolist() == [[1], [2], [3]]


def test_the_config_to_keep_is_the_one_that_triton_reads(repository):
    folder = write_model(repository, "net", StandIn(toy_onnx()))
    (folder / "configs").mkdir()
    (folder / "configs/h100.pbtxt").write_text(toy_config(max_batch_size=32))

    served = find_served(folder / "1/model.onnx", None, None, Settings(model_config_name="h100"))

    assert served.config == read_config(folder / "configs/h100.pbtxt").SerializeToString()


def test_every_size_above_the_new_limit_is_dropped(repository, tmp_path):
    (tmp_path / "net.onnx").write_bytes(toy_onnx())
    (tmp_path / "served.pbtxt").write_text(
        """max_batch_size: 32
        sequence_batching { oldest { preferred_batch_size: [2, 32] } }
        optimization { cuda { graphs: true graph_spec { batch_size: 2 } graph_spec { batch_size: 32 } } }"""
    )
    problem = pose(Request(tmp_path / "net.onnx", 4, name="net", model_config=tmp_path / "served.pbtxt"), Settings())
    plan = tmp_path / "model.plan"
    plan.write_bytes(StandIn(toy_onnx()).to_plan())

    write_models(repository, problem, as_declared(Engine(plan.read_bytes()).signature, 4), plan)

    config = read_config(repository / "net/config.pbtxt")
    assert config.sequence_batching.oldest.preferred_batch_size == [2]
    assert [spec.batch_size for spec in config.optimization.cuda.graph_spec] == [2]
