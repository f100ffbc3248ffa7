import itertools

import pytest
from tritonclient.grpc.model_config_pb2 import ModelConfig

from validator.core.results import Measurement, ModelResult, Verdict
from validator.inputs.batches import row_budget, unswept_sizes
from validator.serve.history import History
from validator.serve.loads import LoadedModel
from validator.triton.served import ServedModel

_clock = itertools.count(1)


def record(history, verdict, load=0, limit=64, rotated=False, **fields):
    fields = {"engine_sha256": "aa", "max_batch_size": limit, "started_at": next(_clock), **fields}
    engine = LoadedModel(ServedModel("m", "1", ModelConfig(max_batch_size=limit)), load, {})
    history.record(ModelResult("m", "1", Verdict(verdict), "", **fields), engine, rotated)


@pytest.mark.parametrize("limit", [8, 16, 64, 256, 1000])
def test_rotation_covers_every_unswept_size_within_a_checks_own_allowance(limit):
    history, seen = History(), []
    assert history.extra_sizes(limit, rotate=False) == ()
    while len(seen) < len(unswept_sizes(limit)):
        sizes = history.extra_sizes(limit, rotate=True)
        assert 0 < sum(sizes) <= row_budget(limit)
        seen += sizes
        record(history, "healthy", limit=limit, rotated=True)
    assert tuple(seen) == unswept_sizes(limit)
    assert history.extra_sizes(limit, rotate=True)[:1] == unswept_sizes(limit)[:1]


def test_sizes_of_a_failed_check_are_tried_again():
    history = History()
    sizes = history.extra_sizes(64, rotate=True)
    record(history, "inconclusive", rotated=True)
    assert history.extra_sizes(64, rotate=True) == sizes


def test_a_suspect_size_is_tried_again():
    history = History()
    seen = [Measurement(size, "mixed", "64", "y", (error,), 0.1) for size, error in ((8, 0.001), (43, 0.05))]
    record(history, "suspect", measurements=tuple(seen))
    assert history.extra_sizes(64, rotate=False) == (43,)
