"""ONNX models with the TensorRT accelerator. Triton is real; its log shows each shape that would reach the engine."""

import re

from tests import graphs
from tests.served_graphs import accelerated, write_shadow
from validator import check_triton


def test_probes_stay_within_the_declared_profile_and_ask_where_there_is_none(repository, start_triton):
    profile = accelerated(trt_profile_min_shapes="x:1x20,x:1x300", trt_profile_max_shapes="x:6x100,x:6x900")
    write_shadow(repository, "declared", graphs.SEQUENCE, extra=profile)
    write_shadow(repository, "open", graphs.SEQUENCE, extra=accelerated())
    triton = start_triton()

    def sent():
        return {(int(n), int(length)) for n, length in re.findall(r"original shape: \[(\d+),(\d+)", triton.log())}

    report = check_triton(triton.address)
    assert (report["declared"].verdict, report["open"].verdict) == ("healthy", "inconclusive")
    assert report["declared"].unchecked[0].startswith("batches above 6")
    assert "allow_rebuild" in report["open"].reason
    outside = check_triton(triton.address, model="declared", defaults={"shapes": {"x": [101]}})["declared"]
    assert outside.verdict == "inconclusive"
    assert "outside the config's" in outside.reason
    assert sent() == {(size, length) for size in range(1, 7) for length in (20, 37, 100)}
    assert check_triton(triton.address, model="open", defaults={"allow_rebuild": True}).passed
