"""Whether a member or the pipeline is at fault."""

from dataclasses import replace

import pytest

from validator.check.related import with_blame
from validator.core.results import ModelResult, ReferenceInfo, Verdict
from validator.core.results_json import result_from_json, result_json

REFERENCE = ReferenceInfo("model.onnx", "CPUExecutionProvider")
IN_BATCHES = ModelResult("p", "1", Verdict.BATCH_DIVERGENT, "batch 2 is off", is_pipeline=True)
ALWAYS = replace(IN_BATCHES, verdict=Verdict.WRONG, reference=REFERENCE)


def member(verdict, safe=8, limit=8, reference=REFERENCE):
    return ModelResult("m", "1", Verdict(verdict), "", safe, limit, reference=reference)


@pytest.mark.parametrize(
    ("pipeline", "own", "at_fault", "said"),
    [
        (IN_BATCHES, member("batch_divergent", 1), ("m",), "its member m, which is batch_divergent"),
        (ALWAYS, member("wrong", None), ("m",), "its member m, which is wrong"),
        (IN_BATCHES, member("healthy", reference=None), ("p",), "is in the pipeline"),
        (IN_BATCHES, member("batch_divergent", 2, limit=2), ("p",), "is in the pipeline"),
        (ALWAYS, member("healthy"), ("p",), "is in the pipeline"),
        (ALWAYS, member("healthy", reference=None), (), "m has no reference"),
        (ALWAYS, member("batch_divergent", 1), (), "m is batch_divergent"),
        (IN_BATCHES, member("inconclusive"), (), "m is inconclusive"),
        (IN_BATCHES, None, (), "m has not been checked"),
    ],
)
def test_a_member_is_blamed_or_cleared_only_by_a_check_that_could_show_the_fault(pipeline, own, at_fault, said):
    result = result_from_json(result_json(with_blame(pipeline, {"m": own})))
    assert (result.at_fault, said in result.reason) == (at_fault, True), result.reason
