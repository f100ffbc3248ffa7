"""Text and encoded pictures."""

import base64
import io
import json
import struct

import numpy as np
import pytest
from PIL import Image

from tests.support.samples import read, refusal, spec, values
from validator.core.strings import as_labels, string_tensor
from validator.inputs.source import vary

TEXT = spec("x", [1], "BYTES")
LINES = ["Où est la gare ?", "  two words ", "一\u2028二"]
ENCODED = [[line.encode()] for line in LINES]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_each_line_is_a_text_however_the_file_was_saved(tmp_path, encoding, ending):
    path = tmp_path / "s.txt"
    path.write_bytes(ending.join([LINES[0], "", " \t\xa0", *LINES[1:], ""]).encode(encoding))
    samples = read(path, TEXT)
    assert values(samples) == ENCODED
    assert [sample.source for sample in samples] == [f"{path}, line {number}" for number in (1, 4, 5)]


@pytest.mark.parametrize(
    ("content", "inputs", "cause"),
    [
        ("fine\ncafé\n".encode("cp1252"), [TEXT], "line 2, is not UTF-8 text; save the file as UTF-8"),
        (b"fine\nsome\0thing\n", [TEXT], "line 2, holds a zero byte"),
        (b"\n \n", [TEXT], "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", [TEXT], "git lfs pull"),
        (b"fine\n", [spec("ids", [-1], "INT64")], "give it to the model's ensemble"),
        (b"fine\n", [TEXT, spec("passage", [1], "BYTES")], "`x`, `passage` all take BYTES"),
    ],
)
def test_a_text_file_that_cannot_be_used_names_the_cause(tmp_path, content, inputs, cause):
    (tmp_path / "s.txt").write_bytes(content)
    assert cause in refusal(tmp_path / "s.txt", *inputs)


def _json(path, entries):
    path.with_suffix(".json").write_text(json.dumps({"data": [{"x": entry} for entry in entries]}))


def _b64(raw):
    return {"b64": base64.b64encode(raw).decode()}


WRITERS = {
    "list": lambda path: _json(path, [[line] for line in LINES]),
    "bare": lambda path: _json(path, LINES),
    "b64": lambda path: _json(path, [_b64(struct.pack("<I", len(raw)) + raw) for (raw,) in ENCODED]),
    "bare b64": lambda path: _json(path, [_b64(raw) for (raw,) in ENCODED]),
    "npz": lambda path: np.savez(path, x=np.array(LINES)),
    "npy": lambda path: np.save(path, np.array(ENCODED)),
}


@pytest.mark.parametrize("form", WRITERS)
def test_the_other_formats_hold_text_too(tmp_path, form):
    WRITERS[form](tmp_path / "s")
    samples = read(tmp_path, TEXT)
    assert values(samples) == ENCODED
    assert len({sample.source for sample in samples}) == 3


def test_numbers_are_not_taken_for_text(tmp_path):
    np.savez(tmp_path / "s.npz", x=np.arange(3))
    _json(tmp_path / "s", [[1]])
    assert "store text" in refusal(tmp_path / "s.npz", TEXT)
    assert "quoted texts" in refusal(tmp_path / "s.json", TEXT)


def test_recorded_text_is_a_label_like_the_answers(tmp_path):
    (tmp_path / "s.json").write_text(json.dumps({"data": [{"x": ["a"]}], "validation_data": [{"y": ["cat"]}]}))
    (sample,) = read(tmp_path / "s.json", TEXT, outputs=[spec("y", [1], "BYTES")])
    assert sample.expected["y"].tolist() == as_labels(string_tensor([b"cat"], (1,))).tolist()


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        (b"cat", b"dog", False),
        (b"class 3", b"class 4", False),
        (b"0.9312:cat", b"0.9309:cat", True),
        (b"0.9312:cat", b"0.9312:dog", False),
        (b"cat [10, 20, 110, 220]", b"cat [10, 21, 110, 220]", True),
    ],
)
def test_labels_differ_only_where_rounding_cannot_be_the_cause(one, other, same):
    first, second = as_labels(string_tensor([one, other], (2,)))
    assert (first == second) == same


@pytest.fixture
def photos(tmp_path):
    rng = np.random.default_rng(0)
    paths = [tmp_path / "a.jpg", tmp_path / "b.png"]
    for path in paths:
        Image.fromarray(rng.integers(0, 256, (24, 32, 3), np.uint8)).save(path)
    return paths


def test_pictures_go_to_a_bytes_input_as_they_are(photos):
    samples = read(photos[0].parent, TEXT)
    assert values(samples) == [[path.read_bytes()] for path in photos]
    assert [sample.source for sample in samples] == list(map(str, photos))


def test_pictures_for_a_uint8_input_are_padded_to_share_a_batch(photos):
    longest = max(path.stat().st_size for path in photos)
    samples = read(photos[0].parent, spec("x", [-1], "UINT8"))
    assert [each.inputs["x"].tobytes() for each in samples] == [p.read_bytes().ljust(longest, b"\0") for p in photos]
    assert "batch_axis: false" in refusal(photos[0], spec("x", [], "UINT8"))


def test_a_file_that_is_no_picture_is_not_sent(tmp_path):
    (tmp_path / "a.jpg").write_text("<html>404</html>")
    assert "a.jpg cannot be read as a JPEG or PNG picture" in refusal(tmp_path, TEXT)


@pytest.mark.parametrize("number", [0, 1], ids=["jpeg", "png"])
def test_a_picture_that_was_cut_off_is_not_sent(photos, number):
    photos[number].write_bytes(photos[number].read_bytes()[:-200])
    assert f"{photos[number].name} cannot be read as a JPEG or PNG picture" in refusal(photos[0].parent, TEXT)


def test_variations_stay_valid(photos):
    rng = np.random.default_rng(0)
    (picture,) = vary(read(photos[0], TEXT)[0].inputs, rng)["x"]
    assert picture != photos[0].read_bytes()
    assert Image.open(io.BytesIO(picture)).size == (32, 24)
    (text,) = vary({"x": string_tensor([b"one two three four five"], (1,))}, rng)["x"]
    assert set(text.split()) <= {b"one", b"two", b"three", b"four", b"five"}
    assert vary({"x": string_tensor([b'{"query": "one two"}'], (1,))}, rng) is None
