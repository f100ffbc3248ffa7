"""Keep the evidence of each new finding, within a bound."""

import logging
import os
from collections.abc import Mapping

from validator.core.errors import UsageError
from validator.core.files import require_outside
from validator.core.results import ModelResult, Report
from validator.core.settings import Settings

log = logging.getLogger(__name__)


def prepare_evidence_folder(settings: Settings) -> None:
    """Fail at start, not at the first fault."""
    if (folder := settings.evidence) is None:
        return
    require_outside("--evidence", folder, settings.repository)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"--evidence: cannot make {folder}: {error.strerror}; choose another folder") from None
    if not os.access(folder, os.W_OK | os.X_OK):
        raise UsageError(f"--evidence: cannot write to {folder}; choose another folder")


def finding(result: ModelResult) -> tuple[object, ...]:
    """Checks that agree on this need only one bundle between them."""
    return result.verdict, result.safe_batch_size, result.engine_sha256


def keep_evidence(result: ModelResult, settings: Settings, versions: Mapping[str, str]) -> None:
    from validator.report.evidence import write_evidence

    if settings.evidence:
        report = Report((result,), settings.triton, versions)
        for bundle in write_evidence(report, settings.evidence, keep_bytes=settings.evidence_bytes):
            log.info("%s version %s: the evidence is in %s", result.name, result.version, bundle)
