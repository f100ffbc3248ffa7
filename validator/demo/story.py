"""The demo: clients get wrong answers from a real Triton, the real `serve` starts, and they get right ones."""

import difflib
import textwrap
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from validator.core.incident import Incident
from validator.core.results import Verdict
from validator.core.settings import Settings
from validator.demo.clients import CLIENTS, ROWS_A_ROUND, Clients
from validator.demo.local_sidecar import LocalSidecar
from validator.demo.local_triton import LocalTriton, triton_home
from validator.demo.standin import Fault, StandIn
from validator.demo.toy_model import toy_config, toy_onnx, write_model
from validator.incident.story import find_incident
from validator.report.incident import incident_text
from validator.serve.http.metrics import PREFIX
from validator.triton.server import TritonServer

_WIDTH = 110
_CHECK_SECONDS = 900
_BATCHER = "dynamic_batching { max_queue_delay_microseconds: 10000 }"
_SIMULATED = {
    "classifier": (Verdict.HEALTHY, ()),
    "segmenter": (Verdict.BATCH_DIVERGENT, (Fault(),)),
    "upscaler": (Verdict.WRONG, (Fault(from_size=1),)),
}
_INCIDENT_ROWS = ("Contained", "Rows", "Exposed", "Cost")
"""The whole page would push the story off the screen."""

Say = Callable[[str], None]


@dataclass(frozen=True)
class DemoResult:
    """What happened to one model."""

    name: str
    verdict: Verdict
    reason: str
    safe_batch_size: int | None
    served_batch_size: int
    wrong_before: int
    wrong_after: int
    edit: tuple[str, ...]


def tell(scratch: Path, simulated: bool, say: Say) -> list[str]:
    """Returns what did not go as it should, which is nothing when the story held."""
    repository = scratch / "models"
    triton_home()
    names, arguments = _write_stand_ins(repository) if simulated else _build_engines(repository)
    arguments = [*arguments, *(f"--load-model={name}" for name in names)]
    with (
        LocalTriton(repository, scratch / "triton", "explicit", arguments) as triton,
        TritonServer(Settings(triton=triton.address)) as server,
    ):
        clients = {name: Clients(server, repository, name) for name in names}
        configs = {name: _config_lines(repository, name) for name in names}
        say(f"1. A real Triton {server.version()} says that all is well. Wrong answers to {CLIENTS} clients:")
        alone = {name: clients[name].wrong_one_at_a_time() for name in names}
        before = {name: clients[name].wrong_all_at_once() for name in names}
        for name in names:
            say(_row(names, name, f"one at a time: {alone[name]}   all at once: {before[name]}"))
        with LocalSidecar(triton.address, scratch / "sidecar", ["--repository", repository]) as sidecar:
            found = sidecar.wait_for(lambda: _settled(sidecar.json("/verdicts"), names), _CHECK_SECONDS)
            seconds = time.monotonic() - sidecar.started
            results = [
                DemoResult(
                    name,
                    Verdict(found[name]["verdict"]),
                    found[name]["summary"],
                    found[name]["safe_batch_size"],
                    server.config(name).max_batch_size,
                    before[name],
                    clients[name].wrong_all_at_once(),
                    _edit(configs[name], _config_lines(repository, name)),
                )
                for name in names
            ]
            metrics = sidecar.request("/metrics")[1].splitlines()
            _narrate(results, seconds, metrics, say)
            exit_code = sidecar.stop()
    problems = [problem for result in results for problem in what_went_wrong(result, metrics, simulated)]
    subject = max(results, key=lambda each: (bool(each.edit), each.verdict.faulty))
    if incident := find_incident(sidecar.state_dir, subject.name, None, None):
        _narrate_incident(incident, say)
    problems += what_the_incident_missed(subject, incident)
    return problems + ([f"`serve` exited with {exit_code}"] if exit_code else [])


def what_went_wrong(result: DemoResult, metrics: Sequence[str], simulated: bool) -> list[str]:
    """A real compiler may build the examples rightly, so only simulated faults have a verdict to expect."""
    verdict, capped = result.verdict, result.verdict is Verdict.BATCH_DIVERGENT
    expectations = {
        f"got the verdict {verdict}": verdict is _SIMULATED[result.name][0] if simulated else not verdict.undecided,
        "was not capped at its safe size": not capped or result.served_batch_size == result.safe_batch_size,
        "had its config changed" if not capped else "kept its config": bool(result.edit) == capped,
        "still gives wrong answers": verdict is Verdict.WRONG or not result.wrong_after,
        "gave no wrong answer before the cap": not (simulated and capped) or result.wrong_before > 0,
        "is not so in the metrics": all(line in metrics for line in _metric_lines(result)),
    }
    return [f"{result.name} {complaint}" for complaint, met in expectations.items() if not met]


def what_the_incident_missed(result: DemoResult, incident: Incident | None) -> list[str]:
    """For a capped model, we know what its clients sent before the cap, and how many of one burst were spoilt."""
    if incident is None:
        return [f"{result.name} has no incident"]
    rows, exposed = incident.client_rows, incident.exposed_rows or 0
    expectations = {
        f"is {incident.state} in its incident": incident.state == "contained",
        f"has {rows} rows in its incident, not the {ROWS_A_ROUND} that were sent": rows == ROWS_A_ROUND,
        "has fewer exposed rows in its incident than wrong answers": exposed >= result.wrong_before,
    }
    return [f"{result.name} {complaint}" for complaint, met in expectations.items() if result.edit and not met]


def _write_stand_ins(repository: Path) -> tuple[list[str], Sequence[str]]:
    for name, (_, faults) in _SIMULATED.items():
        write_model(repository, name, StandIn(toy_onnx(), faults, noise=3e-4), toy_config(extra=_BATCHER))
    return list(_SIMULATED), ()


def _build_engines(repository: Path) -> tuple[list[str], Sequence[str]]:
    from validator.demo.examples import LOCAL_TRITON_ARGUMENTS, build_examples

    return build_examples(repository, local=True), LOCAL_TRITON_ARGUMENTS


def _settled(document: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    found = {model["name"]: model for model in document["models"] if not model["stale"]}
    # A verdict is published before it is acted on.
    acting = any(each["pending"] for each in document["quarantines"])
    return found if set(names) <= set(found) and not acting else {}


def _narrate(results: Sequence[DemoResult], seconds: float, metrics: Sequence[str], say: Say) -> None:
    names = [result.name for result in results]
    say(f"\n2. `triton-validator serve` starts beside it. After {seconds:.1f} s:")
    for result in results:
        say(_row(names, result.name, result.reason, f"{result.verdict:<17}"))
    edited = [result for result in results if result.edit]
    say("" if edited else "\n3. No engine needs a cap, so no file was changed.")
    for result in edited:
        say(f"3. It has edited {result.name}/config.pbtxt, and Triton has reloaded the model:")
        say("\n".join(f"   {line}" for line in result.edit if not line.startswith(("+ #", "+ parameters"))))
    say(f"\n4. The same {CLIENTS} clients, all at once:")
    for result in results:
        remark = "   no cap cures this one, so it raises an alert" if result.verdict is Verdict.WRONG else ""
        remark = f"   down from {result.wrong_before}" if result.edit else remark
        say(_row(names, result.name, f"wrong answers: {result.wrong_after}{remark}"))
    say("\n5. What Prometheus sees:")
    shown = [result for result in results if result.verdict.faulty] or results
    wanted = {line for result in shown for line in _metric_lines(result) if line.endswith("1.0")}
    say("\n".join(f"   {line}" for line in metrics if line in wanted))


def _narrate_incident(incident: Incident, say: Say) -> None:
    say(f"\n6. With Triton and the sidecar gone, from the page of `triton-validator incident {incident.model}`:")
    for label, _, text in (line.strip().partition("  ") for line in incident_text(incident).splitlines()):
        if label in _INCIDENT_ROWS:
            say(_row(_INCIDENT_ROWS, label, text.partition(": ")[0].strip()))


def _metric_lines(result: DemoResult) -> list[str]:
    return [
        f'{PREFIX}verdict{{model="{result.name}",verdict="{result.verdict}",version="1"}} 1.0',
        f'{PREFIX}quarantined{{model="{result.name}"}} {float(result.verdict is Verdict.BATCH_DIVERGENT)}',
    ]


def _row(names: Sequence[str], name: str, text: str, label: str = "") -> str:
    lead = f"   {name:<{max(map(len, names))}}  {label}"
    return textwrap.fill(text, _WIDTH, initial_indent=lead, subsequent_indent=" " * len(lead), max_lines=2)


def _config_lines(repository: Path, name: str) -> list[str]:
    return (repository / name / "config.pbtxt").read_text().splitlines()


def _edit(before: Sequence[str], after: Sequence[str]) -> tuple[str, ...]:
    return tuple(line for line in difflib.ndiff(before, after) if line[0] in "+-")
