"""How the demo judges its own story.

tests/integration/deploy/test_wheel.py and tests/integration/manual/test_readme.py run it from end to end.
"""

import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from validator.core.results import Verdict
from validator.demo.story import DemoResult, what_the_incident_missed, what_went_wrong

CAPPED = DemoResult("segmenter", Verdict.BATCH_DIVERGENT, "", 1, 1, wrong_before=8, wrong_after=0, edit=("+ cap",))
METRICS = [
    'triton_validator_verdict{model="segmenter",verdict="batch_divergent",version="1"} 1.0',
    'triton_validator_quarantined{model="segmenter"} 1.0',
]


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"verdict": Verdict.HEALTHY}, "got the verdict healthy"),
        ({"served_batch_size": 8}, "was not capped at its safe size"),
        ({"edit": ()}, "kept its config"),
        ({"wrong_after": 1}, "still gives wrong answers"),
        ({"wrong_before": 0}, "gave no wrong answer before the cap"),
    ],
)
def test_the_story_fails_on_any_step_that_did_not_hold(change, complaint):
    assert what_went_wrong(CAPPED, METRICS, simulated=True) == []
    assert f"segmenter {complaint}" in what_went_wrong(replace(CAPPED, **change), METRICS, simulated=True)


def test_the_story_fails_without_its_metrics():
    assert what_went_wrong(CAPPED, METRICS[:1], simulated=True) == ["segmenter is not so in the metrics"]


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"state": "exposed"}, "is exposed in its incident"),
        ({"client_rows": 49}, "has 49 rows in its incident, not the 48 that were sent"),
        ({"exposed_rows": 7}, "has fewer exposed rows in its incident than wrong answers"),
    ],
)
def test_the_story_fails_on_an_incident_that_the_clients_would_dispute(change, complaint):
    right = {"state": "contained", "client_rows": 48, "exposed_rows": 40}
    assert what_the_incident_missed(CAPPED, SimpleNamespace(**right)) == []
    assert what_the_incident_missed(CAPPED, SimpleNamespace(**right | change)) == [f"segmenter {complaint}"]


def test_the_story_fails_without_an_incident():
    assert what_the_incident_missed(CAPPED, None) == ["segmenter has no incident"]


def test_a_real_compiler_may_build_a_right_engine():
    right = DemoResult("encoder_block", Verdict.HEALTHY, "", 8, 8, wrong_before=0, wrong_after=0, edit=())
    metrics = [
        'triton_validator_verdict{model="encoder_block",verdict="healthy",version="1"} 1.0',
        'triton_validator_quarantined{model="encoder_block"} 0.0',
    ]
    assert what_went_wrong(right, metrics, simulated=False) == []


def test_sigterm_leaves_no_triton_and_no_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    command = [sys.executable, "-m", "validator", "demo", "--simulate"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as demo:
        assert any(line.startswith("1.") for line in demo.stdout)
        children = Path(f"/proc/{demo.pid}/task/{demo.pid}/children").read_text().split()
        demo.send_signal(signal.SIGTERM)
        assert demo.wait() == 130
    assert children
    assert not any(Path(f"/proc/{pid}").exists() for pid in children)
    assert not list(tmp_path.glob("triton-validator-demo-*"))
