"""Clients' p99 latency beside `serve` at its defaults, against none, under steady traffic.

An interval of 300 s is too long to repeat, so its two parts are measured apart and weighted by their time: a repeat
check, and an idle `serve`. A stopped process takes no CPU and sends nothing, so stopping and continuing `serve` lets
stretches with and without it alternate every second, faster than the machine's load drifts.

`python -m benchmarks.latency 60` measures for a minute.
"""

import random
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click
import numpy as np

from benchmarks.rig import scratch_triton
from benchmarks.table import Row, markdown
from benchmarks.tail import Round, bounds_of_rise, p99, p99_over_interval, pooled, rise
from validator.core.settings import Settings
from validator.core.tensors import Array
from validator.demo.clients import Traffic, fresh_samples, traffic
from validator.demo.local_sidecar import LocalSidecar
from validator.demo.local_triton import LocalTriton
from validator.demo.standin import StandIn
from validator.demo.toy_model import toy_onnx, write_model

Span = tuple[float, float]
_TARGET = 0.05
_SECONDS = 320
_FEWEST_ROUNDS = 15
"""With fewer, a bootstrap's interval is too narrow to decide by."""
_PAIRS = 5
_STRETCH_SECONDS = 1.0
"""An idle `serve` looks at Triton once a second, and at once when it is continued: one look a stretch is its rate."""
_LEAD_SECONDS = 0.05
"""Requests in flight when `serve` is continued feel it, so they must count in its stretch and not in the one before."""
_CLIENTS = 2
_ENGINE_SECONDS = 0.005
_THINKING_SECONDS = 0.015
"""Keeps the engine about half busy."""


def run(seconds: float = _SECONDS) -> list[Row]:
    with scratch_triton() as triton:
        write_model(triton.repository, "toy", StandIn(toy_onnx(), seconds=_ENGINE_SECONDS))
        triton.start()
        with (
            _stopped_serve(triton, "idle", "--interval", 86400) as idle,
            # Shorter than the stretches of a round, so that a check is due whenever this one is continued.
            _stopped_serve(triton, "checking", "--interval", 5, "--compute-budget", 1) as checking,
            traffic(triton.address, "toy", fresh_samples(toy_onnx()), _CLIENTS, _THINKING_SECONDS) as clients,
        ):
            deadline = time.monotonic() + seconds
            rounds = [_round(idle, checking)]
            while time.monotonic() < deadline:
                rounds.append(_round(idle, checking))
    if clients.failed or clients.spoilt:
        raise RuntimeError(f"the clients of a sound engine had {clients}")
    return [_row([_measured(clients, *spans) for spans in rounds])]


def _row(rounds: Sequence[Round]) -> Row:
    interval, seen = Settings().interval, pooled(rounds)
    low, high = bounds_of_rise(rounds, interval)
    is_decided = len(rounds) >= _FEWEST_ROUNDS and not low <= _TARGET < high
    measured = f"{rise(rounds, interval):+.1%} (95% interval {low:+.1%} to {high:+.1%})"
    detail = (
        f"{1000 * p99_over_interval(seen, interval):.1f} ms against {1000 * p99(seen.without):.1f} ms over "
        f"{len(seen.without):,} requests in {len(rounds)} rounds; {1000 * p99(seen.idle):.1f} ms while `serve` is "
        f"idle, and {1000 * p99(seen.checking):.1f} ms during the {seen.check_seconds:.1f} s of a check"
    )
    met = high <= _TARGET if is_decided else None
    return Row("Clients' p99 beside `serve` at its defaults", f"within {_TARGET:.0%}", measured, met, detail)


def _round(idle: LocalSidecar, checking: LocalSidecar) -> tuple[list[Span], list[Span], Span]:
    """The stretches without `serve`, those beside an idle one, and one check."""
    without: list[Span] = []
    beside: list[Span] = []
    for _ in range(_PAIRS):
        # In random order, so that nothing periodic on the machine keeps falling on one side.
        for spans in random.sample([without, beside], 2):
            started = time.time()
            if spans is beside:
                with _continued(idle):
                    time.sleep(_STRETCH_SECONDS - _LEAD_SECONDS)
            else:
                time.sleep(_STRETCH_SECONDS)
            spans.append((started, time.time()))
    started = time.time()
    with _continued(checking):
        _wait_for_check(checking, started)
    return without, beside, (started, time.time())


def _measured(clients: Traffic, without: Sequence[Span], beside: Sequence[Span], check: Span) -> Round:
    def latencies(*spans: Span) -> Array:
        return np.concatenate([clients.between(*span).latencies for span in spans])

    return Round(latencies(*without), latencies(*beside), latencies(check), check[1] - check[0])


@contextmanager
def _stopped_serve(triton: LocalTriton, name: str, *flags: object) -> Iterator[LocalSidecar]:
    """Past its first check, which an engine gets only once."""
    with LocalSidecar(triton.address, triton.scratch / name, ["--repository", triton.repository, *flags]) as sidecar:
        _wait_for_check(sidecar, 0)
        sidecar.process.send_signal(signal.SIGSTOP)
        try:
            yield sidecar
        finally:
            sidecar.process.send_signal(signal.SIGCONT)


@contextmanager
def _continued(sidecar: LocalSidecar) -> Iterator[None]:
    time.sleep(_LEAD_SECONDS)
    sidecar.process.send_signal(signal.SIGCONT)
    yield
    sidecar.process.send_signal(signal.SIGSTOP)


def _wait_for_check(sidecar: LocalSidecar, since: float) -> None:
    def new_results() -> list[Any]:
        return [result for result in sidecar.json("/verdicts")["models"] if result["started_at"] > since]

    (result,) = sidecar.wait_for(new_results)
    # The cost of a check that ended early says nothing.
    if result["verdict"] != "healthy":
        raise RuntimeError(f"the check of a sound engine was {result['verdict']}: {result['reason']}")


@click.command()
@click.argument("seconds", default=_SECONDS, type=click.IntRange(min=1))
def main(seconds: int) -> None:
    """Measure for about SECONDS."""
    click.echo(markdown(run(seconds)))


if __name__ == "__main__":
    main()
