"""What one more check does to what is known of an engine."""

from dataclasses import replace

import pytest

from tests.support.quarantine import engine_record
from validator.core.results import CheckSummary, Gap, GapKind, ModelResult, Outcome, ReferenceInfo, Verdict
from validator.state.evidence import after_check, bounded, record_for, retired, standing
from validator.state.record import EngineRecord, Key

KEY = Key("m", "/models", "")
REFERENCE = ReferenceInfo("model.onnx", "CPUExecutionProvider")


class Engine:
    def __init__(self, sha256="aa"):
        self.sha256, self.known = sha256, None

    def check(self, verdict, reloaded=False, settings="usual", **fields):
        usual = {"engine_sha256": self.sha256, "max_batch_size": 8, "seed": 1, "sizes_confirmed": tuple(range(1, 9))}
        fresh = ModelResult("m", "1", Verdict(verdict), "", **usual | fields)
        self.known = after_check(self.known, EngineRecord(KEY, "1", self.sha256, 0), fresh, settings, reloaded)
        return standing(self.known, fresh)


@pytest.mark.parametrize("later", ["healthy", "suspect", "inconclusive"])
def test_no_check_and_no_reload_undoes_a_batch_fault(later):
    engine = Engine()
    found = engine.check("batch_divergent", safe_batch_size=4, reference=REFERENCE)
    assert {engine.check(later, reloaded=True, reference=REFERENCE) for _ in range(10)} == {found}


def test_a_reference_that_comes_after_the_fault_counts_once_the_capped_engine_agrees_with_it():
    engine = Engine()
    engine.check("batch_divergent", safe_batch_size=1)
    later = [engine.check(verdict, max_batch_size=1, reference=REFERENCE) for verdict in ("inconclusive", "healthy")]
    assert [(each.verdict, each.reference) for each in later] == [
        ("batch_divergent", None),
        ("batch_divergent", REFERENCE),
    ]


def test_a_safe_size_only_falls_and_the_sizes_seen_wrong_add_up():
    engine = Engine()
    seen = [engine.check("batch_divergent", safe_batch_size=size, sizes_wrong=(size + 1,)) for size in (4, 7, 2, 4)]
    assert [result.safe_batch_size for result in seen] == [4, 4, 2, 2]
    assert seen[-1].sizes_wrong == (3, 5, 8)


def test_a_size_that_comes_into_doubt_under_the_cap_lowers_it():
    engine = Engine()
    engine.check("batch_divergent", safe_batch_size=4, sizes_wrong=(5,))
    lowered = engine.check("suspect", max_batch_size=4, sizes_in_doubt=(3, 4))
    assert (lowered.verdict, lowered.safe_batch_size) == ("batch_divergent", 2)


def test_only_a_whole_check_under_the_cap_ends_an_experiment():
    engine = Engine()
    engine.check("batch_divergent", safe_batch_size=1, provisional=True)
    unfinished = ({"max_batch_size": 8}, {"max_batch_size": 1, "errored": True}, {"sizes_confirmed": ()})
    assert all(engine.check("inconclusive", **fields).provisional for fields in unfinished)
    assert not engine.check("healthy", max_batch_size=1).provisional


def test_wrong_is_overturned_only_by_three_right_answers_in_a_row_to_the_same_probes_and_a_reference():
    engine = Engine()
    engine.check("wrong", reference=REFERENCE)
    assert {engine.check("healthy", reference=REFERENCE, seed=2).verdict for _ in range(5)} == {"wrong"}
    references = [REFERENCE, REFERENCE, None, None, None, REFERENCE, REFERENCE, REFERENCE]
    assert [engine.check("healthy", reference=each).verdict for each in references] == ["wrong"] * 7 + ["healthy"]


def test_a_batch_fault_outlasts_a_reference_that_was_wrong_for_a_while():
    engine, capped = Engine(), {"max_batch_size": 1, "sizes_confirmed": (1,), "reference": REFERENCE}
    engine.check("batch_divergent", safe_batch_size=1, reference=REFERENCE)
    assert engine.check("wrong", sizes_wrong=(1,), **capped).verdict == "wrong"
    assert [engine.check("healthy", **capped).verdict for _ in range(9)] == ["wrong"] * 2 + ["batch_divergent"] * 7


@pytest.mark.parametrize("at_once", [True, False], ids=["found by one check", "found by two"])
def test_an_engine_with_both_faults_keeps_its_cap_whatever_becomes_of_the_other(at_once):
    engine, capped = Engine(), {"max_batch_size": 2, "sizes_confirmed": (1, 2), "reference": REFERENCE}
    if at_once:
        in_batches = CheckSummary("batch", Outcome.FAILED, safe_batch_size=2)
        engine.check("wrong", sizes_wrong=(1, 2, 3, 8), checks=(in_batches,), reference=REFERENCE)
    else:
        engine.check("batch_divergent", safe_batch_size=2, sizes_wrong=(3, 8), reference=REFERENCE)
    later = [engine.check("wrong", sizes_wrong=(1,), **capped), *(engine.check("healthy", **capped) for _ in range(9))]
    assert [(each.verdict, each.cap) for each in later] == [("wrong", 2)] * 3 + [("batch_divergent", 2)] * 7
    assert later[-1].sizes_wrong == (3, 8)


def test_only_a_whole_check_under_the_cap_closes_what_was_left_open():
    engine = Engine()
    engine.check("batch_divergent", safe_batch_size=1, gaps=(Gap("overlapping requests", "", GapKind.OPEN),))
    unfinished = ({"max_batch_size": 8}, {"max_batch_size": 1, "errored": True}, {"sizes_confirmed": ()})
    assert all(engine.check("inconclusive", **fields).has_gap(GapKind.OPEN) for fields in unfinished)
    refused = Gap("overlapping requests", "its queue is too small")
    assert engine.check("inconclusive", max_batch_size=1, sizes_confirmed=(1,), gaps=(refused,)).gaps == (refused,)


def test_only_a_check_with_a_reference_can_show_that_a_cap_cures_a_wrong_engine():
    engine = Engine()
    engine.check("wrong", reference=REFERENCE)
    assert engine.check("batch_divergent", safe_batch_size=1).verdict == "wrong"
    assert engine.check("batch_divergent", safe_batch_size=2, reference=REFERENCE).safe_batch_size == 1


def test_mended_settings_overturn_a_batch_fault_only_at_the_size_that_failed():
    engine = Engine()
    engine.check("batch_divergent", safe_batch_size=4, sizes_wrong=(5,))
    for fields in ({"max_batch_size": 4}, {"sizes_confirmed": (1, 2, 8)}):
        assert {engine.check("healthy", settings="mended", **fields).verdict for _ in range(5)} == {"batch_divergent"}
    assert [engine.check("healthy", settings="mended").verdict for _ in range(3)][1:] == ["batch_divergent", "healthy"]


@pytest.mark.parametrize(("size", "verdict", "safe"), [(4, "batch_divergent", 1), (1, "wrong", None)])
def test_gross_errors_add_up_and_are_never_forgotten(size, verdict, safe):
    engine = Engine()
    for expected in ("suspect", "suspect", verdict):
        assert engine.check("suspect", gross_errors=(size,), sizes_wrong=(size,)).verdict == expected
        assert {engine.check("healthy", reloaded=True, settings="other").verdict for _ in range(5)} == {expected}
    assert engine.known.result.safe_batch_size == safe


def test_one_gross_error_under_the_cap_of_a_faulty_engine_lowers_it():
    engine = Engine()
    engine.check("batch_divergent", safe_batch_size=4, sizes_wrong=(5,))
    assert engine.check("suspect", gross_errors=(3,), sizes_wrong=(3,), max_batch_size=4).safe_batch_size == 1


def test_a_doubt_that_rounding_could_explain_is_not_kept():
    engine = Engine()
    assert [engine.check(verdict).verdict for verdict in ("suspect", "healthy")] == ["suspect", "healthy"]


def test_with_no_hash_a_fault_ends_only_with_a_reload_and_right_answers_where_it_was():
    engine = Engine(sha256=None)
    engine.check("batch_divergent", safe_batch_size=1)
    assert engine.check("healthy").verdict == "batch_divergent"
    assert engine.check("healthy", reloaded=True, max_batch_size=1).verdict == "batch_divergent"
    assert engine.check("healthy", reloaded=True).verdict == "healthy"


def test_an_engine_is_known_again_under_another_version_and_only_former_ones_are_dropped():
    fault = ModelResult("m", "1", Verdict.WRONG, "", engine_sha256="0")
    former = [retired(engine_record(KEY, replace(fault, engine_sha256=str(since)), since)) for since in range(1, 301)]
    kept = bounded([engine_record(KEY, fault, 0), *former])
    assert [record.since for record in kept] == [0, *range(45, 301)]
    assert record_for(kept, replace(fault, version="7", engine_sha256="300")) == former[-1]
    assert record_for(kept, replace(fault, engine_sha256="another")) is None
