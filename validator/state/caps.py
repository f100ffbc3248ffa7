"""Tell a one-off check of the caps that the state folder knows."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from validator.core.errors import StorageError
from validator.core.results import Report
from validator.state.status import belonging_to, with_known_cap
from validator.state.store import Store

log = logging.getLogger(__name__)


def with_known_caps(report: Report, state_dir: Path, repositories: Sequence[Path]) -> Report:
    try:
        state = Store(state_dir).read()
    except StorageError as error:
        log.warning("a cap may go unmentioned: %s", error)
        return report
    records = {record.model: record for record in belonging_to(state.quarantines, repositories, report.triton)}
    return replace(report, models=tuple(with_known_cap(result, records.get(result.name)) for result in report.models))
