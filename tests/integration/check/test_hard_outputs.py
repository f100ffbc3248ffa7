"""Outputs in which a fault hides easily, or rounding looks like one. The engines are simulated functions."""

from dataclasses import replace

import numpy as np
import pytest

from validator.check.engine import check_engine
from validator.core.errors import InferenceError
from validator.core.results import ReferenceInfo
from validator.core.settings import Settings
from validator.core.tensors import Signature, TensorSpec
from validator.runners.base import Reply

SPREAD = np.random.default_rng(0).standard_normal((64, 84 * 400)).astype(np.float32) / 8


class Function:
    info = ReferenceInfo("function", "CPUExecutionProvider")

    def __init__(self, function, signature=None):
        self.function, self.signature = function, signature

    def infer(self, inputs):
        return Reply(self.function(inputs["x"]))


def judge(engine, reference=None, length=64, seed=0, **model):
    inputs = (TensorSpec("x", np.dtype(np.float32), (length,)),)
    first = (reference or engine)(np.ones((1, 64), np.float32))
    outputs = tuple(TensorSpec(name, rows.dtype, (-1,) * (rows.ndim - 1)) for name, rows in first.items())
    whole = Signature(*(tuple(replace(spec, shape=(-1, *spec.shape)) for spec in side) for side in (inputs, outputs)))
    settings = Settings.model_validate({"seed": seed, "defaults": model})
    return check_engine(
        "m", "1", Signature(inputs, outputs, 4), Function(engine), reference and Function(reference, whole), settings
    )


def later_rows_zeroed(function, name, part=Ellipsis):
    def engine(x):
        outputs = function(x)
        outputs[name][1:][part] = 0
        return outputs

    return engine


def rounded(function, level):
    """Simulated rounding that differs with the batch size."""
    return lambda x: function(x + level * np.sin(997 * len(x) * x))


def yolo_head(x):
    head = 1 / (1 + np.exp(3 - (x @ SPREAD).reshape(-1, 84, 400)))
    head[:, :4] *= 640
    return {"y": head}


def small_defect(x):
    mask = np.zeros((len(x), 256, 256), np.uint8)
    for picture, row in zip(mask, x, strict=True):
        picture[(top := int(np.argmax(row))) : top + 20, :20] = 1
    return {"y": mask}


def rare_detections(x):
    boxes = np.abs(x[:, :16].reshape(-1, 4, 4)) * 100
    count = (x[:, :1] > 0.5).astype(np.int32)
    boxes[np.arange(4) >= count] = np.nan
    return {"num_dets": count, "det_boxes": boxes}


def speech(x, spoil=1):
    lengths = 20 + np.argmax(x[:, :16], axis=1)
    frames = (x @ SPREAD[:, :400]).reshape(-1, 8, 50) * (spoil if len(x) > 1 else 1)
    return {"y": np.where(np.arange(50) < lengths[:, None, None], frames, -11.5)[..., : lengths.max()]}


@pytest.mark.parametrize(
    ("function", "engine"),
    [
        (yolo_head, later_rows_zeroed(yolo_head, "y", np.s_[:, 4:])),
        (small_defect, later_rows_zeroed(small_defect, "y")),
        (speech, lambda x: speech(x, spoil=-1)),
    ],
    ids=["scores beside pixels", "a small mask", "padded to the longest"],
)
@pytest.mark.parametrize("with_reference", [True, False])
def test_a_fault_is_found_and_the_right_engine_passes(function, engine, with_reference):
    reference = function if with_reference else None
    assert judge(engine, reference).verdict == "batch_divergent"
    assert judge(function, reference).verdict == "healthy"


@pytest.mark.parametrize("seed", range(6))
def test_samples_with_no_detection_do_not_outvote_a_fault(seed):
    assert judge(later_rows_zeroed(rare_detections, "num_dets"), seed=seed).verdict == "batch_divergent"
    assert judge(rare_detections, seed=seed).verdict == "healthy"


def test_a_detector_that_finds_nothing_is_not_saved_by_another_output():
    assert judge(lambda x: {**rare_detections(x - 99), "features": x}).verdict == "inconclusive"


def test_a_saturated_output_proves_nothing():
    assert judge(lambda x: {"y": 0.99 + 1e-5 * x}).verdict == "inconclusive"


@pytest.mark.parametrize("names", [("ids",), ("ids", "distances")])
def test_nearest_neighbours_may_swap(names):
    def nearest(x):
        distances = x @ SPREAD[:, :5000]
        outputs = {"ids": np.argsort(distances)[:, :100], "distances": np.sort(distances)[:, :100]}
        return {name: outputs[name] for name in names}

    assert judge(rounded(nearest, 0.01), nearest).verdict == "healthy"


@pytest.mark.parametrize("seed", range(8))
def test_one_recorded_answer_is_no_yardstick(tmp_path, seed):
    x = np.random.default_rng(seed).standard_normal((1, 64)).astype(np.float32)

    def score(x):
        return {"y": 3 + x @ SPREAD[:, :1]}

    np.savez(tmp_path / "one.npz", x=x, y=rounded(score, 0.008)(x)["y"] + 1e-3)
    result = judge(rounded(score, 0.008), seed=seed, samples=tmp_path / "one.npz")
    assert result.reference.provider == "recorded"
    assert result.verdict == "healthy"


def failing_at(length, message):
    def function(x):
        if x.shape[1] == length:
            raise InferenceError(message)
        return {"y": x.copy()}

    return function


@pytest.mark.parametrize(
    ("message", "verdict", "words"),
    [
        ("reshape would change volume", "healthy", "Not checked: x [37] (the model refused that"),
        ("illegal memory access", "inconclusive", "illegal"),
    ],
)
def test_a_length_that_fails_is_never_dropped_silently(message, verdict, words):
    result = judge(failing_at(37, message), length=-1)
    assert result.verdict == verdict
    assert words in result.reason


def test_a_length_that_the_reference_refuses_still_gets_the_batch_check():
    result = judge(lambda x: {"y": x * (len(x) if x.shape[1] == 512 else 1)}, failing_at(512, "too long"), length=-1)
    assert result.verdict == "batch_divergent"
    assert "x [512] against the reference" in result.unchecked
