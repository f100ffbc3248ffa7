"""What verdicts call for, what is published under a quarantine, and what proves a fix."""

from dataclasses import replace

import pytest

from tests.support.in_process import TOY, check_standin
from tests.support.quarantine import engine_record, result
from validator.core.errors import Refused
from validator.core.results import GapKind, ReferenceInfo, Verdict
from validator.core.settings import ModelSettings
from validator.demo.standin import StandIn
from validator.quarantine.rules import policy
from validator.quarantine.rules.policy import require_proof
from validator.quarantine.rules.published import published
from validator.state.record import Applied, Desired, Key, Mitigation, Quarantine, Status

CAP, KEY = Mitigation("cap", 1), Key("m", "/models", "")
OLD = replace(result(None), engine_sha256="old")
CAPPED = Quarantine(KEY, Desired(CAP, "why", 0, engines=("old",)), Applied(CAP, original_limit=8), Status("served"))
BY_HAND = CAPPED.with_desired(by_hand=True)
FORCED = policy.released(CAPPED, forced=True).with_status(effect="served")
UNHASHED = FORCED.with_desired(engines=(), versions=("1",))


def healthy(version="1", sha256="new", limit=1):
    return replace(result(None, verdict=Verdict.HEALTHY, limit=limit, version=version), engine_sha256=sha256)


def test_the_lowest_safe_size_and_the_strongest_action_win():
    versions = [result(None, safe=4), result(None, safe=2, version="2"), result(None, verdict=Verdict.WRONG)]
    assert policy.mitigation_for(versions, ModelSettings()) == Mitigation("cap", 2)
    assert policy.mitigation_for(versions, ModelSettings(on_wrong="unload")) == Mitigation("unload")
    assert not policy.goes_further(Mitigation("cap", 4), Mitigation("cap", 2))
    assert not policy.goes_further(CAP, Mitigation("fallback"))


@pytest.mark.parametrize(
    ("record", "standing", "decision"),
    [
        (None, [OLD], CAP),
        (CAPPED, [OLD], "keep"),
        (CAPPED, [healthy()], "keep"),
        (CAPPED, [healthy(limit=8)], "release"),
        (CAPPED, [replace(healthy(limit=8), sizes_confirmed=(1, 2))], "keep"),
        (CAPPED, [replace(healthy(limit=8), sizes_confirmed=(8,))], "release"),
        (CAPPED, [OLD, healthy("2", limit=8)], "keep"),
        (BY_HAND, [healthy(sha256="old", limit=8)], "keep"),
        (BY_HAND, [healthy(limit=8)], "release"),
        (FORCED, [OLD], "keep"),
        (FORCED, [OLD, replace(result(None, safe=4, version="2"), engine_sha256="new")], Mitigation("cap", 4)),
        (FORCED, [healthy(limit=8)], "drop"),
        (UNHASHED, [result(None)], "keep"),
        (UNHASHED, [result(None), result(None, version="2")], CAP),
    ],
)
def test_what_verdicts_call_for(record, standing, decision):
    assert policy.desired(record, standing, ModelSettings(), faults=()) == decision


@pytest.mark.parametrize(
    ("checked", "verdicts"),
    [
        ([healthy(sha256="old")], ["batch_divergent"]),
        ([healthy(sha256=None)], ["batch_divergent"]),
        ([healthy()], ["inconclusive"]),
        ([healthy("2")], ["inconclusive"]),
        ([healthy("2", sha256=None)], ["inconclusive"]),
        ([healthy(sha256="old"), healthy("2")], ["batch_divergent", "healthy"]),
    ],
)
def test_right_answers_under_a_cap_clear_no_model(checked, verdicts):
    assert [each.verdict.value for each in published(CAPPED, [engine_record(KEY, OLD, 0)], checked)] == verdicts


def test_a_sound_engine_under_a_cap_by_hand_is_healthy_whatever_came_before_it():
    record = BY_HAND.with_desired(engines=("new",))
    assert published(record, [engine_record(KEY, OLD, 0, current=False)], [healthy()])[0].verdict is Verdict.HEALTHY


def test_proof_covers_every_version_and_never_the_faulty_engine():
    with pytest.raises(Refused, match="found faulty"):
        require_proof(CAPPED, [OLD], {"1": "old"}, 8, [healthy(sha256="old", limit=8)])
    with pytest.raises(Refused, match="says nothing of version 2"):
        require_proof(CAPPED, [OLD], {"1": "new", "2": "newer"}, 8, [healthy(limit=8)])


@pytest.mark.parametrize("reference", [None, ReferenceInfo("version 1", "previous_version")])
def test_an_engine_that_was_wrong_against_its_reference_needs_one_to_be_released(reference):
    real = ReferenceInfo("model.onnx", "CPUExecutionProvider")
    faults = [replace(OLD, verdict=Verdict.WRONG, reference=real)]
    require_proof(CAPPED, faults, {"1": "new"}, 8, [replace(healthy(limit=8), reference=real)])
    with pytest.raises(Refused, match="has none"):
        require_proof(CAPPED, faults, {"1": "new"}, 8, [replace(healthy(limit=8), reference=reference)])


@pytest.mark.parametrize("kind", GapKind)
def test_only_batches_that_could_not_be_sent_lower_the_proof_for_a_release(kind):
    short_of_its_limit = replace(healthy(limit=8), sizes_confirmed=(1, 2, 4)).leaving("batches above 4", kind=kind)
    assert policy.is_proof(CAPPED, short_of_its_limit, ()) == (kind is GapKind.BATCHES)


@pytest.mark.parametrize(("settings", "excuses"), [({}, False), ({"max_request_bytes": 4 * 256}, True)])
def test_the_gaps_that_a_check_reports_are_told_apart(settings, excuses):
    checked = check_standin(StandIn(TOY), limit=12, **settings)
    assert checked.unchecked[0].startswith("batches ")
    assert len(checked.unchecked) == 1
    assert policy.is_proof(CAPPED, replace(checked, sizes_confirmed=(1, 2, 4)), ()) == excuses


def test_a_fault_in_merged_requests_is_not_cleared_by_a_check_that_merged_none():
    faults = [replace(OLD, needs_merge=True)]
    never_merged = healthy(limit=8).leaving("merged requests", kind=GapKind.MERGES)
    assert not policy.is_proof(CAPPED, never_merged, faults)
    assert policy.is_proof(CAPPED, healthy(limit=8), faults)
    assert policy.is_proof(CAPPED, never_merged, [OLD])
    require_proof(CAPPED, faults, {"1": "new"}, 8, [healthy(limit=8)])
    with pytest.raises(Refused, match="the report merged none"):
        require_proof(CAPPED, faults, {"1": "new"}, 8, [never_merged])
