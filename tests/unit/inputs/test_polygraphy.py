"""Files that the real Polygraphy writes, and damaged ones."""

import base64
import io
import json

import numpy as np
import pytest
from polygraphy.comparator import RunResults
from polygraphy.json import save_json

from tests.support.samples import read, refusal, spec, values
from validator.inputs.samples import limits

X = spec("x", [-1])
ROWS = np.arange(6, dtype=np.float32).reshape(2, 3)


def npy(array, cut=None):
    np.save(file := io.BytesIO(), array)
    return {"array": base64.b64encode(file.getvalue()[:cut]).decode(), "polygraphy_class": "ndarray"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "inputs.json"


def test_each_row_of_each_iteration_is_a_sample(path):
    save_json([{"x": ROWS}, {"x": np.ones((1, 2))}], str(path))
    samples = read(path, X)
    assert values(samples) == [[0, 1, 2], [3, 4, 5], [1, 1]]
    assert samples[1].source == f"{path}, iteration 0, sample 1"


def test_a_folder_of_iterations_whose_input_is_called_data(tmp_path):
    for number, row in enumerate(ROWS):
        save_json({"data": row[None]}, str(tmp_path / f"{number}.json"))
    assert values(read(tmp_path, spec("data", [3])), "data") == ROWS.tolist()


def test_the_older_mark(path):
    older = {"array": npy(ROWS)["array"], "__polygraphy_encoded_ndarray": "polygraphy_serialized_json_type"}
    path.write_text(json.dumps([{"x": older}]))
    assert values(read(path, X)) == ROWS.tolist()


@pytest.mark.parametrize("kind", ["is_shared", "is_shape_tensor"])
def test_an_input_of_the_whole_request_goes_with_every_row(path, kind):
    save_json([{"x": ROWS, "timestep": np.array([7])}], str(path))
    assert values(read(path, X, spec("timestep", [1], "INT64", **{kind: True})), "timestep") == [[7], [7]]


def test_saved_outputs_are_told_apart(path):
    results = RunResults()
    results.add([{"x": ROWS}], runner_name="trt")
    results.save(str(path))
    assert "not `--save-outputs`" in refusal(path, X)


@pytest.mark.parametrize(
    ("second", "words"),
    [
        ({"x": npy(np.array([{}], object))}, "pickled objects"),
        ({"x": {"tensor": "UEsDBA==", "polygraphy_class": "Tensor"}}, "x is a PyTorch tensor"),
        ({"x": npy(ROWS, cut=-4)}, "cut short"),
        ({"x": npy(ROWS, cut=20)}, "cannot be read as NumPy arrays"),
        ({"x": npy(np.ones((2, 2, 2)))}, "has shape [2, 2, 2]"),
        *(({"x": bad}, "iteration 1: x is not a .npy file") for bad in ({"array": "é"}, {"array": 1}, {}, [1], None)),
        ({}, "lacks input `x`"),
        (3, "iteration 1 holds no inputs"),
    ],
)
def test_a_bad_file_is_explained(path, second, words):
    path.write_text(json.dumps([{"x": npy(ROWS)}, second]))
    assert words in refusal(path, X)


@pytest.mark.parametrize(
    ("limit", "words"),
    [("ITERATIONS", "over 1 iterations"), ("JSON_BYTES", "keep fewer"), ("TENSOR_BYTES", "one tensor")],
)
def test_a_huge_file_is_refused(path, monkeypatch, limit, words):
    save_json([{"x": ROWS}] * 2, str(path))
    monkeypatch.setattr(limits, limit, 1)
    assert words in refusal(path, X)
