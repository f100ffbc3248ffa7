"""What `capture` decides before it changes anything."""

import pytest

from tests.support.pipelines import config
from validator.capture.run import require_no_crash_risk
from validator.capture.subject import Subject
from validator.capture.tracer import own_settings, trace_file_of
from validator.core.errors import ValidatorError
from validator.core.settings import ModelSettings
from validator.repository.config.reading import parse_config
from validator.triton.served import ServedModel


def model(x="FP32 [4]", y="FP32 [4]", extra="", members=()):
    return ServedModel("m", "1", parse_config(config("", {"x": x}, {"y": y}, 8, extra).encode()), members)


@pytest.mark.parametrize(
    ("served", "words"),
    [
        (model(x="FP16 [4]"), "leave out FP16"),
        (model(x="BF16 [4] optional: true"), "leave out BF16"),
        (model(x="INT32 [2] is_shape_tensor: true"), "crash Triton"),
        (model(members=(model(y="FP32 [4] is_non_linear_format_io: true"),)), "crash Triton"),
        (model(extra="sequence_batching {}"), "sequence model"),
    ],
)
def test_what_triton_cannot_trace_is_refused(served, words):
    with pytest.raises(ValidatorError, match=words):
        Subject(served, ModelSettings()).require_traceable()


def test_the_cost_counts_members_and_only_what_triton_prints():
    member = model(x="FP32 [1000, 1000]", y="FP16 [1000, 1000]")
    assert Subject(model(members=(member,)), ModelSettings()).least_delay == pytest.approx(0.25, rel=0.01)


def test_releases_are_compared_as_numbers():
    for version in ("2.57.0", "2.100.0dev", "3.0.0"):
        require_no_crash_risk(version, False)
    for version in ("2.56.0", "2.9.0", "unknown"):
        with pytest.raises(ValidatorError, match="--allow-crash-risk"):
            require_no_crash_risk(version, False)


def test_opentelemetry_is_refused():
    with pytest.raises(ValidatorError, match="OpenTelemetry"):
        trace_file_of({"trace_mode": ["opentelemetry"]})


@pytest.mark.parametrize(("count", "restored"), [("95", []), ("80", ["80"]), ("-1", ["-1"])])
def test_a_global_count_that_falls_meanwhile_stays_inherited(count, restored):
    def settings(count):
        return {"trace_level": ["TIMESTAMPS"], "trace_rate": ["1"], "log_frequency": ["0"], "trace_count": [count]}

    assert own_settings(settings("100"), settings(count), settings("90"))["trace_count"] == restored
