"""`serve` with many models, many quarantines, many callers of the gate, a silent model and a hidden reload.

`python -m benchmarks.scale gate --models 50` measures one case.
"""

import hashlib
import math
import signal
import statistics
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import click
import numpy as np

from benchmarks.fleet import CountedSidecar, Fleet, scratch_fleet, wait_until
from benchmarks.rig import side_by_side
from benchmarks.table import Row, markdown
from validator.triton.wire import encode

_FAULTS = 20
_CALLERS = 16
_WATCH_SECONDS = 10
_PATIENCE_SECONDS = 600


@dataclass(frozen=True)
class Size:
    models: int
    patience: float
    """Seconds to wait for the first checks, and again for what is measured."""


def held_caps(size: Size) -> list[Row]:
    """Two rows, since they share a long set-up."""
    with _serving(Size(10, size.patience)) as (fleet, sidecar, _):
        among_ten = _seconds_to_cap(fleet, size.patience)
    with _serving(size, caps=_FAULTS) as (fleet, sidecar, note):
        idle = _idle_cpu(sidecar, size, note)
        before = sidecar.calls()
        seconds = _seconds_to_cap(fleet, size.patience)
        calls = sidecar.calls() - before
    what = f"A new fault among {size.models:,} models and {_FAULTS} caps is capped after"
    measured = f"{_shown(seconds, size)}, against {_shown(among_ten, size)}"
    detail = f"calls meanwhile: {_listed(calls)}{note}"
    return [
        Row(what, "at most twice as long as among ten", measured, seconds <= 2 * among_ten < math.inf, detail),
        idle,
    ]


def dry_run(size: Size) -> list[Row]:
    with scratch_fleet() as fleet:
        fleet.write_many("divergent", _FAULTS)
        fleet.write_many("sound", size.models - _FAULTS)
        fleet.start()
        with CountedSidecar(fleet, "--dry-run") as sidecar:
            note = _settle(sidecar, max(size.models, _FAULTS), size.patience)
            rates = _call_rates(sidecar)
    what, rate = f"gRPC calls a second with {_FAULTS} faults under `--dry-run`", rates.total()
    return [Row(what, "under 20", f"{rate:.0f}", rate < 20, _listed(rates) + note)]


def silent(size: Size) -> list[Row]:
    with _serving(size) as (fleet, sidecar, note):
        probes = sidecar.calls()["infer"]
        fleet.deploy("silent")
        if not wait_until(lambda: sidecar.calls()["infer"] > probes, size.patience):
            raise RuntimeError("the silent model was never probed")
        seconds = _seconds_to_cap(fleet, size.patience, rounds=1)
    what = "While one model never answers, a new fault is capped after"
    return [Row(what, "at most 5 s", _shown(seconds, size), seconds <= 5, f"among {size.models:,} models{note}")]


def gate(size: Size) -> list[Row]:
    with _serving(size) as (fleet, sidecar, note):
        (answer,) = side_by_side(lambda: sidecar.request("/gate"), rounds=9)
        quiet_rates = _call_rates(sidecar)
        with _gate_callers(sidecar) as answers:
            rates, answered = _call_rates(sidecar), len(answers)
            # No fault is known yet, so only the gate's own reading keeps it from passing this one.
            first = fleet.deploy("divergent", "sound_0000")
            loaded_at = time.monotonic()
            wait_until(lambda: fleet.is_capped(first), size.patience)
            capped_at = time.monotonic()
            busy = _seconds_to_cap(fleet, size.patience)
        quiet = _seconds_to_cap(fleet, size.patience)
    early = [passed for asked_at, passed in answers if loaded_at < asked_at < capped_at]
    passes = sum(passed for _, passed in answers[:answered])
    what = f"{_CALLERS} callers of `/gate`, {size.models:,} models"
    traffic = (
        f"{_listed(rates)}; with no callers {quiet_rates.total():.0f}. They get {answered / _WATCH_SECONDS:.0f} "
        f"answers a second, and a single caller in a loop waits {1000 * answer:.0f} ms{note}"
    )
    added = rates.total() - quiet_rates.total()
    delay = f"{_shown(busy, size)}, against {_shown(quiet, size)}"
    is_safe = not any(early) if early and passes else None
    return [
        Row(f"{what}: more gRPC calls a second", "under 20", f"{added:.0f}", added < 20, traffic),
        Row(f"{what}: a cap takes", "at most 1 s longer than with none", delay, busy <= quiet + 1 < math.inf),
        Row(f"{what}: passes of an unchecked engine", "none", f"{sum(early)} of {len(early)}", is_safe),
    ]


def reload(size: Size) -> list[Row]:
    """`serve` is stopped during the reload, as if it were waiting for a slow reference."""
    patterns = [(1,), (8,), (1, 2, 3, 4), tuple(range(1, 9))]
    with _serving(size) as (fleet, sidecar, note):
        missed = [sizes for sizes in patterns if not _sees_reload(fleet, sidecar, sizes, size.patience)]
    detail = "clients overtake the old counters at the batch sizes " + ", ".join(
        f"{list(sizes)} ({'missed' if sizes in missed else 'seen'})" for sizes in patterns
    )
    measured = f"{len(patterns) - len(missed)} of {len(patterns)}"
    return [Row("A reload under heavy traffic, during a check", "always seen", measured, not missed, detail + note)]


CASES: dict[str, tuple[Callable[[Size], list[Row]], int]] = {
    "caps": (held_caps, 1000),
    "idle": (lambda size: [_idle_alone(size)], 1000),
    "dry-run": (dry_run, _FAULTS),
    "silent": (silent, 10),
    "gate": (gate, 200),
    "reload": (reload, 1),
}
"""With the usual number of models."""


def run(names: Sequence[str] = (), models: int | None = None, patience: float = _PATIENCE_SECONDS) -> list[Row]:
    chosen = (CASES[name] for name in names or [name for name in CASES if name != "idle"])
    return [row for measure, usual in chosen for row in measure(Size(models or usual, patience))]


@contextmanager
def _serving(size: Size, caps: int = 0) -> Iterator[tuple[Fleet, CountedSidecar, str]]:
    """Once all is checked, or else with a note on how far it got. The caps are made first, while that is quick."""
    with scratch_fleet() as fleet:
        if faulty := fleet.write_many("divergent", caps):
            fleet.start()
            with CountedSidecar(fleet) as sidecar:
                sidecar.wait_for(lambda: all(map(fleet.is_capped, faulty)), size.patience)
                sidecar.stop()
        fleet.write_many("sound", size.models - caps)
        fleet.start()
        with CountedSidecar(fleet) as sidecar:
            yield fleet, sidecar, _settle(sidecar, max(size.models, caps), size.patience)


def _settle(sidecar: CountedSidecar, models: int, patience: float) -> str:
    if sidecar.wait_for_checks(models, patience):
        time.sleep(1)
        return f". The first checks took {time.monotonic() - sidecar.started:.0f} s"
    return f". CUT OFF: only {sidecar.checked():,} models were checked in {patience:g} s"


def _seconds_to_cap(fleet: Fleet, patience: float, rounds: int = 5) -> float:
    """The median, since `serve` looks once a second and then waits up to another. Infinite if it is cut off."""
    deadline, times = time.monotonic() + patience, []
    for _ in range(rounds):
        name, loaded_at = fleet.deploy("divergent"), time.monotonic()
        if not wait_until(lambda name=name: fleet.is_capped(name), deadline - loaded_at):
            break
        times.append(time.monotonic() - loaded_at)
        time.sleep(1)
    return statistics.median(times or [math.inf])


def _idle_alone(size: Size) -> Row:
    with _serving(size, caps=_FAULTS) as (_, sidecar, note):
        return _idle_cpu(sidecar, size, note)


def _idle_cpu(sidecar: CountedSidecar, size: Size, note: str) -> Row:
    """A second in which a probe was sent counts as a check's."""
    marks = [(time.monotonic(), sidecar.cpu_seconds(), sidecar.calls()["infer"])]
    for _ in range(2 * _WATCH_SECONDS):
        time.sleep(1)
        marks.append((time.monotonic(), sidecar.cpu_seconds(), sidecar.calls()["infer"]))
    seconds, cpu, probes = np.diff(marks, axis=0).T
    idle = probes == 0
    what = f"CPU seconds a minute with {size.models:,} models, {_FAULTS} caps and nothing new"
    detail = f"{60 * cpu.sum() / seconds.sum():.1f} with the checks, which ran in {sum(~idle)} of {len(idle)} s{note}"
    if not idle.any():
        return Row(what, "under 3, checks aside", "never idle", None, detail)
    rate = 60 * cpu[idle].sum() / seconds[idle].sum()
    return Row(what, "under 3, checks aside", f"{rate:.1f}", bool(rate < 3), detail)


def _call_rates(sidecar: CountedSidecar) -> Counter[str]:
    before = sidecar.calls()
    time.sleep(_WATCH_SECONDS)
    return Counter({kind: count / _WATCH_SECONDS for kind, count in (sidecar.calls() - before).items()})


@contextmanager
def _gate_callers(sidecar: CountedSidecar) -> Iterator[list[tuple[float, bool]]]:
    """Each asks again as soon as it is answered. Yields when each request was made, and whether it passed."""
    answers: list[tuple[float, bool]] = []
    done = threading.Event()

    def call() -> None:
        while not done.is_set():
            asked_at = time.monotonic()
            answers.append((asked_at, sidecar.request("/gate/strict")[0] == 200))

    with ThreadPoolExecutor(_CALLERS) as pool:
        callers = [pool.submit(call) for _ in range(_CALLERS)]
        try:
            yield answers
        finally:
            done.set()
    for caller in callers:
        caller.result()


def _sees_reload(fleet: Fleet, sidecar: CountedSidecar, sizes: Sequence[int], patience: float) -> bool:
    """Whether the first healthy verdict is about the new plan, and from a check that began after the reload."""
    probes, name = sidecar.calls()["infer"], fleet.deploy("sound", limit=8)
    wait_until(lambda: sidecar.calls()["infer"] >= probes + 12, patience, step=0.0005)
    sidecar.process.send_signal(signal.SIGSTOP)
    try:
        (old,) = fleet.server.statistics(name)
        fleet.deploy("sound", name, limit=8)
        reloaded_at = time.time()
        for rows in sizes:
            request = encode(name, "1", {"x": np.ones((rows, 64), np.float32)})
            for _ in range(10 * old.rows):
                fleet.server.infer(request)
    finally:
        sidecar.process.send_signal(signal.SIGCONT)

    def verdicts() -> list[dict[str, Any]]:
        results = sidecar.json("/verdicts")["models"]
        return [each for each in results if each["name"] == name and each["verdict"] == "healthy" and not each["stale"]]

    (result,) = sidecar.wait_for(verdicts, patience)
    plan = (fleet.triton.repository / name / "1/model.plan").read_bytes()
    return result["started_at"] > reloaded_at and result["engine_sha256"] == hashlib.sha256(plan).hexdigest()


def _shown(seconds: float, size: Size) -> str:
    return f"{seconds:.1f} s" if seconds < math.inf else f"over {size.patience:g} s"


def _listed(calls: Counter[str]) -> str:
    return ", ".join(f"{count:,.0f} {kind}" for kind, count in calls.most_common())


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(CASES)))
@click.option("--models", type=click.IntRange(min=1), help="How many models Triton serves.")
@click.option("--patience", default=_PATIENCE_SECONDS, help="Seconds for the first checks, and again for the caps.")
def main(names: tuple[str, ...], models: int | None, patience: int) -> None:
    """Measure these cases, or all of them. `caps` includes `idle`."""
    click.echo(markdown(run(names, models, patience)))


if __name__ == "__main__":
    main()
