"""Replay real GPU runs through the whole probing loop."""

import csv

import numpy as np
import pytest

from tests.support.paths import DATA
from validator.check.arithmetic.limits import Rounding, reference_limit
from validator.check.arithmetic.outputs import OutputKey, OutputScale, Statistic
from validator.check.engine import check_engine
from validator.core.results import ReferenceInfo
from validator.core.settings import ModelSettings, Settings
from validator.core.tensors import Signature, TensorSpec
from validator.runners.base import Reply

FOLDER = DATA / "recordings"


def table(name):
    return list(csv.DictReader((FOLDER / name).read_text().splitlines(), delimiter="\t"))


LABELS = table("labels.tsv")
ROUNDING = {row["engine"]: row for row in table("rounding.tsv")}
UNSETTLED = ("resnet50.torch-bf16", "resnet50.trt-bf16", "resnet50.trt-tf32")
"""Two are sound in an undeclared bf16, and one is worse alone than in a batch."""
each_recording = pytest.mark.parametrize("row", LABELS, ids=lambda row: row["recording"])


class Replay:
    """The input is the sample's number. A size that was not recorded replays the next that was."""

    info = ReferenceInfo("recording", "CUDAExecutionProvider")

    def __init__(self, answers_by_size, signature=None):
        self.answers_by_size, self.signature = answers_by_size, signature

    def infer(self, inputs):
        numbers = inputs["x"][:, 0]
        size = min(size for size in self.answers_by_size if size >= len(numbers))
        return Reply({"y": self.answers_by_size[size][numbers]})


def replay(row, tmp_path, with_reference, **model):
    arrays = np.load(FOLDER / f"{row['recording']}.npz")
    np.savez(tmp_path / "samples.npz", x=np.arange(8).reshape(8, 1))

    def signature(*batch_axis, limit):
        x = TensorSpec("x", np.dtype(np.int64), (*batch_axis, 1))
        return Signature((x,), (TensorSpec("y", np.dtype(np.float32), (*batch_axis, -1)),), limit)

    engine = Replay({size: arrays[f"batch{size}"] for size in (1, 2, 4, 8)})
    reference = Replay({8: arrays["reference"]}, signature(-1, limit=0)) if with_reference else None
    settings = Settings.model_validate(
        {"seed": 0, "defaults": {"samples": tmp_path / "samples.npz", "generated_inputs": False, **model}}
    )
    return check_engine("m", "1", signature(limit=8), engine, reference, settings)


@each_recording
def test_with_a_reference(row, tmp_path):
    result = replay(row, tmp_path, with_reference=True)
    assert row["label"] != "healthy" or not result.sizes_wrong
    assert result.verdict == ("suspect" if row["recording"] in UNSETTLED else row["label"])


@each_recording
def test_without_a_reference(row, tmp_path):
    result, moved = replay(row, tmp_path, with_reference=False), float(row["batched_vs_alone"])
    if row["label"] in ("batch_divergent", "wrong_alone"):
        assert result.verdict == ("batch_divergent" if moved >= 0.2 else "suspect")
    else:
        assert result.verdict == "healthy"
        assert "no reference" in result.reason


@each_recording
def test_with_its_precision_declared(row, tmp_path):
    precision = row["recording"].split("-")[1]
    verdict = replay(row, tmp_path, with_reference=True, precision=precision).verdict
    assert verdict == ("suspect" if row["label"] == "wrong_alone" else row["label"])


@pytest.mark.parametrize("statistic", [Statistic.WHOLE, Statistic.PART])
@pytest.mark.parametrize("is_declared", [True, False])
@pytest.mark.parametrize("engine", ROUNDING)
def test_simulated_rounding_covers_each_sound_engine_and_not_the_miscompiled_one(engine, is_declared, statistic):
    network, precision = engine.rsplit("_", 1)
    # Where bf16 was not simulated, fp16 stands for it with its three more bits.
    times = 1 if (twin := f"{network}_bf16") in ROUNDING else 8
    simulated = times * float(ROUNDING.get(twin, ROUNDING[engine])[f"{statistic.value}_simulated"])
    settings = ModelSettings(precision=precision if is_declared else None)
    limit = reference_limit(OutputKey("y", statistic), Rounding(simulated), OutputScale(), settings)
    error = float(ROUNDING[engine][statistic.value])
    if ROUNDING[engine]["alone_is"] == "right":
        assert error < limit.suspect
    else:
        assert error > (limit.fault if statistic is Statistic.WHOLE else limit.suspect)


@pytest.mark.parametrize("simulated", [0.001, 0.02, 0.2, 1.1])
@pytest.mark.parametrize("statistic", [Statistic.WHOLE, Statistic.PART])
def test_declaring_int8_never_tightens_a_limit(statistic, simulated):
    declared, undeclared = (
        reference_limit(
            OutputKey("y", statistic), Rounding(simulated), OutputScale(), ModelSettings(precision=precision)
        )
        for precision in ("int8", None)
    )
    assert declared.fault >= undeclared.fault
