"""release-0.1.0/ is what commit f5ca9a3 left beside a real Triton, as record_release.py tells. Never edit it.

`before/` is the repository with no quarantine, `models/` as quarantined, and `printed/` what that commit said of it.
`former.plan` is the faulty engine that `replaced` once had.
"""

import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc

from tests.support.paths import DATA
from tests.support.quarantine import command, tree
from tests.support.sidecar import EAGER, put_model
from tests.support.views import cut_to, incident, loads, pick, printed, status
from validator.demo.toy_model import compile_graph

FIXTURE = DATA / "release-0.1.0"
STORED = json.loads((FIXTURE / "state/state.json").read_bytes())
MODELS = ("capped", "fallen", "flaky", "forced", "layered", "proposed", "replaced", "split")
SETTINGS = {"interval": 3600, "models": {"split": {"on_batch_divergent": "split"}, "fallen": {"on_wrong": "fallback"}}}
UPSTREAM_LINE = '+parameters { key: "triton_validator_edit" value { string_value: "upstream" } }\n'

VERDICT = ("name", "version", "verdict", "safe_batch_size", "engine_sha256", "gross_errors", "provisional")
FINDING = (*VERDICT, "model", "since", "pending", "sizes_wrong", "repository", "triton")
INCIDENT = (
    *("model", "version", "triton", "engine_sha256", "state", "verdict", "safe_batch_size", "quarantine", "changes"),
    *("loaded_at", "first_seen_at", "last_healthy_at", "detected_at", "contained_at", "ended_at"),
    *("exposed_again", "exposed_again_at", "client_rows", "exposed_rows", "rows_by_batch_size", "partial"),
)
"""Those that no further check or restart of Triton may change."""


class Left:
    """The fixture, moved to this test's folders and Triton."""

    def __init__(self, repository, scratch):
        self.repository, self.state = repository, scratch / "sidecar/state"
        shutil.copytree(FIXTURE / "before", scratch / "before")
        shutil.copytree(FIXTURE / "models", repository, dirs_exist_ok=True)
        for name in (FIXTURE / "empty-folders.txt").read_text().split():
            (scratch / name).mkdir(parents=True)
        for path in repository.rglob("*"):  # A checkout's order must not make a plan look newer than its config.
            os.utime(path, (1e9, 1e9))
        self.before, self.quarantined = tree(scratch / "before"), tree(repository)

    def point_at(self, address):
        self.address = address
        # A history's file is named after a hash of its Triton's address.
        digests = [hashlib.sha256(each.encode()).hexdigest()[:16] for each in ("triton:8001", address)]
        (self.state / "history").mkdir(parents=True)
        for name, content in tree(FIXTURE / "state").items():
            if content:
                (self.state / name.replace(*digests)).write_bytes(self._moved(content))

    def said(self, name):
        text = self._moved((FIXTURE / "printed" / name).read_bytes()).decode()
        return json.loads(text, object_hook=without_wording) if name.endswith(".json") else text

    def files(self):
        return {name: content for name, content in tree(self.repository).items() if "__pycache__" not in name}

    def run(self, *arguments):
        return command(*arguments, "--repository", self.repository, "--state-dir", self.state)[0]

    def _moved(self, content):
        content = content.replace(b" /state", f" {self.state}".encode()).replace(b"/models", bytes(self.repository))
        return content.replace(b"triton:8001", self.address.encode())


def without_wording(entry):
    """A verdict's reason is rendered anew. That of a quarantine is a record, and stays."""
    return {key: value for key, value in entry.items() if key != "reason" or "verdict" not in entry}


@pytest.fixture
def offline(repository, tmp_path):
    with socket.socket() as nobody:
        nobody.bind(("127.0.0.1", 0))
        left = Left(repository, tmp_path)
        left.point_at(f"127.0.0.1:{nobody.getsockname()[1]}")
        yield left


@pytest.fixture
def online(repository, tmp_path, start_triton):
    left = Left(repository, tmp_path)
    left.triton = start_triton("explicit", "--load-model=*", "--cache-config=local,size=1048576")
    left.point_at(left.triton.address)
    with tritonclient.grpc.InferenceServerClient(left.address) as left.client:
        yield left


def status_then(left):
    """The release stored the sizes of a second fault, and did not print them."""
    listing = left.said("status.json")
    for finding in json.loads((FIXTURE / "state/state.json").read_bytes())["findings"]:
        for entry in listing["findings"]:
            if finding["beneath"] and entry["model"] == finding["key"]["model"]:
                entry["sizes_wrong"] = sorted({*entry["sizes_wrong"], *finding["beneath"]["sizes_wrong"]})
    return listing


def assert_same_status(left, but=None):
    listing, expected = status(left.state), status_then(left)
    listing["released"] = [each for each in listing["released"] if each["model"] != but]
    assert cut_to(listing, expected) == expected


def assert_same_incident(left, model):
    expected = left.said(f"incident-{model}.json")
    assert cut_to(incident(left.state, model), expected) == expected


def assert_same_patch(left):
    """It has since gained a parameter for each engine, so that Triton does not update the model in place."""

    def lines(patch):
        return [line for line in patch.splitlines(keepends=True) if line != UPSTREAM_LINE and line[:2] != "@@"]

    # In a process of its own, since `command` turns CRLF into LF.
    patch = subprocess.check_output([sys.executable, "-m", "validator", "status", "--patch", "--state-dir", left.state])
    assert lines(patch.decode()) == lines(left.said("status.patch"))


def lasting_facts(listing, incidents, but):
    def others(part):
        return [each for each in listing[part] if each["model"] != but]

    keys = ("model", "action", "in_effect", "pending", "reverts", "max_batch_size", "original_max_batch_size", "reason")
    keys += ("since", "by_hand", "forced", "repository", "triton", "ensembles", "engines_sha256")
    return {
        **{part: [pick(each, *keys) for each in others(part)] for part in ("quarantines", "released")},
        "findings": [pick(each, *FINDING) for each in others("findings")],
        "edited_files": sorted(path for path in listing["edited_files"] if Path(path).parent.name != but),
        **{model: pick(incidents(model), *INCIDENT) for model in MODELS if model != but},
    }


def assert_same_lasting_facts(left, but=None):
    now = lasting_facts(status(left.state), lambda model: incident(left.state, model), but)
    assert now == lasting_facts(status_then(left), lambda model: left.said(f"incident-{model}.json"), but)


def settled(serve):
    def verdicts():
        found = serve.json("/verdicts")
        current = sorted(each["name"] for each in found["models"] if not each["stale"])
        return current == sorted(MODELS) and not found["waiting"] and found

    return serve.wait_for(verdicts)


def published(verdicts):
    models = {each["name"]: pick(each, *VERDICT, "contained") for each in verdicts["models"]}
    keys = ("action", "in_effect", "pending", "reverts", "ensembles")
    return models, {each["model"]: pick(each, *keys) for each in verdicts["quarantines"]}


def test_the_fixture_holds_what_it_is_for():
    assert [(each["model"], each["wanted"]["action"], each["phase"]) for each in STORED["quarantines"]] == [
        ("capped", "cap", "held"),
        ("fallen", "fallback", "held"),
        ("forced", "cap", "forced"),
        ("layered", "cap", "held"),
        ("split", "split", "held"),
    ]
    findings = {each["key"]["model"]: each for each in STORED["findings"]}
    assert findings["layered"]["beneath"] and findings["proposed"]["proposal"]
    assert findings["flaky"]["result"]["gross_errors"] and not findings["replaced"]["current"]


def test_status_gives_the_same_facts_and_patch(offline):
    assert_same_status(offline)
    assert_same_patch(offline)


@pytest.mark.parametrize("model", MODELS)
def test_incident_gives_the_same_facts(offline, model):
    assert_same_incident(offline, model)


def test_reading_changes_no_byte(offline, tmp_path):
    stored = tree(offline.state)
    readers = [("status",), ("status", "--json", "-"), ("status", "--patch")]
    for model in MODELS:
        readers += [("incident", model), ("incident", model, "--json", "-", "--html", tmp_path / "page.html")]
    for reader in readers:
        printed(*reader, "--state-dir", offline.state)
    assert (tree(offline.state), offline.files()) == (stored, offline.quarantined)


def test_a_command_that_rewrites_the_state_loses_nothing(offline):
    stored = (offline.state / "state.json").read_bytes()
    put_model(offline.repository, "other")
    flags = ("other", "--offline", "--triton", offline.address)
    assert offline.run("quarantine", *flags) == 0
    assert (offline.state / "state.json").read_bytes() != stored
    assert offline.run("release", "--forget", *flags) == 0
    assert_same_status(offline, but="other")
    assert_same_patch(offline)
    for model in MODELS:
        assert_same_incident(offline, model)
    shutil.rmtree(offline.repository / "other")
    assert offline.run("release", "--all", "--force", *flags[1:], "--control-mode", "explicit") == 0
    assert offline.files() == offline.before


def test_it_releases_offline_byte_for_byte(offline):
    flags = ("--offline", "--triton", offline.address, "--control-mode", "explicit")
    assert offline.run("release", "--all", "--force", *flags) == 0
    assert offline.files() == offline.before
    assert pick(status(offline.state), "quarantines", "edited_files") == {"quarantines": [], "edited_files": []}


@pytest.mark.slow
def test_it_releases_on_a_running_triton_byte_for_byte(online):
    assert online.run("release", "--all", "--force", "--triton", online.address) == 0
    assert online.files() == online.before
    served = [each.name for each in online.client.get_model_repository_index().models if each.state == "READY"]
    configs = {name: online.client.get_model_config(name).config for name in served}
    assert {name: (each.platform, each.max_batch_size) for name, each in configs.items()} == {
        **dict.fromkeys(MODELS, ("tensorrt_plan", 8)),
        "outer": ("ensemble", 8),
    }
    assert configs["capped"].response_cache.enable


@pytest.mark.slow
def test_a_dry_run_takes_it_over_unchanged(online, start_serve):
    serve = start_serve(online.address, "--repository", online.repository, "--dry-run", **SETTINGS)
    serve.wait_for(lambda: serve.metric("quarantine_pending", model="proposed") == 1)
    assert published(settled(serve)) == published(online.said("verdicts.json"))
    for model in ("capped", "fallen", "forced", "proposed", "split"):
        exposed = online.said(f"incident-{model}.json")["exposed_rows"]
        assert serve.metric("exposed_rows_total", model=model) == exposed
    assert serve.stop() == 0
    assert (online.files(), loads(online.triton)) == (online.quarantined, [])
    assert_same_lasting_facts(online)


@pytest.mark.slow
def test_serve_takes_it_over_and_does_only_what_the_dry_run_proposed(online, start_serve):
    serve = start_serve(online.address, "--repository", online.repository, max_quarantines_per_hour=20, **SETTINGS)
    serve.wait_for(lambda: serve.metric("contained", model="proposed") == 1)
    models, quarantines = published(online.said("verdicts.json"))
    models["proposed"]["contained"] = True
    quarantines["proposed"] |= {"in_effect": True, "pending": False}
    assert published(settled(serve)) == (models, quarantines)
    assert serve.stop() == 0
    changed = {name for name, _ in online.files().items() ^ online.quarantined.items()}
    assert (changed, set(loads(online.triton))) == ({"proposed/config.pbtxt"}, {"load proposed"})
    assert_same_lasting_facts(online, but="proposed")
    assert online.run("release", "--all", "--force", "--triton", online.address) == 0
    assert online.files() == online.before


@pytest.mark.slow
def test_a_former_engine_is_known_when_it_comes_back(online, start_serve):
    shutil.copy(FIXTURE / "former.plan", online.repository / "replaced/1/model.plan")
    online.client.load_model("replaced")
    serve = start_serve(online.address, "--repository", online.repository, "--dry-run", "--model", "replaced")
    serve.wait_for(lambda: serve.metric("quarantine_pending", model="replaced") == 1)
    assert serve.stop() == 0
    (finding,) = (each for each in status(online.state)["findings"] if each["model"] == "replaced")
    (former,) = (each for each in STORED["findings"] if not each["current"])
    assert finding["engine_sha256"] == former["result"]["engine_sha256"]
    assert finding["since"] == time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(former["since"]))


@pytest.mark.slow
def test_the_batch_fault_stands_again_once_wrong_is_overturned(online, start_serve):
    """Under the cap no check can see that fault, so only the stored one can give this verdict."""
    graph = "small (float[batch, 64] x) => (float[batch, 64] y) { h = Mul(x, w)\n t = Tanh(h)\n y = Mul(t, gain) }"
    weights = np.random.default_rng(0).standard_normal(64).astype(np.float32)
    mended = compile_graph(graph, w=weights, gain=np.array(1.5, np.float32))
    (online.repository / "layered/1/model.onnx").write_bytes(mended)
    serve = start_serve(online.address, "--repository", online.repository, "--model", "layered", **EAGER)
    serve.wait_for(lambda: serve.result("layered").get("verdict", "wrong") != "wrong")
    assert pick(serve.result("layered"), "verdict", "safe_batch_size") == {
        "verdict": "batch_divergent",
        "safe_batch_size": 4,
    }
    serve.wait_for(lambda: serve.metric("contained", model="layered") == 1)
    assert loads(online.triton) == []
