"""`serve` at its defaults on a really miscompiled SegFormer-b0, idle and beside clients. `-s` shows the figures."""

import time

import pytest

from benchmarks.settling import follow
from tests.support.product import connect
from tests.support.real_engines import LIMIT, NAME, deploy, restore, samples_of, warm
from validator.demo.clients import fixed_samples, traffic
from validator.demo.examples import LOCAL_TRITON_ARGUMENTS
from validator.demo.local_sidecar import LocalSidecar

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("faulty_compiler"), pytest.mark.timeout(600)]
STARTS = [(0, True), (3, True), (3, False), (3, True), (0, True), (3, True)]
"""How many clients, and whether there is a reference. One of each kind comes first, in case time runs out."""
PATIENCE_SECONDS = 60
LAST_START_SECONDS = 280
"""Into the test. With the patience, that keeps it to about six minutes of a GPU host."""


def describe(course, clients):
    faulty = [(seconds, result) for seconds, result in course.results if result["verdict"] == "batch_divergent"]
    final = [seconds for seconds, result in faulty if not result.get("provisional")]
    rows = {result["started_at"]: result["rows_sent"] for _, result in course.results}
    provider = (course.result.get("reference") or {}).get("provider")
    moments = {
        "first faulty result": faulty[0][0] if faulty else None,
        "verdict": min(final, default=None),
        "cap": course.contained_after(1),
    }
    times = ", ".join(f"{what} {'never' if at is None else f'{at:.1f} s'}" for what, at in moments.items())
    since_cap = clients.between(course.started + moments["cap"]).spoilt if moments["cap"] else 0
    return (
        f"{course.verdict}{' (unsettled)' * (not course.settled)}, limits {[limit for _, limit in course.limits]}; "
        f"{times}; rows in each check {list(rows.values())}; reference {provider}\n"
        f"    clients: {clients.between(course.started)}; {since_cap} spoilt since the cap\n"
        f"    reason: {course.result.get('reason')}"
    )


def test_serve_caps_segformer_at_one_idle_and_beside_clients(exported, start_triton, tmp_path, tensorrt):
    began = time.monotonic()
    deploy(tmp_path / "pristine", source := exported(NAME))
    samples = samples_of(source, 4)
    triton = start_triton("explicit", *LOCAL_TRITON_ARGUMENTS)
    lines, outcomes, passed = [f"{tensorrt}: ready after {time.monotonic() - began:.0f} s"], [], False
    try:
        with connect(triton) as server:
            for number, (count, reference) in enumerate(STARTS):
                if outcomes and time.monotonic() - began > LAST_START_SECONDS:
                    break
                restore(triton, server, tmp_path / "pristine" / NAME, reference)
                wrong = warm(triton, NAME, samples, seconds=10)
                flags = ["--repository", triton.repository]
                with (
                    traffic(triton.address, NAME, fixed_samples(samples), count) as clients,
                    LocalSidecar(triton.address, tmp_path / f"serve-{number}", flags) as sidecar,
                ):
                    course = follow(sidecar, server, NAME, LIMIT, PATIENCE_SECONDS)
                case = f"serve-{number}, {count} clients, {'with' if reference else 'no'} reference, wrong at {wrong}"
                lines.append(f"{case}: {describe(course, clients)}")
                print(lines[-1], flush=True)
                outcomes.append((course.verdict, course.limit, course.settled, bool(course.result.get("reference"))))
        # Only now, so that one bad start does not cost the figures of the others.
        assert outcomes == [("batch_divergent", 1, True, reference) for _, reference in STARTS[: len(outcomes)]]
        passed = True
    finally:
        if not passed:
            # Its lines of information run to megabytes.
            notable = [line[:300] for line in triton.log().splitlines() if not line.startswith("I")]
            print(f"--- The end of {triton.log_path}", *notable[-50:], sep="\n")
            for log in sorted(tmp_path.glob("serve-*/serve.log")):
                print(f"--- {log.parent.name}\n{log.read_text(errors='replace')}")
        print("--- Summary", *lines, sep="\n")
    if len(outcomes) < len(STARTS):
        pytest.skip(f"this host had time for only {len(outcomes)} of {len(STARTS)} starts, all of them right")
