import numpy as np

from tests.support.in_process import InProcessReference
from tests.support.samples import spec
from validator.demo.toy_model import compile_graph
from validator.inputs.layout import Layout
from validator.runners.adapter import ReferenceAdapter


def test_an_input_of_the_whole_request_does_not_fix_the_batch():
    graph = "g (float[n, 3] x, float[2, 1] shift) => (float[n, 3] y) { s = ReduceSum(shift)\n y = Add(x, s) }"
    reference, asked = InProcessReference(compile_graph(graph)), []
    reference.infer = lambda inputs, infer=reference.infer: asked.append(inputs) or infer(inputs)
    layout = Layout((spec("x", [3]), spec("shift", [2], is_shape_tensor=True)), (spec("y", [3]),), declared=False)
    answer = ReferenceAdapter(reference, layout).answer({"x": np.zeros(3), "shift": np.ones(2)})
    assert (answer["y"].tolist(), len(asked[0]["x"])) == ([2, 2, 2], 1)
