from dataclasses import replace
from xml.etree import ElementTree

import pytest

from tests.support.in_process import AWKWARD, checked, report_of, with_tensor_name
from validator.core.results import Measurement, ModelResult, Report, Verdict
from validator.demo.standin import Fault
from validator.report.junit import junit_xml


def parsed(report):
    return ElementTree.fromstring(junit_xml(report).encode())


def cases_with(tag, root):
    return [case.get("name") for case in root.iter("testcase") if case.find(tag) is not None]


def test_the_wrong_sizes_fail_and_the_rest_pass():
    root = parsed(report_of(checked(Fault(from_size=7), name="bad"), checked(name="good")))
    assert cases_with("failure", root) == ["bad v1: verdict", "bad v1: batch 7", "bad v1: batch 8"]
    assert "good v1: alone against the reference" in cases_with("system-out", root)
    assert len({case.get("name") for case in root.iter("testcase")}) == 20
    assert [(group.get("tests"), group.get("failures")) for group in (root, *root)] == [
        ("20", "3"),
        ("10", "3"),
        ("10", "0"),
    ]
    assert root.find(".//property[@name='safe_batch_size']").get("value") == "6"


@pytest.mark.parametrize(
    ("verdict", "counts"),
    [("wrong", "100"), ("suspect", "010"), ("inconclusive", "010"), ("skipped", "001"), ("healthy", "000")],
)
def test_each_verdict_has_its_outcome(verdict, counts):
    root = parsed(report_of(ModelResult("a", "1", Verdict.HEALTHY, ""), ModelResult("b", "1", Verdict(verdict), "why")))
    assert root.get("failures") + root.get("errors") + root.get("skipped") == counts


def test_an_outlier_that_the_verdict_cleared_fails_nothing():
    tie = (Measurement(2, "mixed", "", "labels", (0, 1), 0.3),)
    healthy = ModelResult("a", "1", Verdict.HEALTHY, "", safe_batch_size=4, measurements=tie)
    root = parsed(report_of(healthy, replace(healthy, name="b", verdict=Verdict.BATCH_DIVERGENT)))
    assert cases_with("failure", root) == ["b v1: verdict"]


@pytest.mark.parametrize(
    ("report", "words"),
    [
        (Report(()), "nothing was checked"),
        (report_of(ModelResult("a", "1", Verdict.SKIPPED, "")), "nothing was checked"),
        (Report((ModelResult("a", "1", Verdict.HEALTHY, ""),), error="Triton went away"), "Triton went away"),
    ],
)
def test_an_incomplete_pass_is_an_error(report, words):
    assert words in parsed(report).find(".//error").get("message")


def test_names_stay_text():
    root = parsed(report_of(with_tensor_name(checked(Fault(), name=AWKWARD + "\udcff\ufffe"), AWKWARD)))
    shown = AWKWARD.replace("\x1b\n", "\\x1b\\n")
    assert root[0].get("name") == shown + "\\udcff\\ufffe v1"
    assert root.find(".//failure").get("message").startswith(f"output {shown} is off. ")
