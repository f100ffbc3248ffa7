import os
import signal

import numpy as np
import onnx
import pytest

from tests.support import graphs
from tests.support.in_process import TOY, InProcessReference
from validator.core.errors import InferenceError, ReferenceUnusable
from validator.core.memory import request_byte_limit
from validator.core.settings import Settings
from validator.runners.onnx import OnnxReference

X = {"x": np.ones((1, 64), np.float32)}


def test_it_runs_a_file_with_external_weights_and_leaves_no_process(tmp_path):
    onnx.save(onnx.load_from_string(TOY), tmp_path / "m.onnx", save_as_external_data=True, location="weights")
    with OnnxReference(tmp_path / "m.onnx", Settings(reference_provider="cpu")) as reference:
        with pytest.raises(InferenceError, match="invalid dimensions"):
            reference.infer({"x": np.ones((1, 3), np.float32)})
        assert np.allclose(reference.infer(X).outputs["y"], InProcessReference(TOY).infer(X).outputs["y"])
        assert reference.info.provider == "CPUExecutionProvider"
    with pytest.raises(ProcessLookupError):
        os.kill(reference._process.pid, 0)


@pytest.mark.parametrize(("blow", "words"), [(signal.SIGKILL, "died"), (signal.SIGSTOP, "took over 0.5 s")])
def test_a_crash_or_a_hang_stays_in_the_child(tmp_path, blow, words):
    (tmp_path / "m.onnx").write_bytes(TOY)
    with OnnxReference(tmp_path / "m.onnx", Settings()) as reference:
        reference.infer(X)
        reference._timeout = 0.5
        os.kill(reference._process.pid, blow)
        with pytest.raises(ReferenceUnusable, match=words):
            reference.infer(X)


def test_the_graph_gives_table_sizes_and_names_of_dimensions():
    inputs = {spec.name: spec for spec in InProcessReference(graphs.TEXT).signature.inputs}
    assert [spec.index_limit for spec in inputs.values()] == [20, None, 2]
    assert inputs["input_ids"].dim_names == ("n", "length")


@pytest.mark.parametrize(("content", "limit"), [("max\n", 1000), ("1200\n", 100)])
def test_a_containers_memory_bounds_requests(tmp_path, content, limit):
    (tmp_path / "memory.max").write_text(content)
    assert request_byte_limit(1000, tmp_path) == limit
