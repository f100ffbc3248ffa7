"""Whatever a file holds, a reader gives samples that fit or a SampleError."""

import io
import json
import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.support.samples import read, spec
from validator.core.errors import SampleError
from validator.core.tensors import DTYPES, fits

PIXELS = np.random.default_rng(0).integers(0, 256, (2, 8, 8, 3), np.uint8)
MODEL = spec("x", [-1, 8, 3], "FP16")
WRITERS = {
    "s.npy": lambda file: np.save(file, PIXELS),
    "s.npz": lambda file: np.savez(file, x=PIXELS),
    "packed.npz": lambda file: np.savez_compressed(file, x=PIXELS),
    "s.json": lambda file: file.write(
        json.dumps({"data": [{"x": {"content": [7] * 24, "shape": [1, 8, 3]}}]}).encode()
    ),
    "s.png": lambda file: Image.fromarray(PIXELS[0]).save(file, "PNG"),
    "s.jpg": lambda file: Image.fromarray(PIXELS[0]).save(file, "JPEG"),
}


def outcome(path, model):
    try:
        samples = read(path, model, outputs=[spec("y", [-1], "INT32")])
    except SampleError as error:
        assert path.name in str(error)
        return "refused"
    assert samples
    for sample in samples:
        assert sample.inputs["x"].dtype == model.dtype
        assert fits(sample.inputs["x"].shape, model.shape)
    return "read"


def damage(content, rng):
    # Headers and directories, where the structure is, lie at the two ends.
    at = rng.choice([rng.randrange(len(content)), rng.randrange(100), len(content) - 1 - rng.randrange(100)])
    patch = rng.choice([rng.randbytes(1), rng.randbytes(4), b"\xff" * 4, bytes(4), b"9", b"-", b""])
    return content[:at] + patch + rng.choice([content[at + len(patch) :]] * 6 + [content[at + 1 :], content[at:], b""])


@pytest.mark.parametrize("name", WRITERS)
def test_damaged_bytes(tmp_path, name):
    WRITERS[name](file := io.BytesIO())
    rng, outcomes = random.Random(name), Counter()
    for _ in range(400):
        (tmp_path / name).write_bytes(damage(file.getvalue(), rng))
        outcomes[outcome(tmp_path / name, MODEL)] += 1
    assert set(outcomes) == {"read", "refused"}


VALUES = st.recursive(
    st.sampled_from([None, True, "", "AAAAAA==", "é", -1, 0, 1, 2, 2**63, 10**400, 0.5, 1e308, float("nan")]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["content", "shape", "b64"]), inner),
    max_leaves=6,
)


@settings(max_examples=300, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(VALUES, VALUES, st.sampled_from(list(DTYPES)), st.lists(st.sampled_from([-1, 1, 2]), max_size=2))
def test_json_of_any_structure(tmp_path, tensor, answer, dtype, shape):
    for document in ({"validation_data": answer}, {"validation_data": [{"y": answer}]}, {}):
        (tmp_path / "s.json").write_text(json.dumps({"data": [{"x": tensor}], **document}))
        outcome(tmp_path / "s.json", spec("x", shape, dtype))
