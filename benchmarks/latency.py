"""Clients' p99 latency beside `serve` at its defaults, against none, in alternating stretches under steady traffic.

An interval of 300 s is too long to repeat, so each stretch with `serve` holds one check and some quiet seconds, and
the quiet requests are weighted to fill the interval.
"""

import time
from collections.abc import Sequence

import numpy as np

from benchmarks.rig import scratch_triton
from benchmarks.table import Row
from validator.demo.local_sidecar import LocalSidecar
from validator.demo.standin import StandIn
from validator.demo.toy_model import toy_onnx, write_model
from validator.demo.traffic import Traffic, fresh_samples, traffic
from validator.settings import Settings
from validator.tensors import Array

Span = tuple[float, float]
_TARGET = 1.05
_ROUNDS = 4
_STRETCH_SECONDS = 7
_CLIENTS = 2
_ENGINE_SECONDS = 0.005
_THINKING_SECONDS = 0.015
"""Keeps the engine about half busy."""


def run() -> list[Row]:
    without: list[Span] = []
    checking: list[Span] = []
    quiet: list[Span] = []
    with scratch_triton() as triton:
        write_model(triton.repository, "toy", StandIn(toy_onnx(), seconds=_ENGINE_SECONDS))
        with traffic(triton.start().address, "toy", fresh_samples(toy_onnx()), _CLIENTS, _THINKING_SECONDS) as requests:
            time.sleep(1)
            for number in range(_ROUNDS):
                without.append(_stretch())
                flags = ["--repository", triton.repository]
                with LocalSidecar(triton.address, triton.scratch / f"serve-{number}", flags) as sidecar:
                    checking.append(_first_check(sidecar))
                    quiet.append(_stretch())
    baseline, in_check, in_quiet = (_latencies(requests, spans) for spans in (without, checking, quiet))
    quiet_weight = (_ROUNDS * Settings().interval - _length(checking)) / _length(quiet)
    beside = _p99(np.concatenate([in_check, np.repeat(in_quiet, round(quiet_weight))]))
    halves = sorted(_p99(_latencies(requests, without[start::2])) for start in (0, 1))
    ratio, noise = beside / _p99(baseline), halves[1] / halves[0]
    # Noise above both the target and the effect leaves nothing to conclude.
    met = None if noise > max(_TARGET, ratio) else ratio <= _TARGET
    detail = (
        f"{beside:.1f} ms against {_p99(baseline):.1f} ms over {len(baseline):,} requests; {_p99(in_check):.1f} ms "
        f"during the {_length(checking) / _ROUNDS:.1f} s of a check; two halves of the baseline differ by "
        f"{noise - 1:.1%}"
    )
    return [Row("Clients' p99 beside `serve` at its defaults", "within 5%", f"{ratio - 1:+.1%}", met, detail)]


def _first_check(sidecar: LocalSidecar) -> Span:
    (result,) = sidecar.wait_for(lambda: sidecar.json("/verdicts")["models"])
    if result["verdict"] != "healthy":
        raise RuntimeError(f"the check beside the clients was {result['verdict']}: {result['reason']}")
    return result["started_at"], result["finished_at"]


def _stretch() -> Span:
    started = time.time()
    time.sleep(_STRETCH_SECONDS)
    return started, time.time()


def _length(spans: Sequence[Span]) -> float:
    return sum(end - start for start, end in spans)


def _latencies(requests: Traffic, spans: Sequence[Span]) -> Array:
    return np.concatenate([requests.between(*span).latencies for span in spans])


def _p99(latencies: Array) -> float:
    """In milliseconds."""
    return 1000 * float(np.percentile(latencies, 99))
