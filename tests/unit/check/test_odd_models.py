"""Models of shapes that nobody planned for still get a verdict. The engines here are simulated functions."""

import warnings

import numpy as np
import pytest

from validator.check.engine import check_engine
from validator.core.errors import SampleError
from validator.core.settings import Settings
from validator.core.tensors import Signature, TensorSpec
from validator.repository.config import read_config
from validator.repository.config.traits import signature_of, uses_tensorrt
from validator.runners.base import Reply

X = TensorSpec("x", np.dtype(np.float32), (64,))


class Function:
    def __init__(self, function):
        self.function = function

    def infer(self, inputs):
        return Reply(self.function(inputs))


def verdict_of(function, outputs, limit=4, inputs=(X,), **settings):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        signature = Signature(inputs, outputs, limit)
        return check_engine("m", "1", signature, Function(function), None, Settings(seed=0, **settings))


def output(*shape, name="y", dtype=np.float32):
    return TensorSpec(name, np.dtype(dtype), shape)


def test_an_empty_output_beside_a_real_one():
    result = verdict_of(lambda i: {"y": i["x"], "none": i["x"][:, :0]}, (output(64), output(-1, name="none")))
    assert result.verdict == "healthy", result.reason


def test_a_list_padded_to_the_longest_in_its_batch():
    def positives(inputs):
        lists = [row[row > 1] for row in inputs["x"]]
        width = max(map(len, lists))
        return {"y": np.stack([np.pad(found, (0, width - len(found))) for found in lists])[..., None]}

    assert verdict_of(positives, (output(-1, 1),)).verdict == "healthy"


def test_a_spot_that_flips_at_a_threshold_is_never_a_quarantine():
    """Peak suppression in a heat map does this: each sample loses another spot to rounding."""
    spread = np.random.default_rng(0).standard_normal((64, 2**16)).astype(np.float32)

    def heat(inputs):
        maps = inputs["x"] @ spread
        if len(maps) > 1:
            for row in maps:
                row[np.argmax(row)] = 0
        return {"y": maps}

    assert verdict_of(heat, (output(2**16),)).verdict == "suspect"


@pytest.mark.parametrize(("scale", "verdict"), [(1, "healthy"), (1.25, "batch_divergent")])
def test_a_detectors_queries_may_come_in_any_order(scale, verdict):
    spread = np.random.default_rng(0).standard_normal((64, 300 * 12)).astype(np.float32)

    def queries(inputs):
        table = (inputs["x"] @ spread).reshape(-1, 300, 12)
        if len(table) > 1:
            table = scale * table[:, np.arange(300) ^ 1]
        return {"pred_logits": table[..., 4:], "pred_boxes": table[..., :4]}

    assert (
        verdict_of(queries, (output(300, 8, name="pred_logits"), output(300, 4, name="pred_boxes"))).verdict == verdict
    )


def test_positive_infinity_with_no_reference_is_overflow():
    result = verdict_of(lambda i: {"y": np.where(np.abs(i["x"]) > 2, np.inf, i["x"])}, (output(64),))
    assert result.verdict == "wrong"


def test_a_reply_with_the_wrong_number_of_rows():
    result = verdict_of(lambda i: {"y": i["x"][:1]}, (output(64),))
    assert result.verdict == "inconclusive"
    assert "has shape [1, 64] for 2 rows" in result.reason


def test_an_input_too_large_to_send_is_refused_before_it_is_made():
    huge = TensorSpec("x", np.dtype(np.float32), (10**6, 10**6))
    assert "over the limit" in verdict_of(pytest.fail, (output(1),), inputs=(huge,)).reason


def test_collected_configs_get_requests_that_fit_them(configs):
    probed, paths = 0, sorted(configs.glob("*.pbtxt"))
    for path in paths:
        config = read_config(path)
        signature = signature_of(config)
        if not (uses_tensorrt(config) and signature.inputs and signature.outputs):
            continue
        requests = []

        def stop_at_first(inputs, requests=requests):
            requests.append(inputs)
            raise SampleError("seen")

        result = verdict_of(stop_at_first, signature.outputs, signature.max_batch_size, signature.inputs)
        assert requests or "shape tensor" in result.reason, (path.name, result.reason)
        for inputs in requests:
            for spec in signature.inputs:
                shape = inputs[spec.name].shape[signature.max_batch_size > 0 :]
                assert all(declared in (-1, size) for size, declared in zip(shape, spec.shape, strict=True)), path.name
                assert inputs[spec.name].dtype == spec.dtype
        probed += bool(requests)
    assert probed > 0.6 * len(paths)
