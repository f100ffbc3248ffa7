"""ONNX models with the TensorRT accelerator. Triton is real; its log shows each shape that would reach the engine."""

import re

import numpy as np
import pytest

from tests.support import graphs
from tests.support.clients import client
from tests.support.graphs import accelerated, write_shadow
from tests.support.in_process import TOY
from tests.support.product import client_infer, connect
from validator import check_triton
from validator.core.results import GapKind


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


@pytest.mark.parametrize("sizes", [(1, 3, 8), (1, 2), (4, 6), (1, 13, 32)], ids=str)
def test_with_no_profile_and_fixed_dimensions_only_the_sizes_that_have_run_are_probed(repository, start_triton, sizes):
    write_shadow(repository, "m", TOY, extra="dynamic_batching {}\n" + accelerated(), limit=max(8, *sizes))
    triton = start_triton()
    assert check_triton(triton.address)["m"].rows_sent == 0
    with client(triton) as connection:
        for size in sizes:
            client_infer(connection, "m", np.ones((size, 64)))
    result = check_triton(triton.address)["m"]
    with connect(triton) as server:
        executions = server.statistics("m", "1")[0].executions_by_size
    assert {size: count > 1 for size, count in executions.items()} == dict.fromkeys(sizes, True)
    assert (result.verdict, result.sizes_confirmed) == ("healthy", sizes), result.reason
    assert {gap.kind for gap in result.gaps} == {GapKind.BATCHES, GapKind.REFERENCE}


def test_a_fault_at_a_size_that_has_run_is_found_with_no_new_size(repository, start_triton):
    write_shadow(repository, "m", graphs.MIXES_ROWS, extra="dynamic_batching {}\n" + accelerated())
    triton = start_triton()
    with client(triton) as connection:
        for size in (1, 4):
            client_infer(connection, "m", np.ones((size, 64)))
    result = check_triton(triton.address)["m"]
    assert (result.verdict, result.safe_batch_size, result.sizes_wrong) == ("batch_divergent", 1, (4,)), result.reason
    with connect(triton) as server:
        assert set(server.statistics("m", "1")[0].executions_by_size) == {1, 4}
