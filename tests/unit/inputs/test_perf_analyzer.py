import base64
import json

import numpy as np
import pytest

from tests.support.samples import read, refusal, spec, values
from validator.inputs.samples import limits

X, Y = spec("x", [2, -1]), spec("y", [-1])
ROW = [[1, 2, 3], [4, 5, 0.001]]
FLAT = [*ROW[0], *ROW[1]]
RAW = np.array(ROW, "<f4").tobytes()
B64 = base64.b64encode(RAW).decode()
WANTED = [np.array(ROW, np.float32).tolist()]


@pytest.fixture
def write(tmp_path):
    def write(document, encoding="utf-8"):
        text = document if isinstance(document, str) else json.dumps(document)
        (tmp_path / "s.json").write_bytes(text.encode(encoding))
        return tmp_path / "s.json"

    return write


@pytest.mark.parametrize(
    "tensor",
    [
        FLAT,
        ROW,
        [ROW],
        {"b64": B64},
        {"b64": B64[:10] + "\n" + B64[10:] + "\n"},
        {"content": FLAT},
        {"content": FLAT, "shape": [2, 3]},
        {"content": FLAT, "shape": [1, 2, 3]},
        {"content": FLAT, "shape": [2.0, 3.0]},
        {"content": {"b64": B64}, "shape": [2, 3]},
        {"b64": B64, "shape": [2, 3]},
    ],
)
def test_every_form_of_a_tensor(write, tensor):
    assert values(read(write({"data": [{"x": tensor}]}), X)) == WANTED


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_files_as_editors_save_them(write, encoding):
    text = '\r\n{\r\n\t"data": [{"x": [1.0, 2, 3E0, 4, 5, 1e-3]}],\r\n\t"validation_data": null\r\n}\r\n\r\n'
    assert values(read(write(text, encoding), X)) == WANTED


def test_validation_data_stays_with_its_entry(write):
    document = {"data": [{"x": [n, n]} for n in range(30)], "validation_data": [{"y": [-n]} for n in range(30)]}
    samples = read(write(document), X, outputs=[Y], limit=5)
    assert len(samples) == 5
    assert all(sample.expected["y"].tolist() == [-sample.inputs["x"][0, 0]] for sample in samples)


def test_an_empty_answer_is_an_answer(write):
    (sample,) = read(write({"data": [{"x": FLAT}], "validation_data": [{"y": []}]}), X, outputs=[Y])
    assert sample.expected["y"].shape == (0,)


def test_large_integers_and_booleans_are_exact(write):
    path = write({"data": [{"x": [2**62 + 1], "on": True}]})
    samples = read(path, spec("x", [1], "INT64"), spec("on", [1], "BOOL"))
    assert (values(samples), values(samples, "on")) == ([[2**62 + 1]], [[True]])


def test_the_shapes_setting_stands_for_the_shape_flag(write):
    path, grid = write({"data": [{"x": FLAT}]}), spec("x", [-1, -1])
    assert values(read(path, grid, shapes={"x": [[4, 4], [2, 3]]})) == WANTED
    assert "6 values do not tell the shape of x" in refusal(path, grid)


@pytest.mark.parametrize(
    ("document", "words"),
    [
        ('{"data": [\n{"x": [1, 2,]}]}', "line 2"),
        ('{"data": [{"x": [1, 2], "x": [3, 4]}]}', "`x` is given twice"),
        ("// from staging\n{}", "line 1, column 1, is not JSON"),
        ("", "is empty"),
        ("[" * 100_000, "cannot be read as JSON"),
        ({"inputs": []}, "not in perf_analyzer's format"),
        ({"data": []}, "one object for each sample"),
        ({"data": [[{"x": FLAT}]]}, "streams are not supported"),
        ({"data": [{"x": [1, 2, 3]}]}, "data[0]: x has 3 values, which do not fill its shape [2, -1]"),
        ({"data": [{"x": []}]}, "no values"),
        ({"data": [{"x": ["1", "2"]}]}, "holds text"),
        ({"data": [{"x": [1, None]}]}, "holds null"),
        ({"data": [{"x": [[1], [2, 3]]}]}, "rows of unequal length"),
        ({"data": [{"x": [1, 2**70]}]}, "over 64 bits"),
        ({"data": [{"x": {"b64": "no base64!"}}]}, "not base64 of raw FP32"),
        ({"data": [{"x": {"b64": "AAA="}}]}, "not base64 of raw FP32"),
        ({"data": [{"x": {"content": FLAT, "shape": [2, 2]}}]}, "do not fill its `shape` [2, 2]"),
        ({"data": [{"x": {"content": FLAT, "shape": [3, 2]}}]}, "must be [2, -1]"),
        ({"data": [{"x": {"content": FLAT, "shape": "2x3"}}]}, "must be a list of lengths"),
        ({"data": [{"x": FLAT}], "validation_data": [{}, {}]}, "1 `data` entries and 2"),
        ({"data": [{"x": FLAT}], "validation_data": [{"z": [1]}]}, "none of the model's outputs"),
        ({"data": [{"x": FLAT}], "validationData": [{"y": [1]}]}, "rename it to `validation_data`"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_refusal_names_the_file_and_the_cause(write, document, words):
    message = refusal(write(document), X, outputs=[Y])
    assert words in message
    assert "s.json" in message


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "s.json").open("wb") as file:
        file.truncate(limits.JSON_BYTES + 1)
    assert "over the limit of 256 MiB" in refusal(tmp_path / "s.json", X)
