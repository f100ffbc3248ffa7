"""A command that a report gives must not reach a server that the report is not about."""

import io
import re
from dataclasses import replace
from pathlib import Path

import pytest
from rich.console import Console

from tests.support.in_process import checked, report_of
from validator.core.results import Report
from validator.demo.standin import Fault
from validator.report.evidence import write_evidence
from validator.report.html import html_page
from validator.report.junit import junit_xml
from validator.report.terminal import print_report


@pytest.fixture(scope="module")
def faulty():
    return replace(checked(Fault(from_size=3)), seed=7)


def commands_in(report, folder):
    terminal = io.StringIO()
    print_report(report, Console(file=terminal))
    (bundle,) = write_evidence(report, folder)
    texts = [terminal.getvalue(), html_page(report), junit_xml(report)]
    texts += [(bundle / name).read_text() for name in ("README.txt", "evidence.json")]
    return {
        line for text in texts for line in re.findall(r'triton-validator ((?:check|canary|quarantine) [^"<\n]*)', text)
    }


@pytest.mark.parametrize("file", ["model.plan", "model.onnx/model.onnx"])
def test_a_canarys_commands_name_no_server(faulty, tmp_path, file):
    result = replace(faulty, engine_path=Path("/models/m/1", file))
    assert commands_in(Report((result,), "", {"image": "mine:1"}), tmp_path) == {
        "canary /models --model=m --image=mine:1 --seed=7",
        "quarantine --max-batch-size 2 --offline --repository /models m",
    }


def test_a_checks_commands_name_its_server(faulty, tmp_path):
    assert commands_in(report_of(faulty), tmp_path) == {
        "check --model=m --triton=triton.internal:8001 --seed=7",
        "quarantine --max-batch-size 2 --triton triton.internal:8001 m",
    }
