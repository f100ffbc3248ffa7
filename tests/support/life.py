"""Compares all that users can see, after each step of a script, with a recording in lives/.

A recording has for each step only what changed. A step passes as soon as the product shows it, so a slow machine only
takes longer, and a load or audit line too many fails the step after it at the latest.
After a change that is meant, run with RECORD_LIVES=1 and review the difference.
"""

import difflib
import json
import os
import re
import time

import yaml

from tests.support.paths import DATA
from tests.support.quarantine import command
from tests.support.views import status

IS_RECORDING = bool(os.environ.get("RECORD_LIVES"))
PATIENCE, AT_REST = 120, 8
GONE = "(gone)"

UNPINNED = {
    *("reason", "summary", "details", "unknown", "why", "purpose", "diff"),  # Wording.
    *("seed", "rows_sent", "busy_seconds", "cost", "versions", "exact", "uncertain_rows", "counted_at"),
    *("batch_divergence", "batch_limit", "reference_divergence", "reference_limit", "error", "limit", "result"),
    *("baseline_divergence", "divergence"),
    *("sizes_confirmed", "sizes_wrong", "batch_sizes", "gaps", "unchecked", "started_at", "finished_at"),
}
"""Only their presence is pinned."""
MEASURED = re.compile(r"_(ratio|seconds|seconds_total|rows_total|checks_total)$")


def stable(value, key=""):
    if isinstance(value, dict):
        loose = [name for name in value if name in UNPINNED and not (name == "result" and "schema" in value)]
        pinned = {name: stable(each, name) for name, each in sorted(value.items()) if name not in loose}
        return pinned | ({"(also)": " ".join(sorted(loose))} if loose else {})
    if key in ("checks", "covered", "changes") and value:
        return "entries with " + " ".join(sorted({name for each in value for name in each}))
    if key == "next_steps":
        return [each["command"] for each in value if each["purpose"]]
    if key in ("models", "quarantines", "released", "findings"):
        named = {each.get("model") or each["name"]: stable(each) for each in value}
        assert len(named) == len(value), value
        return named
    if isinstance(value, list):
        return [stable(each) for each in value]
    if value and (key.endswith("_at") or key in ("since", "start", "end")):
        return "(a date)" if isinstance(value, str) else "(a time)"
    if value and key == "detail":
        return "(words)"
    if value and key == "quarantine":
        return value.partition(". ")[0]
    return value


def metrics(serve):
    found = {}
    for sample in serve.samples():
        if (name := sample.name.removeprefix("triton_validator_")) != sample.name:
            loose = "version" if name == "build_info" else "error"
            labels = [f"{key}={'*' if key == loose and each else each}" for key, each in sorted(sample.labels.items())]
            is_measured = MEASURED.search(sample.name) and name != "exposed_rows_total"
            found[" ".join([name, *labels])] = "(a number)" if is_measured else sample.value
    return dict(sorted(found.items()))


def difference(old, new):
    changed = dict.fromkeys((key for key in old if key not in new), GONE)
    for key, value in new.items():
        if key not in old or old[key] != value:
            are_mappings = isinstance(old.get(key), dict) and isinstance(value, dict)
            changed[key] = difference(old[key], value) if are_mappings else value
    return changed


def as_yaml(value):
    return yaml.safe_dump(value, sort_keys=False, width=1000)


class Life:
    """Of the model `m`."""

    def __init__(self, name, triton, tap, scratch, start_serve):
        self.triton, self._tap, self.state, self.serve = triton, tap, scratch / "sidecar/state", None
        self._start_serve, self._path = start_serve, DATA / f"lives/{name}.yaml"
        self._steps = {} if IS_RECORDING else yaml.safe_load(self._path.read_text())
        self._names = {str(triton.repository): "/models", str(self.state): "/state", tap.address: "triton:8001"}
        self._seen, self._past, self._done = {}, {"audit": 0, "triton": 0}, []

    def start(self, *flags, **settings):
        flags += ("--repository", self.triton.repository)
        self.serve = self._start_serve(self._tap.address, *flags, interval=3600, probe_duty=1, **settings)
        self.serve.wait_for(lambda: self.serve.request("/healthz"))

    def stop(self):
        assert self.serve.stop() == 0
        self.serve = None

    def run(self, line):
        """A step that is one command."""
        where = "--triton", self._tap.address, "--repository", self.triton.repository, "--state-dir", self.state
        self.step(line, exit_code=int(command(*line.split(), *where)[0]))

    def step(self, title, **outcome):
        assert title not in self._done
        began = changed = time.monotonic()
        last = None
        while True:
            seen, logs = self._look()
            added = {key: lines[self._past[key] :] for key, lines in logs.items() if lines[self._past[key] :]}
            step = outcome | added | difference(self._seen, seen)
            if step != last or '"stale": true' in json.dumps(seen):  # A slow check is no rest.
                last, changed = step, time.monotonic()
            if IS_RECORDING and time.monotonic() > changed + AT_REST:
                self._steps[title] = step
            if step == self._steps.get(title):
                break
            if time.monotonic() > began + PATIENCE:
                texts = (as_yaml(each).splitlines() for each in (self._steps.get(title), step))
                lines = difflib.unified_diff(*texts, "recorded", "seen", n=5, lineterm="")
                raise AssertionError("\n".join([f"after '{title}':", *lines]))
            time.sleep(0.2)
        self._seen, self._past = seen, {key: len(lines) for key, lines in logs.items()}
        self._done.append(title)

    def end(self):
        assert self._done == list(self._steps)
        if IS_RECORDING:
            self._path.write_text("\n".join(as_yaml({title: step}) for title, step in self._steps.items()))

    def _look(self):
        code, told = command("incident", "m", "--json", "-", "--state-dir", self.state)
        seen = {"status": stable(status(self.state)), "incident": f"exit {code}" if code else stable(json.loads(told))}
        if self.serve:
            seen |= {route: stable(self.serve.json(route)) for route in ("/verdicts", "/gate")}
            seen |= {route: self.serve.request(route)[0] for route in ("/gate/strict", "/readyz")}
            seen["/metrics"] = metrics(self.serve)
        audit = self.state / "audit.jsonl"
        entries = map(json.loads, audit.read_text().split("\n")[:-1] if audit.exists() else ())
        logs = {"audit": ["{model}: {what}".format(**each) for each in entries], "triton": self._tap.calls}
        text = json.dumps([seen, logs])
        for real, neutral in self._names.items():
            text = text.replace(real, neutral)
        # A hash depends on the version of ONNX that wrote the plan, so each is named by its first appearance.
        return json.loads(re.sub(r"\b[0-9a-f]{64}\b|(?<=_)[0-9a-f]{8}\b", self._numbered, text))

    def _numbered(self, match):
        return self._names.setdefault(match[0], f"hash{len(self._names) - 2}")
