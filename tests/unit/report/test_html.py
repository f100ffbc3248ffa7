import base64
import io
import re
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from tests.support.in_process import AWKWARD, checked, report_of, with_tensor_name
from validator.core.results import Evidence, Measurement, ModelResult, Report, Verdict
from validator.demo.standin import Fault
from validator.report.html import html_page


class Page(HTMLParser):
    def __init__(self, report):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html_page(report))

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, tag, kind=None):
        return [found for name, found in self.elements if name == tag and kind in (None, found.get("class"))]

    def pictures(self):
        files = (io.BytesIO(base64.b64decode(image["src"].split(",")[1])) for image in self.all("img"))
        return [np.asarray(Image.open(file).convert("RGB")) for file in files]


def page_of_row(expected, served):
    evidence = Evidence({}, {"y": served[None]}, {"y": expected[None]}, "reference", "y", 0, 1)
    return Page(report_of(ModelResult("m", "1", Verdict.WRONG, "", seed=1, evidence=evidence)))


def test_the_charts_show_the_sizes_and_rows_that_are_wrong():
    page = Page(report_of(checked(Fault(from_size=6, rows="last"))))
    limit = float(re.findall(r" ([\d.]+)h", page.all("path", "limit")[0]["d"])[-1])
    assert [float(point["cy"]) < limit for point in page.all("circle", "over")] == [True] * 3
    assert [float(point["cy"]) > limit for point in page.all("circle", "within")] == [True] * 6
    cells = [cell for cell in page.all("rect") if cell["class"].startswith("shade")]
    # Cells run line by line, and line n has n of them.
    assert [number for number, cell in enumerate(cells, 1) if cell["class"] == "shade-5"] == [21, 28, 36]
    assert "A max_batch_size of 5 contains it" in page.text


@pytest.mark.parametrize(
    ("faults", "reference"),
    [((Fault("scale"),), False), ((Fault("scale", 0.25, from_size=1), Fault()), True)],
    ids=["unproven", "wrong alone too"],
)
def test_a_cap_that_may_not_cure_it_is_advised_but_not_said_to_contain_it(faults, reference):
    text = Page(report_of(checked(*faults, reference=reference))).text
    assert ("Lower its max_batch_size to 1" in text, "contains it" in text) == (True, False)


def test_one_wrong_row_of_a_thousand_keeps_its_cell():
    errors = (0.0,) * 999 + (float("inf"),)
    result = ModelResult(
        "m", "1", Verdict.SUSPECT, "", measurements=(Measurement(1000, "mixed", "", "y", errors, 0.1),)
    )
    page = Page(report_of(result))
    assert len(page.all("rect", "shade-5")) == 1
    assert len(page.all("rect")) <= 64
    assert "rows 960 to 999: NaN or wrong shape" in page.text


@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 2, 0)])
def test_the_picture_shows_one_wrong_pixel_in_its_place(axes):
    expected = np.random.default_rng(0).random((3, 512, 1024), np.float32)
    served = expected.copy()
    served[2, 101, 803] += 5
    page = page_of_row(expected.transpose(axes), served.transpose(axes))
    assert np.argwhere(page.pictures()[2][..., 0] > 128).tolist() == [[50, 200]]
    assert "channel 2" in page.text


def test_nan_is_marked_and_masks_are_not():
    expected = np.ones((8, 8), np.float16)
    expected[0] = -np.inf
    served = expected.copy()
    served[3, 4] = np.nan
    difference = page_of_row(expected, served).pictures()[2]
    assert np.argwhere((difference == (255, 0, 255)).all(axis=-1)).tolist() == [[3, 4]]


@pytest.mark.parametrize(
    ("expected", "served", "words"),
    [
        (np.array([1, 2, 3]), np.array([1, 977, 3]), "977"),
        (np.array(True), np.array(False), "Largest differences"),
        (np.ones((9, 9)), np.ones((9, 8)), "served with shape [9, 8]"),
        (np.ones((0, 9)), np.ones((0, 9)), "Output y [0, 9]"),
    ],
)
def test_other_outputs_are_told_in_words(expected, served, words):
    page = page_of_row(expected, served)
    assert words in page.text
    assert not page.pictures()


def test_the_page_needs_nothing_else_and_puts_the_worst_first():
    page = Page(report_of(checked(name="fine"), checked(Fault(from_size=1), name="broken")))
    links = [value for _, found in page.elements for key, value in found.items() if key in ("src", "href")]
    assert links
    assert all(link.startswith(("#", "data:")) for link in links)
    assert not page.all("script")
    assert not re.search(r"url\(|@import", page.text)
    assert page.text.index("broken v1") < page.text.index("fine v1")


@pytest.mark.parametrize(("report", "words"), [(Report(()), "nothing was checked"), (Report((), error="gone"), "gone")])
def test_an_empty_pass_does_not_look_like_success(report, words):
    text = Page(report).text
    assert words in text
    assert "Undecided" in text


def test_names_stay_text():
    plain, awkward = (Page(report_of(with_tensor_name(checked(Fault(), name=name), name))) for name in ("m", AWKWARD))
    assert awkward.elements == plain.elements
    assert AWKWARD.replace("\x1b\n", "\\x1b\\n") + " v1" in awkward.text
