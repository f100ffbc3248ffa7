"""JUnit XML: a suite for each model version, with a case for its verdict and one for each batch size."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from validator.core.results import ModelResult, Report, Verdict
from validator.core.text import printable
from validator.report.wording import AtSize, by_size, coverage, figure, title, why_unchecked

_COUNTED = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def junit_xml(report: Report) -> str:
    """`failure` is a fault and `error` is no verdict, as with the exit codes 1 and 3."""
    root = Element("testsuites", name="triton-validator")
    root.extend([_suite(result) for result in report.models])
    if problem := why_unchecked(report):
        _add_case(SubElement(root, "testsuite", name="triton-validator"), "check", "error", "unchecked", problem)
    for group in (root, *root):
        group.attrib |= {key: str(len(list(group.iter(tag)))) for key, tag in _COUNTED.items()}
    indent(root)
    return '<?xml version="1.0" encoding="UTF-8"?>\n' + tostring(root, encoding="unicode")


def _suite(result: ModelResult) -> Element:
    seconds = f"{max(0, result.finished_at - result.started_at):.3f}"
    suite = Element("testsuite", name=printable(title(result)), time=seconds)
    properties = SubElement(suite, "properties")
    for name, value in (
        ("verdict", result.verdict),
        ("safe_batch_size", result.safe_batch_size),
        ("max_batch_size", result.max_batch_size),
        ("reference", result.reference and result.reference.source),
        ("against_baseline", result.against_baseline),
        ("engine_sha256", result.engine_sha256),
        ("seed", result.seed),
        ("agreement", result.agreement),
        ("agreement_ratio", result.agreement and result.agreement.ratio),
        ("failing_sample", result.failing_sample),
        ("unchecked", "; ".join(result.unchecked) or None),
    ):
        if value is not None:
            SubElement(properties, "property", name=name, value=printable(str(value)))
    # Few CI systems show properties.
    summary = " ".join([result.one_line, *(f"{label}: {text}." for label, text in coverage(result).items())])
    _add_case(suite, "verdict", _outcome(result.verdict), result.verdict.value, summary).set("time", seconds)
    for at_size in by_size(result.measurements):
        worst = at_size.worst
        message = f"output {worst.output}: error {figure(at_size.error)}, limit {figure(worst.limit)}"
        outcome = _outcome(result.verdict) if _is_blamed(at_size, result) else None
        _add_case(suite, at_size.label, outcome, result.verdict.value, message)
    return suite


def _is_blamed(at_size: AtSize, result: ModelResult) -> bool:
    """A flipped tie may pass the limit at a size that the verdict cleared."""
    cleared = result.verdict is Verdict.BATCH_DIVERGENT and at_size.size <= (result.safe_batch_size or 0)
    return at_size.over_limit and not cleared


def _outcome(verdict: Verdict) -> str | None:
    if verdict is Verdict.SKIPPED:
        return "skipped"
    return "failure" if verdict.faulty else "error" if verdict.undecided else None


def _add_case(suite: Element, name: str, outcome: str | None, kind: str, message: str) -> Element:
    # Some CI systems tell cases apart by name alone, and keep only the first of a name.
    case = SubElement(suite, "testcase", classname=suite.attrib["name"], name=f"{suite.attrib['name']}: {name}")
    detail = SubElement(case, outcome or "system-out")
    detail.text = printable(message)
    if outcome:
        detail.attrib = {"message": detail.text} | ({} if outcome == "skipped" else {"type": kind})
    return case
