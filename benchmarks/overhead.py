"""A check of a model with 4 MB rows, against a bare client that sends batches of the same sizes."""

import numpy as np
import tritonclient.grpc

from benchmarks.rig import WIDE_LIMIT, WIDE_ROW, client_infer, require, scratch_triton, side_by_side, write_wide_model
from benchmarks.table import Row
from validator.check.options import CheckOptions
from validator.check.server import check_model
from validator.core.results import Verdict
from validator.core.settings import Settings
from validator.runners.base import Reference
from validator.runners.onnx import OnnxReference
from validator.triton.served import served_model
from validator.triton.server import TritonServer

_TARGET = 1.5


def run() -> list[Row]:
    with scratch_triton() as triton:
        source = write_wide_model(triton.repository, "wide") / "1/model.onnx"
        settings = Settings(triton=triton.start().address, seed=1)
        with (
            TritonServer(settings) as server,
            OnnxReference(source, settings) as reference,
            tritonclient.grpc.InferenceServerClient(triton.address) as client,
        ):
            model = served_model(server, "wide", "1")
            batch = np.random.default_rng(0).standard_normal((WIDE_LIMIT, WIDE_ROW), np.float32)
            sizes: list[int] = []

            def check(against: Reference | None) -> None:
                sizes.clear()
                schedule = CheckOptions(lambda step: sizes.append(step.size))
                require(check_model(server, settings, model, schedule, reference=against), Verdict.HEALTHY)

            def bare() -> None:
                for size in sizes:
                    client_infer(client, "wide", batch[:size])

            check(reference)  # Starts the reference and warms the server.
            bare_seconds, *checks = side_by_side(bare, lambda: check(reference), lambda: check(None), rounds=3)
    return [
        Row(
            f"Check of 4 MB rows, limit {WIDE_LIMIT}, {label}, against a bare client",
            f"at most {_TARGET} times as long",
            f"{seconds / bare_seconds:.2f} times",
            seconds / bare_seconds <= _TARGET,
            f"{seconds:.2f} s against {bare_seconds:.2f} s for {sum(sizes)} rows in {len(sizes)} requests",
        )
        for label, seconds in zip(("with a reference", "no reference"), checks, strict=True)
    ]
