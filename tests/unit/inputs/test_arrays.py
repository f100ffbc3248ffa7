import io
import os
import pickle
import tracemalloc
import zipfile

import numpy as np
import pytest

from tests.support.samples import read, refusal, spec, values
from validator.core.tensors import BFLOAT16, DTYPES
from validator.inputs.samples import limits

X = spec("x", [2, 3])
ROWS = np.arange(24, dtype=np.float32).reshape(4, 2, 3)


@pytest.fixture
def npz(tmp_path):
    def write(**arrays):
        np.savez(tmp_path / "s.npz", **arrays)
        return tmp_path / "s.npz"

    return write


def header(shape):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
    return file.getvalue()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "stored",
    [ROWS, ROWS.astype(">f8"), ROWS.astype(np.uint8), np.asfortranarray(ROWS), ROWS[:, None]],
    ids=["plain", "big-endian", "integers", "fortran", "leading-axis"],
)
def test_every_way_to_store_the_same_rows_gives_the_same_samples(tmp_path, save, stored):
    save(tmp_path / "s.npz", x=stored)
    samples = read(tmp_path / "s.npz", X)
    assert values(samples) == ROWS.tolist()
    assert {sample.inputs["x"].dtype for sample in samples} == {np.dtype(np.float32)}


@pytest.mark.parametrize("stored", [ROWS[1], ROWS[1:2], np.asfortranarray(ROWS[1])])
def test_one_sample_needs_no_sample_axis(npz, stored):
    assert values(read(npz(x=stored), X)) == [ROWS[1].tolist()]


def test_scalars_fill_an_input_of_one_element(npz):
    assert values(read(npz(x=np.array([5, 6])), spec("x", [1], "INT32"))) == [[5], [6]]
    assert values(read(npz(x=np.array([5, 6])), spec("x", [], "INT32"))) == [5, 6]


@pytest.mark.parametrize("name", [name for name in DTYPES if name != "BYTES"])
def test_every_numeric_type_is_read_and_cast_to(npz, name):
    for stored in (DTYPES[name], np.float64, np.int64):
        (sample,) = read(npz(x=np.array([[0, 1, 1]]).astype(stored)), spec("x", [3], name))
        assert (sample.inputs["x"].dtype, sample.inputs["x"].tolist()) == (DTYPES[name], [0, 1, 1])


def test_a_choice_is_seeded_and_keeps_inputs_with_their_outputs(tmp_path):
    for part in range(2):
        numbers = np.arange(100 * part, 100 * part + 100)[:, None]
        np.savez_compressed(tmp_path / f"{part}.npz", x=numbers, y=-numbers, labels=np.array(["cat"] * 100))
    first, again, other = (
        read(tmp_path, spec("x", [1]), outputs=[spec("y", [1])], limit=20, seed=s) for s in (1, 1, 2)
    )
    assert values(first) == values(again) != values(other)
    numbers = {row[0] for row in values(first)}
    assert len(numbers) == 20
    assert min(numbers) < 100 <= max(numbers)
    assert all(sample.expected["y"] == -sample.inputs["x"] for sample in first)


def test_the_only_array_feeds_the_only_input(npz):
    assert values(read(npz(arr_0=ROWS), X)) == ROWS.tolist()


def test_folder_with_a_file_for_each_sample(tmp_path):
    np.save(tmp_path / "a.npy", np.ones(2))
    np.save(tmp_path / "b.npy", np.zeros((1, 3)))
    (tmp_path / "b.npy").rename(tmp_path / "B2.NPY")
    (tmp_path / "._a.npy").write_bytes(b"resource fork")
    (tmp_path / "notes.txt").write_text("from staging")
    (tmp_path / "loop").symlink_to(tmp_path)
    assert values(read(tmp_path, spec("x", [-1]))) == [[0, 0, 0], [1, 1]]


def test_folders_with_a_file_for_each_tensor(tmp_path):
    for length in (1, 2):
        (tmp_path / str(length)).mkdir()
        np.save(tmp_path / f"{length}/x.npy", np.full((2, length), length))
        np.save(tmp_path / f"{length}/mask.npy", np.ones((2, length)))
    samples = read(tmp_path, spec("x", [-1]), spec("mask", [-1], "BOOL"))
    assert values(samples) == [[1], [1], [2, 2], [2, 2]]
    assert values(samples, "mask")[-1] == [True, True]


def test_inputs_that_need_no_file_are_left_out(npz):
    others = [spec("a", [1], optional=True), spec("b", [1]), spec("c", [1]), spec("d", [1], optional=True)]
    settings = {"b": {"value": 0}, "c": {"range": [0, 1]}, "d": {"omit": True}}
    samples = read(npz(x=ROWS, d=np.ones((4, 1))), X, *others, inputs=settings)
    assert [list(sample.inputs) for sample in samples] == [["x"]] * 4


def test_a_shape_tensor_may_be_stored_once(npz):
    samples = read(npz(x=ROWS, size=np.array([4, 6])), X, spec("size", [2], "INT32", is_shape_tensor=True))
    assert values(samples, "size") == [[4, 6]] * 4


@pytest.mark.parametrize(
    ("arrays", "inputs", "words"),
    [
        ({"x": np.ones((4, 5))}, [X], "x has shape [4, 5], but one sample of it must be [2, 3]"),
        ({"x": np.ones((2, 8, 9, 3))}, [spec("x", [3, 8, 9])], "transpose it"),
        ({"x": ROWS, "z": ROWS}, [X, spec("mask", [1])], "lacks input `mask` and holds `x`, `z`"),
        ({"x": ROWS, "m": np.ones((3, 1))}, [X, spec("m", [1])], "4 of x, 3 of m"),
        ({"x": ROWS, "Y": ROWS}, [X], "rename it to `y`"),
        ({"y": ROWS}, [X], "lacks input `x`"),
        ({}, [X], "holds nothing"),
        ({"x": ROWS[:0]}, [X], "no values"),
        ({"x": np.array([[1, np.nan]])}, [spec("x", [2])], "sample 0: x holds NaN"),
        ({"x": np.array([[-np.inf], [np.inf]])}, [spec("x", [1])], "sample 1: x holds infinity"),
        ({"x": np.array([[1], [0.5]])}, [spec("x", [1], "INT32")], "sample 1: x does not fit at [0]"),
        ({"x": np.array([[2**31]])}, [spec("x", [1], "INT32")], "to 2147483647"),
        ({"x": np.array([[-1]])}, [spec("x", [1], "UINT64")], "whole numbers from 0"),
        ({"x": np.array([[2]])}, [spec("x", [1], "BOOL")], "from 0 to 1"),
        ({"x": np.array([[1e5]])}, [spec("x", [1], "FP16")], "FP16 takes numbers up to 65504"),
        ({"x": np.array([["a"]])}, [spec("x", [1])], "store numbers"),
        ({"x": np.ones((1, 1), BFLOAT16)}, [spec("x", [1], "FP16")], "store numbers"),
    ],
)
def test_a_misfit_names_the_file_and_the_cause(npz, arrays, inputs, words):
    message = refusal(npz(**arrays), *inputs, outputs=[spec("y", [2, 3])])
    assert words in message
    assert "s.npz" in message


def test_recorded_outputs_cannot_go_with_random_inputs(npz):
    options = {"outputs": [spec("y", [2, 3])], "inputs": {"z": {"range": [0, 1]}}}
    assert "random values of z" in refusal(npz(x=ROWS, y=ROWS), X, spec("z", [1]), **options)


def test_nothing_is_unpickled(tmp_path, npz):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    np.save(tmp_path / "objects.npy", np.array([MakesFolder()]))
    for name in ("bare.npy", "bare.npz"):
        (tmp_path / name).write_bytes(pickle.dumps(MakesFolder()))
    with zipfile.ZipFile(tmp_path / "torch.npz", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(MakesFolder()))
    npz(x=np.array([MakesFolder()]))
    for name in ("objects.npy", "bare.npy", "bare.npz", "torch.npz", "s.npz"):
        assert "never loaded" in refusal(tmp_path / name, X)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"1,2,3\n4,5,6\n", "cannot be read as NumPy arrays"),
        (header((10**12, 2)) + bytes(8), "cut short"),
        (header((1, 10**12)), "over the limit of 256 MiB"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, content, words):
    (tmp_path / "s.npy").write_bytes(content)
    assert words in refusal(tmp_path / "s.npy", spec("x", [-1]))


def test_paths_that_hold_no_samples(tmp_path):
    assert "No such file" in refusal(tmp_path / "missing.npz", X)
    assert "holds no file that ends in .npz" in refusal(tmp_path, X)
    os.mkfifo(tmp_path / "pipe.npy")
    assert "is not a sample file" in refusal(tmp_path / "pipe.npy", X)
    np.save(tmp_path / "a.npy", ROWS)
    (tmp_path / "b.png").touch()
    assert "holds both arrays (a.npy) and pictures (b.png)" in refusal(tmp_path, X)


def test_an_archive_is_judged_by_its_unpacked_size(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "UNPACKED_BYTES", 2 * limits.MIB)
    np.savez_compressed(tmp_path / "s.npz", x=np.zeros((3, limits.MIB), np.uint8))
    assert "unpacks to 3 MiB, over the limit of 2 MiB" in refusal(tmp_path / "s.npz", spec("x", [-1]))


def test_a_huge_folder_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "FOLDER_ENTRIES", 2)
    for name in "abc":
        (tmp_path / name).touch()
    assert "over 2 entries" in refusal(tmp_path, X)


def test_only_the_chosen_rows_are_held(tmp_path, monkeypatch):
    with (tmp_path / "s.npy").open("wb") as file:
        file.truncate(file.write(header((8192, 2**16))) + 2**31)
    monkeypatch.setattr(limits, "HELD_BYTES", limits.MIB)
    tracemalloc.start()
    samples = read(tmp_path / "s.npy", spec("x", [2**16]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(samples) == limits.ALWAYS_HELD
    assert peak < 16 * limits.MIB
