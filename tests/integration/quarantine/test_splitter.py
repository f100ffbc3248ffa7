"""What the splitter does with requests, in a real Triton. The engine behind it is a Python model that echoes."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.pipelines import numpy_1_environment
from tests.support.product import NO_AUTO_COMPLETE, WatchedTriton, connect, wait_until
from tests.support.quarantine import command
from validator.core.errors import TritonError
from validator.core.tensors import DTYPES
from validator.triton.wire import decode, encode

TYPES = sorted(set(DTYPES) - {"BYTES"})
ENGINE = """
import pathlib, time
import numpy as np
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        return [self.answer({tensor.name(): tensor for tensor in request.inputs()}) for request in requests]

    def answer(self, inputs):
        order = np.from_dlpack(inputs.pop("order"))
        assert order.ndim == 1, "its `reshape` was not applied exactly once"
        if (order == FAIL).any():
            return pb.InferenceResponse(error=pb.TritonError("no such row", pb.TritonError.INVALID_ARG))
        while (order == WAIT).any() and not pathlib.Path(GO).exists():
            pathlib.Path(GO + "-waiting").touch()
            time.sleep(0.01)
        rows = np.full((len(order), 1 + (order == WIDEN).any()), len(order), np.int32)
        echoes = [pb.Tensor.from_dlpack(name.upper(), tensor.to_dlpack()) for name, tensor in inputs.items()]
        return pb.InferenceResponse([*echoes, pb.Tensor.from_dlpack("rows", rows)])
"""
FAIL, WAIT, WIDEN = -1, -2, -3


@pytest.fixture(scope="module", params=["NumPy 2", pytest.param("NumPy 1", marks=pytest.mark.slow)])
def triton(tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("splitter")
    (version := folder / "models/m/1").mkdir(parents=True)
    (version / "model.plan").touch()
    (version.parent / "config.pbtxt").write_text(
        'backend: "echo" default_model_filename: "model.plan" max_batch_size: 8 instance_group { count: 2 }\n'
        'input { name: "order" data_type: TYPE_INT32 dims: [1] reshape {} }\n'
        'output { name: "rows" data_type: TYPE_INT32 dims: [-1] }\n'
        + "".join(
            f'{side} {{ name: "{name}" data_type: TYPE_{kind} dims: [-1, 3] {extra} }}\n'
            for kind in TYPES
            for side, name, extra in (("input", kind.lower(), "optional: true"), ("output", kind, ""))
        )
    )
    (backend := folder / "backends/echo").mkdir(parents=True)
    (backend / "model.py").write_text(f"FAIL, WAIT, WIDEN, GO = {FAIL}, {WAIT}, {WIDEN}, '{folder}/go'\n{ENGINE}")
    (settings := folder / "settings.yaml").write_text("has_python_backend: true")
    flags = ("--offline", "--repository", folder / "models", "--state-dir", folder / "state", "--config", settings)
    assert command("quarantine", "m", "--action", "split", "--max-batch-size", 3, *flags)[0] == 0
    if request.param == "NumPy 1":
        with (version.parent / "config.pbtxt").open("a") as config:
            config.write(
                f'parameters {{ key: "EXECUTION_ENV_PATH" value {{ string_value: "{numpy_1_environment()}" }} }}'
            )
    with WatchedTriton(folder / "models", folder, "none", [NO_AUTO_COMPLETE]) as started:
        yield started
        assert "Exception ignored" not in started.log()


def ask(triton, order, **inputs):
    request = encode("m", "", {"order": np.array(order, np.int32)[:, None], **inputs})
    for name in ("rows", *map(str.upper, inputs)):
        request.outputs.add(name=name)
    with connect(triton) as server:
        return decode(server.infer(request))


@pytest.mark.parametrize(("rows", "pieces"), [(1, [1]), (3, [3] * 3), (7, [3] * 6 + [1]), (8, [3] * 6 + [2] * 2)])
@pytest.mark.parametrize("length", [1, 5])
def test_every_numeric_type_comes_back_bit_for_bit_and_in_order(triton, rows, pieces, length):
    rng = np.random.default_rng(rows)
    inputs = {
        kind.lower(): rng.integers(0, 2 if kind == "BOOL" else 256, (rows, length, 3 * dtype.itemsize), np.uint8).view(
            dtype
        )
        for kind in TYPES
        for dtype in [DTYPES[kind]]
    }
    outputs = ask(triton, [0] * rows, **inputs)
    assert outputs.pop("rows").ravel().tolist() == pieces
    assert {name.lower(): (each.dtype, each.shape, each.tobytes()) for name, each in outputs.items()} == {
        name: (each.dtype, each.shape, each.tobytes()) for name, each in inputs.items()
    }


def test_an_empty_axis_and_absent_inputs_pass(triton):
    outputs = ask(triton, [0] * 8, fp32=np.zeros((8, 0, 3), np.float32))
    assert {name: each.shape for name, each in outputs.items()} == {"rows": (8, 1), "FP32": (8, 0, 3)}


def test_an_error_of_the_engine_reaches_only_its_own_client(triton):
    with ThreadPoolExecutor(12) as pool:
        bad, good = ([pool.submit(ask, triton, [0, 0, 0, last]) for _ in range(6)] for last in (FAIL, 0))
    assert all(each.result()["rows"].shape == (4, 1) for each in good)
    assert all("no such row" in str(each.exception()) for each in bad)


def test_parts_that_cannot_be_joined_say_what_to_do(triton):
    with pytest.raises(TritonError, match=r"output rows has another shape .* send at most 3 rows"):
        ask(triton, [0, 0, 0, WIDEN])


def test_a_request_under_way_holds_no_other_up(triton):
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(ask, triton, [WAIT] * 3)
        try:
            wait_until(lambda: list(triton.scratch.glob("go?*")))
            assert ask(triton, [0] * 8)["rows"].shape == (8, 1)
            assert not held.done()
        finally:
            (triton.scratch / "go").touch()
    assert held.result()["rows"].shape == (3, 1)
