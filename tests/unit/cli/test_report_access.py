"""What `check_triton` returns reads as a mapping from names to results."""

from validator.core.results import ModelResult, Report, Verdict

OLD, NEW, OTHER = (ModelResult(*key, Verdict.HEALTHY, "") for key in (("m", "1"), ("m", "2"), ("other", "1")))
REPORT = Report((OLD, NEW, OTHER))


def test_a_name_is_in_the_report_if_it_can_be_looked_up():
    assert ("m" in REPORT, "absent" in REPORT, 0 in REPORT) == (True, False, False)
    assert (REPORT.get("m"), REPORT.get("absent")) == (NEW, None)


def test_each_model_counts_once_with_its_newest_version():
    assert (list(REPORT), len(REPORT), dict(REPORT)) == (["m", "other"], 2, {"m": NEW, "other": OTHER})


def test_a_report_of_no_models_is_still_a_report():
    empty = Report((), error="Triton does not answer")
    assert (len(empty), bool(empty), empty.passed) == (0, True, False)
    assert empty != Report(())
