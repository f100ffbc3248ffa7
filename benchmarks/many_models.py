"""The first checks of `serve` with 50 and with 200 models behind the real Triton, and a scrape."""

import time
from typing import Any

from benchmarks.fleet import CountedSidecar, Fleet, scratch_fleet
from benchmarks.rig import side_by_side
from benchmarks.table import Row

_FEW, _MANY = 50, 200
_LINEAR = 1.25
"""How much longer a model may take among many than among few."""
_SCRAPE_SECONDS = 0.1
_PATIENCE_SECONDS = 600


def run() -> list[Row]:
    with scratch_fleet() as fleet:
        fleet.write_many("sound", _FEW)
        fleet.start()
        with CountedSidecar(fleet) as sidecar:
            few = _seconds_a_model(sidecar, _FEW)
        fleet.write_many("sound", _MANY - _FEW)
        fleet.start()
        with CountedSidecar(fleet) as sidecar:
            queue = _change_one(sidecar, fleet)
            many = _seconds_a_model(sidecar, _MANY)
            scrape = _scrape(sidecar)
    detail = f"{1000 * many:.0f} ms against {1000 * few:.0f} ms"
    what = f"Time a model among {_MANY}, against among {_FEW}"
    return [
        Row(what, f"linear: at most {_LINEAR} times", f"{many / few:.2f} times", many / few <= _LINEAR, detail),
        queue,
        scrape,
    ]


def _results(sidecar: CountedSidecar) -> list[dict[str, Any]]:
    return list(sidecar.json("/verdicts")["models"])


def _seconds_a_model(sidecar: CountedSidecar, count: int) -> float:
    sidecar.wait_for_checks(count, _PATIENCE_SECONDS)
    sidecar.wait_for(lambda: len(_results(sidecar)) == count)
    results = _results(sidecar)
    if unhealthy := [result for result in results if result["verdict"] != "healthy"]:
        raise RuntimeError(f"{unhealthy[0]['name']} is {unhealthy[0]['verdict']}: {unhealthy[0]['reason']}")
    return float(max(r["finished_at"] for r in results) - min(r["started_at"] for r in results)) / count


def _change_one(sidecar: CountedSidecar, fleet: Fleet) -> Row:
    """Reload a model that has been checked, while most of the others still wait for their first check."""
    sidecar.wait_for_checks(5, _PATIENCE_SECONDS)
    # Not the first, whose time starts the round.
    name = sorted(_results(sidecar), key=lambda result: result["started_at"])[1]["name"]
    fleet.deploy("sound", name, limit=3)
    changed_at = time.time()
    sidecar.wait_for_checks(_MANY, _PATIENCE_SECONDS)
    sidecar.wait_for(lambda: any(result["max_batch_size"] == 3 for result in _results(sidecar)))
    results = _results(sidecar)
    checked_at = next(result["finished_at"] for result in results if result["name"] == name)
    waiting, overtaken = (
        sum(result["started_at"] > moment for result in results if result["name"] != name)
        for moment in (changed_at, checked_at)
    )
    measured = f"{checked_at - changed_at:.1f} s, ahead of {overtaken} of {waiting}"
    detail = "`serve` looks for changes once a second, and then waits up to a second of jitter"
    return Row(f"A changed model among {_MANY}", "goes to the front", measured, overtaken > waiting / 2, detail)


def _scrape(sidecar: CountedSidecar) -> Row:
    series = sum(not line.startswith("#") for line in sidecar.request("/metrics")[1].splitlines())
    scrape, ping = side_by_side(lambda: sidecar.request("/metrics"), lambda: sidecar.request("/healthz"), rounds=21)
    detail = f"{series:,} series, {scrape / ping:.0f} times as long as /healthz"
    return Row(
        f"A scrape with {_MANY} models", "under 100 ms", f"{1000 * scrape:.0f} ms", scrape < _SCRAPE_SECONDS, detail
    )
